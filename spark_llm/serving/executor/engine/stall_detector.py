"""Decides from samples whether a server is hung. /health passes on a hung engine, so progress is the test."""

from __future__ import annotations

from collections.abc import Mapping

_PROGRESS = ("generation_tokens", "prompt_tokens", "request_success", "iteration_tokens_total_count")
_QUEUE = ("num_requests_running", "num_requests_waiting")
# A server that burns CPU may be compiling a kernel or reading a long prompt; one without metrics may be
# in the middle of long answers. But a deadlock can spin too, so they get longer, not for ever.
BENEFIT_OF_DOUBT = 5
_BUSY_CORES = 0.5


class StallDetector:
    def __init__(self, now: float) -> None:
        self.active_at = now
        self._progress_at = now
        self._mark: tuple[float, ...] = ()
        self._cpu_then = self._cores = self._stalled_for = 0.0

    def observe(self, now: float, metrics: Mapping[str, float], answered: int, in_flight: int, cpu: float) -> None:
        # A frozen server gives no metrics at all, and their going is no sign of life.
        counters = tuple(metrics.get(name, 0.0) for name in _PROGRESS) if metrics else self._mark[1:]
        mark = (answered, *counters)
        busy = in_flight or any(metrics.get(name) for name in _QUEUE)
        if busy or mark != self._mark:
            self.active_at = now
        if not busy or mark != self._mark:
            self._progress_at, self._cpu_then = now, cpu
        self._mark = mark
        self._cores = (cpu - self._cpu_then) / max(now - self._progress_at, 1e-9)
        self._stalled_for = now - self._progress_at

    def is_hung(self, timeout: float) -> bool:
        in_doubt = self._cores > _BUSY_CORES or len(self._mark) == 1
        return self._stalled_for > timeout * (BENEFIT_OF_DOUBT if in_doubt else 1)
