"""Folders on any file system that Spark can reach, from classic and Connect sessions."""

from __future__ import annotations

import atexit
import os
import re
from contextlib import suppress
from urllib.parse import unquote

from pyspark.sql import SparkSession

from spark_llm.cluster import spark_internals
from spark_llm.cluster.spark_internals import delete, is_connect


def files_under(spark: SparkSession, path: str) -> list[str] | None:
    """None if the path does not exist."""
    reader = spark.read.format("binaryFile").option("recursiveFileLookup", "true")
    try:
        # Given one path, Spark 4 looks in it for a stream's log, and prints a Java stack if the path is new.
        return list(reader.load([path, path]).inputFiles())
    except Exception as error:
        if "PATH_NOT_FOUND" in str(error):
            return None
        raise


class Listing:
    """The folders under a path. Connect lists all of them at once, and a classic session only what is asked for."""

    def __init__(self, spark: SparkSession, root: str) -> None:
        self._spark = spark
        self._root = root
        self._files: list[str] | None = None

    def names_in(self, folder: str = "") -> list[str]:
        """On Connect, only what holds a file that is not hidden."""
        if not is_connect(self._spark):
            return spark_internals.names_in(self._spark, f"{self._root}/{folder}")
        if self._files is None:
            self._files = [unquote(file) for file in files_under(self._spark, self._root) or ()]
        start = f"{self._root.rpartition('/')[2]}/{folder}".rstrip("/") + "/"
        return sorted({file.rpartition(start)[2].split("/")[0] for file in self._files if start in file})


def exists(spark: SparkSession, path: str) -> bool:
    """False also where that cannot be told."""
    with suppress(Exception):
        return files_under(spark, path) is not None if is_connect(spark) else spark_internals.exists(spark, path)
    return False


def resolved(path: str) -> str:
    """One spelling for each place: a local path without its links, or a URL without its last slash."""
    local = re.sub(r"^file:(//)?", "", path)
    return path.rstrip("/") if re.match(r"\w+:/", local) else os.path.realpath(local)


def is_shared(spark: SparkSession, path: str, tasks: int) -> bool:
    """Each task writes a file in a new folder. On a disk of each node's own, Spark reports success all the same."""
    try:
        spark.range(tasks, numPartitions=tasks).write.parquet(path)
        return len(spark.read.schema("id long").option("ignoreMissingFiles", "true").parquet(path).collect()) == tasks
    finally:
        remove(spark, path)


def remove(spark: SparkSession, path: str) -> None:
    """As far as it can. Connect cannot delete, so there an empty folder stays."""
    with suppress(Exception):
        if is_connect(spark):
            # With partitions and no rows, not even an empty file is written.
            spark.range(0).selectExpr("id", "''").write.mode("overwrite").partitionBy("id").text(path)
        else:
            delete(spark, path)


def remove_at_exit(spark: SparkSession, path: str) -> None:
    if is_connect(spark):
        atexit.register(remove, spark, path)
    else:
        delete(spark, path, at_exit=True)
