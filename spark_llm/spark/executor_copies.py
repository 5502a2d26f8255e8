"""Copies of frames on the executors' disks."""

from __future__ import annotations

import re
import secrets
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from pyspark import StorageLevel
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from spark_llm.errors import first_line
from spark_llm.spark.spark_internals import is_connect, leave_to_server_at_exit, persist_rows


@contextmanager
def kept(
    frame: DataFrame,
    level: StorageLevel = StorageLevel.DISK_ONLY,
    instead: Callable[[DataFrame], AbstractContextManager[DataFrame]] = nullcontext,
) -> Iterator[DataFrame]:
    """Computes the frame once, and computes again only what a lost executor held.

    Where it can, this goes below `persist`. That cache is emptied when the input's files are written to, and Java's
    serializer holds a hundred of its batches at once, which for large rows is 400 MB in each task.
    `instead` is for platforms that refuse `persist`, as serverless Databricks does.
    """
    if is_connect(frame.sparkSession):
        # The cache goes by the plan, and must not hand this call an earlier call's copy of a changed table.
        copy: DataFrame | None
        name = _new_name()
        try:
            copy = frame.withColumn(name, F.lit(True)).persist(level)
        except Exception as error:
            if not _is_unsupported(error):
                raise
            copy = None
        if copy is None:
            with instead(frame) as other:
                yield other
            return
        try:
            yield _as_view(copy.drop(name), name)
        finally:
            frame.sparkSession.catalog.dropTempView(name)
            copy.unpersist()
        return
    rows, rdd = persist_rows(frame, level, keep_lineage=True)
    try:
        yield rows
    finally:
        rdd.unpersist(False)


def cached(frame: DataFrame) -> DataFrame:
    """Returns a copy that is made at its first use and freed with the DataFrame. It needs a classic session."""
    copy: DataFrame = persist_rows(frame, StorageLevel.DISK_ONLY, keep_lineage=True)[0]
    return copy


def detached(frame: DataFrame, level: StorageLevel) -> DataFrame:
    """Returns a copy without a lineage, which would lead to servers that have been stopped."""
    if not is_connect(frame.sparkSession):
        copy: DataFrame = persist_rows(frame, level, keep_lineage=False)[0]
        return copy
    if frame.sparkSession.version.startswith("3."):
        return _as_view(frame.persist(level), _new_name())
    copy = frame.localCheckpoint(storageLevel=level)
    leave_to_server_at_exit(copy)
    return copy


def detached_if_possible(frame: DataFrame, level: StorageLevel = StorageLevel.DISK_ONLY) -> DataFrame:
    try:
        return detached(frame, level)
    except Exception as error:
        if not _is_unsupported(error):
            raise
        return frame


def _is_unsupported(error: Exception) -> bool:
    return bool(re.search(r"not.supported|unsupported", first_line(error), re.I))


def _as_view(frame: DataFrame, name: str) -> DataFrame:
    """Returns the frame as a temporary view.

    Connect sends a frame's whole plan each time, and protobuf refuses one that is a hundred levels deep.
    """
    frame.createTempView(name)
    return frame.sparkSession.table(name)


def _new_name() -> str:
    return f"spark_llm_{secrets.token_hex(8)}"
