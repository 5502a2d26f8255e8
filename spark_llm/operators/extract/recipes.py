"""The requests of `extract`: for a document that fits, for each chunk of one that does not, and for its doubts."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import msgspec

from spark_llm import limits
from spark_llm.operators.extract import answerers
from spark_llm.operators.extract.chunking import Chunk
from spark_llm.operators.extract.doubts import Choice, Question
from spark_llm.operators.extract.fields import FieldSchema
from spark_llm.operators.extract.withholding import EVIDENCE
from spark_llm.requests.answerer import Answerer
from spark_llm.requests.recipe import Recipe
from spark_llm.requests.text.recipe import TextRecipe
from spark_llm.schema.structured import Shape
from spark_llm.serving.vllm.markers import Markers
from spark_llm.transport.messages import Transport


@dataclass(frozen=True, repr=False, eq=False)
class DocumentRecipe(TextRecipe):
    has_evidence: bool = False
    min_probability: float | None = None
    chunk_tokens: int | None = None
    of_chunks: TextRecipe | None = None
    for_measuring: TextRecipe | None = None
    """The same in the wording of the keys, so that another wording cuts the same chunks. One too long is halved."""
    has_evidence_in_key: bool = False
    """Release 0.1.0 stored the answers of a call with evidence apart."""

    takes_truncate = False

    @property
    def field_schema(self) -> FieldSchema:
        assert isinstance(self.schema, FieldSchema)
        return self.schema

    @property
    def extra_details(self) -> dict[str, Shape]:
        """`withheld` has the field of each withheld value. It is there only while the call runs."""
        withheld = {"withheld": Shape("array", item=Shape("string"))}
        return {"evidence": EVIDENCE, **withheld} if self.has_evidence else withheld

    @property
    def needs_of_records(self) -> list[str]:
        return _needs_probabilities(self, "text", "extras")

    def answerer(self, transport: Transport) -> answerers.DocumentAnswerer:
        return answerers.DocumentAnswerer(self, transport)

    def in_older_formats(self) -> None:
        """Returns None, since those formats are older than this verb."""

    def _own_part_of_the_key(self) -> dict[str, Any]:
        return {
            **super()._own_part_of_the_key(),
            "recipe": "extract",
            "columns": self.fields if self.has_evidence_in_key else None,
            "chunk_tokens": self.chunk_tokens,
        }


def _needs_probabilities(document: DocumentRecipe, reply: str, holder: str) -> list[str]:
    """Returns SQL for whether a record with a `reply` has probabilities in `holder`, if the call needs them."""
    if document.min_probability is None:
        return []
    return [f"""error_kind is not null or {reply} is null or contains(coalesce({holder}, ''), 'probabilities":')"""]


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class StageRecipe(Recipe):
    """A row is one text of JSON, which an earlier step of the call has written, and its answer is a text."""

    document: DocumentRecipe

    arguments = ("json",)
    most_characters = 4 * limits.LINE_CHARACTERS
    result = Shape("string")
    stored_as = "text"
    takes_truncate = False

    @classmethod
    def of(cls, document: DocumentRecipe, **more: Any) -> Any:
        options: Any = {name: value for name, value in document.options.items() if name != "where"}
        return cls(options, document=document, stage_of=document, **more)

    @property
    def is_greedy(self) -> bool:
        return self.document.is_greedy

    @property
    def conditions(self) -> list[str]:
        return self.document.conditions

    def _own_part_of_the_key(self) -> dict[str, Any]:
        assert self.document.of_chunks
        return {"recipe": self.name, "chunks": self.document.of_chunks.fingerprint(""), "columns": self.document.fields}


class ChunkRecipe(StageRecipe):
    """From a Chunk to a list of Readings."""

    name = "extract from a chunk"
    earlier_key_fields = ("bare_json",)

    @property
    def needs_of_records(self) -> list[str]:
        return _needs_probabilities(self.document, "value", "value")

    def model_of(self, values: list[Any]) -> str | None:
        return self.document.model_of(msgspec.json.decode(values[0], type=Chunk).values)

    def shown(self, values: list[Any], markers: Markers) -> str | None:
        return self.document.shown(msgspec.json.decode(values[0], type=Chunk).values_as_shown, markers)

    def answerer(self, transport: Transport) -> Answerer:
        return answerers.ChunkAnswerer(self.document, transport)


class DoubtRecipe(StageRecipe):
    """From a Question to its answer."""

    name = "settle a doubt"

    def model_of(self, values: list[Any]) -> str | None:
        question = msgspec.json.decode(values[0], type=Question)
        if isinstance(question, Choice):
            adapter: str | None = self.options.get("adapter")
            return adapter
        return self.document.model_of(question.chunk.values)

    def answerer(self, transport: Transport) -> Answerer:
        return answerers.DoubtAnswerer(self.document, transport)


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class EarlierMergeRecipe(StageRecipe):
    """Finds the value that release 0.1.0 has merged from a document's chunks. It is never sent."""

    had_evidence: bool

    name = "merge chunks"

    def answerer(self, transport: Transport) -> Answerer:
        raise NotImplementedError

    def _own_part_of_the_key(self) -> dict[str, Any]:
        return {**super()._own_part_of_the_key(), "has_evidence": self.had_evidence}
