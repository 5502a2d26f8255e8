"""Cuts a row into chunks that each make sense by themselves."""

from __future__ import annotations

import itertools
import re
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, NamedTuple

import msgspec

from spark_llm.operators.extract.support.excerpt import Place
from spark_llm.requests.text import packing

_OVERLAP = 0.1
_MOST_OVERLAP_TOKENS = 200
_LONGEST_HEADING = 2000
_RULE_OF_A_TABLE = re.compile(r"[\s|:]*-[\s|:-]*")
_LINE_END, _SENTENCE_END = re.compile(r"\n"), re.compile(r"\n|[.!?]\s+|[\u3002\uff01\uff1f]")


class Segment(NamedTuple):
    """A part of one of the row's texts."""

    column: int
    start: int
    text: str

    @property
    def place(self) -> Place:
        return Place(self.column, self.start, self.start + len(self.text))


class Chunk(msgspec.Struct):
    """Its JSON is in checkpoints' keys."""

    values: list[Any]
    """Those of its row, with only a part of the long ones."""
    offsets: list[int]
    """Where each of the template's values begins in its column."""
    repeats_until: int = 0
    heading: Segment | msgspec.UnsetType = msgspec.UNSET
    """That of the table in which the chunk begins."""

    @property
    def segments(self) -> list[Segment]:
        own = [Segment(column, start, self.values[column]) for column, start in enumerate(self.offsets)]
        return sorted(one for one in (*own, self.heading) if one is not msgspec.UNSET and one.text)

    @property
    def values_as_shown(self) -> list[Any]:
        """With the heading in its text."""
        return [*texts_of(self.segments, len(self.offsets)), *self.values[len(self.offsets) :]]


class Cut(NamedTuple):
    chunk: Chunk
    bare: Chunk
    """The same without a heading, and with an overlap that may begin anywhere. Release 0.1.0 sent and stored that."""


class _Table(NamedTuple):
    start: int
    first_row: int
    end: int


def texts_of(segments: Sequence[Segment], columns: int) -> list[str]:
    return ["".join(one.text for one in segments if one.column == column) for column in range(columns)]


async def cut(texts: list[str], others: list[Any], budget: int, count: Callable[[str], Awaitable[int]]) -> list[Cut]:
    """Cuts a row's texts into chunks of `budget` tokens, and returns none if they fit one.

    Short texts, and the row's `others` values, stand whole in each chunk. The places of the cuts must never change,
    since stored answers are found by them.
    """
    sizes = [len(text.encode(errors="replace")) for text in texts]
    if sum(sizes) <= budget or (sum(sizes) < 16 * budget and await count("\n".join(texts)) <= budget):
        return []
    by_size = sorted(range(len(sizes)), key=sizes.__getitem__)
    totals = itertools.accumulate(sizes[column] for column in by_size)
    short = [column for column, total in zip(by_size[:-1], totals, strict=False) if total <= budget // 4]
    repeated = min(_MOST_OVERLAP_TOKENS, int(_OVERLAP * budget))
    budget -= repeated + (await count("\n".join(texts[column] for column in short)) if short else 0)

    def chunk_of(column: int, lead: int, start: int, end: int) -> Chunk:
        own, offsets = [text if other in short else "" for other, text in enumerate(texts)], [0] * len(texts)
        own[column], offsets[column] = texts[column][lead:end], lead
        return Chunk([*own, *others], offsets, start if lead < start else 0)

    cuts = []
    for column, text in enumerate(texts):
        if column in short or not text:
            continue
        start, overlap, tables = 0, 0, _tables(text)
        for part in await packing.pack([text], budget, count):
            end = start + len(part)
            lead, nearer = _starts_of_overlap(text, start, overlap, tables)
            if lead < start - overlap and await count(text[lead:end]) > budget + repeated:
                lead = nearer
            chunk = chunk_of(column, lead, start, end)
            chunk.heading = _heading(Segment(column, 0, text), lead, start, tables) or msgspec.UNSET
            cuts.append(Cut(chunk, chunk_of(column, start - overlap, start, end)))
            start, overlap = end, len(packing.overlap(part, len(part) * repeated // budget))
    return cuts


def halves(segments: Sequence[Segment]) -> tuple[list[Segment], list[Segment]]:
    """Cuts the longest segment in two. The others stand in both halves."""
    longest = max(segments, key=lambda segment: len(segment.text))
    others, text, tables = [one for one in segments if one is not longest], longest.text, _tables(longest.text)
    first, _ = packing.halves(text)
    lead, _ = _starts_of_overlap(text, len(first), len(packing.overlap(first, int(_OVERLAP * len(first)))), tables)
    second = [Segment(longest.column, longest.start + lead, text[lead:])]
    if heading := _heading(longest, lead, len(first), tables):
        second.append(heading)
    return sorted([*others, longest._replace(text=first)]), sorted([*others, *second])


def _starts_of_overlap(text: str, start: int, length: int, tables: Sequence[_Table]) -> tuple[int, int]:
    """Returns two offsets from which a chunk could repeat about `length` characters before its `start`.

    They begin a line or a sentence, unless the cut is inside one, since a part of one reads as something else.
    The first repeats more.
    """
    is_after_a_line = text[start - 1 : start] == "\n"
    if not length or (is_after_a_line and any(table.first_row < start < table.end for table in tables)):
        return start, start  # a table's rows are whole, and its heading takes the room
    rough = start - length
    for boundary in (_LINE_END, _SENTENCE_END) if is_after_a_line else (_SENTENCE_END,):
        ends = [found.end() for found in boundary.finditer(text, max(0, rough - 2 * length), start)]
        nearer = next((end for end in ends if end >= rough), rough)
        if ends and ends[0] < start:
            return max((end for end in ends if end <= rough), default=nearer), nearer
    return nearer, nearer


def _tables(text: str) -> list[_Table]:
    """Returns the places of a text's Markdown tables."""
    tables: list[_Table] = []
    start, above = 0, ""
    for line in text.splitlines(keepends=True) if "|" in text else ():
        end = start + len(line)
        if "|" in line and "|" in above and _RULE_OF_A_TABLE.fullmatch(line):
            tables.append(_Table(start - len(above), end, end))
        elif "|" in line and tables and tables[-1].end == start:
            tables[-1] = tables[-1]._replace(end=end)
        start, above = end, line
    return tables


def _heading(segment: Segment, lead: int, start: int, tables: Sequence[_Table]) -> Segment | None:
    """Returns what a chunk from `lead` on lacks of the heading of the table at `start`."""
    for table in reversed(tables):
        if table.start < lead and start < table.end and table.first_row - table.start <= _LONGEST_HEADING:
            heading = segment.text[table.start : min(lead, table.first_row)]
            return Segment(segment.column, segment.start + table.start, heading)
    return None
