"""The job behind scripts/first-run: spark-submit first_run.py MODEL [SHARED_FOLDER]"""

import platform
import secrets
import subprocess
import sys
import tempfile
import time
import warnings
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from functools import partial

import psutil
from pyspark import TaskContext
from pyspark.sql import SparkSession
from pyspark.sql import functions as F

import spark_llm
from spark_llm.serving.executor import tasks
from spark_llm.spark import file_system, jobs

ROUNDS = 6
"""How many times over the main job fills the servers."""


def questions(spark, rows, about):
    """One partition, as a small file gives, so that the servers must share the work."""
    return spark.range(rows, numPartitions=1).selectExpr("id", f"concat('Tell me about {about} ', id, '.') as prompt")


def since(before, llm):
    now = llm.stats()
    names = ("rows", "reused_rows", "prompt_tokens", "completion_tokens", "retries", "restarts", "forwarded")
    return replace(now, **{name: getattr(now, name) - getattr(before, name) for name in names})


def survey(spark, llm):
    """Returns what each executor says of its software and its cards."""
    fleet = llm._backend.fleet
    ask = partial(tasks.survey, fleet.lease)
    return jobs.on_each_executor(spark, fleet.cluster, fleet.control.layout(), ask, "describe the executors")


def main_job(spark, llm, rows, options):
    counts = llm._backend.monitor(fresh=True).counts
    before, counts_before, began = llm.stats(), Counter(counts.total), time.monotonic()
    df = questions(spark, rows, "the year").withColumn("answer", llm.udf(**options)("prompt"))
    answered = df.agg(F.count("answer")).first()[0]
    seconds, done = time.monotonic() - began, since(before, llm)
    spent = Counter(counts.total) - counts_before
    return answered == rows, [
        f"{answered:,} of {rows:,} rows in one partition were answered in {seconds:.0f} s.",
        f"That is {rows / seconds:,.1f} rows and {done.completion_tokens / seconds:,.0f} output tokens a second.",
        f"The servers were full {spent['full_ms'] / max(1, spent['up_ms']):.0%} of the time, "
        f"with {spent['cache_ms'] / max(1, spent['working_ms']):.0%} of their KV cache in use.",
        f"{done.forwarded:,} requests went to another executor's server.",
    ]


def kill_a_server(pids, model, seconds, batches):
    """Passes the rows on, and has one of these servers, on this host, killed so many seconds later."""
    for pid in pids if TaskContext.get().attemptNumber() == 0 else ():
        with suppress(psutil.Error):
            if model in psutil.Process(pid).cmdline():
                # A process of its own, since this worker may end before the rows are answered.
                subprocess.Popen(["sh", "-c", f"sleep {seconds:.1f}; kill -9 {pid}"], start_new_session=True)
                break
    yield from batches


def crash(spark, llm, rows, options, model, seconds):
    """`seconds` has the time of each earlier step. This job is as large as the main one."""
    before, pids = llm.stats(), [server.pid for server in llm.servers() if server.pid]
    df = questions(spark, rows, "the number")
    df = df.mapInPandas(partial(kill_a_server, pids, model, seconds[0] / 4), df.schema)
    answered = df.select(F.count(llm.udf(**options)("prompt"))).first()[0]
    done = since(before, llm)
    return answered == rows and done.restarts > 0 and done.retries > 0, [
        f"{answered:,} of {rows:,} rows were answered.",
        f"Restarts: {done.restarts}. Requests sent again: {done.retries:,}.",
    ]


def resume(spark, llm, rows, options, folder):
    options = {**options, "checkpoint": f"{folder}/spark-llm-first-run-{secrets.token_hex(4)}"}
    try:
        first = llm.generate(questions(spark, rows // 2, "house"), "{prompt}", **options).collect()
        before = llm.stats()
        second = llm.generate(questions(spark, rows, "house"), "{prompt}", **options).collect()
    finally:
        file_system.remove(spark, options["checkpoint"])
    reused, answered = since(before, llm).reused_rows, sum(row.answer is not None for row in second)
    return (answered, reused) == (rows, len(first)) and set(first) <= set(second), [
        f"{answered:,} of {rows:,} rows were answered. Of {len(first):,} stored answers, {reused:,} were reused."
    ]


def main(model, folder=None):
    warnings.simplefilter("ignore", FutureWarning)
    spark = SparkSession.builder.appName("spark-llm-first-run").getOrCreate()
    if folder is None:
        is_local = spark.sparkContext.master.startswith("local")
        folder = tempfile.gettempdir() if is_local else spark.conf.get("spark.sql.warehouse.dir")
    began = time.monotonic()
    with spark_llm.ServerManager(spark, model) as llm:
        seconds_to_start, found = time.monotonic() - began, survey(spark, llm)
        capacity = llm._backend.deployment(spark).capacity
        gpus = Counter(gpu.name or "unnamed" for one in found for gpu in one.facts.gpus)
        full = capacity.servers * capacity.sequences
        options = {"max_tokens": 128 if gpus else 8, "cache": False}
        versions = {"Spark": spark.version, **found[0].versions, "Python": platform.python_version()}
        report = [
            f"Model:    {model}",
            f"Versions: {', '.join(f'{name} {version}' for name, version in versions.items() if version)}",
            f"Cards:    {', '.join(f'{count} x {name}' for name, count in gpus.items()) or 'none'}",
            f"Servers:  {capacity.servers}, of {capacity.sequences} sequences, started in {seconds_to_start:.0f} s",
        ]
        seconds = []
        steps = {
            "The main job": partial(main_job, spark, llm, ROUNDS * full, options),
            "A killed server": partial(crash, spark, llm, ROUNDS * full, options, model, seconds),
            "A resume from a checkpoint": partial(resume, spark, llm, full, options, folder),
        }
        failures = 0
        for name, step in steps.items():
            began = time.monotonic()
            try:
                has_passed, lines = step()
            except Exception as error:  # the later steps still have something to say
                has_passed, lines = False, str(error).strip().splitlines()[:8]
            seconds.append(time.monotonic() - began)
            failures += not has_passed
            report += [f"{name}: {'passed' if has_passed else 'FAILED'}", *(f"  {line}" for line in lines)]
    spark.stop()
    print("\n".join(["", *report]))
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
