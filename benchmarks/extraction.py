"""`extract`, `evaluate` and `n`: whether fields are right on a real model, and what each costs."""

import random

import psutil
from pyspark.sql import functions as F

from benchmarks import contenders as run
from benchmarks import field_tasks, workloads
from benchmarks.harness import reset, session, show, simulated_gpu
from benchmarks.quality import Scores
from benchmarks.udf import peak_bytes
from spark_llm import ServerManager, evaluate
from spark_llm.operators.extract.evidence import traced
from spark_llm.serving.vllm.server_probe import read_metrics
from spark_llm.testing.gpu import SECONDS_A_PROMPT_TOKEN
from tests.support import QUALITY_MODEL, control, prompts

CONTEXT = 512
BY_HAND = {
    "by hand, in a sentence": lambda task: task.template,
    "by hand, in a list": lambda task: (
        f"Extract these fields from the {task.kind}. Use null if one is not stated.\n"
        + "".join(f"- {field.name}: {field.description}\n" for field in task.fields)
        + "\n{text}"
    ),
}


def _right_fields(done, wanted):
    """Pairs of a row and a field, and their share of all. A change of case is no mistake."""
    rows = done.collect()
    pairs = [(row, field) for row in rows for field in wanted[row.id]]
    right = [
        (row, field)
        for row, field in pairs
        if row.fields and str(row.fields[field]).lower() == str(wanted[row.id][field]).lower()
    ]
    return right, len(right) / len(pairs)


def extraction():
    """The seed differs from that of the rows on which the wording was chosen."""
    engine_args, scores = {"block_size": 32, "max_model_len": CONTEXT}, Scores()
    with session("local[2]") as spark, ServerManager(spark, QUALITY_MODEL, engine_args=engine_args) as llm:
        for name, task in field_tasks.TASKS.items():
            texts, wanted = zip(*task.rows(12, seed=5), strict=True)
            df, limit = prompts(spark, texts).withColumnRenamed("prompt", "text"), {"max_tokens": 90}
            for way, template in BY_HAND.items():
                done = llm.generate(df, template(task), output="fields", schema=task.ddl, **limit)
                scores.add(way, name, [_right_fields(done, wanted)[1]])
            right, share = _right_fields(llm.extract(df, "{text}", task.described_ddl, evidence=True, **limit), wanted)
            scores.add("short", name, [share])
            places = [one.start for row, field in right for one in row.fields_evidence if one.field == field]
            scores.add("right values whose quote is found", name, [start is not None for start in places])
            done = llm.extract(df, "{text}", task.described_ddl, examples=task.rows(2, seed=1), **limit)
            scores.add("short, with two examples", name, [_right_fields(done, wanted)[1]])
            long = [field_tasks.spread_out(text, 4 * CONTEXT + 100, seed) for seed, text in enumerate(texts[:4])]
            done = llm.extract(prompts(spark, long), "{prompt}", task.described_ddl, **limit)
            scores.add("long", name, [_right_fields(done, wanted)[1]])
        targets = {"short": max(0.85, *map(scores.mean, BY_HAND)), "long": scores.mean("short") - 0.1}
        scores.show("extract", {**targets, "right values whose quote is found": 0.8})
        _samples(spark, llm)


def _samples(spark, llm):
    def computed(n):
        with run.client_of(llm.servers()[0]) as client:
            before = read_metrics(client)
            llm.generate(
                prompts(spark, workloads.documents(3, 400, n).prompts), "{prompt}", n=n, temperature=1, max_tokens=2
            )
            after = read_metrics(client)
        asked, found = (after[name] - before[name] for name in ("prefix_cache_queries", "prefix_cache_hits"))
        return asked - found

    one, eight = computed(1), computed(8)
    show("prompt tokens computed for n=8 / for n=1", eight / one, at_most=1.5, note=f"{eight:.0f}, {one:.0f}")


def extraction_speed():
    """20 of 20,000 documents are a hundred times as long as the others' 100 words, and do not fit."""
    rng = random.Random(0)
    # The simulated model fills any string with its whole prompt, and a list of numbers needs no quote.
    schema = "amounts array<int>"

    def documents(count):
        texts = [
            ". ".join(workloads.words(rng, 10) for _ in range(10 if number % 1000 else 1000)) for number in range(count)
        ]
        return workloads.Workload("documents", texts, 16)

    with simulated_gpu(engine_args={"max_model_len": 4096}) as (spark, llm):

        def extract(workload, speed):
            df = run.frame(spark, workload, 8)
            reset(llm, speed)
            return run.timed(
                lambda: run.drain(llm.extract(df, "{prompt}", schema, output="answer"), len(workload.prompts))
            )

        for _ in range(2):
            extract(documents(2000), speed=20)
        seconds, limit = extract(documents(20_000), speed=1), control(llm.servers()[0])["gpu_seconds_if_full"]
        show(
            "extract: share of the GPU's limit",
            limit / seconds,
            at_least=0.9,
            note=f"{seconds:.1f} s, limit {limit:.1f} s",
        )

    text = " ".join(f"{workloads.words(rng, 1)}{rng.randrange(99)}" for _ in range(130_000))[: 10**6]
    quotes = [
        " ".join(text[at : at + 60].split()[1:-1]).upper() + "?" * (at % 2)
        for at in rng.sample(range(len(text) - 60), 100)
    ]
    seconds = run.timed(traced, quotes, {}, ["doc"], [text], [0])
    share = seconds / (len(text) / 4 * SECONDS_A_PROMPT_TOKEN)
    show(
        "100 quotes in 1 MB, half of them absent: share of the GPU's time",
        share,
        at_most=0.01,
        note=f"{seconds * 1000:.0f} ms",
    )


def evaluation():
    with session("local[2]") as spark:
        peaks = []
        for rows in (500_000, 5_000_000):
            df = spark.range(rows).selectExpr("string(id % 20) as truth", "string(if(id % 7 = 0, id, id % 20)) as said")
            assert (
                0.85 < evaluate(df.withColumn("other", F.lit("0")), "truth", ["said", "other"]).accuracy["said"] < 0.86
            )
            peaks.append(peak_bytes(psutil.Process()))
        show("evaluate: driver's memory at ten times the rows", peaks[1] / peaks[0], at_most=1.05)
