"""Folders on any file system that Spark can reach, from classic and Connect sessions.

Hadoop's API is quicker, but Connect lacks it, and Unity Catalog gives credentials only to Spark's reader and writer.
So those two can do everything here.
"""

from __future__ import annotations

import atexit
import os
import re
from contextlib import suppress
from urllib.parse import unquote

from pyspark.sql import SparkSession

from spark_llm.spark import spark_internals
from spark_llm.spark.spark_internals import delete, is_connect


def files_under(spark: SparkSession, path: str) -> list[str] | None:
    """Returns all files under a path, or None if it does not exist."""
    reader = spark.read.format("binaryFile").option("recursiveFileLookup", "true")
    try:
        # Given one path, Spark 4 looks in it for a stream's log, and prints a Java stack if the path is new.
        return list(reader.load([path, path]).inputFiles())
    except Exception as error:
        if "PATH_NOT_FOUND" in str(error):
            return None
        raise


def names_by_hadoop(spark: SparkSession, path: str) -> list[str] | None:
    """Returns what is directly in a folder, or None where Hadoop's API cannot be used."""
    if not is_connect(spark):
        with suppress(Exception):
            return spark_internals.names_in(spark, path)
    return None


class Listing:
    """The folders under a path. Hadoop's API lists only what is asked for, and Spark's reader all of them at once."""

    def __init__(self, spark: SparkSession, root: str) -> None:
        self.has_hadoop_access = not is_connect(spark)
        """It is known once the root has been listed."""
        self._spark = spark
        self._root = root
        self._files: list[str] | None = None

    def names_in(self, folder: str = "") -> list[str]:
        """Lists what is directly in a folder. Spark's reader finds only what holds a file that is not hidden."""
        if self.has_hadoop_access:
            names = names_by_hadoop(self._spark, f"{self._root}/{folder}")
            # Without credentials, a store may also say that there is nothing.
            if names or (names is not None and (folder or not self._all_files())):
                return names
            self.has_hadoop_access = False
        start = f"/{self._root.rpartition('/')[2]}/{folder}".rstrip("/") + "/"
        return sorted({file.rpartition(start)[2].split("/")[0] for file in self._all_files() if start in file})

    def _all_files(self) -> list[str]:
        if self._files is None:
            self._files = [unquote(file) for file in files_under(self._spark, self._root) or ()]
        return self._files


def exists(spark: SparkSession, path: str) -> bool:
    """Returns whether Spark's reader finds the path, and False where that cannot be told."""
    with suppress(Exception):
        return files_under(spark, path) is not None
    return False


def resolved(path: str) -> str:
    """Returns one spelling for each place: a local path without its links, or a URL without its last slash."""
    local = re.sub(r"^file:(//)?", "", path)
    return path.rstrip("/") if re.match(r"\w+:/", local) else os.path.realpath(local)


def is_shared(spark: SparkSession, path: str, tasks: int) -> bool:
    """Returns whether all nodes see one file system at this path.

    Each task writes a file in a new folder. On a disk of each node's own, Spark reports success all the same.
    """
    try:
        spark.range(tasks, numPartitions=tasks).write.parquet(path)
        return len(spark.read.schema("id long").option("ignoreMissingFiles", "true").parquet(path).collect()) == tasks
    finally:
        remove(spark, path)


def remove(spark: SparkSession, path: str) -> None:
    """Deletes a folder, as far as it can. Spark's writer cannot delete, so after it an empty folder stays."""
    with suppress(Exception):
        if not is_connect(spark) and delete(spark, path):
            return
    with suppress(Exception):
        if files_under(spark, path) is not None:
            # With partitions and no rows, not even an empty file is written.
            nothing = spark.range(0).selectExpr("id", "''").write.partitionBy("id")
            nothing.mode("overwrite").option("partitionOverwriteMode", "static").text(path)


def remove_at_exit(spark: SparkSession, path: str) -> None:
    with suppress(Exception):
        if not is_connect(spark) and delete(spark, path, at_exit=True):
            return
    atexit.register(remove, spark, path)
