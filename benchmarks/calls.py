"""What a call costs beside its requests: Spark jobs, commits between slow answers, and a long history."""

import json
import shutil
import tempfile
from pathlib import Path
from statistics import median

from benchmarks import contenders as run
from benchmarks.harness import session, show, simulated_gpu
from spark_llm.checkpoint.folder import new_name
from tests.support import numbered, simulated


def spark_jobs():
    """The median of three calls, after one that warms Spark up."""
    with tempfile.TemporaryDirectory() as folder, session("local[2]") as spark:
        texts = {f"{number} {('apple', 'bread')[number % 2]}": "ab"[number % 2] for number in range(1500)}
        (labels := Path(folder, "labels.json")).write_text(json.dumps(texts))
        llm = simulated(spark, sim={"labels": labels}).start()
        few, many = numbered(spark, 20, 2), spark.createDataFrame([(text,) for text in texts], "prompt string")
        groups = numbered(spark, 200, 2).selectExpr("prompt", "id % 2 as half")
        summary = {"instruction": "Sum up. [sim:tokens=9]", "by": "half", "chunk_tokens": 100}
        calls = {
            "generate": (6, lambda path: llm.generate(few, "{prompt}", cache=False)),
            "generate with a checkpoint": (10, lambda path: llm.generate(few, "{prompt}", checkpoint=path)),
            "a resume with nothing to do": (6, lambda path: llm.generate(few, "{prompt}", checkpoint=path)),
            "a cascade": (30, lambda path: llm.classify(many, "{prompt}", ["a", "b"], agreement=0.9, checkpoint=path)),
            "a cascade that learns nothing": (
                None,
                lambda path: llm.classify(many, "Any {prompt}", ["a", "b"], agreement=0.9, checkpoint=path),
            ),
            "summarize": (30, lambda path: llm.summarize(groups, "{prompt}", checkpoint=path, **summary)),
        }
        scheduler = spark.sparkContext._jsc.sc().dagScheduler()
        for name, (most, call) in calls.items():
            seconds, jobs = [], []
            for turn in range(4):
                before = scheduler.numTotalJobs()
                seconds.append(run.timed(call, f"{folder}/{turn}"))
                jobs.append(scheduler.numTotalJobs() - before)
            show(f"Spark jobs: {name}", max(jobs), at_most=most, note=f"{median(seconds[1:]):.2f} s")
        llm.stop()


def slow_answers():
    """256 answers of 5 s each on a server of 32 sequences, with an interval of 6 s."""
    with (
        simulated_gpu("local[2]", engine_args={"max_num_seqs": 32}) as (spark, llm),
        tempfile.TemporaryDirectory() as folder,
    ):
        llm.generate(numbered(spark, 20, 2), "{prompt}", checkpoint=f"{folder}/warm-up")
        df, saving = (
            numbered(spark, 256, 2, "[sim:tokens=450] "),
            {"checkpoint": folder + "/a", "checkpoint_interval": 6},
        )
        plain, saved = (run.timed(llm.generate, df, "{prompt}", cache=False, **one) for one in ({}, saving))
    show(
        "slow answers: time with a checkpoint / without",
        saved / plain,
        at_most=1.2,
        note=f"{saved:.0f} s, {plain:.0f} s",
    )


def many_calls():
    """Ten new rows, beside the commits of 1,000 earlier calls and in a new folder. One call has merged them first."""
    with simulated_gpu("local[2]", speed=4) as (spark, llm), tempfile.TemporaryDirectory() as folder:

        def nightly(name, night):
            df = numbered(spark, 10, 1, f"night {night}, row ")
            return run.timed(llm.generate, df, "{prompt}", checkpoint=f"{folder}/{name}")

        nightly("old", 0)
        (commit,) = Path(folder).glob("old/*/*/*-commit-*")
        for _ in range(999):
            shutil.copytree(commit, commit.with_name(f"{new_name()}-commit-10"))
        merging = nightly("old", 1)
        pairs = [(nightly("old", night), nightly(f"new-{night}", night)) for night in range(2, 9)]
    old, new = map(median, zip(*pairs, strict=True))
    note = f"{old:.1f} s, {new:.1f} s; the call that merged all 1,000 at once took {merging:.1f} s"
    show("10 rows: beside 1,000 earlier calls / in a new folder", old / new, at_most=1.5, note=note)
