"""Shares an Endpoint's max_concurrency out between its tasks."""

from __future__ import annotations

import threading
import time

from spark_llm.control.server_registry import SILENCE
from spark_llm.transport.driver_link import Grant, QuotaRequest


class Quota:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._holders: dict[str, tuple[int, float]] = {}
        """By task: the requests that it may have in flight, and when it last asked."""

    def grant(self, request: QuotaRequest) -> Grant:
        """A task gets only what the others have given back."""
        with self._lock:
            now, interval = time.monotonic(), max(0.25, len(self._holders) / 200)
            self._holders.pop(request.task, None)
            self._holders = {task: held for task, held in self._holders.items() if now - held[1] < interval + SILENCE}
            fair = max(1, request.total // (len(self._holders) + 1))
            granted = max(0, min(fair, request.total - sum(holds for holds, _ in self._holders.values())))
            if not request.is_done:
                self._holders[request.task] = max(granted, request.holds), now
            return Grant(granted, interval)
