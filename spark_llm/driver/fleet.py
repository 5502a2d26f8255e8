"""The running servers of one spec, from the driver's side."""

from __future__ import annotations

import atexit
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from spark_llm.checks.spark_conf import ClusterSettings
from spark_llm.cluster import jobs, spark_internals
from spark_llm.cluster.executors import Layout, read_layout
from spark_llm.control import listener
from spark_llm.driver.monitor import Monitor
from spark_llm.driver.preflight import Preflight
from spark_llm.engine import sizing
from spark_llm.engine.identity import ModelProfile
from spark_llm.errors import first_line
from spark_llm.host.spec import Lease
from spark_llm.log import logger
from spark_llm.supervisor.protocol import Inquire
from spark_llm.transport.driver_link import ServerStatus
from spark_llm.worker import tasks

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

_ROUNDS_OF_VISITS = 4
_running: dict[str, Fleet] = {}


class Fleet:
    """Managers with an equal spec share one, so that the `stop()` of any of them ends the servers."""

    def __init__(self, spark: SparkSession, cluster: ClusterSettings, lease: Lease) -> None:
        self.spark = spark
        self.cluster = cluster
        self.monitor = Monitor(spark)
        self.heartbeats = self.monitor.heartbeats
        self.leases: list[Lease] = []
        self.layout = Layout(0, 0, 0)
        self.confirmed_stop = False
        self._key = lease.spec.key
        self.profile: ModelProfile | None = None
        """As the last survey found the model's files. The checks may have found no free executor to ask."""
        self._hears_heartbeats = lease.link is not None
        self._is_surveyed = False
        self._stopping = threading.Lock()

    @classmethod
    def adopt_or_create(cls, spark: SparkSession, cluster: ClusterSettings, lease: Lease, found: Preflight) -> Fleet:
        fleet = _running.get(lease.spec.key) or _running.setdefault(lease.spec.key, cls(spark, cluster, lease))
        fleet.leases.append(lease)
        fleet.layout = found.layout
        fleet._learn(found.surveys)
        listener.receive(lease.link, fleet.monitor.receive)
        return fleet

    @staticmethod
    def running(application: str | None = None) -> list[Fleet]:
        return [fleet for fleet in _running.values() if application in (None, fleet.lease.spec.application)]

    @property
    def lease(self) -> Lease:
        return self.leases[-1]

    def start_servers(self) -> None:
        start = partial(tasks.start, self.lease)
        for status in jobs.on_each_executor(self.spark, self.cluster, self.layout, start, "start the servers"):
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
        """From the model's files as they are now."""
        (survey,) = jobs.run_tasks(self.spark, partial(tasks.survey, self.lease, patient=True), 1, "check")
        self._learn([survey])
        if survey.facts.model and not survey.facts.model.identity:
            logger.warning("The files of %s cannot be read, so it is known only by name.", self.lease.spec.model)
        profile: ModelProfile = survey.profile
        return profile

    def current_layout(self) -> Layout:
        if self.cluster.is_connect and not self.cluster.is_dynamic:
            return self.layout
        return read_layout(self.spark, self.cluster)

    def refresh(self, log_lines: int = 0) -> list[ServerStatus]:
        if not self.heartbeats.is_stopped:
            if self._hears_heartbeats:
                self.heartbeats.refresh(log_lines)
            else:
                with suppress(jobs.NoSlots):  # what was last heard will do
                    self._visit(Inquire(False, log_lines))
        return self.heartbeats.statuses()

    def stop(self) -> None:
        with self._stopping:
            if _running.get(self._key) is not self:
                return
            # The session may have ended already, and its executors' servers with it.
            session_lives = not spark_internals.is_stopped(self.spark)
            with suppress(Exception):
                for lease in self.leases:
                    self.spark.conf.set(lease.stopped_conf, "true")
            try:
                if session_lives and not (self.heartbeats.stop() and self._hears_heartbeats and self._is_surveyed):
                    self._visit(Inquire(True, 200))
                self.confirmed_stop = True
            except Exception as error:
                logger.warning(
                    "Not every server confirmed its end (%s). Any that is left ends with its executor, or "
                    "after idle_timeout.",
                    first_line(error),
                )
            self.heartbeats.is_stopped = True
            self.heartbeats.mark_stopped([status.executor for status in self.heartbeats.statuses()])
            del _running[self._key]
            time.sleep(0.2)  # a supervisor that a job has stopped answers just before it exits
            self.monitor.log_totals()

    def _learn(self, surveys: Sequence[tasks.Survey]) -> None:
        self._is_surveyed |= bool(surveys)
        if self._hears_heartbeats and (link := self.lease.link) and not all(one.reaches_driver for one in surveys):
            self._hears_heartbeats = False
            logger.warning(
                "Executors cannot reach the driver at %s:%d, so there is no live progress, and stop() and stats() need "
                "a free slot on each. Open a port to them, and name it in spark.llm.driver.port.",
                *(link.host, link.port),
            )
        self.profile = surveys[0].profile if surveys else self.profile

    def _visit(self, question: Inquire) -> None:
        """Does by small jobs what heartbeats would, for a driver that executors cannot reach."""
        layout = self.current_layout()
        seen: set[str] = set()
        for _ in range(_ROUNDS_OF_VISITS if layout.executors else 0):
            visits = jobs.scatter(self.spark, layout, partial(tasks.visit, self.lease, question), "visit the servers")
            found = {executor: status for executor, status in visits if status}
            for status in found.values():
                self.heartbeats.record(status)
            self.heartbeats.mark_stopped({executor for executor, _ in visits} - set(found))
            seen.update(executor for executor, _ in visits)
            if len(seen) >= layout.executors:
                return
            layout = replace(layout, slots=2 * layout.slots)


@atexit.register
def _stop_at_exit() -> None:
    """On Databricks and Connect the application outlives this process."""
    for fleet in Fleet.running():
        with suppress(Exception):
            fleet.stop()
