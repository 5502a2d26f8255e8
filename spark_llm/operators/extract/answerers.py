"""Sends the requests of `extract`, and turns their replies into readings."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import msgspec

from spark_llm.errors import ConfigError, InferenceError, RowError
from spark_llm.operators.extract import chunking, wording
from spark_llm.operators.extract.chunking import Chunk, Cut, Segment
from spark_llm.operators.extract.doubts import Choice, Question
from spark_llm.operators.extract.readings import Reading, ReadingsOfAWhole, value_probabilities
from spark_llm.requests.answer import Answer
from spark_llm.requests.answerer import Answerer, Refused
from spark_llm.requests.template import Template
from spark_llm.requests.text import packing
from spark_llm.requests.text.generation import USUAL_TOKENS, TextAnswerer
from spark_llm.requests.text.prompts import Row, read_row
from spark_llm.requests.text.recipe import TextRecipe
from spark_llm.transport import replies
from spark_llm.transport.messages import Transport

if TYPE_CHECKING:
    from spark_llm.operators.extract.recipes import DocumentRecipe

_LEAST_CHARACTERS_TO_SPLIT = 64
_OF_A_CHOICE = ("system", "adapter", "chat", "thinking", "reasoning_effort", "cache", "timeout", "seed")


class _Reader(TextAnswerer):
    """Gets the probability of each value too, where the server gives them."""

    def __init__(self, recipe: TextRecipe, document: DocumentRecipe, transport: Transport) -> None:
        super().__init__(recipe, transport)
        self._document = document
        # vLLM gives them for next to nothing, so a later call can set min_probability without paying again.
        is_wanted = self.info.version or document.has_evidence or document.min_probability is not None
        self._asks_for_logprobs = bool(is_wanted) and not self.info.gives_logits
        self._takes_logprobs = False

    def _may_share(self, row: Row) -> bool:
        return not self._asks_for_logprobs and super()._may_share(row)

    async def _post(
        self, body: dict[str, Any], limit: int, reusable: bool, may_share: bool
    ) -> tuple[replies.Completion, bool]:
        if not self._asks_for_logprobs:
            return await super()._post(body, limit, reusable, may_share)
        try:
            reply = await super()._post({**body, "logprobs": True if self._chat else 0}, limit, reusable, may_share)
            self._takes_logprobs = True
        except Refused as refusal:
            if self._takes_logprobs or refusal.kind == "too_long" or refusal.status not in (400, 403, 422):
                raise
            reply = await super()._post(body, limit, reusable, may_share)
            self._asks_for_logprobs = False
        return reply

    async def _read_choice(
        self, choice: replies.Choice, usage: replies.Usage, reused: bool, users_limit: int | None
    ) -> Answer:
        answer = await super()._read_choice(choice, usage, reused, users_limit)
        if answer.error_kind:
            return answer
        if choice.logprobs and (tokens := choice.logprobs.of_each_token()):
            answer.extras = {"value_probabilities": value_probabilities(tokens, answer.text or "")}
        elif self._document.min_probability is not None:
            raise InferenceError(f"{self.info.model} gives no log-probabilities. Leave min_probability out.")
        return answer

    async def read(self, row: Row, segments: Sequence[Segment]) -> tuple[list[Reading], Answer]:
        """Returns the readings of some of a row's text, and what they have cost or why one has failed."""
        shown = replace(row, texts=chunking.texts_of(segments, len(row.texts)))
        can_split = _can_split([one.text for one in segments])
        if (answer := await self.unless_too_long(self.ask_to_fit(shown), can_split=can_split)) is None:
            return await self.read_in_halves(row, segments)
        probabilities = (answer.extras or {}).get("value_probabilities")
        return [Reading(answer.text or "", [one.place for one in segments], probabilities)], answer

    async def read_in_halves(self, row: Row, segments: Sequence[Segment]) -> tuple[list[Reading], Answer]:
        (upper, first), (lower, second) = await asyncio.gather(
            *(self.read(row, half) for half in chunking.halves(segments))
        )
        return [*upper, *lower], second.after(first) if second.error_kind else first.after(second)


def _can_split(texts: Sequence[str]) -> bool:
    return max(map(len, texts), default=0) >= _LEAST_CHARACTERS_TO_SPLIT


def _in_place_of(paid: Answer, **fields: Any) -> Answer:
    """Returns an answer with these fields and the tokens of `paid`, unless that has failed."""
    return paid if paid.error_kind else Answer(finish_reason="stop", is_cached=True, **fields).after(paid)


