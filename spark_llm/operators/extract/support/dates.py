"""Reads the dates and the times of day that a text states."""

from __future__ import annotations

import datetime
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import cache

import regex
from text_to_num import alpha2digit

from spark_llm.operators.extract.support.quotes import Span, plain

_LANGUAGES = "ar bg cs da de el en en_GB es fi fr he hi hr hu id it nb nl pl pt ro ru sk sv tr uk"
_IN_DIGITS = regex.compile(
    r"(?<!\d)(?:(?<part>\d{1,4})(?<mark>[-/.]) ?(?<part>\d\d?)\g<mark> ?(?<part>\d{4}|\d\d?)"
    r"|(?<part>\d{4}) ?[\u5e74\ub144] ?(?<part>\d\d?) ?[\u6708\uc6d4] ?(?<part>\d\d?)"
    r"|(?<part>\d{4})(?<part>\d\d)(?<part>\d\d))(?!\d)"
)
_ONE_DAY = r"(?<day>\d\d?)(?:st|nd|rd|th|er|[.\u00ba\u00b0])?"
_DAYS = rf"(?<![\d:]){_ONE_DAY}(?: ?[-\u2013] ?{_ONE_DAY}(?![\d/-]))?(?![\d:])"
_MONTH = r"(?<!\p{L})(?<month>\p{L}[\p{L}\p{M}]{1,14}+)\.?"
_WITH_A_NAME = [
    regex.compile(pattern, regex.I)
    for pattern in (
        rf"{_DAYS}[\s/-]*(?:(?:day\s+)?of\s+|de\s+)?{_MONTH}(?:,?[\s/-]*(?:de\s+)?(?<year>\d{{4}}|\d\d(?![:.]\d))(?!\d))?",
        rf"(?:(?<year>\d{{4}})\.\s+)?{_MONTH}[\s/-]+(?:the\s+)?{_DAYS}(?:,?[\s/-]+(?<year>\d{{4}})(?!\d))?",
    )
]
_YEAR = regex.compile(r"(?<!\d)(?:19|20)\d\d(?!\d)")
_CLOCK = regex.compile(
    r"(?<![\d:+])(?<hour>\d\d?)(?:(?:[:.](?<minute>\d\d)(?::(?<second>\d\d))?)? ?(?:(?<half>[ap])\.?m\b|uhr|o'clock)"
    r"|[\u6642\u65f6\u70b9](?:(?<minute>\d\d?)\u5206)?|[:h](?<minute>\d\d)(?::(?<second>\d\d)(?:\.\d+)?)?|h\b)"
)
_NAMED_HOURS = {"noon": 12, "midday": 12, "midnight": 0}


@cache
def _months_by_name() -> dict[str, set[int]]:
    from babel import Locale

    months = defaultdict(set)
    for language in _LANGUAGES.split():
        for widths in Locale.parse(language).months.values():
            for month, name in (*widths["wide"].items(), *widths["abbreviated"].items()):
                months[plain(name).rstrip(".")].add(month)
    return dict(months)


def years_in(text: str) -> set[int]:
    return set(map(int, _YEAR.findall(text)))


def places_of_dates(text: str, years: Collection[int]) -> dict[datetime.date, list[Span]]:
    """Returns each date that the text may mean, with its places in order. One without a year may have any of these."""
    places = defaultdict(set)
    for span, year, month, day in (*_in_digits(text), *_with_names(text)):
        for whole_year in years if year is None else [year] if year >= 100 else [1900 + year, 2000 + year]:
            with suppress(ValueError):
                places[datetime.date(whole_year, month, day)].add(span)
    return {date: sorted(spans) for date, spans in places.items()}


def dates_in_words(quote: str, years: Collection[int]) -> set[datetime.date]:
    """Returns the dates whose days a quote spells out."""
    return places_of_dates(alpha2digit(quote, "en", 0), years).keys() - places_of_dates(quote, years).keys()


def _in_digits(text: str) -> Iterator[tuple[Span, int | None, int, int]]:
    for found in _IN_DIGITS.finditer(text):
        parts = found.captures("part")
        first, second, third = map(int, parts)
        if len(parts[2]) < 4:
            yield found.span(), first, second, third
        if len(parts[0]) < 4:  # the year comes last, after the day and the month in either order
            yield found.span(), third, second, first
            yield found.span(), third, first, second


def _with_names(text: str) -> Iterator[tuple[Span, int | None, int, int]]:
    for pattern in _WITH_A_NAME:
        for found in pattern.finditer(text):
            for month in _months_by_name().get(plain(found["month"]), ()):
                for day in found.captures("day"):
                    yield found.span(), int(found["year"]) if found["year"] else None, month, int(day)


def times_in(words: str) -> set[datetime.time]:
    """Returns the times of day that the words may mean."""
    words = plain(words)
    times = {datetime.time(hour) for name, hour in _NAMED_HOURS.items() if regex.search(rf"\b{name}\b", words)}
    for clock in _CLOCK.finditer(words):
        hour, minute, second = (int(clock[part] or 0) for part in ("hour", "minute", "second"))
        if clock["half"]:
            hours = [hour % 12 + (12 if clock["half"] == "p" else 0)]
        else:
            hours = [hour] if clock["hour"].startswith("0") else [hour, hour + 12]
        times.update(datetime.time(hour, minute, second) for hour in hours if hour < 24 and max(minute, second) < 60)
    return times
