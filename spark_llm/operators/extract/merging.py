"""One answer from those for a document's chunks."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from spark_llm.operators.extract.evidence import Trace
from spark_llm.operators.extract.fields import Path, leaves
from spark_llm.schema.json_text import as_text


@dataclass(frozen=True)
class Piece:
    """What one chunk says about a value. Its traces' paths begin at that value."""

    value: Any
    traces: Sequence[Trace]
    repeats_until: int = 0
    """The offset up to which the chunk repeats the one before it."""

    def inside(self, step: str | int) -> Piece:
        value = None if self.value is None else self.value.get(step) if isinstance(step, str) else self.value[step]
        own = [replace(trace, path=trace.path[1:]) for trace in self.traces if trace.path[:1] == (step,)]
        return Piece(value, own, self.repeats_until)

    def under(self, step: str | int) -> list[Trace]:
        return [replace(trace, path=(step, *trace.path)) for trace in self.traces]

    @property
    def is_in_the_text(self) -> bool:
        return any(trace.start is not None for trace in self.traces)


Decide = Callable[[Path, Sequence[Piece]], Awaitable[Piece]]
"""Chooses among different values of one field."""


async def merged(pieces: Sequence[Piece], decide: Decide, path: Path = ()) -> Piece:
    """Merges the chunks' values into one. `pieces` are in the document's order."""
    given = [piece.value for piece in pieces if piece.value is not None]
    if given and isinstance(given[0], dict):
        names = list(dict.fromkeys(name for value in given for name in value))
        each = await asyncio.gather(
            *(merged([piece.inside(name) for piece in pieces], decide, (*path, name)) for name in names)
        )
        traces = [trace for name, one in zip(names, each, strict=True) for trace in one.under(name)]
        return Piece({name: one.value for name, one in zip(names, each, strict=True)}, traces)
    if given and isinstance(given[0], list):
        items = _joined(pieces)
        return Piece(
            [item.value for item in items], [trace for at, item in enumerate(items) for trace in item.under(at)]
        )
    stated = [piece for piece in pieces if piece.value is not None and piece.value != ""]
    # A value that its own chunk does not hold is no rival to one that is there.
    different: dict[Any, Piece] = {}
    for piece in [piece for piece in stated if piece.is_in_the_text] or stated:
        different.setdefault(_essence(piece.value), piece)
    if len(different) > 1:
        return await decide(path, list(different.values()))
    return next(iter(different.values()), Piece(given[0] if given else None, []))


def _essence(value: Any) -> Any:
    return " ".join(value.casefold().split()) if isinstance(value, str) else value


def _joined(pieces: Sequence[Piece]) -> list[Piece]:
    """Joins the chunks' lists, without repeats.

    An item is a repeat if the chunk before has it too, and it lies in their overlap or may lie there.
    """
    items, before = list[Piece](), list[str]()
    for piece in pieces:
        own = [piece.inside(at) for at in range(len(piece.value or ()))]
        keys = [as_text([[path, _essence(leaf)] for path, leaf in leaves(item.value)]) for item in own]
        first_new = len(items)
        for item, key in zip(own, keys, strict=True):
            starts = [trace.start for trace in item.traces if trace.start is not None]
            is_in_overlap = max(starts) < piece.repeats_until if starts else len(items) == first_new
            if key in before and piece.repeats_until and is_in_overlap:
                before.remove(key)
            else:
                items.append(item)
        before = keys
    return items
