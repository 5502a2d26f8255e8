"""Throughput and queue over time, for the chart of `stats()`."""

from __future__ import annotations

import itertools

from spark_llm.stats import Sample

_MOST_POINTS = 400


class History:
    """The longer it runs, the further apart its points are."""

    def __init__(self) -> None:
        self._points: list[tuple[float, int, int]] = []
        self._step = 2.0

    def add(self, now: float, tokens_so_far: int, queue: int) -> None:
        if not self._points or now - self._points[-1][0] >= self._step:
            self._points = [*self._points, (now, tokens_so_far, queue)]
        if len(self._points) > _MOST_POINTS:
            self._points, self._step = self._points[::2], 2 * self._step

    def samples(self) -> tuple[Sample, ...]:
        points = self._points
        return tuple(
            Sample(now - points[0][0], max(0, tokens - before) / (now - then), queue)
            for (then, before, _), (now, tokens, queue) in itertools.pairwise(points)
        )
