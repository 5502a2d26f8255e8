"""How full a server is, from samples of vLLM's metrics, and what keeps it from being fuller."""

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


class LoadMeter:
    """Adds to `counts`, where times are in milliseconds."""

    def __init__(self, counts: Counter[str]) -> None:
        self.queue = 0
        self._counts = counts
        self._seen: dict[str, float] = {}
        self._recent: deque[tuple[float, str | None]] = deque()
        self._preemptions = 0

    def reset(self) -> None:
        """For a new engine, whose counters start at 0."""
        self.queue, self._seen = 0, {}
        self._recent.clear()

    def count(self, metrics: Mapping[str, float]) -> None:
        for metric, name in _COUNTERS.items():
            if (growth := metrics.get(metric, 0) - self._seen.get(metric, 0)) > 0:
                self._counts[name] += int(growth)
                self._seen[metric] = metrics[metric]

    def observe(self, now: float, metrics: Mapping[str, float], capacity: int, sent: int, awaits_input: bool) -> None:
        """`sent` is the requests in flight. `awaits_input` says that some task has yet to read all of its rows."""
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
