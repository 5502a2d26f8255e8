"""The last that the driver has heard of each server."""

from __future__ import annotations

import math
import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from msgspec.structs import replace

from spark_llm.transport.driver_link import ServerStatus

SILENCE = 5.0


@dataclass
class Entry:
    status: ServerStatus
    heard_at: float
    round: int | None = None
    is_beating: bool = False


class Registry:
    """Its owner holds a lock around every use."""

    def __init__(self) -> None:
        self.entries: dict[str, Entry] = {}
        self._by_executor: dict[str, ServerStatus] = {}
        self._listed_at = -math.inf

    def put(self, entry: Entry) -> None:
        self.entries[entry.status.instance] = entry
        self._by_executor[entry.status.executor] = entry.status

    def by_executor(self) -> Mapping[str, ServerStatus]:
        """Returns the same as `statuses`, but notices silence up to a second late, so that it is cheap."""
        if time.monotonic() - self._listed_at > 1:
            now = time.monotonic()
            self._by_executor = {one.executor: one for one in self.statuses()}
            self._listed_at = now
        return self._by_executor

    @property
    def interval(self) -> float:
        """The seconds between one server's heartbeats."""
        return max(1.0, len(self.entries) / 100)

    def live(self) -> list[Entry]:
        return [entry for entry in self.entries.values() if self._is_live(entry)]

    def mark_stopped(self, executors: Collection[str]) -> None:
        self._listed_at = -math.inf
        for entry in self.entries.values():
            if entry.status.executor in executors:
                entry.status = replace(entry.status, state="stopped", pid=None)

    def statuses(self) -> list[ServerStatus]:
        """Returns each executor's latest server. One that has fallen silent is shown as lost."""
        latest = {}
        for entry in sorted(self.entries.values(), key=lambda entry: entry.heard_at):
            is_lost = entry.is_beating and not self._is_live(entry) and entry.status.state != "stopped"
            latest[entry.status.executor] = replace(entry.status, state="lost") if is_lost else entry.status
        return [latest[name] for name in sorted(latest, key=lambda name: (len(name), name))]

    def _is_live(self, entry: Entry) -> bool:
        is_recent = time.monotonic() - entry.heard_at < self.interval + SILENCE
        return entry.is_beating and is_recent and entry.status.state != "stopped"
