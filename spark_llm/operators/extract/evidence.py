"""Traces each extracted value to its place in the row's text."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from spark_llm.operators.extract.fields import Path, leaves, spelt
from spark_llm.operators.extract.quotes import Searchable, spellings
from spark_llm.schema.json_text import as_text
from spark_llm.schema.structured import Shape

_TEXT, _OFFSET = Shape("string"), Shape("integer")
SHAPE = Shape(
    "array", item=Shape("struct", {"field": _TEXT, "quote": _TEXT, "column": _TEXT, "start": _OFFSET, "end": _OFFSET})
)
_AROUND_A_QUOTE = 150


class Trace(msgspec.Struct):
    """Where the quote is not in the text, there is no column, no offset and no passage."""

    path: Path
    quote: str | None
    column: str | None = None
    start: int | None = None
    end: int | None = None
    passage: str | None = None

    def as_evidence(self) -> dict[str, Any]:
        return {
            "field": spelt(self.path),
            "quote": self.quote,
            "column": self.column,
            "start": self.start,
            "end": self.end,
        }


def traced(
    value: Any, quotes: Mapping[Path, str], columns: Sequence[str], texts: Sequence[str], offsets: Sequence[int]
) -> list[Trace]:
    """Finds the place of each value in the texts.

    `offsets` say where each text begins in its column. An item of a list is looked for after the one before it.
    """
    sources, traces = [Searchable(text) for text in texts], []
    ends: dict[tuple[int, Path], int] = {}
    for path, leaf in leaves(value):
        given = [quotes[path]] if quotes.get(path, "").strip() else []
        trace = Trace(path, given[0] if given else None if isinstance(leaf, bool) else as_text(leaf))
        in_any_item = tuple(0 if isinstance(step, int) else step for step in path)
        for quote, at in ((quote, at) for quote in (*given, *spellings(leaf)) for at in range(len(sources))):
            if span := sources[at].find(quote, ends.get((at, in_any_item), 0)):
                (start, end), text = span, texts[at]
                passage = text[max(0, start - _AROUND_A_QUOTE) : min(end, start + _AROUND_A_QUOTE) + _AROUND_A_QUOTE]
                trace = Trace(path, text[start:end], columns[at], offsets[at] + start, offsets[at] + end, passage)
                ends[at, in_any_item] = end
                break
        traces.append(trace)
    return traces
