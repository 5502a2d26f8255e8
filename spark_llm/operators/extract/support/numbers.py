"""Reads the numbers that a text states, in any of the ways in which people write them."""

from __future__ import annotations

import unicodedata
from collections import defaultdict
from collections.abc import Iterator
from decimal import Decimal

import regex
from text_to_num import alpha2digit

from spark_llm.operators.extract.support.quotes import Span, is_in_a_row_of_csv

_SPACES = " \u00a0\u2009\u202f"
_NUMERAL = regex.compile(
    r"(?:\d{1,40}(?:[.,'\u2019\u066b\u066c\uff0c\uff0e]\d{1,40}){0,500}|(?<![\w.])\.\d{1,40})(?!\d)"
)
_WITH_SPACES = regex.compile(rf"(?<![\d.,])\d{{1,3}}(?:[{_SPACES}]\d{{3}}){{1,12}}(?:[.,]\d{{1,40}})?(?!\d)")
_FRACTION = regex.compile(r"(?<![\d/.,])(?:(\d{1,9}) ?)??(\d{1,2}/[1-9]\d?|[\u00bc-\u00be\u215b-\u215e])(?![\d/])")
_SEPARATORS = str.maketrans(f"\u066b\uff0e\u066c\uff0c\u2019{_SPACES}", "..,,'    ")
# India groups by twos, and then by three.
_GROUPED = regex.compile(r"(?!0)\d{1,3}([.,' ])(?:\d{2,3}\1)*\d{3}")

_CURRENCY = r"(?:\p{Sc} ?|[A-Z]{3} )?"
_MINUS = r"[-\u2212\u2013\uff0d]"
_AFTER_A_MINUS = regex.compile(rf"(?<=(?<![\w%)-]){_MINUS}{_CURRENCY}|\b(?i:minus|negative) {_CURRENCY})")
# A dash may also begin an item of a list, and accountants put a loss in brackets or a minus behind it.
_MAYBE_AFTER_A_MINUS = regex.compile(rf"(?<=(?:(?m:^){_MINUS}|{_MINUS} |\(){_CURRENCY})")
_MAYBE_BEFORE_A_MINUS = regex.compile(rf"{_MINUS}(?!\w)")
_POWERS_OF_TEN = {
    **dict.fromkeys(("%", "percent", "per cent", "cent", "cents"), -2),
    **dict.fromkeys(("k", "thousand"), 3),
    **{"\u4e07": 4, "\ub9cc": 4, "lakh": 5, "lakhs": 5, "crore": 7, "crores": 7, "\u4ebf": 8, "\u5104": 8},
    **dict.fromkeys(("m", "mm", "mn", "mio", "million", "millions", "millionen", "millones", "milioni"), 6),
    **dict.fromkeys(("milh\u00f5es", "miljoen", "\u043c\u043b\u043d"), 6),
    **dict.fromkeys(("b", "bn", "mrd", "billion", "milliard", "milliards", "milliarden"), 9),
    **dict.fromkeys(("tn", "trillion"), 12),
}
_SCALE = regex.compile(rf"[{_SPACES}]?(\L<words>)(?![a-z])|e([-+]?\d{{1,3}})\b", regex.I, words=list(_POWERS_OF_TEN))
_NUMBER_WORD = regex.compile(
    r"(?<![\w-])(?:ze|tw|th[ir]|fo[ur]|fi[vf]|six|sev|eig|nin|ten|ele)[a-z]*(?:-[a-z]+)?\b", regex.I
)
_OTHER_LANGUAGES = ("de", "es", "fr", "it", "nl", "pt")


def places_of_numbers(text: str) -> dict[Decimal, list[Span]]:
    """Returns each number that the text's digits may stand for, with its places in order."""
    places = defaultdict(list)
    for start, end, sizes in sorted(_numerals(text), key=lambda numeral: numeral[0]):
        if scale := _SCALE.match(text, end):
            power = int(scale[2]) if scale[2] else _POWERS_OF_TEN.get(scale[1].casefold(), 0)
            sizes = sizes | {size.scaleb(power) for size in sizes}
        negatives = {size.copy_negate() for size in sizes}
        if _MAYBE_AFTER_A_MINUS.match(text, start) or _MAYBE_BEFORE_A_MINUS.match(text, end):
            numbers = sizes | negatives
        else:
            numbers = negatives if _AFTER_A_MINUS.match(text, start) else sizes
        for number in numbers:
            places[number].append((start, end))
    return dict(places)


def places_of_number_words(text: str) -> dict[Decimal, list[Span]]:
    """Returns the places of the numbers that are one English word, but for "one", which is mostly no number."""
    places = defaultdict(list)
    for word in _NUMBER_WORD.finditer(text):
        if (digits := alpha2digit(word[0], "en", 0)).isdecimal():
            places[Decimal(digits)].append(word.span())
    return dict(places)


def numbers_in_words(quote: str) -> set[Decimal]:
    """Returns the numbers that a quote spells out.

    Other languages count only where it has no number otherwise, since English has words such as "due" and "once".
    """
    if numbers := set(places_of_numbers(alpha2digit(quote, "en", 0))):
        return numbers
    return {number for language in _OTHER_LANGUAGES for number in places_of_numbers(alpha2digit(quote, language, 0))}


def _numerals(text: str) -> Iterator[tuple[int, int, set[Decimal]]]:
    for numeral in (*_NUMERAL.finditer(text), *_WITH_SPACES.finditer(text)):
        is_a_list = "," in numeral[0] and is_in_a_row_of_csv(text, numeral.start())
        yield from _parts(numeral[0].translate(_SEPARATORS), numeral.start(), may_be_a_list=is_a_list)
    for fraction in _FRACTION.finditer(text):
        above, below = regex.split("[/\u2044]", unicodedata.normalize("NFKC", fraction[2]))
        yield *fraction.span(), {Decimal(fraction[1] or 0) + Decimal(above) / Decimal(below)}


def _parts(numeral: str, start: int, *, may_be_a_list: bool = False) -> Iterator[tuple[int, int, set[Decimal]]]:
    """Yields a numeral's place and sizes. One that is no single number, such as a date or a list, is split."""
    if sizes := _sizes(numeral):
        yield start, start + len(numeral), sizes
        if not may_be_a_list:
            return
    separator = next(mark for mark in ",' ." if mark in numeral)
    for part in numeral.split(separator):
        yield from _parts(part, start)
        start += len(part) + 1


def _sizes(numeral: str) -> set[Decimal]:
    """Returns what a numeral may mean: 1,250 is over a thousand in one country, and under two in another."""
    if numeral.isdecimal():
        return {Decimal(numeral)}
    sizes = set()
    if grouped := _GROUPED.fullmatch(numeral):
        sizes.add(Decimal(numeral.replace(grouped[1], "")))
    for point in ".,":
        whole, _, decimals = numeral.partition(point)
        if grouped := _GROUPED.fullmatch(whole):
            whole = whole.replace(grouped[1], "")
        if decimals.isdecimal() and (whole + decimals).isdecimal():
            sizes.add(Decimal(f"{whole}.{decimals}"))
    return sizes
