"""What Spark's configuration says about the cluster."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass

DATABRICKS = "spark.databricks.clusterUsageTags."
RAPIDS = "spark.rapids.memory.gpu."
MERGES_EXECUTORS = "spark.yarn.heterogeneousExecutors.enabled"
_ENCRYPTION = ("spark.network.crypto.enabled", "spark.authenticate.enableSaslEncryption", "spark.ssl.rpc.enabled")
KEYS = (
    *(
        f"spark.{name}"
        for name in ("master", "app.id", "plugins", "cores.max", "dynamicAllocation.enabled", "speculation")
    ),
    *(f"spark.executor.{name}" for name in ("instances", "cores", "memory", "pyspark.memory")),
    *(f"spark.executor.{name}" for name in ("memoryOverhead", "memoryOverheadFactor", "resource.gpu.amount")),
    *(f"spark.{name}" for name in ("task.cpus", "task.resource.gpu.amount", "python.worker.reuse")),
    *(f"spark.{name}" for name in ("driver.host", "driver.bindAddress", "llm.driver.port", "submit.deployMode")),
    *(f"{RAPIDS}{name}" for name in ("pool", "allocFraction", "maxAllocFraction", "pooling.enabled")),
    *(f"{DATABRICKS}{name}" for name in ("clusterWorkers", "clusterScalingType")),
    *_ENCRYPTION,
    "spark.rapids.sql.mode",
    MERGES_EXECUTORS,
    "spark.sql.execution.arrow.maxRecordsPerBatch",
)
_UNITS = {"k": 1 << 10, "m": 1 << 20, "g": 1 << 30, "t": 1 << 40}


@dataclass(frozen=True)
class ClusterSettings:
    conf: Mapping[str, str]
    spark_version: str = "4.0.0"
    is_connect: bool = False

    def number(self, key: str) -> float | None:
        try:
            return float(self.conf[key])
        except (KeyError, ValueError):
            return None

    def says(self, key: str, value: str) -> bool:
        return self.conf.get(key, "").strip().lower() == value

    def size(self, key: str) -> int | None:
        """Returns a setting in bytes. A bare number is MiB in every setting that we read."""
        found = re.fullmatch(r"(\d+)([kmgt]?)i?b?", self.conf.get(key, "").strip().lower())
        return int(found[1]) * _UNITS[found[2] or "m"] if found else None

    @property
    def version(self) -> tuple[int, ...]:
        return tuple(map(int, re.findall(r"\d+", self.spark_version)[:3]))

    @property
    def manager(self) -> str:
        master = self.conf.get("spark.master", "")
        for prefix in ("local-cluster", "local", "yarn", "k8s", "spark://"):
            if master.startswith(prefix):
                return "standalone" if prefix in ("local-cluster", "spark://") else prefix
        return "unknown"

    @property
    def encrypts_traffic(self) -> bool:
        return any(self.says(key, "true") for key in _ENCRYPTION)

    @property
    def is_dynamic(self) -> bool:
        return self.says("spark.dynamicAllocation.enabled", "true") and self.manager != "local"

    @property
    def is_autoscaling(self) -> bool:
        return self.says(f"{DATABRICKS}clusterScalingType", "autoscaling")

    @property
    def merges_executors(self) -> bool:
        """Whether the platform may merge executors. EMR does so unless it is told not to."""
        is_default = self.manager == "yarn" and "amzn" in self.spark_version and MERGES_EXECUTORS not in self.conf
        return self.says(MERGES_EXECUTORS, "true") or is_default

    @property
    def can_resize(self) -> bool:
        return self.is_dynamic or self.is_autoscaling

    @property
    def executor_cores(self) -> int | None:
        master = self.conf.get("spark.master", "")
        if self.manager == "local":
            threads = re.match(r"local\[(\d+|\*)", master)
            if not threads:
                return 1
            return os.cpu_count() if threads[1] == "*" else int(threads[1])
        if cores := self.number("spark.executor.cores"):
            return int(cores)
        if shape := re.match(r"local-cluster\[\s*\d+\s*,\s*(\d+)", master):
            return int(shape[1])
        return 1 if self.manager in ("yarn", "k8s") else None

    @property
    def task_cpus(self) -> float:
        return self.number("spark.task.cpus") or 1

    @property
    def executor_gpus(self) -> int | None:
        amount = self.number("spark.executor.resource.gpu.amount")
        return None if amount is None else int(amount)

    def slots(self, cores: int) -> int:
        """Returns how many tasks an executor with these cores runs at once."""
        slots = math.floor(cores / self.task_cpus)
        share = self.number("spark.task.resource.gpu.amount")
        if share and self.executor_gpus and self.manager != "local":
            by_gpu = self.executor_gpus * math.floor(1 / share + 1e-9) if share < 1 else self.executor_gpus // share
            return min(slots, int(by_gpu))
        return slots

    @property
    def promised_executors(self) -> int | None:
        """How many the cluster manager was asked for, where it is asked for a number."""
        if self.manager == "local":
            return 1
        if workers := self.number(f"{DATABRICKS}clusterWorkers"):
            return int(workers)
        if self.manager in ("yarn", "k8s"):
            return int(self.number("spark.executor.instances") or 2)
        return None

    @property
    def likely_executors(self) -> int | None:
        """How many executors to expect, or None if the settings do not say.

        A standalone master gives what it has, up to a cap, and ignores spark.executor.instances.
        """
        if self.promised_executors:
            return self.promised_executors
        cores = self.number("spark.executor.cores")
        cap = self.number("spark.cores.max")
        limits = [int(cap // cores)] if cap and cores else []
        master = self.conf.get("spark.master", "")
        local_cluster = "".join(re.findall(r"local-cluster\[.*", master))
        if shape := re.findall(r"\d+", local_cluster):
            workers, worker_cores, memory = map(int, shape)
            by_memory = (memory << 20) // (self.size("spark.executor.memory") or 1 << 30)
            limits.append(workers * int(min(worker_cores // (cores or worker_cores), by_memory)))
        return min(limits, default=None)

    @property
    def allows_profiles(self) -> bool:
        since = {"standalone": (3, 4, 0), "yarn": (3, 5, 1), "k8s": (3, 5, 1)}.get(self.manager)
        return since is not None and self.version >= since and not self.is_dynamic and not self.is_connect

    @property
    def rapids_share(self) -> float:
        """The part of each GPU that the RAPIDS plugin's pool takes."""
        share = self.number(f"{RAPIDS}allocFraction")
        is_on = "com.nvidia.spark.SQLPlugin" in self.conf.get("spark.plugins", "") or share is not None
        no_pool = self.says(f"{RAPIDS}pool", "none") or self.says(f"{RAPIDS}pooling.enabled", "false")
        if not is_on or no_pool or self.says("spark.rapids.sql.mode", "explainonly"):
            return 0.0
        return min(1.0 if share is None else share, self.number(f"{RAPIDS}maxAllocFraction") or 1.0)
