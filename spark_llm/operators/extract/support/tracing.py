"""Chooses each value's own place, among the places that support it."""

from __future__ import annotations

import bisect
import itertools
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from spark_llm.operators.extract.support.excerpt import Excerpt, Place
from spark_llm.operators.extract.support.quotes import Span

Path = tuple[str | int, ...]
Tree = Any
"""A value in the terms of JSON, with a Trace in place of each scalar that is stated."""

_WORD_BEFORE, _WORD_AFTER = re.compile(r"([^\W\d]*)[^\w\n]*\Z"), re.compile(r"[^\w\n]*([^\W\d]*)")
_LONGEST_WORD = 32
_CONTEXTS_TO_TRY = 32


@dataclass(eq=False, slots=True)
class Trace:
    """One value that the model gave."""

    value: Any
    quote: str | None
    """The model's."""
    probability: float | None
    is_checked: bool
    is_kept: bool
    supports: Sequence[Span]
    span: Span | None = None
    """The one of its supports that is its own."""
    place: Place | None = None
    """The same in the row."""


def traces_in(tree: Tree, path: Path = (), *, into_lists: bool = True) -> Iterator[tuple[Path, Trace]]:
    if isinstance(tree, Trace):
        yield path, tree
    elif isinstance(tree, dict) or (into_lists and isinstance(tree, list)):
        for step, inner in tree.items() if isinstance(tree, dict) else enumerate(tree):
            yield from traces_in(inner, (*path, step), into_lists=into_lists)


def assign_places(tree: Tree, excerpt: Excerpt) -> None:
    """Gives each trace that has any support its `span` and `place`."""
    placer = _Placer(excerpt.text)
    for _, trace in traces_in(tree, into_lists=False):
        placer.place_from(trace, 0)
    for items in _lists_in(tree):
        placer.place_items(items, 0)
    for _, trace in traces_in(tree):
        trace.place = trace.span and excerpt.place_of(trace.span)


def _lists_in(tree: Tree) -> Iterator[list[Tree]]:
    if isinstance(tree, list):
        yield tree
    elif isinstance(tree, dict):
        for inner in tree.values():
            yield from _lists_in(inner)


class _Nearby(NamedTuple):
    trace: Trace
    anchor: Span
    """The place of its item's most distinctive value."""
    spans: list[Span]
    """Its supports between that and a neighbour's, the nearest first."""


