"""Reads a session's settings, and which executors it has."""

from __future__ import annotations

import math
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING

from spark_llm.spark import spark_internals
from spark_llm.spark.settings import KEYS, ClusterSettings
from spark_llm.spark.spark_internals import is_connect

if TYPE_CHECKING:
    from pyspark.sql import SparkSession


@dataclass(frozen=True)
class Layout:
    """The executors that are up."""

    executors: int
    cores: int
    """Of the smallest executor."""
    slots: int
    """Of all executors together."""


def read_settings(spark: SparkSession) -> ClusterSettings:
    conf = {}
    for key in KEYS:
        # Some platforms refuse to show some settings.
        with suppress(Exception):
            if (value := spark.conf.get(key, None)) is not None:
                conf[key] = value
    if not is_connect(spark):
        conf.update((key, value) for key, value in spark.sparkContext.getConf().getAll() if key in KEYS)
    return ClusterSettings(conf, spark.version, is_connect(spark))


def read_layout(spark: SparkSession, cluster: ClusterSettings) -> Layout:
    """Counts the executors, their cores and their slots.

    Connect shows only the total of the cores; `executors` is then a guess until a job has counted them.
    """
    if is_connect(spark):
        from pyspark.sql import functions

        # A range has one partition for each core of the cluster.
        last = spark.range(1 << 16).select(functions.spark_partition_id().alias("part")).tail(1)[0].part
        total_cores = last + 1
        cores = min(cluster.executor_cores or total_cores, total_cores)
        executors = math.ceil(total_cores / cores)
        return Layout(executors, cores, executors * cluster.slots(cores))
    listed = spark_internals.executor_cores(spark)
    sizes = [cores for name, cores in listed.items() if cluster.manager == "local" or name != "driver"]
    if cluster.manager == "local":
        sizes = [max([*sizes, 0]) or cluster.executor_cores or 1]
    return Layout(len(sizes), min(sizes, default=0), sum(map(cluster.slots, sizes)))


def stage_size(spark: SparkSession | None, stage: int) -> int | None:
    if spark is None or is_connect(spark) or spark_internals.is_stopped(spark):
        return None
    info = spark.sparkContext.statusTracker().getStageInfo(stage)
    return int(info.numTasks) if info else None
