"""From a document's readings to its answer. It needs no server, so stored readings are checked as new ones are."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from decimal import Decimal
from typing import Any

import msgspec
import pyarrow as pa

from spark_llm.errors import RowError, leaving_task
from spark_llm.operators.extract.doubts import Doubts
from spark_llm.operators.extract.fields import Reply, as_json
from spark_llm.operators.extract.merging import Piece, merged
from spark_llm.operators.extract.readings import Reading, ReadingsOfAWhole, traced
from spark_llm.operators.extract.recipes import DocumentRecipe
from spark_llm.operators.extract.support.excerpt import Excerpt, Place
from spark_llm.operators.extract.support.quotes import plain
from spark_llm.operators.extract.support.tracing import Path, Trace
from spark_llm.operators.extract.withholding import Withholding, as_given
from spark_llm.requests.frames import columns, inputs
from spark_llm.requests.text.prompts import Row, read_row

INPUTS = {"request": "string", "chunks": "string", "answers": "string", "earlier_value": "string"}
"""The columns of a document beside its record. All but `request` are JSON, or null."""
OUTPUTS = {"questions": "array<string>", "lost_fields": "array<string>"}
"""The doubts that are still open, and the fields of which the model gave values and none is kept."""

_FOR_NULL = frozenset(["-", "n/a", "na", "none", "null", "unknown", "not stated", "not specified", "not provided"])
_decode = msgspec.json.Decoder(float_hook=Decimal).decode


class _EarlierTrace(msgspec.Struct):
    path: Path
    quote: str | None


class _EarlierReading(msgspec.Struct):
    """What release 0.1.0 stored for a chunk."""

    value: str
    traces: list[_EarlierTrace]


class _StoredChunk(msgspec.Struct):
    bare_places: list[Place]
    stored: list[Reading] | _EarlierReading


class _Answer(msgspec.Struct):
    """To a Question."""

    hash: str
    value: str | None = None
    kind: str | None = None
    message: str | None = None


def check_batches(recipe: DocumentRecipe, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """Checks each document's record, and adds OUTPUTS. One with open questions stays as it is, with its INPUTS."""
    with leaving_task():
        for batch in batches:
            schema = pa.schema([*batch.schema, *(pa.field(name, pa.list_(pa.string())) for name in OUTPUTS)])
            yield pa.RecordBatch.from_pylist([checked(recipe, record) for record in batch.to_pylist()], schema)


def checked(recipe: DocumentRecipe, record: dict[str, Any]) -> dict[str, Any]:
    done = {**record, **dict.fromkeys(INPUTS), "extras": None, "questions": []}
    answers = msgspec.json.decode(record["answers"] or "[]", type=list[_Answer])
    if failed := next((answer for answer in answers if answer.kind), None):
        return {**done, "value": None, "error_kind": failed.kind, "error_message": failed.message}
    if record["error_kind"] or record["text"] is None:
        return done
    values, schema = inputs.decode(record["request"]), recipe.field_schema
    row = read_row(recipe, values)
    assert row
    by_hash = {answer.hash: answer.value or "" for answer in answers}
    doubts = Doubts(schema, row.texts, values[len(row.texts) :], by_hash, _decode(record["earlier_value"] or "null"))
    pieces = _pieces(recipe, row, _replies(recipe, row, record))
    is_whole = bool(record["text"])
    tree = pieces[0].tree if is_whole else merged(pieces, schema.validation, doubts)
    result = Withholding(tree, schema, row.texts, [name.replace("`", "") for name in recipe.fields], is_whole=is_whole)
    # Release 0.1.0, which stored no `call`, did not always ask for quotes.
    done["lost_fields"] = None if is_whole and record["call"] is None else _lost_fields(result.traces)
    if doubts.unanswered:
        return {**record, "questions": doubts.unanswered, "lost_fields": done["lost_fields"]}
    extras: dict[str, Any] = {"withheld": [name for name, trace in result.traces if not trace.is_kept]}
    if recipe.has_evidence:
        extras["evidence"] = result.evidence
    done["extras"] = msgspec.json.encode(extras).decode()
    if not is_whole:
        done["text"] = as_json(schema.as_a_whole(as_given(tree)))
    try:
        if result.error:
            raise result.error
        if not is_whole or result.value != schema.read(record["text"]).value:
            value = schema.as_a_whole(result.value)
            done["value"] = columns.value_as_json(schema.typed(value))
    except RowError as error:
        done.update(value=None, error_kind=error.kind, error_message=str(error))
    return done


def _replies(recipe: DocumentRecipe, row: Row, record: dict[str, Any]) -> Iterator[tuple[Reply, Sequence[Place]]]:
    """Yields what the model has said about each part of a document, in order."""
    read = recipe.field_schema.read
    if record["chunks"] is None:
        whole = msgspec.json.decode(record["extras"] or "{}", type=ReadingsOfAWhole)
        places = [Place(column, 0, len(text)) for column, text in enumerate(row.texts)]
        chunks = [_StoredChunk([], whole.readings or [Reading(record["text"], places, whole.value_probabilities)])]
    else:
        chunks = msgspec.json.decode(record["chunks"], type=list[_StoredChunk])
    for chunk in chunks:
        if isinstance(chunk.stored, list):
            yield from ((read(one.reply, one.probabilities or ()), one.places) for one in chunk.stored)
        else:
            quotes = {trace.path: trace.quote for trace in chunk.stored.traces if trace.quote}
            yield Reply(_decode(chunk.stored.value), quotes, {}), chunk.bare_places


def _pieces(recipe: DocumentRecipe, row: Row, replies: Iterable[tuple[Reply, Sequence[Place]]]) -> list[Piece]:
    pieces = []
    before: Sequence[Place] = ()
    for reply, places in replies:
        # No text can vouch for what the model has read in an image.
        tree = traced(
            reply, Excerpt(row.texts, places), recipe.field_schema, recipe.min_probability, is_checked=not row.images
        )
        pieces.append(Piece(tree, before))
        before = places
    return pieces


def _lost_fields(traces: Sequence[tuple[str, Trace]]) -> list[str]:
    """Returns the fields whose values all lack support, unless those are only the model's words for null."""
    lacking = {
        name for name, one in traces if one.is_checked and not one.supports and plain(str(one.value)) not in _FOR_NULL
    }
    return sorted(lacking - {name for name, trace in traces if trace.supports})
