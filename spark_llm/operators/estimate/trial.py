"""The part of `estimate` that runs in a task: it counts a sample's tokens, and has one server answer some of it."""

from __future__ import annotations

import asyncio
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from statistics import mean
from typing import Any

import msgspec
import pandas as pd

from spark_llm.errors import RowError, leaving_task
from spark_llm.operators.estimate import speed
from spark_llm.operators.estimate.reordering import piece_name
from spark_llm.requests.answer import Answer
from spark_llm.requests.answerer import Answerer
from spark_llm.requests.frames import inputs
from spark_llm.requests.recipe import Recipe
from spark_llm.requests.text.recipe import TextRecipe
from spark_llm.schema.json_text import as_text
from spark_llm.serving.connectors import Connector

SCHEMA = "findings string"
"""One row of JSON."""
_VALUES_COUNTED = 50


@dataclass(frozen=True)
class Findings:
    """The figures down to `seconds` are means over the sample's requests."""

    prompt_tokens: float
    shared_tokens: float
    too_long: float
    skipped: float
    completion_tokens: float = 0.0
    seconds: float = 0.0
    seconds_to_fill_and_empty: float = 0.0
    is_of_a_full_server: bool = True
    example: str | None = None
    """One request, as the model gets it."""
    piece_tokens: dict[str, float] = field(default_factory=dict)
    """As `reordering.computed_tokens` takes them."""
    paid: dict[str, int] = field(default_factory=dict)
    """The `requests` of the trial, and their tokens."""


@dataclass(frozen=True)
class Comparison:
    rows: int
    """Those that got an answer in either order."""
    agreeing: int
    paid: dict[str, int]


@dataclass(frozen=True)
class Trial:
    recipe: Recipe
    connector: Connector
    most_requests: int
    other_order: Recipe | None = None
    """The same recipe with its template reordered."""

    def run(self, batches: Iterator[pd.DataFrame]) -> Iterator[pd.DataFrame]:
        """Counts the tokens of all the requests, and measures the server's speed on them."""
        requests = [request for batch in batches for request in batch["request"]]
        with leaving_task():
            yield pd.DataFrame({"findings": [msgspec.json.encode(asyncio.run(self._findings(requests))).decode()]})

    def compare(self, batches: Iterator[pd.DataFrame]) -> Iterator[pd.DataFrame]:
        """Asks about the requests in both orders, and counts the equal answers."""
        rows = [row for batch in batches for row in map(_values_if_any, batch["request"]) if row]
        with leaving_task():
            yield pd.DataFrame({"findings": [msgspec.json.encode(asyncio.run(self._compared(rows))).decode()]})

    async def _findings(self, requests: list[str]) -> Findings:
        recipe = self.recipe
        async with self.connector.open() as transport:
            answerer = recipe.answerer(transport)
            costs = await asyncio.gather(*(_cost(answerer, request) for request in requests))
            usable = [inputs.decode(request) for request, one in zip(requests, costs, strict=True) if one and one[0]]
            prompt = sum(one[0] for one in costs if one) / len(requests)
            too_long = sum(one[1] for one in costs if one) / len(requests)
            skipped = costs.count(None) / len(requests)
            if not usable:
                return Findings(prompt, 0, too_long, skipped)
            shared: float = await answerer.shared_tokens()
            example = await _example(answerer, recipe, usable[0])
            piece_tokens = await self._piece_tokens(answerer, usable[:_VALUES_COUNTED])
            measured = await speed.measure(answerer, recipe, usable, self.most_requests)
            transport.report(_tokens_of(measured.answers), {})
        share = len(usable) / len(requests)
        output = mean(answer.completion_tokens or 0 for answer in measured.answers[: len(usable)])
        if isinstance(recipe, TextRecipe) and recipe.scores_labels:
            # Each step in the search for a label sends the prompt again, and finds it in the cache.
            shared += prompt / share * max(0, output - 1)
            prompt *= max(1, output)
        return Findings(
            prompt_tokens=prompt,
            shared_tokens=float(min(prompt, shared * share)),
            too_long=too_long,
            skipped=skipped,
            completion_tokens=output * share,
            seconds=measured.seconds_a_request * share,
            seconds_to_fill_and_empty=measured.seconds_to_fill_and_empty,
            is_of_a_full_server=measured.is_of_a_full_server,
            example=example,
            piece_tokens=piece_tokens,
            paid={"requests": len(measured.answers), **_tokens_of(measured.answers)},
        )

    async def _piece_tokens(self, answerer: Answerer, rows: Sequence[list[Any]]) -> dict[str, float]:
        if self.other_order is None:
            return {}
        texts: dict[str, list[str]] = {}
        for template in filter(None, (self.other_order.template, self.recipe.template)):
            texts.update({part: [part] for part in template.parts if isinstance(part, str)})
        assert self.recipe.template
        for at in range(len(self.recipe.fields)):
            texts[piece_name(self.recipe.template, at)] = [as_text(row[at] or "") for row in rows]

        async def count(text: str) -> int:
            return await answerer.count_tokens({"prompt": text}) if text.strip() else 0

        return {name: mean(await asyncio.gather(*map(count, each))) for name, each in texts.items()}

    async def _compared(self, rows: list[list[Any]]) -> Comparison:
        recipe, other = self.recipe, self.other_order
        assert other
        places = [recipe.fields.index(name) for name in other.fields]
        async with self.connector.open() as transport:
            as_given, as_reordered = recipe.answerer(transport), other.answerer(transport)
            firsts = await asyncio.gather(*(as_given.answer([row]) for row in rows))
            reordered = [[*(row[at] for at in places), *row[len(places) :]] for row in rows]
            seconds = await asyncio.gather(*(as_reordered.answer([row]) for row in reordered))
            answers = [answer for (answer,) in (*firsts, *seconds)]
            transport.report(_tokens_of(answers), {})
        pairs = [(one.value, other.value) for (one,), (other,) in zip(firsts, seconds, strict=True)]
        pairs = [pair for pair in pairs if pair != (None, None)]
        paid = {"requests": len(answers), **_tokens_of(answers)}
        return Comparison(len(pairs), sum(one == other for one, other in pairs), paid)


def _tokens_of(answers: Sequence[Answer]) -> dict[str, int]:
    return {name: sum(getattr(one, name) or 0 for one in answers) for name in ("prompt_tokens", "completion_tokens")}


def _values_if_any(request: str) -> list[Any] | None:
    try:
        return inputs.decode(request)
    except RowError:
        return None


async def _cost(answerer: Answerer, request: str) -> tuple[int, bool] | None:
    try:
        return await answerer.cost(inputs.decode(request))
    except RowError as error:
        return 0, (await answerer.blame(error)).kind == "too_long"


async def _example(answerer: Answerer, recipe: Recipe, values: list[Any]) -> str | None:
    try:
        return await answerer.shown(values) or recipe.shown(values, answerer.markers)
    except RowError:  # it is too long until it is shortened
        return None
