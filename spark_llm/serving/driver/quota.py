"""Shares an Endpoint's max_concurrency out between its tasks."""

from __future__ import annotations

import threading
import time

from spark_llm.serving.driver.control.server_registry import SILENCE
from spark_llm.transport.driver_link import Grant, QuotaRequest


class Quota:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._holders: dict[str, tuple[int, float]] = {}
        """By task: the requests that it may have in flight, and when it last asked."""
        self._answered: dict[str, tuple[float, float]] = {}
        """By task: when it last told of answers, and when the oldest of those requests was sent."""

    def grant(self, request: QuotaRequest) -> Grant:
        """A task gets only what the others have given back."""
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
