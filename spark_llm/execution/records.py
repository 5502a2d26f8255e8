"""A task of a call over a whole table: requests in, records out."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import pandas as pd

from spark_llm.errors import SparkLLMError, without_footer
from spark_llm.execution.partition import UNANSWERED, AnswersRows, answer_batches
from spark_llm.requests.answer import Answer
from spark_llm.requests.answering import Answering, MixedAnswering
from spark_llm.requests.conditions import Conditions
from spark_llm.requests.frames import columns, inputs
from spark_llm.requests.recipe import Recipe
from spark_llm.serving.connectors import Connector
from spark_llm.stats import CALL_FAILED
from spark_llm.transport.messages import Transport

FAILURE = -1
"""The `part` of a record that holds the error which ended its task."""
_COLUMNS = ["part", *columns.RECORD]


class _UntilFailure:
    """After an error of the job's, rows stay unanswered, and the answers that have come are still given back."""

    def __init__(self, answering: AnswersRows, transport: Transport, failures: list[SparkLLMError]) -> None:
        self.width = answering.width
        self._answering, self._transport, self._failures = answering, transport, failures

    async def answer(self, rows: Sequence[Any]) -> list[Answer]:
        if not self._failures:
            try:
                return await self._answering.answer(rows)
            except SparkLLMError as error:
                self._failures.append(error)
                self._transport.report({CALL_FAILED: 1}, {})
        return [UNANSWERED] * len(rows)


def to_records(
    parts: Sequence[tuple[Recipe, Conditions]],
    connector: Connector,
    call: str,
    return_partial_on_error: bool,
    batches: Iterable[pd.DataFrame],
) -> Iterator[pd.DataFrame]:
    """Answers a partition's requests, and yields their records.

    With `return_partial_on_error`, an error becomes the last record, since a task that fails would lose its answers.
    """
    keys: deque[list[tuple[Any, ...]]] = deque()
    failures: list[SparkLLMError] = []

    def answering(transport: Transport) -> AnswersRows:
        mixed = MixedAnswering([Answering(recipe, transport, inputs.decode, held) for recipe, held in parts])
        return _UntilFailure(mixed, transport, failures) if return_partial_on_error else mixed

    def read() -> Iterator[list[tuple[int, str]]]:
        for batch in batches:
            if failures:
                return
            keys.append(list(zip(*(batch[name].tolist() for name in ("part", *columns.IDENTITY)), strict=True)))
            yield list(zip(batch["part"].tolist(), batch["request"].tolist(), strict=True))

    step = min(recipe.rows_per_request for recipe, _ in parts)
    try:
        for answers in answer_batches(answering, connector, call, read(), rows_per_request=step):
            pairs = [(key, one) for key, one in zip(keys.popleft(), answers, strict=True) if one is not UNANSWERED]
            records = [(*key, *columns.to_record(one, parts[key[0]][0].stored_as), call) for key, one in pairs]
            yield pd.DataFrame(records, columns=_COLUMNS, dtype=object)
    except SparkLLMError as error:
        if not return_partial_on_error:
            raise
        failures.append(error)
    if failures:
        said = Answer(error_kind=type(failures[0]).__name__, error_message=without_footer(str(failures[0])))
        record = FAILURE, "", 0, 0, *columns.to_record(said, "text"), call
        yield pd.DataFrame([record], columns=_COLUMNS, dtype=object)
