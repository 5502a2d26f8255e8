"""How the driver hears its servers and tells them to stop: by heartbeats, or where those cannot come, by small jobs."""

from __future__ import annotations

import re
import shutil
import tempfile
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from spark_llm.errors import ConfigError, first_line
from spark_llm.log import logger
from spark_llm.serving.driver.control import listener
from spark_llm.serving.driver.control.heartbeats import Heartbeats
from spark_llm.serving.driver.control.placement import Placement
from spark_llm.serving.executor import tasks
from spark_llm.serving.executor.supervisor.protocol import Inquire
from spark_llm.serving.spec import Lease
from spark_llm.spark import jobs, spark_internals
from spark_llm.spark.executors import Layout, read_layout
from spark_llm.spark.settings import ClusterSettings
from spark_llm.transport.driver_link import ServerStatus
from spark_llm.transport.link_server import Receiver

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

_ROUNDS_OF_VISITS = 4
_SECONDS_BETWEEN_SAVES = 60


class ControlPlane:
    """For the servers of one spec. Each `start()` adds a lease."""

    def __init__(self, spark: SparkSession, cluster: ClusterSettings, heartbeats: Heartbeats) -> None:
        self.leases: list[Lease] = []
        self._spark = spark
        self._cluster = cluster
        self._heartbeats = heartbeats
        heartbeats.placement = Placement(lambda: self.layout().executors)
        self._layout = Layout(0, 0, 0)
        self._hears_heartbeats = True
        self._is_surveyed = False
        self._logs: LogFolder | None = None
        self._upkeep: threading.Thread | None = None

    def add(self, lease: Lease, layout: Layout, receiver: Receiver, log_dir: str | None) -> None:
        if log_dir and not self._logs:
            run = f"{time.strftime('%Y%m%dT%H%M%S', time.gmtime())}-{lease.id[:6]}"
            self._logs = LogFolder(self._spark, log_dir, run, lease.spec.model)
            self._heartbeats.on_log = self._logs.append
        self.leases.append(lease)
        self._layout = layout
        self._hears_heartbeats &= lease.link is not None
        listener.receive(lease.link, receiver)
        if not self._upkeep:
            self._upkeep = threading.Thread(target=self._keep_up, name="spark-llm-upkeep", daemon=True)
            self._upkeep.start()

    def learn(self, surveys: Sequence[tasks.Survey]) -> None:
        lease = self.leases[-1]
        self._is_surveyed |= bool(surveys)
        if self._hears_heartbeats and lease.link and not all(one.reaches_driver for one in surveys):
            self._hears_heartbeats = False
            place = f"{lease.link.host}:{lease.link.port}"
            logger.warning("Executors cannot reach the driver at %s. %s", place, listener.WITHOUT_A_LINK)
        in_groups = [name for group in sorted({one.group for one in surveys}) for name in group]
        self._heartbeats.add_groups(in_groups, lease.spec.group_size, lease.startup_timeout)

    def layout(self) -> Layout:
        if self._cluster.is_connect and not self._cluster.is_dynamic:
            return self._layout
        return read_layout(self._spark, self._cluster)

    def refresh(self, log_lines: int = 0) -> list[ServerStatus]:
        if not self._heartbeats.is_stopped:
            if self._hears_heartbeats:
                self._heartbeats.refresh(log_lines)
            else:
                with suppress(jobs.NoSlots):  # what was last heard will do
                    self._visit(Inquire(stop=False, log_lines=log_lines))
        return self._heartbeats.statuses()

    def stop(self) -> bool:
        """Stops the servers, and returns whether every one has confirmed its end."""
        heartbeats = self._heartbeats
        is_confirmed = True
        self.mark_leases("stopped")
        try:
            # The session may have ended already, and its executors' servers with it.
            if not spark_internals.is_stopped(self._spark):
                all_heard_from = heartbeats.stop() and self._hears_heartbeats and self._is_surveyed
                if not all_heard_from:
                    self._visit(Inquire(stop=True, log_lines=200))
        except Exception as error:
            is_confirmed = False
            logger.warning(
                "Not every server confirmed its end (%s). Any that is left ends with its executor, or after "
                "idle_timeout.",
                first_line(error),
            )
        heartbeats.is_stopped = True
        heartbeats.mark_stopped([status.executor for status in heartbeats.statuses()])
        time.sleep(0.2)  # a supervisor that a job has stopped answers just before it exits
        if self._logs:
            self._logs.close()
        return is_confirmed

    def mark_leases(self, state: str) -> None:
        with suppress(Exception):
            for lease in self.leases:
                self._spark.conf.set(lease.stopped_conf, state)

    def _visit(self, question: Inquire) -> None:
        """Puts a question to the supervisors by small jobs, and records their statuses."""
        layout = self.layout()
        visit = partial(tasks.visit, self.leases[-1], question)
        if not layout.executors:
            return
        seen: set[str] = set()
        for _ in range(_ROUNDS_OF_VISITS):
            visits = jobs.scatter(self._spark, layout, visit, "visit the servers")
            found = {executor for executor, status in visits if status}
            for _executor, status in visits:  # only an executor's first status has the new log
                if status:
                    self._heartbeats.record(status)
            self._heartbeats.mark_stopped({executor for executor, _ in visits} - found)
            seen.update(executor for executor, _ in visits)
            if len(seen) >= layout.executors:
                return
            layout = replace(layout, slots=2 * layout.slots)

    def _keep_up(self) -> None:
        saved_at = time.monotonic()
        troubles: set[str] = set()
        while not self._heartbeats.is_stopped and not spark_internals.is_stopped(self._spark):
            known = troubles
            troubles = {status.trouble for status in self._heartbeats.statuses()}
            if self._logs and (troubles != known or time.monotonic() - saved_at > _SECONDS_BETWEEN_SAVES):
                self._logs.save()
                saved_at = time.monotonic()
            with suppress(Exception):  # the next round tries again
                self._enlist_newcomers()
            time.sleep(1)

    def _enlist_newcomers(self) -> None:
        """Starts a supervisor on the executors that lack one, if they are needed.

        A replacement has no supervisor until a task runs there, and the job's tasks may all be waiting elsewhere.
        """
        if self._heartbeats.needs_newcomers():
            jobs.scatter(self._spark, self.layout(), partial(tasks.enlist, self.leases[-1]), "find another server")


