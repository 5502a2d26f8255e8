"""Gives each row its outcome, whatever its recipe: answered, skipped or failed, and what that rests on."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Sequence
from typing import Any

from spark_llm.errors import RowError
from spark_llm.requests.answer import Answer
from spark_llm.requests.answerer import TOO_MUCH_TEXT
from spark_llm.requests.conditions import Conditions
from spark_llm.requests.recipe import Recipe
from spark_llm.stats import row_failure
from spark_llm.transport.messages import Transport

_TOO_DEEP = "A value in the row is nested too deeply. Flatten it, or cast it to string."


class Answering:
    def __init__(
        self,
        recipe: Recipe,
        transport: Transport,
        decode: Callable[[Any], list[Any]],
        conditions: Conditions | None = None,
        *,
        check_value: Callable[[Any], object] | None = None,
    ) -> None:
        """Prepares to answer a recipe's rows.

        `decode` gives a row's values. `conditions` are for answers that will be stored. `check_value` raises RowError
        for a value that cannot be handed to Spark.
        """
        self._check_value = check_value
        self._answerer = recipe.answerer(transport)
        self._decode = decode
        self._conditions = conditions
        self._context = transport.info.max_model_len
        self._raises = recipe.options.get("on_error") == "raise"
        self._takes_truncate = recipe.takes_truncate
        self.width = self._answerer.width

    async def answer(self, rows: Sequence[Any]) -> list[Answer]:
        """Returns an Answer for each row. A row may be its Answer already, from an earlier evaluation."""
        if Answer in map(type, rows):
            unanswered = [row for row in rows if not isinstance(row, Answer)]
            new = iter(await self.answer(unanswered) if unanswered else ())
            return [row if isinstance(row, Answer) else next(new) for row in rows]
        try:
            values = list(map(self._decode, rows))
            answers = await self._answerer.answer(values)
        except (RowError, RecursionError) as error:
            if len(rows) > 1:
                return [answer for row in rows for answer in await self.answer([row])]
            values = [[]]
            answers = [Answer().fail(error if isinstance(error, RowError) else RowError("bad_input", _TOO_DEEP))]
        for answer, row in zip(answers, values, strict=True):
            if self._check_value:
                try:
                    self._check_value(answer.value)
                except RowError as error:
                    answer.fail(error)
            if answer.error_message == TOO_MUCH_TEXT and self._takes_truncate:
                answer.error_message += " Or try truncate=True."
            if self._raises and answer.error:
                raise row_failure(**answer.error)
            if self._conditions:
                answer.conditions = self._conditions.of(answer, row)
                answer.context_limit = (self._context or 0) if self._met_the_context(answer) else None
        return answers

    def _met_the_context(self, answer: Answer) -> bool:
        is_cut_by_it = answer.finish_reason == "length" and self._context and answer.tokens >= self._context
        return bool(answer.truncated or answer.error_kind == "too_long" or is_cut_by_it)


class MixedAnswering:
    """For several recipes in one pass. A row is the number of its recipe, and then what that recipe takes."""

    def __init__(self, parts: Sequence[Answering]) -> None:
        self._parts = parts
        self.width = max(part.width for part in parts)

    async def answer(self, rows: Sequence[tuple[int, Any]]) -> list[Answer]:
        if len(numbers := sorted({number for number, _ in rows})) == 1:
            return await self._parts[numbers[0]].answer([row for _, row in rows])
        groups = await asyncio.gather(*(self.answer([row for row in rows if row[0] == one]) for one in numbers))
        by_part = dict(zip(numbers, map(iter, groups), strict=True))
        return [next(by_part[number]) for number, _ in rows]
