"""What a task does with its partition, for every recipe: rows in, answers out, in order."""

from __future__ import annotations

import asyncio
from collections import Counter, deque
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from contextlib import asynccontextmanager, closing
from typing import Any

import pandas as pd
from pyspark import TaskContext

from spark_llm.driver.connectors import Connector
from spark_llm.errors import RowError, leaving_task, without_quotation
from spark_llm.rows.answer import Answer
from spark_llm.rows.answerer import nested_too_deeply, row_failure
from spark_llm.rows.mixed import MixedRecipe
from spark_llm.rows.recipe import Recipe
from spark_llm.stats import ErrorRate
from spark_llm.table import columns, inputs
from spark_llm.table.ordered_map import Handler, OrderedMap
from spark_llm.transport.driver_link import TaskEnd
from spark_llm.transport.messages import Transport

_REPORT_DELAY = 0.25


class _Tally:
    """Gathers a task's counts, and sends them on a few times a second."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self._unsent: Counter[str] = Counter()
        self._examples: dict[str, str] = {}

    def add(self, answer: Answer) -> None:
        counts = self._unsent
        if not counts:
            asyncio.get_running_loop().call_later(_REPORT_DELAY, self.send)
        counts["rows"] += 1
        if answer.reused:
            counts["reused_rows"] += 1
        else:
            counts["prompt_tokens"] += answer.prompt_tokens or 0
            counts["completion_tokens"] += answer.completion_tokens or 0
        if answer.finish_reason == "length":
            counts["cut_off"] += 1
        if answer.truncated:
            counts["truncated"] += 1
        if answer.error_kind:
            counts[f"error.{answer.error_kind}"] += 1
            self._examples.setdefault(answer.error_kind, without_quotation(answer.error_message or ""))

    def send(self) -> None:
        if self._unsent:
            self._transport.report(dict(self._unsent), dict(self._examples))
            self._unsent.clear()


def answer_batches(
    recipe: Recipe | MixedRecipe,
    connector: Connector,
    call: str,
    batches: Iterable[list[Any]],
    decode: Callable[[Any], list[Any]],
    flush: Callable[[], None] | None = None,
) -> Iterator[list[Answer]]:
    @asynccontextmanager
    async def open_handler() -> AsyncIterator[Handler[list[Any], list[Answer]]]:
        async with connector.open(call) as transport:
            answerer, tally, active = recipe.answerer(transport), _Tally(transport), 0

            async def answer(rows: list[Any]) -> list[Answer]:
                if any(isinstance(row, Answer) for row in rows):  # from an earlier evaluation
                    unanswered = [row for row in rows if not isinstance(row, Answer)]
                    new = iter(await answer(unanswered) if unanswered else ())
                    return [row if isinstance(row, Answer) else next(new) for row in rows]
                try:
                    return await answerer.answer([decode(row) for row in rows])
                except (RowError, RecursionError) as error:
                    if len(rows) == 1:
                        return [Answer().fail(error if isinstance(error, RowError) else nested_too_deeply())]
                    return [one for row in rows for one in await answer([row])]

            async def handle(rows: list[Any]) -> list[Answer]:
                nonlocal active
                active += 1
                answers = await answer(rows)
                active -= 1
                for one in answers:
                    tally.add(one)
                    if one.error and recipe.options.get("on_error") == "raise":
                        raise row_failure(**one.error)
                if not active:  # under a limit, Spark ends the worker as soon as it has its rows
                    tally.send()
                return answers

            try:
                yield Handler(handle, answerer.width)
            finally:
                tally.send()

    step = recipe.rows_per_request
    groups = ([rows[start : start + step] for start in range(0, len(rows), step)] for rows in batches)
    ordered = OrderedMap(open_handler, inputs.size_of, lambda answers: sum([answer.size for answer in answers]))
    with leaving_task(), closing(ordered.run(groups, flush)) as results:
        for batch in results:
            yield [answer for answers in batch for answer in answers]


def to_records(
    recipes: list[Recipe], connector: Connector, call: str, batches: Iterable[pd.DataFrame]
) -> Iterator[pd.DataFrame]:
    """For the table runner. Each request says in `part` which recipe it belongs to."""
    names = ["part", *columns.IDENTITY]
    keys: deque[list[tuple[Any, ...]]] = deque()

    def read() -> Iterator[list[tuple[int, str]]]:
        for batch in batches:
            keys.append(list(zip(*(batch[name].tolist() for name in names), strict=True)))
            yield list(zip(batch["part"].tolist(), batch["request"].tolist(), strict=True))

    def decode(row: tuple[int, str]) -> list[Any]:
        return [row[0], inputs.decode(row[1])]

    for answers in answer_batches(MixedRecipe(recipes), connector, call, read(), decode):
        pairs = zip(keys.popleft(), answers, strict=True)
        records = [(*key, *columns.to_record(one, recipes[key[0]].stored_as)) for key, one in pairs]
        yield pd.DataFrame(records, columns=["part", *columns.RECORD], dtype=object)


def within_error_rate(
    batches: Iterable[list[Answer]], limit: float | None, connector: Connector, call: str
) -> Iterator[list[Answer]]:
    """For a lazy UDF, which has no end but that of its tasks."""
    rate = ErrorRate(limit)
    for answers in batches:
        errors = [f"{one.error_kind}: {one.error_message}" for one in answers if one.error_kind]
        asked = sum(not answer.is_blank for answer in answers)
        rate += ErrorRate(limit, asked, len(errors), without_quotation(errors[0]) if errors else "")
        yield answers
    if limit != 1 and connector.link and (context := TaskContext.get()):
        end = TaskEnd(call, context.stageId(), context.partitionId(), context.taskAttemptId(), rate)
        # Without the driver, the job's bound holds only if each partition keeps to it.
        rate = connector.link.ask(end, ErrorRate) or rate
    with leaving_task():
        rate.check()
