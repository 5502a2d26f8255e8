"""Finds quotes in a text, whatever their case and white space."""

from __future__ import annotations

import re
import sys
from decimal import Decimal
from functools import cached_property
from typing import Any

import numpy as np

from spark_llm.schema.json_text import as_text

_IS_SPACE = np.zeros(sys.maxunicode + 1, bool)
_IS_SPACE[[code for code in range(0x3001) if chr(code).isspace()]] = True
# The only letter whose small form is two characters, and the only one whose small form depends on its place.
_ONE_FOR_ONE = {"\u0130": "i", "\u03a3": "\u03c3", "\u03c2": "\u03c3"}
_TRIES_FOR_A_WHOLE_WORD = 100
_INSIDE_A_NUMBER = re.compile(r"(?<=\d)[.,]\d|(?<=\d[.,])\d")


def _lower(text: str) -> str:
    for letter, small in () if text.isascii() else _ONE_FOR_ONE.items():
        text = text.replace(letter, small)
    return text.lower()


def _is_part_of_a_word(character: str) -> bool:
    """Returns whether a letter or a digit continues a word. In scripts without spaces, a word may begin anywhere."""
    return character.isalnum() and character < "\u0e00"


class Searchable:
    def __init__(self, text: str) -> None:
        self.text = text

    @cached_property
    def _plain(self) -> tuple[str, Any]:
        """The text in lower case and with single spaces, and the place that each character had."""
        codes = np.frombuffer(_lower(self.text).encode("utf-32-le", "surrogatepass"), np.uint32)
        is_space = _IS_SPACE[codes]
        is_kept = ~is_space
        is_kept[1:] |= ~is_space[:-1]
        plain = np.where(is_space, np.uint32(32), codes)[is_kept]
        return plain.tobytes().decode("utf-32-le", "surrogatepass"), np.flatnonzero(is_kept)

    def find(self, quote: str, after: int = 0) -> tuple[int, int] | None:
        """Returns the quote's start and end, as whole words: the first from `after` on, or else the first of all."""
        wanted, (plain, places) = " ".join(_lower(quote).split()), self._plain
        for origin in dict.fromkeys((int(np.searchsorted(places, after)), 0)) if wanted else ():
            start = origin - 1
            for _ in range(_TRIES_FOR_A_WHOLE_WORD):
                if (start := plain.find(wanted, start + 1)) < 0:
                    break
                end = start + len(wanted)
                if not (_is_inside_a_word(plain, start) or _is_inside_a_word(plain, end)):
                    return int(places[start]), int(places[end - 1]) + 1
        return None


def _is_inside_a_word(text: str, place: int) -> bool:
    """Returns whether a place lies in the middle of a word or a number.

    A number may stand right beside its unit, and its separators are part of it.
    """
    if not 0 < place < len(text):
        return False
    if _INSIDE_A_NUMBER.match(text, place):
        return True
    before, after = text[place - 1], text[place]
    return _is_part_of_a_word(before) and _is_part_of_a_word(after) and before.isdigit() == after.isdigit()


def spellings(value: Any) -> list[str]:
    """Returns the ways in which a text may state a value. A truth value is never stated as such."""
    if isinstance(value, bool):
        return []
    if not isinstance(value, int | Decimal) or abs(Decimal(value).adjusted()) > 38:
        return [as_text(value)]
    exact = Decimal(value).normalize()
    forms = [f"{exact:{grouping}f}" for grouping in ("", ",")]
    if int(exact.as_tuple().exponent) >= -2:
        forms = [f"{exact:{grouping}.2f}" for grouping in ("", ",")] + forms
    return list(dict.fromkeys([*forms, *(form.translate(str.maketrans(".,", ",.")) for form in forms)]))