class LogFolder:
    def __init__(self, spark: SparkSession, path: str, run: str, model: str) -> None:
        """Raises ConfigError if it cannot be written."""
        self._spark = spark
        self._path = f"{path.rstrip('/')}/{run}"
        self._spool = tempfile.mkdtemp(prefix="spark-llm-logs-")
        self._changed: set[str] = set()
        self._appending = threading.Lock()
        self._saving = threading.Lock()
        Path(self._spool, "model.txt").write_text(f"{model}\n")
        try:
            self._save("model.txt")
        except Exception as error:
            self.close()
            raise ConfigError(f"log_dir={path!r} cannot be written: {first_line(error)}") from None

    def append(self, status: ServerStatus) -> None:
        name = re.sub(r"[^\w.-]", "_", f"executor-{status.executor}.log")
        with self._appending, suppress(OSError), Path(self._spool, name).open("ab") as file:
            file.write(status.new_log)
            self._changed.add(name)

    def save(self) -> None:
        """Writes the logs that have changed. Each log is written whole, since an object store cannot append."""
        with self._saving:
            with self._appending:
                names, self._changed = self._changed, set()
            try:
                for name in names:
                    self._save(name)
            except Exception as error:
                self._changed |= names
                logger.warning("The logs are in %s, and not in %s: %s", self._spool, self._path, first_line(error))

    def close(self) -> None:
        self.save()
        if not self._changed:
            shutil.rmtree(self._spool, ignore_errors=True)

    def _save(self, name: str) -> None:
        source = Path(self._spool, name)
        target = f"{self._path}/{name}"
        if spark_internals.is_connect(self._spark):  # which can write only a folder of parts
            lines = [(line,) for line in source.read_text(errors="replace").splitlines()]
            self._spark.createDataFrame(lines, "value string").coalesce(1).write.mode("overwrite").text(target)
        else:
            spark_internals.upload(self._spark, source, target)
