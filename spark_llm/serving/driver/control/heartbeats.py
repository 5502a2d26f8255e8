"""The driver's side of the heartbeats. It holds each answer back, so that news reaches a server at once."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Collection, Mapping, Sequence

from spark_llm.serving.driver.control.placement import Placement, helpers_of
from spark_llm.serving.driver.control.server_registry import Entry, Registry
from spark_llm.stats import Counts
from spark_llm.transport.driver_link import HelperList, Instructions, PeerList, ServerStatus

_ENDED_CALLS_KEPT = 16
_HEARTBEATS_A_LIST = 5


class Heartbeats:
    def __init__(self, add_counts: Callable[[Counts, Counts | None], None]) -> None:
        self.is_stopped = False
        self._add_counts = add_counts
        self._lock = threading.RLock()
        # Each server has a thread that waits for news. A heartbeat must not wake all of those.
        self._has_news = threading.Condition(self._lock)
        self._has_heard = threading.Condition(self._lock)
        self._registry = Registry()
        self._round = self._log_lines = 0
        self.ended_calls: list[str] = []
        self.placement = Placement()
        self.on_log: Callable[[ServerStatus], None] = lambda status: None
        self._needs_peers = False

    def record(self, status: ServerStatus, round: int | None = None, *, is_beat: bool = False) -> None:
        """Records a status from a heartbeat, or one that a job brought back."""
        if status.new_log:
            self.on_log(status)
            status.new_log = b""
        with self._lock:
            known = self._registry.entries.get(status.instance)
            if known and any(status.counts.total.get(name, 0) < n for name, n in known.status.counts.total.items()):
                return  # overtaken by a later one
            if known and is_beat and known.status.state == "stopped" and status.state != "stopped":
                return
            self._add_counts(status.counts, known.status.counts if known else None)
            status.log = status.log or (known.status.log if known else "")
            if is_beat:
                entry = Entry(status, time.monotonic(), round, is_beating=True)
            elif known:
                entry = Entry(status, time.monotonic(), known.round, known.is_beating)
            else:
                entry = Entry(status, time.monotonic())
            self._registry.put(entry)
            if self.placement.has_groups and status.peer != (known and known.status.peer):
                self._round += 1  # its followers wait to hear where it listens
                self._has_news.notify_all()
            if round != (known and known.round) or status.state == "stopped":
                self._has_heard.notify_all()

    def wait_for_news(self, executor: str, round: int | None) -> Instructions:
        with self._lock:
            self._has_news.wait_for(lambda: self.is_stopped or self._round != round, self._registry.interval)
            news = Instructions(self.is_stopped, self._round, self._log_lines, self.ended_calls, self._needs_peers)
            if self.placement.has_groups:
                statuses = self._by_executor()
                news.accepts_peers = True
                news.role = self.placement.role_of(executor, statuses)
                head = self.placement.head_of(executor, statuses)
                news.head = head.peer if head else None
            return news

    def peers_for(self, executor: str) -> PeerList:
        with self._lock:
            self._have_supervisors_listen()
            return self.placement.peers_for(executor, self._by_executor())

    def helpers_for(self, executor: str) -> HelperList:
        with self._lock:
            if helpers := helpers_of(executor, self._by_executor()):
                self._have_supervisors_listen()
            peers = [one.peer for one in helpers if one.peer]
            interval = self._registry.interval
            all_are_listening = len(peers) == len(helpers)
            seconds_valid = _HEARTBEATS_A_LIST * interval if all_are_listening else interval / 10
            return HelperList(peers, seconds_valid)

    def _have_supervisors_listen(self) -> None:
        if not self._needs_peers:
            self._needs_peers = True
            self._round += 1
            self._has_news.notify_all()

    def add_groups(self, executors: Sequence[str], size: int, patience: float) -> None:
        with self._lock:
            self.placement.add_groups(executors, size, patience, self._by_executor())

    def needs_newcomers(self) -> bool:
        """Returns whether an executor that has no supervisor could fill a group, or take over from a failed server."""
        with self._lock:
            statuses = dict(self._by_executor())
            is_short = self.placement.vacancies(statuses) or (self._needs_peers and self.placement.is_hopeless)
        return bool(is_short) and self.placement.has_unheard_executors(statuses)

    def _by_executor(self) -> Mapping[str, ServerStatus]:
        return self._registry.by_executor()

    def end_call(self, call: str) -> None:
        """Has the call's tasks hand in what they have, and send no more."""
        with self._lock:
            self.ended_calls = [*self.ended_calls[-_ENDED_CALLS_KEPT:], call]
            self._round += 1
            self._has_news.notify_all()

    def statuses(self) -> list[ServerStatus]:
        with self._lock:
            return self._registry.statuses()

    def mark_stopped(self, executors: Collection[str]) -> None:
        with self._lock:
            self._registry.mark_stopped(executors)

    def refresh(self, log_lines: int = 0) -> None:
        """Waits for a fresh heartbeat from every server."""
        with self._lock:
            self._round += 1
            self._log_lines = log_lines
            wanted = self._round
            self._has_news.notify_all()
            self._has_heard.wait_for(lambda: all((entry.round or 0) >= wanted for entry in self._registry.live()), 5)
            self._log_lines = 0

    def stop(self) -> bool:
        """Tells every server to stop, and returns whether all have confirmed their end.

        A silent one may be beating to a notebook that adopted it.
        """
        with self._lock:
            self.is_stopped = True
            entries = self._registry.entries
            # A server that is ending sends no heartbeats, so silence proves nothing here.
            waiting = [entry.status.instance for entry in self._registry.live()]
            self._has_news.notify_all()
            none_silent = all(status.state != "lost" for status in self.statuses())
            ended = self._has_heard.wait_for(
                lambda: all(entries[name].status.state == "stopped" for name in waiting), 12
            )
            return none_silent and ended
