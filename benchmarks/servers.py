"""The speed of several servers: in groups, sharing their work, and after one has failed for good."""

import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import psutil

from benchmarks import contenders as run
from benchmarks.harness import RUNS, show
from spark_llm.spark.settings import ClusterSettings
from tests.support import control, numbered, pretend_gpus, simulated, spark_session

# Few, slow sequences, so that the simulated GPUs are the limit and not this machine's cores.
SETTINGS = {"engine_args": {"max_num_seqs": 32}}
PROMPT = "[sim:tokens=100] "


def _seconds(spark, llm, rows, partitions):
    df = numbered(spark, rows, partitions, PROMPT)
    for _ in range(2):  # new JVMs compile a plan's code, and more of them take longer to on the same cores
        run.drain(llm.generate(numbered(spark, 400, partitions), "{prompt}", cache=False), 400)
    run.drain(numbered(spark, 4 * partitions, partitions).withColumn("answer", llm.udf()("prompt")), 4 * partitions)
    return {
        "udf": run.timed(run.drain, df.withColumn("answer", llm.udf(cache=False)("prompt")), rows),
        "generate": run.timed(lambda: run.drain(llm.generate(df, "{prompt}", cache=False), rows)),
    }


def groups():
    """Each group gets the same work, so equal times mean twice the speed."""
    seconds = {}
    for count in (1, 2):
        with (
            spark_session(f"local-cluster[{2 * count},1,1024]") as spark,
            simulated(spark, sim={"speed": 1}, executors_per_server=2, **SETTINGS) as llm,
        ):
            seconds[count] = _seconds(spark, llm, 768 * count, 2 * count)
    for verb, one in seconds[1].items():
        note = f"{one:.1f} s, {seconds[2][verb]:.1f} s"
        show(f"{verb}: speed of two groups / twice that of one", one / seconds[2][verb], at_least=0.9, note=note)


def _sharing(spark, llm, df, verb="udf", speeds=(1, 1, 1, 1)):
    """Returns the median seconds of the whole action, and the share of the requests that left their executor."""
    rows, figures = df.count(), []

    def action():
        if verb == "udf":
            return run.drain(df.withColumn("answer", llm.udf(cache=False)("prompt")), rows)
        return run.drain(llm.generate(df, "{prompt}", cache=False), rows)

    for _ in range(RUNS):
        for server, speed in zip(llm.servers(), speeds, strict=False):
            control(server, "POST", speed=speed)
        before = llm.stats().forwarded
        figures.append((run.timed(action), (llm.stats().forwarded - before) / rows))
    return np.median(figures, axis=0)


def _warm_up(spark, llm, partitions):
    for _ in range(2):
        run.drain(llm.generate(numbered(spark, 400, partitions), "{prompt}", cache=False), 400)
        run.drain(numbered(spark, 40, partitions).withColumn("answer", llm.udf()("prompt")), 40)


def sharing():
    """Speeds with uneven work or cards, over that for evenly spread rows and equal cards."""
    rows = 1280

    def compare(name, even, uneven, at_least):
        note = f"{even[0]:.1f} s, {uneven[0]:.1f} s; {uneven[1]:.0%} forwarded"
        show(name, even[0] / uneven[0], at_least=at_least, note=note)

    with tempfile.TemporaryDirectory() as folder, spark_session("local-cluster[2,2,1024]") as spark:
        even = numbered(spark, rows, 4, PROMPT)
        with (
            mock.patch.object(ClusterSettings, "encrypts_traffic", True),  # which keeps rows on their executor
            simulated(spark, sim={"speed": 1}, **SETTINGS) as llm,
        ):
            _warm_up(spark, llm, 4)
            unshared = _sharing(spark, llm, even)
        with simulated(spark, sim={"speed": 1}, **SETTINGS) as llm:
            _warm_up(spark, llm, 4)
            udf, generate = _sharing(spark, llm, even), _sharing(spark, llm, even, "generate")
            compare("even rows: speed with sharing / without", unshared, udf, 0.98)
            show("even rows: share of requests that left their executor", udf[1], at_most=0.05)
            even.coalesce(1).write.parquet(f"{folder}/one")
            compare("udf on one Parquet file", udf, _sharing(spark, llm, spark.read.parquet(f"{folder}/one")), 0.9)
            length = f"if(id < {rows // 4}, 340, 20)"  # as many tokens in all
            skewed = even.selectExpr("id", f"concat('[sim:tokens=', {length}, '] ', id) as prompt")
            compare("udf with the long answers in one of four partitions", udf, _sharing(spark, llm, skewed), 0.85)
            compare("udf on cards at 0.5 and 1.5", udf, _sharing(spark, llm, even, speeds=(0.5, 1.5)), 0.9)
            compare("generate on those cards", generate, _sharing(spark, llm, even, "generate", (0.5, 1.5)), 0.85)
    with spark_session("local-cluster[4,1,1024]") as spark, simulated(spark, sim={"speed": 1}, **SETTINGS) as llm:
        _warm_up(spark, llm, 4)
        spread, in_one = (_sharing(spark, llm, numbered(spark, 2 * rows, count, PROMPT)) for count in (4, 1))
        compare("udf on one partition and four servers", spread, in_one, 0.8)


def bad_card():
    seconds = {}
    for count in (3, 4):
        with (
            tempfile.TemporaryDirectory() as folder,
            spark_session(f"local-cluster[{count},1,1024]", pretend_gpus(folder, each=1)) as spark,
            simulated(spark, sim={"speed": 1, "fail_with": f"{folder}/gpu-{{gpus}}"}, **SETTINGS) as llm,
        ):
            for bad in llm.servers()[3:]:
                Path(folder, f"gpu-{bad.gpus[0]}").write_text("RuntimeError: uncorrectable ECC error")
                psutil.Process(bad.pid).kill()
            seconds[count] = _seconds(spark, llm, 2304, count)
            show(f"{count} cards: servers lost", len(llm.stats().lost_servers), at_least=count - 3, at_most=count - 3)
    for verb, three in seconds[3].items():
        note = f"{three:.1f} s, {seconds[4][verb]:.1f} s"
        show(
            f"{verb}: speed with one of four cards failed / of three", three / seconds[4][verb], at_least=0.9, note=note
        )
