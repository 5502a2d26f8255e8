"""Measures the speed of a full server, by sending it a sample again and again."""

from __future__ import annotations

import asyncio
import itertools
import random
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from spark_llm.execution.partition import WINDOWS_AHEAD
from spark_llm.requests.answer import Answer
from spark_llm.requests.answerer import Answerer
from spark_llm.requests.recipe import Recipe

USUAL_WINDOWS = 5
"""A window is the requests that fill a server. So many show its steady speed."""
MOST_WINDOWS = 40
"""For answers so short that the usual windows are over before the server is at its speed."""
_LEAST_WINDOWS = 2
_LEAST_SECONDS = 6.0
# A server holds about a third of a window in its queue, so it empties only with the last two thirds.
_EMPTYING = 2 / 3


@dataclass(frozen=True)
class Speed:
    seconds_a_request: float
    seconds_to_fill_and_empty: float
    is_of_a_full_server: bool
    answers: list[Answer]
    """In the order of sending. The sample's own rows come first."""


async def measure(answerer: Answerer, recipe: Recipe, sample: Sequence[list[Any]], most: int) -> Speed:
    """Sends at most `most` requests, as many at a time as a job's task would."""
    rows = itertools.islice(_again_and_again(recipe, sample), most)
    groups = enumerate(iter(lambda: list(itertools.islice(rows, recipe.rows_per_request)), []))
    answers: dict[int, list[Answer]] = {}
    ends: list[float] = []
    began = time.monotonic()

    async def work() -> None:
        for number, group in groups:
            if number >= USUAL_WINDOWS * answerer.width and time.monotonic() - began > _LEAST_SECONDS:
                return
            answers[number] = await answerer.answer(group)
            ends.extend([time.monotonic() - began] * len(group))

    await asyncio.gather(*(work() for _ in range(WINDOWS_AHEAD * answerer.width)))
    in_order = [answer for number in sorted(answers) for answer in answers[number]]
    return Speed(*fitted(ends, answerer.width * recipe.rows_per_request), in_order)


def fitted(ends: Sequence[float], window: int) -> tuple[float, float, bool]:
    """Returns the first three fields of a Speed, from the times at which the answers came."""
    if len(ends) < max(8, _LEAST_WINDOWS * window):
        # The last quarter runs on a server that is emptying, which a real job does only once.
        busy = max(1, len(ends) * 3 // 4)
        return ends[busy - 1] / (len(ends) if len(ends) <= window else busy), 0.0, False
    steady = range(max(window // 2, len(ends) // 8), len(ends) - int(_EMPTYING * window))
    slope = max(0.0, float(np.polyfit(steady, ends[steady.start : steady.stop], 1)[0]))
    return slope, max(0.0, ends[-1] - slope * len(ends)), True


def _again_and_again(recipe: Recipe, sample: Sequence[list[Any]]) -> Iterator[list[Any]]:
    """Yields the sample, and then copies whose texts begin with a number, so that no prefix cache holds them.

    Rows without a text are not repeated.
    """
    yield from sample
    fields = len(recipe.fields) if recipe.template else 0
    if not all(
        any(isinstance(value, str) for value in row[:fields]) and not any(recipe.images_in(row)) for row in sample
    ):
        return
    for number in itertools.count(random.randrange(100)):
        for row in sample:
            yield [f"{number}{one}" if at < fields and isinstance(one, str) else one for at, one in enumerate(row)]
