"""The speed of several servers: in groups, and after one has failed for good."""

import tempfile
from pathlib import Path

import psutil

from benchmarks import contenders as run
from benchmarks.harness import show
from tests.support import numbered, pretend_gpus, simulated, spark_session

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
