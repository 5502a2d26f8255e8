"""A trial of a few requests on one server, for `estimate`."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

import pandas as pd

from spark_llm.errors import RowError, leaving_task
from spark_llm.requests.answer import Answer
from spark_llm.requests.answerer import Answerer
from spark_llm.requests.frames import inputs
from spark_llm.requests.recipe import Recipe
from spark_llm.requests.text.recipe import TextRecipe
from spark_llm.serving.connectors import Connector

SCHEMA = (
    "prompt_tokens double, shared_tokens double, too_long double, skipped double, completion_tokens double, "
    "seconds double, example string"
)


@dataclass(frozen=True)
class Means:
    """Each is a mean over the sample."""

    prompt_tokens: float
    shared_tokens: float
    too_long: float
    skipped: float
    completion_tokens: float
    seconds: float
    example: str | None
    """One request, as the model gets it."""


def measure(
    recipe: Recipe, connector: Connector, tried: int, batches: Iterator[pd.DataFrame]
) -> Iterator[pd.DataFrame]:
    """Yields the mean cost of a request. It counts the tokens of all of them, and answers the first `tried`."""
    requests = [request for batch in batches for request in batch["request"]]
    with leaving_task():
        yield pd.DataFrame([asdict(asyncio.run(_means(requests, recipe, connector, tried)))])


async def _cost(answerer: Answerer, request: str) -> tuple[int, bool] | None:
    try:
        return await answerer.cost(inputs.decode(request))
    except RowError as error:
        return 0, (await answerer.blame(error)).kind == "too_long"


async def _means(requests: list[str], recipe: Recipe, connector: Connector, tried: int) -> Means:
    async with connector.open() as transport:
        answerer = recipe.answerer(transport)
        costs = await asyncio.gather(*(_cost(answerer, request) for request in requests))
        usable = [inputs.decode(request) for request, one in zip(requests, costs, strict=True) if one and one[0]]
        shared: float = await answerer.shared_tokens() if usable else 0
        example = await _example(answerer, recipe, usable[0]) if usable else None
        began, step, sample = time.monotonic(), recipe.rows_per_request, usable[:tried]

        async def timed(group: list[list[Any]]) -> list[tuple[float, Answer]]:
            return [(time.monotonic() - began, answer) for answer in await answerer.answer(group)]

        groups = await asyncio.gather(*(timed(sample[at : at + step]) for at in range(0, len(sample), step)))
        trials = [trial for group in groups for trial in group]
        tokens = "prompt_tokens", "completion_tokens"
        transport.report({name: sum(getattr(answer, name) or 0 for _, answer in trials) for name in tokens}, {})
    share = len(usable) / len(requests)
    output = sum(answer.completion_tokens or 0 for _, answer in trials) / max(1, len(trials))
    # The last quarter runs on a server that is emptying, which a real job does only once.
    ends = sorted(seconds for seconds, _ in trials)
    busy = max(1, len(ends) * 3 // 4)
    seconds = ends[busy - 1] / (len(ends) if len(ends) <= transport.info.window else busy) if ends else 0
    prompt = sum(one[0] for one in costs if one) / len(requests)
    if isinstance(recipe, TextRecipe) and recipe.scores_labels:
        # Each step in the search for a label sends the prompt again, and finds it in the cache.
        prompt, shared = prompt * max(1, output), shared + prompt / max(share, 1e-9) * max(0, output - 1)
    return Means(
        prompt_tokens=prompt,
        shared_tokens=float(min(prompt, shared * share)),
        too_long=sum(one[1] for one in costs if one) / len(requests),
        skipped=costs.count(None) / len(requests),
        completion_tokens=output * share,
        seconds=seconds * share,
        example=example,
    )


async def _example(answerer: Answerer, recipe: Recipe, values: list[Any]) -> str | None:
    try:
        return await answerer.shown(values) or recipe.shown(values, answerer.markers)
    except RowError:  # it is too long until it is shortened
        return None