class _Placer:
    """A list's items stand in the text in their order, in like words, and each with its own fields close together."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._is_taken = bytearray(len(text))

    def place_from(self, trace: Trace, offset: int) -> None:
        """Gives a trace the first free place from an offset on. Failing that, it takes one before, or shares one."""
        first = bisect.bisect_left(trace.supports, (offset,))
        in_order = itertools.chain(range(first, len(trace.supports)), reversed(range(first)))
        free = (trace.supports[at] for at in in_order if self._is_free(trace.supports[at]))
        self._take(trace, next(free, trace.supports[min(first, len(trace.supports) - 1)] if trace.supports else None))

    def place_items(self, items: list[Tree], offset: int) -> None:
        rows = [{path: one for path, one in traces_in(item, into_lists=False) if one.supports} for item in items]
        if fields := sorted(
            dict.fromkeys(path for row in rows for path in row), key=lambda path: _ambiguity(rows, path)
        ):
            anchored = [row for row in rows if fields[0] in row]
            self._place_in_order([row[fields[0]] for row in anchored], offset)
            # A chunk may begin and end with a part of an item, whose words its neighbour must not take.
            for trace in rows[0].values() if fields[0] not in rows[0] else ():
                self.place_from(trace, offset)
            for trace in reversed(rows[-1].values()) if fields[0] not in rows[-1] else ():
                self.place_from(trace, len(self._text))
            for field in fields[1:]:
                self._place_beside(anchored, fields[0], field)
        for item, row in zip(items, rows, strict=True):
            for trace in row.values():
                if trace.span is None:
                    self.place_from(trace, offset)
            offset = min((trace.span[0] for trace in row.values() if trace.span), default=offset)
            for inner in _lists_in(item):
                self.place_items(inner, offset)
            offset = max((trace.span[1] for _, trace in traces_in(item) if trace.span), default=offset)

    def _take(self, trace: Trace, span: Span | None) -> None:
        trace.span = span
        if span:
            self._is_taken[span[0] : span[1]] = b"\1" * (span[1] - span[0])

    def _is_free(self, span: Span) -> bool:
        return self._is_taken.find(1, *span) < 0

    def _context(self, span: Span) -> tuple[str, str]:
        """Returns the words before and after a place, in its line."""
        before = _WORD_BEFORE.search(self._text[max(0, span[0] - _LONGEST_WORD) : span[0]])
        after = _WORD_AFTER.match(self._text, span[1])
        assert before and after
        return before[1], after[1]

    def _place_in_order(self, traces: list[Trace], offset: int) -> None:
        """Places the traces one after another, between the same words if there are any that suit them all."""
        if any(len(trace.supports) > 1 for trace in traces) and len(traces) > 1:
            rarest = min(traces, key=lambda trace: len(trace.supports))
            both = list(dict.fromkeys(map(self._context, rarest.supports[:_CONTEXTS_TO_TRY])))
            for before, after in (*both, *((one, None) for one, _ in both), *((None, one) for _, one in both)):
                if spans := self._in_context(traces, offset, before, after):
                    for trace, span in zip(traces, spans, strict=True):
                        self._take(trace, span)
                    return
        for trace in traces:
            self.place_from(trace, offset)
            offset = trace.span[1] if trace.span else offset

    def _in_context(self, traces: list[Trace], offset: int, before: str | None, after: str | None) -> list[Span] | None:
        def suits(span: Span) -> bool:
            own_before, own_after = self._context(span)
            return before in (None, own_before) and after in (None, own_after)

        spans = []
        for trace in traces:
            span = next(filter(suits, trace.supports[bisect.bisect_left(trace.supports, (offset,)) :]), None)
            if span is None:
                return None
            spans.append(span)
            offset = span[1]
        return spans

    def _place_beside(self, rows: list[dict[Path, Trace]], anchor: Path, field: Path) -> None:
        """Places a field next to each item's anchor, on the side where more of them are found."""
        anchors = sorted((span, at) for at, row in enumerate(rows) if (span := row[anchor].span))
        limits = [(0, 0), *(span for span, _ in anchors), (len(self._text), len(self._text))]
        after, before = [], []
        for number, (own, at) in enumerate(anchors):
            if trace := rows[at].get(field):
                last, following = limits[number], limits[number + 2]
                first, end = (bisect.bisect_left(trace.supports, (offset,)) for offset in (last[0], following[0]))
                free = [span for span in trace.supports[first:end] if self._is_free(span) or _reaches_beyond(span, own)]
                after.append(_Nearby(trace, own, [one for one in free if own[0] < one[1] and one[0] < following[0]]))
                before.append(_Nearby(trace, own, [one for one in free[::-1] if last[1] < one[1] and one[0] < own[1]]))
        for side in sorted((after, before), key=self._merit, reverse=True):
            uses = Counter(context for one in side for context in set(map(self._context, one.spans)))

            def likeness(span: Span, uses: Counter[tuple[str, str]] = uses) -> tuple[int, bool]:
                context = self._context(span)
                return uses[context], context[0].casefold() == str(field[-1]).casefold()

            for trace, _, spans in side:
                if spans and trace.span is None:
                    self._take(trace, max(spans, key=likeness))

    def _merit(self, side: list[_Nearby]) -> tuple[int, int]:
        """Returns how many of a field's values are found on one side of their anchors, and how many in their line."""
        gaps = [sorted((one.anchor[0], one.spans[0][0])) for one in side if one.spans]
        return len(gaps), sum(self._text.find("\n", *gap) < 0 for gap in gaps)


def _reaches_beyond(span: Span, anchor: Span) -> bool:
    """Returns whether a quote has some of the anchor's words, and others too."""
    return span[0] < anchor[0] < span[1] or span[0] < anchor[1] < span[1]


def _ambiguity(rows: list[dict[Path, Trace]], field: Path) -> float:
    """Returns how far the number of places of a field's values is from the number of items that have them."""
    traces = [row[field] for row in rows if field in row]
    items_by_places = Counter(trace.supports[0] for trace in traces)
    misses = sum(abs(len(trace.supports) - items_by_places[trace.supports[0]]) for trace in traces)
    return (misses + len(rows) - len(traces)) / len(traces)
