"""Embedding, scoring, image and base models, and failed starts, on real vLLM."""

import io
import json
import re
import shutil
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import requests
from huggingface_hub import snapshot_download
from openai.types import CreateEmbeddingResponse
from PIL import Image
from pyspark.sql import functions as F

from spark_llm import InferenceError, ServerManager, ServerStartError
from spark_llm.compat import VLLMServerManager
from spark_llm.errors import unwrapping
from tests.support import CHAT_MODEL, EMBEDDING_MODEL, ROOT, answers, prompts, spark_session


@pytest.fixture(scope="module")
def spark():
    with spark_session("local[4]") as session:
        yield session


@pytest.fixture(scope="module")
def started(spark):
    """Two servers that start at once on one host. Each test stops its own."""
    adapter = VLLMServerManager(model_name="gpt2", model_path="distilbert/distilgpt2")
    starts = {
        "embedder": ServerManager(spark, EMBEDDING_MODEL).start,
        "adapter": lambda: (adapter, adapter.start_servers(tensor_parallel_size=1, task="generate", wait_retries=100)),
    }
    with ThreadPoolExecutor(len(starts)) as pool:
        futures = {name: pool.submit(start) for name, start in starts.items()}
    yield lambda name: futures[name].result()
    ServerManager.stop_all(spark)


def test_embeddings(spark, started, tmp_path):
    reference = json.loads((ROOT / "tests/fixtures/embeddings.json").read_text())["vectors"]
    with started("embedder") as embedder:
        df = prompts(spark, [*reference, "word " * 999, None])
        *vectors, long, null = answers(df, embedder.embed_udf(details=True)("prompt"))
        for found, wanted in zip(vectors, reference.values(), strict=True):
            assert np.dot(found.value, wanted) / np.linalg.norm(found.value) / np.linalg.norm(wanted) > 0.999
        assert (long.error.kind, null) == ("too_long", None)
        done = embedder.embed(df, "{prompt}", checkpoint=tmp_path, cache=False)
        whole = answers(done, done["embedding"])
        assert np.allclose(whole[:-2], [found.value for found in vectors], atol=1e-5)
        line = {"custom_id": "a", "url": "/v1/embeddings", "body": {"input": next(iter(reference))}}
        reply = embedder.batch(spark.createDataFrame([(json.dumps(line),)], "value string")).first().response.body
        assert np.allclose(CreateEmbeddingResponse.model_validate_json(reply).data[0].embedding, whole[0], atol=1e-5)
        document = prompts(spark, ["Antidisestablishmentarianism, \u6f22\u5b57 and 3.14159! " * 150 + "x" * 3000])
        chunks = embedder.chunk(document, "prompt", overlap=20)
        assert embedder.embed(chunks, "{chunk.text}", on_error="raise").where("size(embedding) = 384").count() > 5
        assert embedder.estimate(df, "{prompt}").too_long_rows == 1
        assert len(answers(df, embedder.embed_udf(truncate=True)("prompt"))[-2]) == 384
        with pytest.raises(InferenceError, match="dimensions"), unwrapping():
            answers(df, embedder.embed_udf(dimensions=8)("prompt"))


@pytest.mark.slow
def test_scores(spark):
    with ServerManager(spark, "cross-encoder/ms-marco-MiniLM-L6-v2") as scorer:
        df = prompts(spark, ["Paris is the capital of France.", "Bread needs yeast.", "word " * 999])
        relevant, other, long = answers(df, scorer.score_udf()(F.lit("What is France's capital?"), "prompt"))
        assert (relevant > other, long) == (True, None)


@pytest.mark.slow
def test_images_from_binary_files(spark, tmp_path):
    for colour in ("blue", "red"):
        data = io.BytesIO()
        Image.new("RGB", (64, 64), colour).save(data, "PNG")
        (tmp_path / f"{colour}.png").write_bytes(data.getvalue())
    (tmp_path / "torn.png").write_bytes(data.getvalue()[:45])
    df = spark.read.format("binaryFile").load(str(tmp_path)).withColumnRenamed("path", "id").coalesce(1)
    question = "Question: What color is the image?\nGive a very brief answer."
    engine_args = {
        "max_model_len": 1024,
        "mm_processor_kwargs": {"do_image_splitting": False},
        "limit_mm_per_prompt": {"image": 2},
    }
    with ServerManager(spark, "HuggingFaceTB/SmolVLM-256M-Instruct", engine_args=engine_args) as llm:
        blue, red, torn = answers(df, llm.udf(question, images="content", max_tokens=8, details=True)())
        assert ("blue" in blue.value.lower(), "red" in red.value.lower(), torn.value) == (True, True, None)
        assert torn.error.kind == "bad_input"
        one = df.where(F.col("id").endswith("red.png"))
        (twice,) = answers(one, llm.udf(question, images=["content", "content"], max_tokens=1, details=True)())
        assert twice.prompt_tokens > red.prompt_tokens + 60
        blue, red, _ = answers(df, llm.udf(question, images="content", choices=["Blue", "Red"], details=True)())
        assert min(blue.probabilities["Blue"], red.probabilities["Red"]) > 0.8


