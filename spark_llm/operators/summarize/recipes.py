"""The requests of a summary. A partial answer is combined with others, so it must be whole and not empty."""

from __future__ import annotations

import asyncio
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from spark_llm.errors import RowError
from spark_llm.requests.answer import Answer
from spark_llm.requests.answerer import Answerer, Refused
from spark_llm.requests.text import packing
from spark_llm.requests.text.examples import Wording
from spark_llm.requests.text.generation import TextAnswerer
from spark_llm.requests.text.prompts import Row
from spark_llm.requests.text.recipe import TextRecipe
from spark_llm.schema.json_text import as_text
from spark_llm.transport.messages import Transport

# A row ends in one of these and the instruction, so they are in checkpoints' keys and must never change.
OF_A_PART = "\n\nThe text above is one part of a longer one. For this part: "
OF_ANSWERS = (
    "\n\nThe passages above are answers for the parts of one text, in order. Combine them into one answer to this: "
)
FOR_THE_MODEL = {OF_A_PART: OF_A_PART, OF_ANSWERS: OF_ANSWERS}
"""What is sent in place of each. It may change freely, but a chunk leaves room for only eight tokens more."""
_WORDS_A_TOKEN = 0.5
_LEAST_CHARACTERS_TO_SPLIT = 32
_MOST_SPLITS = 4
Summary = TypeVar("Summary", bound="SummaryRecipe")


@dataclass(frozen=True, repr=False, eq=False)
class SummaryRecipe(TextRecipe):
    """A row is a chunk of text and then our wording. Only vLLM counts tokens, so elsewhere a chunk may not fit."""

    is_whole_prompt = False
    splits_on_refusal = True
    takes_truncate = False

    def with_wording(self: Summary, wording: str) -> Summary:
        """Returns the recipe with each example ending as a real chunk does."""
        around = Wording(after=_as_sent(wording))
        return replace(self, shots=tuple((around.round(text), answer) for text, answer in self.shots))


@dataclass(frozen=True, repr=False, eq=False)
class PartRecipe(SummaryRecipe):
    chunk_tokens: int = 0
    wording: str = ""

    faults_of_older_formats = (r"error_kind is null and value not rlike '\\S'",)

    def answerer(self, transport: Transport) -> Answerer:
        return _PartAnswerer(self, transport)

    def room(self, answers_in_a_chunk: int) -> int:
        """Returns the tokens that a partial answer may have.

        Several answers must fit a chunk, so that each level of the tree is smaller than the last.
        """
        if self.thinks or self.thinking.is_forced:  # its reasoning takes most of the room, and is not passed on
            return self.most_tokens
        return min(self.most_tokens, self.chunk_tokens // answers_in_a_chunk - 2)


@dataclass(frozen=True, repr=False, eq=False)
class FinalRecipe(SummaryRecipe):
    of_parts: PartRecipe | None = None
    endings: tuple[str, str] = ("", "")
    """Our wording after a text, and after the answers for its parts."""

    def answerer(self, transport: Transport) -> Answerer:
        return _FinalAnswerer(self, transport)


class _SummaryAnswerer(TextAnswerer):
    async def ask(self, row: Row, most_tokens: int, *, reusable: bool = True) -> Answer:
        """Asks about a chunk, and if it does not fit, again with the examples bare.

        A chunk's size allows for the examples as they were given. Allowing for our wording would change its key.
        """
        row = replace(row, texts=[_as_sent(text) for text in row.texts])
        try:
            attempts = [answer := await super().ask(row, most_tokens, reusable=reusable)]
            if not (self._is_cut_by_context(answer) and self._recipe.shots):
                return answer
        except Refused as refusal:
            attempts = []
            if refusal.kind != "too_long" or not self._recipe.shots:
                raise
        bare = replace(row, shots=bare_shots(self._recipe))
        return (await super().ask(bare, most_tokens, reusable=reusable)).after(*attempts)

    def _is_cut_by_context(self, answer: Answer) -> bool:
        return answer.error_kind == "cut_off" and answer.tokens >= (self.info.max_model_len or math.inf)

    def _can_split(self, text: str) -> bool:
        return len(text) >= _LEAST_CHARACTERS_TO_SPLIT and not self.can_tokenize


def _as_sent(prompt: str) -> str:
    """Replaces the last of our wordings in the prompt, which is the one that follows the chunk."""
    in_keys = max(FOR_THE_MODEL, key=prompt.rfind)
    before, found, after = prompt.rpartition(in_keys)
    return before + FOR_THE_MODEL[in_keys] + after if found else prompt


def bare_shots(recipe: TextRecipe) -> tuple[tuple[str, str], ...]:
    return tuple((as_text(given), answer) for given, answer in recipe.options.get("examples") or ())


class _PartAnswerer(_SummaryAnswerer):
    def __init__(self, recipe: PartRecipe, transport: Transport) -> None:
        super().__init__(recipe, transport)
        self._part = recipe

    async def ask_to_fit(self, row: Row) -> Answer:
        text = row.texts[0].removesuffix(self._part.wording)
        answer = await self.unless_too_long(self._ask_at_most_twice(row), can_split=self._can_split(text))
        return answer or await self.ask_in_halves(row, text)

    async def ask_in_halves(self, row: Row, text: str) -> Answer:
        rows = [replace(row, texts=[half + self._part.wording]) for half in packing.halves(text)]
        return _joined(await asyncio.gather(*map(self.ask_to_fit, rows)))

    async def _ask_at_most_twice(self, row: Row) -> Answer:
        """Asks about a chunk, and if its answer is cut or empty, once more in halves and for a shorter one."""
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


class _FinalAnswerer(_SummaryAnswerer):
    def __init__(self, recipe: FinalRecipe, transport: Transport) -> None:
        super().__init__(recipe, transport)
        self._endings = recipe.endings
        self._parts = _PartAnswerer(recipe.of_parts, transport) if recipe.of_parts else None

    async def ask_to_fit(self, row: Row) -> Answer:
        """Answers a text, and if it does not fit, answers its halves and then their answers."""
        (of_text, of_answers), earlier = self._endings, list[Answer]()
        for _ in range(_MOST_SPLITS):
            text = row.texts[0].removesuffix(of_answers if row.texts[0].endswith(of_answers) else of_text)
            answer = await self.unless_too_long(super().ask_to_fit(row), can_split=self._can_split(text))
            if answer and (self.can_tokenize or not self._is_cut_by_context(answer)):
                return answer.after(*earlier)
            assert self._parts
            parts = await self._parts.ask_in_halves(row, text)
            if parts.after(*filter(None, [answer])).error_kind:
                return parts.after(*earlier)
            earlier.append(parts)
            row = replace(row, texts=[parts.value + of_answers])
        return (await super().ask_to_fit(row)).after(*earlier)


def _joined(answers: Sequence[Answer]) -> Answer:
    """Returns one that failed, or else all of them as one text. It has the tokens of all."""
    answer = next((one for one in answers if one.error_kind), answers[0])
    if not answer.error_kind:
        answer.value = answer.text = packing.SEPARATOR.join(one.value for one in answers)
    return answer.after(*(other for other in answers if other is not answer))


def _is_cut_or_empty(answer: Answer) -> bool:
    return answer.error_kind == "cut_off" or not (answer.error_kind or answer.value.strip())
