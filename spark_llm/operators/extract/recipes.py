"""The requests of `extract`: for a document that fits, for each chunk of one that does not, and for their merging."""

from __future__ import annotations

import asyncio
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Any

import msgspec

from spark_llm import limits
from spark_llm.errors import ConfigError, RowError
from spark_llm.operators.extract import evidence, merging, wording
from spark_llm.operators.extract.evidence import Trace
from spark_llm.operators.extract.fields import FieldSchema, Path, as_json, spelt
from spark_llm.operators.extract.merging import Piece
from spark_llm.requests.answer import Answer
from spark_llm.requests.answerer import Answerer
from spark_llm.requests.recipe import Recipe
from spark_llm.requests.template import Template
from spark_llm.requests.text import packing
from spark_llm.requests.text.generation import USUAL_TOKENS, TextAnswerer
from spark_llm.requests.text.prompts import Row, read_row
from spark_llm.requests.text.recipe import TextRecipe
from spark_llm.schema.json_text import as_text
from spark_llm.schema.structured import Shape
from spark_llm.serving.vllm.markers import Markers
from spark_llm.transport.messages import Transport

_OVERLAP = 0.1
_MOST_OVERLAP_TOKENS = 200
_LEAST_CHARACTERS_TO_SPLIT = 64
_RIVALS_AT_ONCE = 4
_LONGEST_RIVAL = 200
_OF_A_DECISION = ("system", "adapter", "chat", "thinking", "reasoning_effort", "cache", "timeout", "seed")


class Chunk(msgspec.Struct):
    values: list[Any]
    """Those of its row, with only a part of the long ones."""
    offsets: list[int]
    """Where each of the template's values begins in its column."""
    repeats_until: int = 0


class ChunkAnswer(msgspec.Struct):
    value: str
    """As JSON."""
    traces: list[Trace]
    repeats_until: int


@dataclass(frozen=True, repr=False, eq=False)
class DocumentRecipe(TextRecipe):
    has_evidence: bool = False
    chunk_tokens: int | None = None
    of_chunks: TextRecipe | None = None
    """It always asks for quotes, by which the chunks' answers are merged."""
    for_measuring: TextRecipe | None = None
    """The same in the wording of the keys, so that another wording cuts the same chunks. One too long is halved."""

    @property
    def field_schema(self) -> FieldSchema:
        assert isinstance(self.schema, FieldSchema)
        return self.schema

    @property
    def extra_details(self) -> dict[str, Shape]:
        return {"evidence": evidence.SHAPE} if self.has_evidence else {}

    def answerer(self, transport: Transport) -> DocumentAnswerer:
        return DocumentAnswerer(self, transport)

    def in_older_formats(self) -> None:
        """Returns None, since those formats are older than this verb."""

    def _own_part_of_the_key(self) -> dict[str, Any]:
        columns = self.fields if self.has_evidence else None  # the evidence names them
        return {
            **super()._own_part_of_the_key(),
            "recipe": "extract",
            "columns": columns,
            "chunk_tokens": self.chunk_tokens,
        }


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class _OfChunks(Recipe):
    """A row is one text of JSON, which an earlier stage of the call has written."""

    document: DocumentRecipe

    arguments = ("json",)
    most_characters = 4 * limits.LINE_CHARACTERS

    @classmethod
    def of(cls, document: DocumentRecipe) -> Any:
        options: Any = {name: value for name, value in document.options.items() if name != "where"}
        return cls(options, document=document, stage_of=document)

    @property
    def is_greedy(self) -> bool:
        return self.document.is_greedy

    @property
    def conditions(self) -> list[str]:
        return self.document.conditions

    def _own_part_of_the_key(self) -> dict[str, Any]:
        assert self.document.of_chunks
        return {"recipe": self.name, "chunks": self.document.of_chunks.fingerprint(""), "columns": self.document.fields}


class ChunkRecipe(_OfChunks):
    """From a Chunk to a ChunkAnswer."""

    name = "extract from a chunk"
    result = Shape("string")
    stored_as = "text"

    def model_of(self, values: list[Any]) -> str | None:
        return self.document.model_of(_chunk(values).values)

    def shown(self, values: list[Any], markers: Markers) -> str | None:
        return self.document.shown(_chunk(values).values, markers)

    def answerer(self, transport: Transport) -> Answerer:
        return _ChunkAnswerer(self, transport)


