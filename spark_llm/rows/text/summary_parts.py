"""The requests of a summary. A partial answer is combined with others, so it must be whole and not empty."""

from __future__ import annotations

import asyncio
import math
from dataclasses import dataclass, replace
from typing import TypeVar

from spark_llm.errors import RowError
from spark_llm.rows.answer import Answer
from spark_llm.rows.answerer import Answerer, Refused
from spark_llm.rows.template import as_text
from spark_llm.rows.text import packing
from spark_llm.rows.text.examples import Wording
from spark_llm.rows.text.generation import TextAnswerer, TextRecipe
from spark_llm.rows.text.prompts import Row
from spark_llm.transport.messages import Transport

_WORDS_A_TOKEN = 0.5
Summary = TypeVar("Summary", bound="SummaryRecipe")


@dataclass(frozen=True, repr=False, eq=False)
class SummaryRecipe(TextRecipe):
    """A row is a chunk of text and then our wording."""

    is_whole_prompt = False

    def answerer(self, transport: Transport) -> Answerer:
        return _SummaryAnswerer(self, transport)

    def with_wording(self: Summary, wording: str) -> Summary:
        """Each example then ends as a real chunk does."""
        return replace(self, shots=tuple((Wording(after=wording).round(text), answer) for text, answer in self.shots))


@dataclass(frozen=True, repr=False, eq=False)
class PartRecipe(SummaryRecipe):
    chunk_tokens: int = 0
    wording: str = ""

    def answerer(self, transport: Transport) -> Answerer:
        return _PartAnswerer(self, transport)

    def room(self, answers_in_a_chunk: int) -> int:
        """Several answers must fit a chunk, so that each level of the tree is smaller than the last."""
        if self.thinks or self.thinking.is_forced:  # its reasoning takes most of the room, and is not passed on
            return self.most_tokens
        return min(self.most_tokens, self.chunk_tokens // answers_in_a_chunk - 2)


class _SummaryAnswerer(TextAnswerer):
    async def ask(self, row: Row, most_tokens: int, *, reusable: bool = True) -> Answer:
        """A chunk's size allows for the examples as they were given. Allowing for our wording would change its key."""
        try:
            attempts = [answer := await super().ask(row, most_tokens, reusable=reusable)]
            has_met_context = answer.error_kind == "cut_off" and answer.tokens >= (self.info.max_model_len or math.inf)
            if not (has_met_context and self._recipe.shots):
                return answer
        except Refused as refusal:
            attempts = []
            if refusal.kind != "too_long" or not self._recipe.shots:
                raise
        bare = replace(row, shots=bare_shots(self._recipe))
        return (await super().ask(bare, most_tokens, reusable=reusable)).after(*attempts)


def bare_shots(recipe: TextRecipe) -> tuple[tuple[str, str], ...]:
    return tuple((as_text(given), answer) for given, answer in recipe.options.get("examples") or ())


class _PartAnswerer(_SummaryAnswerer):
    def __init__(self, recipe: PartRecipe, transport: Transport) -> None:
        super().__init__(recipe, transport)
        self._part = recipe

    async def ask_to_fit(self, row: Row) -> Answer:
        """A chunk whose answer is cut or empty is asked about once more, in halves and for a shorter answer."""
        recipe = self._part
        first = await self.ask(row, recipe.room(3))
        if not _is_cut_or_empty(first):
            return first
        words = max(1, int(_WORDS_A_TOKEN * min(recipe.room(4), recipe.chunk_tokens // 4)))
        halves = packing.halves(row.texts[0].removesuffix(recipe.wording))
        rows = [replace(row, texts=[f"{half}{recipe.wording}\nUse at most {words} words."]) for half in halves]
        answers = await asyncio.gather(*(self.ask(one, recipe.room(4)) for one in rows))
        answer = next((one for one in answers if one.error_kind or _is_cut_or_empty(one)), answers[0])
        answer.after(first, *(other for other in answers if other is not answer))
        if answer.error_kind == "cut_off":
            fix = "Ask for a shorter answer in the instruction, or raise chunk_tokens or max_model_len."
            return answer.fail(RowError("cut_off", f"The answer for a part was cut off, twice. {fix}"))
        if _is_cut_or_empty(answer):
            fix = "Say in the instruction what to write where there is nothing to report."
            return answer.fail(RowError("invalid_output", f"The answer for a part was empty, twice. {fix}"))
        if not answer.error_kind:
            answer.value = answer.text = packing.SEPARATOR.join(one.value for one in answers)
        return answer


def _is_cut_or_empty(answer: Answer) -> bool:
    return answer.error_kind == "cut_off" or not (answer.error_kind or answer.value.strip())
