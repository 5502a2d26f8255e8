"""Session settings for our own queries, put back when the last call that needs them ends."""

from __future__ import annotations

import threading
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress

from pyspark.sql import SparkSession

_lock = threading.Lock()
_wanted: defaultdict[tuple[int, str], list[str]] = defaultdict(list)
_originals: dict[tuple[int, str], str | None] = {}
_BATCH_BYTES = 256 << 10
_SAMPLES = 50_000
_INITIAL_PARTITIONS = "spark.sql.adaptive.coalescePartitions.initialPartitionNum"


def for_planning(spark: SparkSession) -> dict[str, str]:
    settings = {
        "spark.sql.optimizer.canChangeCachedPlanOutputPartitioning": "true",
        # For the cache on Connect. Distinct texts do not compress, and a hundred batches must fit in memory.
        "spark.sql.inMemoryColumnarStorage.compressed": "false",
        "spark.sql.inMemoryColumnarStorage.batchSize": "8",
        # The default of 4,096 rows is 400 MB of documents.
        "spark.sql.parquet.columnarReaderBatchSize": "128",
        "spark.sql.orc.columnarReaderBatchSize": "128",
        # The default lists a checkpoint with one task for each of its folders.
        "spark.sql.sources.parallelPartitionDiscovery.parallelism": "8",
        # Parquet holds any date, but by default Spark 3.5 refuses to write the early ones.
        "spark.sql.parquet.datetimeRebaseModeInWrite": "CORRECTED",
        "spark.sql.parquet.int96RebaseModeInWrite": "CORRECTED",
    }
    # Up to 200 partitions, each task of a shuffle opens a file for each. Above, it writes one.
    with suppress(Exception):
        if spark.conf.get("spark.sql.shuffle.partitions") == "200" and not spark.conf.get(_INITIAL_PARTITIONS, None):
            settings[_INITIAL_PARTITIONS] = "201"
    return settings


def for_requests(request_bytes: float, tasks: int) -> dict[str, str]:
    rows_that_fit = int(_BATCH_BYTES / max(1, request_bytes))
    return {
        # No request leaves until its whole Arrow batch has reached Python.
        "spark.sql.execution.arrow.maxRecordsPerBatch": str(max(2, min(2000, rows_that_fit))),
        # The default of 100 leaves a few partitions a tenth apart in size, and the largest sets the time. Many
        # partitions even out by themselves, and their samples must fit on the driver.
        "spark.sql.execution.rangeExchange.sampleSizePerPartition": str(max(20, min(2000, _SAMPLES // tasks))),
    }


@contextmanager
def tuned(spark: SparkSession, settings: Mapping[str, str]) -> Iterator[None]:
    """Applies the settings for the length of the block.

    Where overlapping blocks want different numbers, the least holds, since it is safe for all.
    """
    with _lock:
        for name, value in settings.items():
            _want(spark, name, [*_wanted[id(spark), name], value])
    try:
        yield
    finally:
        with _lock:
            for name, value in settings.items():
                others = list(_wanted[id(spark), name])
                others.remove(value)
                _want(spark, name, others)


def _want(spark: SparkSession, name: str, values: list[str]) -> None:
    """Notes the values that the running blocks want for a setting, and gives the session the one that then holds."""
    key = id(spark), name
    before = _value_in_force(_wanted[key])
    after = _value_in_force(values)
    _wanted[key] = values
    if after is None:
        del _wanted[key]
        if key in _originals:
            original = _originals.pop(key)
            if original is None:
                spark.conf.unset(name)
            else:
                spark.conf.set(name, original)
    elif after != before:
        with suppress(Exception):  # a platform may refuse some
            original = _originals[key] if key in _originals else spark.conf.get(name, None)
            spark.conf.set(name, after)
            _originals[key] = original


def _value_in_force(values: list[str]) -> str | None:
    """Returns the least of the wanted values if all are numbers, and else the latest."""
    if not values:
        return None
    return min(values, key=int) if all(map(str.isdigit, values)) else values[-1]
