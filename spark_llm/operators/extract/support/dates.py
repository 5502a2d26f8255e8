"""Says whether some words state a given date or time of day."""

from __future__ import annotations

import datetime
from collections import defaultdict
from functools import cache

import regex
from text_to_num import alpha2digit

from spark_llm.operators.extract.support.quotes import Span, plain

_LANGUAGES = "ar bg cs da de el en en_GB es fi fr he hi hr hu id it nb nl pl pt ro ru sk sv tr uk"
_IN_DIGITS = regex.compile(
    r"(?<!\d)(?:(\d{1,4}) ?[-/.\u5e74\ub144] ?(\d\d?) ?[-/.\u6708\uc6d4] ?(\d{1,4})|(\d{4})(\d\d)(\d\d))(?!\d)"
)
_DAY, _MONTH, _YEAR = r"(?<!\d)\d\d?(?:st|nd|rd|th|er|\.)?", r"\b\p{L}[\p{L}\p{M}]{2,14}\.?", r"(?:\d{4}|\d\d)(?![\d:])"
_WITH_A_NAME = [
    regex.compile(rf"{_DAY}[\s-]+(?:(?:day\s+)?of\s+|de\s+)?{_MONTH}(?:,?[\s-]+(?:de\s+)?{_YEAR})?", regex.I),
    regex.compile(rf"(?:\d{{4}}\.?\s+)?{_MONTH}\s+{_DAY}(?!\d)(?:,?\s+\d{{4}}(?!\d))?", regex.I),
]
_CLOCK = regex.compile(
    r"(?<![\d:+])(?<hour>\d\d?)(?:(?:[:.](?<minute>\d\d)(?::(?<second>\d\d))?)? ?(?:(?<half>[ap])\.?m\b|uhr|o'clock)"
    r"|[:h](?<minute>\d\d)(?::(?<second>\d\d)(?:\.\d+)?)?|h\b)"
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


def places_like_dates(text: str) -> list[Span]:
    """Returns the places that have the form of a date, in order."""
    return sorted(found.span() for pattern in (_IN_DIGITS, *_WITH_A_NAME) for found in pattern.finditer(text))


def states_date(words: str, date: datetime.date, document: str) -> bool:
    """Returns whether the words may mean this date. If they give no year, it must stand somewhere in the document."""
    words = _CLOCK.sub(" ", plain(words))
    if in_digits := [list(filter(None, found.groups())) for found in _IN_DIGITS.finditer(words)]:
        return any(_is_in_some_order(parts, date) for parts in in_digits)
    numbers = [int(digits) for digits in regex.findall(r"\d{1,9}", words)]
    if date.day not in numbers:
        numbers = [int(digits) for digits in regex.findall(r"\d{1,9}", alpha2digit(words, "en", 0))]
    if date.day not in numbers:
        return False
    numbers.remove(date.day)
    months = {month for word in regex.findall(r"[\p{L}\p{M}]+", words) for month in _months_by_name().get(word, ())}
    if date.month not in (months or numbers):
        return False
    if years := [number for number in numbers if number >= 1000]:
        return date.year in years
    return date.year % 100 in numbers or str(date.year) in document


def _is_in_some_order(parts: list[str], date: datetime.date) -> bool:
    first, second, third = map(int, parts)
    orders = [(first, second, third)]
    if len(parts[0]) < 4:  # the year may come last, after the day and the month in either order
        orders += [(third, second, first), (third, first, second)]
    return any(
        (month, day) == (date.month, date.day) and year in (date.year, date.year % 100) for year, month, day in orders
    )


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