def test_a_notebook_for_nvidias_example_runs_with_its_import_changed(spark, started):
    """On a base model, which `udf` must also serve without being told."""
    manager, servers = started("adapter")
    ((host, (pid, (port,))),) = servers.items()
    try:
        urls = manager.host_to_http_url
        assert urls == {host: f"http://127.0.0.1:{port}"}

        def complete(prompt):
            body = {"model": "gpt2", "prompt": [prompt], "max_tokens": 3, "temperature": 0}
            return requests.post(f"{urls[socket.gethostname()]}/v1/completions", json=body).json()["choices"][0]["text"]

        assert "four" in spark.sparkContext.parallelize(["one, two, three,"], 1).map(complete).first()
        assert "four" in answers(prompts(spark, ["one, two, three,"]), manager._manager.udf(max_tokens=3)("prompt"))[0]
    finally:
        assert manager.stop_servers() == [True]
    assert not psutil.pid_exists(pid)


def test_the_checks_read_the_real_engine_and_model(spark, tmp_path):
    assert ServerManager(spark, CHAT_MODEL).check().ok
    report = ServerManager(spark, tmp_path / "absent", engine_args={"max_model_length": 9, "task": "generate"}).check()
    assert sorted(found.check for found in report.errors) == ["engine_args", "engine_args", "model"]
    assert "Did you mean 'max_model_len'" in str(report)
    assert "no folder or repository" in str(ServerManager(spark, CHAT_MODEL + "t").check())
    assert "has no vLLM" in str(ServerManager(spark, CHAT_MODEL, python=sys.executable).check())


@pytest.mark.slow
def test_real_failures_are_diagnosed(spark, tmp_path):
    def variant(name, **changes):
        folder = shutil.copytree(snapshot_download(CHAT_MODEL, allow_patterns="*.json"), tmp_path / name)
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps({**config, **changes}))
        return folder

    custom = variant("custom", model_type="mine", auto_map={"AutoConfig": "mine.Config"})
    cases = {
        r"kv_too_small.*at most \d+": (CHAT_MODEL, {"kv_cache_memory_bytes": 32 << 20}),
        r"bad_argument.*--dtype": (CHAT_MODEL, {"dtype": "int3"}),
        r"max_len_above_derived.*at most 8192": (CHAT_MODEL, {"max_model_len": 99_999}),
        r"bad_local_path": (tmp_path / "absent", {}),
        r"unsupported_architecture": (variant("new", model_type="next", architectures=["NextForCausalLM"]), {}),
        r"trust_remote_code": (custom, {}),
    }

    def failure(case):
        with pytest.raises(ServerStartError) as caught:
            ServerManager(spark, case[0], engine_args=case[1], skip_checks=["model", "architecture"]).start()
        return str(caught.value)

    with ThreadPoolExecutor(2) as pool:
        for pattern, message in zip(cases, pool.map(failure, cases.values()), strict=True):
            assert re.search(pattern, " ".join(message.splitlines()[:3])), message


def tiny_adapter(folder, rank, seed):
    """A LoRA adapter of random weights for SmolLM2-135M's last layer, in the files that PEFT writes."""
    rng, layer = np.random.default_rng(seed), "base_model.model.model.layers.29.self_attn.o_proj"
    shapes = {f"{layer}.lora_A.weight": (rank, 576), f"{layer}.lora_B.weight": (576, rank)}
    size = 4 * 576 * rank
    header = {
        name: {"dtype": "F32", "shape": shape, "data_offsets": [at * size, (at + 1) * size]}
        for at, (name, shape) in enumerate(shapes.items())
    }
    listed = json.dumps(header).encode()
    weights = rng.standard_normal(2 * 576 * rank).astype("<f4").tobytes()
    folder.mkdir()
    (folder / "adapter_model.safetensors").write_bytes(len(listed).to_bytes(8, "little") + listed + weights)
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": ["o_proj"], "bias": "none"}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


def test_two_adapters_need_only_their_names_and_folders(spark, tmp_path):
    adapters = {"small": tiny_adapter(tmp_path / "small", 4, 0), "large": tiny_adapter(tmp_path / "large", 24, 1)}
    names = ["small", "large", None, "large", "small", "unknown"]
    rows = [(at, "What is the capital of France?", name) for at, name in enumerate(names)]
    df = spark.createDataFrame(rows, "id long, prompt string, lora string")
    with ServerManager(spark, CHAT_MODEL, adapters=adapters, engine_args={"max_model_len": 256}) as llm:
        done = llm.generate(df, "{prompt}", adapter=F.col("lora"), max_tokens=12)
    small, large, base, *others = answers(done, done["answer"])
    assert ("Paris" in base, len({small, large, base, None})) == (True, 4)
    assert others == [large, small, None]
