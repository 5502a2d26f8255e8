"""`extract`, `evaluate` and `n`: what each costs."""

import random
import time
from unittest.mock import patch

import psutil
from pyspark.sql import functions as F

from benchmarks import contenders as run
from benchmarks import workloads
from benchmarks.harness import reset, session, show, simulated_gpu
from benchmarks.udf import peak_bytes
from spark_llm import ServerManager, evaluate
from spark_llm.operators.extract.stages import Extraction
from spark_llm.operators.extract.support.quotes import Searchable
from spark_llm.serving.vllm.server_probe import read_metrics
from spark_llm.testing.gpu import SECONDS_A_PROMPT_TOKEN
from tests.support import QUALITY_MODEL, control, prompts


def samples():
    with session("local[2]") as spark, ServerManager(spark, QUALITY_MODEL, engine_args={"block_size": 32}) as llm:
        one, eight = (_tokens_computed(spark, llm, n) for n in (1, 8))
    show("prompt tokens computed for n=8 / for n=1", eight / one, at_most=1.5, note=f"{eight:.0f}, {one:.0f}")


def _tokens_computed(spark, llm, n):
    with run.client_of(llm.servers()[0]) as client:
        before = read_metrics(client)
        df = prompts(spark, workloads.documents(3, 400, n).prompts)
        llm.generate(df, "{prompt}", n=n, temperature=1, max_tokens=2)
        after = read_metrics(client)
    asked, found = (after[name] - before[name] for name in ("prefix_cache_queries", "prefix_cache_hits"))
    return asked - found


def extraction_speed():
    """20 of 20,000 documents are a hundred times as long as the others' 100 words, and do not fit."""
    rng, schema, checking_seconds = random.Random(0), "title string, count int, amounts array<int>", []

    def document(sentences):
        return "Number 7. " + ". ".join(workloads.words(rng, 10) for _ in range(sentences))

    def documents(count):
        return workloads.Workload("documents", [document(10 if number % 1000 else 1000) for number in range(count)], 16)

    def timed(step):
        def with_a_clock(*arguments):
            began = time.monotonic()
            result = step(*arguments)
            checking_seconds.append(time.monotonic() - began)
            return result

        return with_a_clock

    with (
        simulated_gpu(engine_args={"max_model_len": 4096}) as (spark, llm),
        patch.object(Extraction, "_checked", timed(Extraction._checked)),
    ):

        def extract(workload, speed):
            df = run.frame(spark, workload, 8)
            reset(llm, speed)
            checking_seconds.clear()
            return run.timed(
                lambda: run.drain(llm.extract(df, "{prompt}", schema, output="answer"), len(workload.prompts))
            )

        for _ in range(2):
            extract(documents(2000), speed=20)
        seconds, limit = extract(documents(20_000), speed=1), control(llm.servers()[0])["gpu_seconds_if_full"]
    show(
        "extract: share of the GPU's limit", limit / seconds, at_least=0.9, note=f"{seconds:.1f} s, limit {limit:.1f} s"
    )
    each = " ".join(f"{one:.1f}" for one in checking_seconds)
    show(
        "extract: share of the time spent checking and merging",
        sum(checking_seconds) / seconds,
        at_most=0.05,
        note=each,
    )
    text = " ".join(f"{workloads.words(rng, 1)}{rng.randrange(99)}" for _ in range(130_000))[: 10**6]
    quotes = [
        " ".join(text[at : at + 60].split()[1:-1]).upper() + "?" * (at % 2)
        for at in rng.sample(range(len(text) - 60), 100)
    ]
    seconds = run.timed(lambda: list(map(Searchable(text).find_all, quotes)))
    share = seconds / (len(text) / 4 * SECONDS_A_PROMPT_TOKEN)
    note = f"{seconds * 1000:.0f} ms"
    show("100 quotes in 1 MB, half of them absent: share of the GPU's time", share, at_most=0.01, note=note)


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