class MergeRecipe(_OfChunks):
    """From a list of ChunkAnswers to the document's answer."""

    name = "merge chunks"
    needs_a_request = False

    @classmethod
    def of(cls, document: DocumentRecipe) -> Any:
        return replace(super().of(document), schema=document.schema)

    def _own_part_of_the_key(self) -> dict[str, Any]:
        return {**super()._own_part_of_the_key(), "has_evidence": self.document.has_evidence}

    @property
    def result(self) -> Shape:
        return self.document.result

    @property
    def extra_details(self) -> dict[str, Shape]:
        return self.document.extra_details

    def answerer(self, transport: Transport) -> Answerer:
        return _MergeAnswerer(self, transport)


def _chunk(values: list[Any]) -> Chunk:
    return msgspec.json.decode(values[0], type=Chunk)


def _can_split(row: Row) -> bool:
    return max(map(len, row.texts), default=0) >= _LEAST_CHARACTERS_TO_SPLIT


def _first_failure(answers: Sequence[Answer]) -> Answer | None:
    """Returns the first answer that has failed, or None. It carries the tokens of all the answers."""
    failed = next((one for one in answers if one.error_kind), None)
    return failed and failed.after(*(one for one in answers if one is not failed))


class DocumentAnswerer(TextAnswerer):
    def __init__(self, recipe: DocumentRecipe, transport: Transport) -> None:
        super().__init__(recipe, transport)
        self._document = recipe
        self._columns = [name.replace("`", "") for name in recipe.fields]
        assert recipe.of_chunks
        self.of_chunks = TextAnswerer(recipe.of_chunks, transport)
        self._room: asyncio.Future[int] | None = None

    async def ask_to_fit(self, row: Row) -> Answer:
        offsets = [0] * len(row.texts)
        if (answer := await self.unless_too_long(super().ask_to_fit(row), can_split=_can_split(row))) is None:
            pieces, paid = await self._pieces_of_halves(row, offsets)
            return await self.merged(pieces, paid)
        if self._document.has_evidence and not answer.error_kind:
            answer.extras = {"evidence": [trace.as_evidence() for trace in self._piece(answer, row, offsets).traces]}
        return answer

    async def chunks(self, values: list[Any]) -> list[Chunk]:
        """Cuts a row into chunks, and returns none if it fits one request.

        Short values stand whole in each chunk, and long ones are cut.
        """
        if (row := read_row(self._document, values)) is None or not row.texts:
            return []
        self._room = self._room or asyncio.ensure_future(self._room_for_text())
        room, chunk_tokens = await asyncio.shield(self._room), self._document.chunk_tokens
        budget = chunk_tokens if chunk_tokens and not self.info.max_model_len else min(room, chunk_tokens or room)
        sizes = [len(text.encode(errors="replace")) for text in row.texts]
        if sum(sizes) <= budget or (sum(sizes) < 16 * budget and await self._tokens("\n".join(row.texts)) <= budget):
            return []
        by_size = sorted(range(len(sizes)), key=sizes.__getitem__)
        totals = itertools.accumulate(sizes[at] for at in by_size)
        short = [at for at, total in zip(by_size[:-1], totals, strict=False) if total <= budget // 4]
        repeated = min(_MOST_OVERLAP_TOKENS, int(_OVERLAP * budget))
        budget -= repeated + (await self._tokens("\n".join(row.texts[at] for at in short)) if short else 0)
        chunks = []
        for at in (at for at in range(len(sizes)) if at not in short and row.texts[at]):
            start, before = 0, ""
            for part in await packing.pack([row.texts[at]], budget, self._tokens):
                texts = [text if other in short else "" for other, text in enumerate(row.texts)]
                texts[at] = before + part
                offsets = [0] * len(texts)
                offsets[at] = start - len(before)
                chunks.append(Chunk([*texts, *values[len(texts) :]], offsets, start if before else 0))
                start, before = start + len(part), packing.overlap(part, len(part) * repeated // budget)
        return chunks

    async def answer_chunk(self, chunk: Chunk) -> Answer:
        row = read_row(self._document, chunk.values)
        assert row
        pieces, paid = await self._pieces(row, chunk.offsets)
        if failed := _first_failure(paid):
            return failed
        piece = pieces[0] if len(pieces) == 1 else await merging.merged(pieces, self._decider(paid))
        said = ChunkAnswer(as_json(piece.value), list(piece.traces), chunk.repeats_until)
        return Answer(msgspec.json.encode(said).decode(), finish_reason="stop", is_cached=True).after(*paid)

    async def merged(self, pieces: Sequence[Piece], paid: list[Answer]) -> Answer:
        """Merges the pieces into the document's answer.

        `paid` are the requests that have been made for it, of which one may have failed.
        """
        if failed := _first_failure(paid):
            return failed
        whole = await merging.merged(pieces, self._decider(paid))
        answer = Answer(
            None, as_json(self._document.field_schema.as_a_whole(whole.value)), None, "stop", 0, 0, is_cached=bool(paid)
        ).after(*paid)
        try:
            answer.value = self._document.field_schema.parse(answer.text or "")
        except RowError as error:
            return answer.fail(error)
        if self._document.has_evidence:
            answer.extras = {"evidence": [trace.as_evidence() for trace in whole.traces]}
        return answer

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

    async def _pieces(self, row: Row, offsets: list[int]) -> tuple[list[Piece], list[Answer]]:
        if (answer := await self.unless_too_long(self.of_chunks.ask_to_fit(row), can_split=_can_split(row))) is None:
            return await self._pieces_of_halves(row, offsets)
        return [] if answer.error_kind else [self._piece(answer, row, offsets)], [answer]

    async def _pieces_of_halves(self, row: Row, offsets: list[int]) -> tuple[list[Piece], list[Answer]]:
        at = max(range(len(row.texts)), key=lambda at: len(row.texts[at]))
        first, second = packing.halves(row.texts[at])
        repeated, middle = packing.overlap(first, int(_OVERLAP * len(first))), offsets[at] + len(first)

        def half(text: str, start: int) -> Any:
            return self._pieces(
                replace(row, texts=[*row.texts[:at], text, *row.texts[at + 1 :]]),
                [*offsets[:at], start, *offsets[at + 1 :]],
            )

        (upper, paid), (lower, more) = await asyncio.gather(
            half(first, offsets[at]), half(repeated + second, middle - len(repeated))
        )
        return [*upper, *(replace(one, repeats_until=middle) for one in lower[:1]), *lower[1:]], [*paid, *more]

    def _piece(self, answer: Answer, row: Row, offsets: list[int]) -> Piece:
        value, quotes = self._document.field_schema.split(answer.text or "")
        return Piece(value, evidence.traced(value, quotes, self._columns, row.texts, offsets))

    def _decider(self, paid: list[Answer]) -> merging.Decide:
        async def decide(path: Path, rivals: Sequence[Piece]) -> Piece:
            while len(rivals) > 1:
                groups = [rivals[at : at + _RIVALS_AT_ONCE] for at in range(0, len(rivals), _RIVALS_AT_ONCE)]
                rivals = await asyncio.gather(*(self._likeliest(path, group, paid) for group in groups))
            return rivals[0]

        return decide

    async def _likeliest(self, path: Path, rivals: Sequence[Piece], paid: list[Answer]) -> Piece:
        by_label = {
            self.markers.escape(" ".join(as_text(one.value).split())[:_LONGEST_RIVAL].strip() or "-"): one
            for one in rivals
        }
        if len(by_label) == 1:
            return rivals[0]
        options: Any = {name: value for name, value in self.options.items() if name in _OF_A_DECISION}
        options.update(choices=list(by_label), truncate=True)
        document = self._document
        recipe = TextRecipe(
            options, Template.parse("{passages}\n\n{question}"), thinking=document.thinking, server=self.info
        )
        passages = dict.fromkeys(trace.passage for one in rivals for trace in one.traces if trace.passage)
        asked = wording.question(spelt(path) or "answer", document.field_schema.description_of(path), list(by_label))
        (answer,) = await recipe.answerer(self._transport).answer([["\n\n".join(passages), asked]])
        if answer.error_kind:
            raise RowError(answer.error_kind, answer.error_message or "", is_passing=answer.is_passing)
        paid.append(answer)
        return by_label[answer.value]


class _OfChunksAnswerer(Answerer):
    def __init__(self, recipe: _OfChunks, transport: Transport) -> None:
        super().__init__(recipe.options, transport)
        self._document = recipe.document.answerer(transport)

    async def answer(self, rows: Sequence[list[Any]]) -> list[Answer]:
        try:
            return [await self._answer(rows[0])]
        except RowError as error:
            return [Answer().fail(await self._document.blame(error))]

    async def _answer(self, values: list[Any]) -> Answer:
        raise NotImplementedError


class _ChunkAnswerer(_OfChunksAnswerer):
    async def _answer(self, values: list[Any]) -> Answer:
        return await self._document.answer_chunk(_chunk(values))

    async def cost(self, values: list[Any]) -> tuple[int, bool] | None:
        return await self._document.of_chunks.cost(_chunk(values).values)

    async def shared_tokens(self) -> int:
        return await self._document.shared_tokens()


class _MergeAnswerer(_OfChunksAnswerer):
    async def _answer(self, values: list[Any]) -> Answer:
        said = msgspec.json.decode(values[0], type=list[ChunkAnswer])
        pieces = [Piece(_decode(one.value), one.traces, one.repeats_until) for one in said]
        return await self._document.merged(pieces, [])


_decode = msgspec.json.Decoder(float_hook=Decimal).decode