class DocumentAnswerer(_Reader):
    def __init__(self, recipe: DocumentRecipe, transport: Transport) -> None:
        super().__init__(recipe, recipe, transport)
        assert recipe.of_chunks
        self.of_chunks = _Reader(recipe.of_chunks, recipe, transport)
        self._room: asyncio.Future[int] | None = None

    async def ask_to_fit(self, row: Row) -> Answer:
        if answer := await self.unless_too_long(super().ask_to_fit(row), can_split=_can_split(row.texts)):
            return answer
        segments = [Segment(column, 0, text) for column, text in enumerate(row.texts)]
        readings, paid = await self.of_chunks.read_in_halves(row, segments)
        return _in_place_of(paid, text="", extras=msgspec.to_builtins(ReadingsOfAWhole(readings)))

    async def cut(self, values: list[Any]) -> list[Cut]:
        """Cuts a row into chunks, and returns none if it fits one request."""
        if (row := read_row(self._document, values)) is None or not row.texts:
            return []
        self._room = self._room or asyncio.ensure_future(self._room_for_text())
        room, chunk_tokens = await asyncio.shield(self._room), self._document.chunk_tokens
        budget = chunk_tokens if chunk_tokens and not self.info.max_model_len else min(room, chunk_tokens or room)
        return await chunking.cut(row.texts, values[len(row.texts) :], budget, self._tokens)

    async def _room_for_text(self) -> int:
        context = self.info.max_model_len or packing.CONTEXT_IF_UNKNOWN
        assert self._document.for_measuring
        fixed = await TextAnswerer(self._document.for_measuring, self._transport)._count(self._trivial_row())
        answer = self.options.get("max_tokens") or min(USUAL_TOKENS, context // 4)
        if (room := context - fixed - answer) < packing.LEAST_CHUNK_TOKENS:
            raise ConfigError(
                f"The list of fields takes {fixed:,} tokens, and with an answer of {answer:,} leaves no room "
                f"for text in a context of {context:,}. Ask for fewer fields, lower max_tokens, or raise max_model_len."
            )
        return int(room)

    async def _tokens(self, text: str) -> int:
        return await self.count_tokens({"prompt": self.markers.escape(text), "add_special_tokens": False})


class _StageAnswerer(Answerer):
    def __init__(self, document: DocumentRecipe, transport: Transport) -> None:
        super().__init__(document.options, transport)
        self._recipe = document
        self._document = document.answerer(transport)

    async def answer(self, rows: Sequence[list[Any]]) -> list[Answer]:
        try:
            return [await self._answer(rows[0][0])]
        except RowError as error:
            return [Answer().fail(await self._document.blame(error))]

    async def _answer(self, json: str) -> Answer:
        raise NotImplementedError

    async def _read(self, chunk: Chunk) -> Answer:
        row = read_row(self._recipe, chunk.values)
        assert row
        readings, paid = await self._document.of_chunks.read(row, chunk.segments)
        return _in_place_of(paid, value=msgspec.json.encode(readings).decode())


class ChunkAnswerer(_StageAnswerer):
    async def _answer(self, json: str) -> Answer:
        return await self._read(msgspec.json.decode(json, type=Chunk))

    async def cost(self, values: list[Any]) -> tuple[int, bool] | None:
        return await self._document.of_chunks.cost(msgspec.json.decode(values[0], type=Chunk).values_as_shown)

    async def shared_tokens(self) -> int:
        return await self._document.shared_tokens()


class DoubtAnswerer(_StageAnswerer):
    async def _answer(self, json: str) -> Answer:
        question = msgspec.json.decode(json, type=Question)
        return await (self._choose(question) if isinstance(question, Choice) else self._read(question.chunk))

    async def _choose(self, choice: Choice) -> Answer:
        labels = [self.markers.escape(value) for value in choice.values]
        options: Any = {name: value for name, value in self.options.items() if name in _OF_A_CHOICE}
        options.update(choices=labels, truncate=True)
        template = Template.parse("{passages}\n\n{question}")
        recipe = TextRecipe(options, template, thinking=self._recipe.thinking, server=self.info)
        values = ["\n\n".join(choice.passages), wording.question(choice.field, choice.description, labels)]
        (answer,) = await recipe.answerer(self._transport).answer([values])
        return answer if answer.error_kind else _in_place_of(answer, value=str(labels.index(answer.value)))
