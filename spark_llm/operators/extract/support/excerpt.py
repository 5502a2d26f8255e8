"""The text that one request has shown to the model, and the places in it that support a value."""

from __future__ import annotations

import bisect
import datetime
import enum
import itertools
import re
from collections.abc import Sequence
from decimal import Decimal
from functools import cached_property
from typing import Any, NamedTuple

from dateutil.parser import isoparse, isoparser

from spark_llm.operators.extract.support import dates, numbers
from spark_llm.operators.extract.support.quotes import Searchable, Span, plain
from spark_llm.schema.json_text import as_text

_SCHEME = re.compile(r"^https?://")
_AROUND_A_DATE = 60
"""Characters in which its time of day may stand."""


class Kind(enum.Enum):
    """Of a value, by what supports it."""

    TEXT = enum.auto()
    FORMATTED = enum.auto()
    """A text that must match a pattern, and so may have other punctuation than in the document."""
    NUMBER = enum.auto()
    DATE = enum.auto()
    TIMESTAMP = enum.auto()
    TIME = enum.auto()
    LABEL = enum.auto()
    TRUTH = enum.auto()


class Place(NamedTuple):
    column: int
    """The number of a field of the template."""
    start: int
    end: int

    def overlaps(self, other: Place) -> bool:
        return self.column == other.column and self.start < other.end and other.start < self.end


class Excerpt:
    """Its `text` has some places of a row's texts, each on new lines. A Span is a place in that."""

    def __init__(self, texts: Sequence[str], places: Sequence[Place]) -> None:
        parts = [texts[place.column][place.start : place.end] for place in places]
        self.text = "\n".join(parts)
        self._places = places
        self._starts = list(itertools.accumulate((len(part) + 1 for part in parts[:-1]), initial=0))
        self._searchable = Searchable(self.text)
        self._known: dict[tuple[Kind, str, str | None], list[Span]] = {}

    def place_of(self, span: Span) -> Place:
        """Returns a span's place in the row. One that runs on into the next column ends with its first."""
        number = bisect.bisect_right(self._starts, span[0]) - 1
        place = self._places[number]
        shift = place.start - self._starts[number]
        return Place(place.column, span[0] + shift, min(span[1] + shift, place.end))

    def supports_of(self, value: Any, kind: Kind, quote: str | None) -> list[Span]:
        """Returns every place that supports a value, in order. `quote` is what the model says that it has read."""
        key = kind, as_text(value), quote
        if key not in self._known:
            self._known[key] = self._supports_of(*key)
        return self._known[key]

    def in_own_words(self, text: str) -> str:
        """Undoes what a model does while it copies: digits for a word such as "five", and a mark at either end."""
        if text.isdecimal() and not self.supports_of(text, Kind.TEXT, None):
            for start, end in self._number_words.get(Decimal(text), ()):
                return self.text[start:end]
        bare = text.strip("-,. ")
        if bare != text and text not in self.text and plain(text) not in self._plain:
            return bare if self.supports_of(bare, Kind.TEXT, None) else text
        return text

    def _supports_of(self, kind: Kind, value: str, quote: str | None) -> list[Span]:
        if kind is Kind.TEXT:
            spellings = dict.fromkeys((value, _SCHEME.sub("", value).rstrip("/")))  # an address may be made whole
            return next(filter(None, map(self._searchable.find_all, spellings)), [])
        quoted = self._searchable.find_all(quote) if quote else []
        if kind is Kind.TRUTH:
            return quoted
        has_digits = any(character.isdecimal() for character in quote or "")
        if kind is Kind.LABEL and value.isdecimal() and has_digits:
            kind = Kind.NUMBER
        if kind is Kind.LABEL:
            return quoted or self._searchable.find_all(value.replace("_", " ")) or self._searchable.find_all(value)
        if kind is Kind.FORMATTED:
            is_same = _letters_and_digits(value) and _letters_and_digits(value) in _letters_and_digits(quote or "")
            return self._searchable.find_all(value) or (quoted if is_same else [])
        try:
            if kind is Kind.NUMBER:
                agreeing, elsewhere = self._of_a_number(value, quoted)
            else:
                agreeing, elsewhere = self._of_a_moment(value, kind, quoted)
        except (ValueError, ArithmeticError):  # a server that ignores the schema may give anything
            return []
        # A quote without digits may only name the value, as "Total" does. One with other digits refutes it.
        return agreeing or ([] if quoted and has_digits else elsewhere)

    @cached_property
    def _plain(self) -> str:
        return plain(self.text)

    @cached_property
    def _numbers(self) -> dict[Decimal, list[Span]]:
        return numbers.places_of_numbers(self.text)

    @cached_property
    def _number_words(self) -> dict[Decimal, list[Span]]:
        return numbers.places_of_number_words(self.text)

    @cached_property
    def _years(self) -> set[int]:
        return dates.years_in(self.text)

    @cached_property
    def _dates(self) -> dict[datetime.date, list[Span]]:
        return dates.places_of_dates(self.text, self._years)

    def _of_a_number(self, value: str, quoted: list[Span]) -> tuple[list[Span], list[Span]]:
        """Returns the quoted places that state the number, and all places that do."""
        number = Decimal(value)
        own = self._numbers.get(number) or self._number_words.get(number, [])
        agreeing = _overlapping(quoted, own)
        if quoted and not agreeing:
            words = self.text[slice(*quoted[0])]
            # Digits were judged above, with the signs round them in view.
            if number in numbers.numbers_in_words(words) - numbers.places_of_numbers(words).keys():
                agreeing = quoted
        return agreeing, own

    def _of_a_moment(self, value: str, kind: Kind, quoted: list[Span]) -> tuple[list[Span], list[Span]]:
        """Returns the quoted places that state a date or a time, and all places that do."""
        if kind is Kind.TIME:
            time = isoparser().parse_isotime(value).replace(microsecond=0, tzinfo=None)
            agreeing = [span for span in quoted if time in dates.times_in(self.text[slice(*span)])]
            return agreeing, self._searchable.find_all(value) or self._searchable.find_all(value[:5])
        moment = isoparse(value)
        date, time = moment.date(), moment.time().replace(microsecond=0)
        own = self._dates.get(date, [])
        agreeing = _overlapping(quoted, own)
        if quoted and not agreeing and date in dates.dates_in_words(self.text[slice(*quoted[0])], self._years):
            agreeing = quoted

        def has_the_time(span: Span) -> bool:
            if kind is Kind.DATE or (time == datetime.time() and not dates.times_in(self.text[slice(*span)])):
                return True
            return time in dates.times_in(self.text[max(0, span[0] - _AROUND_A_DATE) : span[1] + _AROUND_A_DATE])

        return list(filter(has_the_time, agreeing)), list(filter(has_the_time, own))


def _overlapping(spans: list[Span], others: list[Span]) -> list[Span]:
    """Returns the spans that share a character with one of the others, which are in order."""
    return [
        span for span in spans if (before := bisect.bisect_left(others, (span[1],))) and others[before - 1][1] > span[0]
    ]


def _letters_and_digits(text: str) -> str:
    return "".join(filter(str.isalnum, plain(text)))
