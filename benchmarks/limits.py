"""What must hold at the extremes: large rows, a long history, many tasks, rows that are always refused."""

import hashlib
import tempfile
import time
from pathlib import Path
from statistics import median

import psutil
import pyarrow.parquet
from pyspark.sql import functions as F

from benchmarks import contenders as run
from benchmarks.harness import session, show, simulated_gpu
from benchmarks.udf import peak_bytes
from spark_llm import Endpoint
from spark_llm.cli.config import Config
from spark_llm.cli.files.places import Place
from spark_llm.cli.files.reading import Input
from tests.support import documents, numbered, simulated, simulated_endpoint, total


def large_rows():
    """Rows of 100 KB, read from Parquet, on one executor with two cores and 1 GB."""
    with simulated_gpu("local-cluster[1,2,1024]", speed=100) as (spark, llm):
        for rows in (5000, 50_000):
            with tempfile.TemporaryDirectory() as folder:
                small_groups = {"parquet.block.size": 32 << 20, "parquet.page.size.row.check.min": 1}
                documents(spark, rows, 8).write.options(**small_groups).parquet(f"{folder}/in")
                for name, checkpoint in (("no checkpoint", None), ("checkpoint", f"{folder}/saved")):
                    df = spark.read.parquet(f"{folder}/in")
                    done = llm.generate(df, "{prompt}", max_tokens=1, cache=False, checkpoint=checkpoint)
                    right = done.where((F.col("answer") == F.col("id").cast("string")) & (F.length("prompt") > 99_000))
                    show(f"{rows:,} rows of 100 KB, {name}: rows missing or wrong", rows - right.count(), at_most=0)
        failed = spark.sparkContext._jsc.sc().statusStore().executorList(False).size() - 2
        show("rows of 100 KB: executors lost", failed, at_most=0)


def history():
    """Ten rows, five of them new, against a new checkpoint and against 2 million answers in 400 commits."""
    with simulated_gpu("local[2]", speed=4) as (spark, llm), tempfile.TemporaryDirectory() as folder:

        def nightly(path, night):
            df = numbered(spark, 5 * night + 10, 1).where(f"id >= {5 * night}")
            return run.timed(lambda: run.drain(llm.generate(df, "{prompt}", checkpoint=path, cache=False), 10))

        for night in range(3):
            for name in ("new", "old"):
                nightly(f"{folder}/{name}", night)
        file = next(Path(folder).glob("old/*/*/*-commit-*/*.parquet"))
        sample = pyarrow.parquet.read_table(file).take([0] * 5000)
        for commit in range(400):
            keys = pyarrow.array([hashlib.sha256(f"{commit} {n}".encode()).hexdigest() for n in range(5000)])
            (place := file.parents[1] / f"20200101T000000.000000-{commit:08x}-commit-5000").mkdir(parents=True)
            pyarrow.parquet.write_table(sample.set_column(0, "key", keys), place / "part-0.parquet")
        before = total(llm, "requests")
        new, old = (median(nightly(f"{folder}/{name}", night) for night in range(3, 6)) for name in ("new", "old"))
        assert total(llm, "requests") - before == 2 * 3 * 5
        show(
            "10 rows: 2 million stored answers / a new checkpoint",
            old / new,
            at_most=3,
            note=f"{old:.1f} s, {new:.1f} s",
        )


def large_file():
    """CSV files of 200 MB and 2 GB, from their first check to their last row in Spark."""
    peaks = []
    with session("local[2]") as spark, tempfile.TemporaryDirectory() as folder:
        for rows in (200_000, 2_000_000):
            with (path := Path(folder) / "in.csv").open("w") as file:
                file.write("id,text\n")
                file.writelines('%d,"%s"\n' % (number, f"{number:08} word, " * 66) for number in range(rows))  # noqa: UP031
            began = time.perf_counter()
            with Input(Place.of(str(path)), Config(), ["text"]).opened(spark) as df:
                assert df.where(F.length("text") == 990).count() == rows
            peaks.append(peak_bytes(psutil.Process()))
    note = f"{peaks[0] >> 20} MiB, then {peaks[1] >> 20} MiB in {time.perf_counter() - began:.0f} s"
    show("driver's peak memory, a CSV of 2 GB / 200 MB", peaks[1] / peaks[0], at_most=1.2, note=note)


def supervisor_memory():
    """Prompts of 500 KB that the server is slow to answer."""
    peaks = []
    with session() as spark:
        spark.conf.set("spark.sql.execution.arrow.maxRecordsPerBatch", 20)
        for tasks in (1, 8):
            with simulated(spark) as llm:
                df = documents(spark, 2000, tasks, kilobytes=500)
                run.drain(df.withColumn("answer", llm.udf("[sim:delay=2] {prompt}", max_tokens=1)()), 2000)
                peaks.append(peak_bytes(psutil.Process(llm.servers()[0].pid).parent()))
    note = f"{peaks[0] >> 20} MiB, then {peaks[1] >> 20} MiB"
    show("supervisor's peak memory, 8 tasks / 1", peaks[1] / peaks[0], at_most=1.25, note=note)


def refused_rows():
    """One row in a hundred gets HTTP 429 on its first five attempts."""
    with (
        session("local[2]") as spark,
        tempfile.TemporaryDirectory() as folder,
        simulated_endpoint(folder, speed=1) as url,
    ):
        llm, seconds = Endpoint(url), []
        for fault in ("warm-up", "none", "[sim:status=429][sim:times=5]"):
            prompt = F.concat(F.when(F.col("id") % 100 == 0, fault).otherwise(""), F.col("prompt"))
            df = numbered(spark, 8000, 1, f"{len(seconds)} [sim:tokens=30] ").withColumn("answer", llm.udf()(prompt))
            seconds.append(run.timed(run.drain, df, 8000))
    note = f"{seconds[2]:.1f} s, {seconds[1]:.1f} s"
    show("speed with 1% of rows refused / without", seconds[1] / seconds[2], at_least=0.85, note=note)
