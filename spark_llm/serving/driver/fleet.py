"""The running servers of one spec, from the driver's side."""

from __future__ import annotations

import atexit
import threading
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

from spark_llm.log import logger
from spark_llm.serving.driver.control.plane import ControlPlane
from spark_llm.serving.driver.monitor import Monitor
from spark_llm.serving.driver.preflight import Preflight
from spark_llm.serving.executor import tasks
from spark_llm.serving.spec import Lease
from spark_llm.serving.vllm import sizing
from spark_llm.serving.vllm.identity import ModelProfile
from spark_llm.spark import jobs
from spark_llm.spark.executors import Layout
from spark_llm.spark.settings import ClusterSettings

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

_running: dict[str, Fleet] = {}


class Fleet:
    """Managers with an equal spec share one, so that the `stop()` of any of them ends the servers."""

    def __init__(self, spark: SparkSession, cluster: ClusterSettings) -> None:
        self.spark = spark
        self.cluster = cluster
        self.monitor = Monitor(spark)
        self.heartbeats = self.monitor.heartbeats
        self.control = ControlPlane(spark, cluster, self.heartbeats)
        self.confirmed_stop = False
        self.profile: ModelProfile | None = None
        """As the last survey found the model's files. The checks may have found no free executor to ask."""
        self.wanted_bytes: int | None = None
        """Of each GPU, for an embedding or scoring model."""
        self.takes_whole_gpus = False
        self._stopping = threading.Lock()

    @classmethod
    def adopt_or_create(
        cls, spark: SparkSession, cluster: ClusterSettings, found: Preflight, log_dir: str | None
    ) -> Fleet:
        fleet = _running.get(found.lease.spec.key) or cls(spark, cluster)
        fleet.control.add(found.lease, found.layout, fleet.monitor.receive, log_dir)
        fleet._learn(found.surveys)
        return _running.setdefault(found.lease.spec.key, fleet)

    @staticmethod
    def running(application: str | None = None) -> list[Fleet]:
        return [fleet for fleet in _running.values() if application in (None, fleet.lease.spec.application)]

    @staticmethod
    def reserved_bytes(application: str) -> dict[str, int]:
        """Returns the memory of each GPU that the embedding and scoring models want, by their spec's key."""
        return {one.lease.spec.key: one.wanted_bytes for one in Fleet.running(application) if one.wanted_bytes}

    def say_if_gpus_are_promised(self) -> None:
        """Warns if this and another manager will each take a whole GPU at their first use."""
        others = [one for one in Fleet.running(self.lease.spec.application) if one is not self and one.takes_whole_gpus]
        if self.takes_whole_gpus and others:
            logger.warning(
                "%s and %s each take a whole GPU at their first use, so the second will then be refused. Call stop() "
                "on one before you use the other, or give each a gpu_memory_utilization.",
                others[0].lease.spec.model,
                self.lease.spec.model,
            )

    @property
    def lease(self) -> Lease:
        return self.control.leases[-1]

    def start_servers(self, layout: Layout) -> None:
        start = partial(tasks.start, self.lease)
        for status in jobs.on_each_executor(self.spark, self.cluster, layout, start, "start the servers"):
            self.heartbeats.record(status)

    def say_if_context_is_short(self, surveys: Sequence[tasks.Survey]) -> None:
        facts = surveys[0].facts if surveys and "max_model_len" not in self.lease.spec.engine_args else None
        whole = sizing.context_length(facts.model) if facts and facts.model and not facts.model.is_pooling else None
        served = min(filter(None, (status.info.max_model_len for status in self.heartbeats.statuses())), default=None)
        if whole and served and served < whole:
            logger.warning(
                "%s",
                f"The context is the {served:,} tokens that fit, of the model's {whole:,}. A longer row is too_long.",
            )

    def read_profile(self) -> ModelProfile:
        """Reads the model's profile from its files as they are now."""
        (survey,) = jobs.run_tasks(self.spark, partial(tasks.survey, self.lease, patient=True), 1, "check")
        self._learn([survey])
        if survey.facts.model and not survey.facts.model.identity:
            logger.warning("The files of %s cannot be read, so it is known only by name.", self.lease.spec.model)
        profile: ModelProfile = survey.profile
        return profile

    def stop(self) -> None:
        with self._stopping:
            if _running.get(key := self.lease.spec.key) is self:
                self.confirmed_stop = self.control.stop()
                del _running[key]
                self.monitor.log_totals()

    def _learn(self, surveys: Sequence[tasks.Survey]) -> None:
        self.control.learn(surveys)
        if not surveys:
            return
        spec, facts = self.lease.spec, surveys[0].facts
        self.profile = surveys[0].profile
        self.wanted_bytes = sizing.pooling_bytes(spec, facts)
        has_own_share = self.wanted_bytes or spec.engine_args.get("gpu_memory_utilization")
        self.takes_whole_gpus = bool(facts.engine and facts.gpus) and not facts.on_cpu and not has_own_share


@atexit.register
def _stop_at_exit() -> None:
    """Stops all servers. On Databricks and Connect the application outlives this process."""
    for fleet in Fleet.running():
        with suppress(Exception):
            fleet.stop()
