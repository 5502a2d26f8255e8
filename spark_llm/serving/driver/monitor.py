"""Receives the executors' messages for one manager or endpoint, and hands each to its owner."""

from __future__ import annotations

import threading
import time
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

import msgspec

from spark_llm.log import logger
from spark_llm.serving.driver.control.heartbeats import Heartbeats
from spark_llm.serving.driver.control.server_registry import SILENCE
from spark_llm.serving.driver.error_rates import ErrorRates
from spark_llm.serving.driver.progress import Progress
from spark_llm.serving.driver.queries import Queries
from spark_llm.stats import Counts, Stats
from spark_llm.transport.driver_link import (
    EvaluationStart,
    Grant,
    Heartbeat,
    HelperQuery,
    Instructions,
    Message,
    NeededScopes,
    PeerQuery,
    QuotaRequest,
    ServerStatus,
    StoreOffer,
    StorePoll,
    TaskEnd,
)

if TYPE_CHECKING:
    from pyspark.sql import SparkSession


class Monitor:
    def __init__(self, spark: SparkSession | None = None) -> None:
        self.counts = Counts()
        self.heartbeats = Heartbeats(self.add_counts)
        self._queries = Queries(spark)
        self.error_rates = ErrorRates(self._queries.facts_of_query, self._queries.facts_of_stage)
        self.progress = Progress(self.counts, self.heartbeats.statuses)
        self.rows_of_last_summary = 0
        self._lost: dict[str, str] = {}
        self._quota = Quota()
        self._adding = threading.Lock()

    def add_counts(self, counts: Counts, already: Counts | None = None) -> None:
        with self._adding:
            self.counts.merge(counts, already)

    def stats(self, counts: Mapping[str, int] | None = None) -> Stats:
        """Returns the statistics of everything so far, or of `counts`."""
        stats = Stats.from_counts(self.counts.total if counts is None else counts)
        return replace(stats, lost_servers=tuple(self._lost.values()), history=self.progress.history.samples())

    def log_totals(self) -> None:
        """Logs the totals, unless they would only repeat the summary of the one call that was made."""
        self.progress.update(now=True)
        if (stats := self.stats()).rows != self.rows_of_last_summary:
            logger.info("In all: %s", stats)

    def _note_loss(self, status: ServerStatus) -> None:
        if status.state == "failed":
            group = f", the head of group {status.role.group}" if status.role else ""
            self._lost = {**self._lost, status.executor: f"{status.executor} ({status.host}{group})"}
        elif status.state == "ready" and status.executor in self._lost:
            self._lost = {name: place for name, place in self._lost.items() if name != status.executor}

    def receive(self, message: Message) -> object:
        if isinstance(message, Heartbeat):
            self.heartbeats.record(message.status, message.round, is_beat=True)
            self._note_loss(message.status)
            self.progress.update()
            if message.status.state != "stopped":
                return self.heartbeats.wait_for_news(message.status.executor, message.round)
        elif isinstance(message, PeerQuery):
            return self.heartbeats.peers_for(message.executor)
        elif isinstance(message, HelperQuery):
            return self.heartbeats.helpers_for(message.executor)
        elif isinstance(message, QuotaRequest):
            self.add_counts(message.counts)
            self.progress.update()
            return msgspec.structs.replace(self._quota.grant(message), ended_calls=self.heartbeats.ended_calls)
        elif isinstance(message, TaskEnd):
            return self.error_rates.of_stage(message)
        elif isinstance(message, EvaluationStart):
            return self._queries.start(message)
        elif isinstance(message, StoreOffer):
            return self._queries.gather_stores(message)
        elif isinstance(message, StorePoll):
            return NeededScopes(self._queries.still_needed(message.scopes), self.heartbeats.is_stopped)
        return Instructions(self.heartbeats.is_stopped)


class Quota:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._holders: dict[str, tuple[int, float]] = {}
        """By task: the requests that it may have in flight, and when it last asked."""
        self._answered: dict[str, tuple[float, float]] = {}
        """By task: when it last told of answers, and when the oldest of those requests was sent."""

    def grant(self, request: QuotaRequest) -> Grant:
        """Returns a task's share of the requests in flight. A task gets only what the others have given back."""
        with self._lock:
            now, interval = time.monotonic(), max(0.25, len(self._holders) / 200)
            _, asked_at = self._holders.pop(request.task, (0, now))
            self._holders = {task: held for task, held in self._holders.items() if now - held[1] < interval + SILENCE}
            fair = max(1, request.total // (len(self._holders) + 1))
            granted = max(0, min(fair, request.total - sum(holds for holds, _ in self._holders.values())))
            if not request.is_done:
                self._holders[request.task] = max(granted, request.holds), now
            self._answered = {task: told for task, told in self._answered.items() if now - told[0] < interval + SILENCE}
            ages = [now - sent_at for told_at, sent_at in self._answered.values() if told_at > asked_at]
            if request.oldest_answer is not None:
                self._answered[request.task] = now, now - request.oldest_answer
            return Grant(granted, interval, oldest_answer=max(ages, default=None))
