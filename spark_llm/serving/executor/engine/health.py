"""What samples of vLLM's metrics say: how full a server is, why it is not fuller, and whether it has hung."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Mapping

_COUNTERS = {"prefix_cache_queries": "prefix_cache_queries", "prefix_cache_hits": "prefix_cache_hits"}
_COUNTERS["num_preemptions"] = "preemptions"
_NEARLY_FULL = 0.9
_CACHE_IS_FULL = 0.95
# A bottleneck is named once it has held for most of this time.
_WINDOW_SECONDS = 10.0
_MOST_OF_IT = 0.7
_PROGRESS = ("generation_tokens", "prompt_tokens", "request_success", "iteration_tokens_total_count")
_QUEUE = ("num_requests_running", "num_requests_waiting")
# A server that burns CPU may be compiling a kernel or reading a long prompt; one without metrics may be
# in the middle of long answers. But a deadlock can spin too, so they get longer, not for ever.
BENEFIT_OF_DOUBT = 5
_BUSY_CORES = 0.5


class LoadMeter:
    """Adds to `counts`, where times are in milliseconds."""

    def __init__(self, counts: Counter[str]) -> None:
        self.queue = 0
        self._counts = counts
        self._seen: dict[str, float] = {}
        self._recent: deque[tuple[float, str | None]] = deque()
        self._preemptions = 0

    def reset(self) -> None:
        """Starts afresh for a new engine, whose counters begin at 0."""
        self.queue, self._seen = 0, {}
        self._recent.clear()

    def count(self, metrics: Mapping[str, float]) -> None:
        for metric, name in _COUNTERS.items():
            if (growth := metrics.get(metric, 0) - self._seen.get(metric, 0)) > 0:
                self._counts[name] += int(growth)
                self._seen[metric] = metrics[metric]

    def observe(self, now: float, metrics: Mapping[str, float], capacity: int, sent: int, awaits_input: bool) -> None:
        """Takes a sample of the metrics.

        `sent` is the requests in flight. `awaits_input` says that some task has yet to read all of its rows.
        """
        if "num_requests_running" not in metrics:
            return
        running, self.queue = metrics["num_requests_running"], int(metrics.get("num_requests_waiting", 0))
        cache = metrics.get("kv_cache_usage_perc", metrics.get("gpu_cache_usage_perc", 0))
        has_places = running < _NEARLY_FULL * capacity
        milliseconds = round(1000 * (now - self._recent[-1][0])) if self._recent else 0
        self._counts["up_ms"] += milliseconds
        self._counts["full_ms"] += milliseconds if self.queue or not has_places else 0
        if running:
            self._counts.update(working_ms=milliseconds, cache_ms=round(cache * milliseconds))
        was_preempted, self._preemptions = self._counts["preemptions"] > self._preemptions, self._counts["preemptions"]
        cause = None
        if was_preempted or (cache >= _CACHE_IS_FULL and self.queue and has_places):
            cause = "cache"
        elif awaits_input and max(sent, running) < capacity / 2 and not self.queue:
            cause = "input"
        self._recent.append((now, cause))
        while len(self._recent) > 1 and now - self._recent[1][0] >= _WINDOW_SECONDS:
            self._recent.popleft()

    @property
    def bottleneck(self) -> str | None:
        if not self._recent or self._recent[-1][0] - self._recent[0][0] < _WINDOW_SECONDS:
            return None
        ((cause, samples),) = Counter(cause for _, cause in self._recent).most_common(1)
        return cause if samples >= _MOST_OF_IT * len(self._recent) else None


class StallDetector:
    """Goes by progress, since /health passes on an engine that has hung."""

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
