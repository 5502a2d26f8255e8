"""Benchmarks on banking77, whose folder is the variable BANKING77. README.md here says where to get it."""

import csv
import json
import os
import random
import sys
from pathlib import Path

import httpx

from benchmarks.harness import session, show
from spark_llm import ServerManager
from spark_llm.serving.vllm.server_probe import read_metrics
from tests.support import CHAT_MODEL, answers, prompts


def read(*names):
    """The intents, and pairs of a text and its intent."""
    if not (folder := os.environ.get("BANKING77")):
        sys.exit("Pass --banking77=FOLDER, the folder of banking77's train.csv, test.csv and categories.json.")
    rows = []
    for name in names:
        with (Path(folder) / f"{name}.csv").open(newline="", encoding="utf-8") as file:
            rows += [(row["text"], row["category"]) for row in csv.DictReader(file)]
    return json.loads((Path(folder) / "categories.json").read_text()), rows


def questions(count, intents=None):
    """Random test questions, of all intents or of so many, and those intents."""
    names, rows = read("test")
    rng = random.Random(0)
    names = rng.sample(names, intents) if intents else names
    return [text for text, _ in rng.sample([row for row in rows if row[1] in names], count)], names


def _question(intents):
    head = f"Which intent fits the customer's question?\n{', '.join(intents)}"
    return head + "\n\nQuestion: {prompt}\nAnswer with the intent alone."


def _exact(client, prompt, intents):
    """The label whose tokens are likeliest, with a step for every token of every label."""

    def post(path, **body):
        return client.post(path, json=body).raise_for_status().json()

    context = post("/tokenize", messages=[{"role": "user", "content": prompt}])["tokens"]
    labels = [tuple(post("/tokenize", prompt=intent, add_special_tokens=False)["tokens"]) for intent in intents]
    stems = sorted({label[:end] for label in labels for end in range(len(label))})
    wanted = {"logprobs": 1, "logprob_token_ids": sorted({*sum(labels, ())}), "return_tokens_as_token_ids": True}
    reply = post("/v1/completions", prompt=[[*context, *stem] for stem in stems], max_tokens=1, **wanted)
    steps = {stems[choice["index"]]: choice["logprobs"]["top_logprobs"][0] for choice in reply["choices"]}
    scores = [sum(steps[label[:at]][f"token_id:{token}"] for at, token in enumerate(label)) for label in labels]
    return intents[scores.index(max(scores))]


def many_labels():
    (intents, rows), rng = read("test"), random.Random(0)
    # Small blocks, as on a GPU, so that a step does not compute up to 127 tokens of the prompt again.
    with session("local[2]") as spark, ServerManager(spark, CHAT_MODEL, engine_args={"block_size": 32}) as llm:
        transport = httpx.HTTPTransport(uds=llm.servers()[0].socket)
        with httpx.Client(transport=transport, base_url="http://engine", timeout=None) as client:
            sample, before = rng.sample(rows, 40), read_metrics(client)
            answers(prompts(spark, [text for text, _ in sample]), llm.udf(_question(intents), choices=intents)())
            after = read_metrics(client)
            sequences, tokens = (after[name] - before[name] for name in ("request_success", "prompt_tokens"))
            show("77 labels: engine sequences a row", sequences / len(sample), at_most=6)
            show(
                "77 labels: prompt tokens in stats() / the engine's",
                llm.stats().prompt_tokens / tokens,
                at_least=1,
                at_most=1,
            )

            ten = sorted(rng.sample(intents, 10))
            texts, truth = zip(*rng.sample([row for row in rows if row[1] in ten], 100), strict=True)
            ours = answers(prompts(spark, texts), llm.udf(_question(ten), choices=ten)())
            exact = [_exact(client, _question(ten).format(prompt=text), ten) for text in texts]
    right, best = (sum(map(str.__eq__, found, truth)) for found in (ours, exact))
    same = sum(map(str.__eq__, ours, exact))
    # Two standard errors of a difference between paired counts.
    least = -2 * (len(texts) - same) ** 0.5
    show(
        "10 labels: right, less exact scoring's",
        right - best,
        at_least=least,
        note=f"{right} and {best} of 100; {same} the same",
    )
