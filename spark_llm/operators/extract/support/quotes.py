"""Finds quotes in a text, whatever their case, white space and typography."""

from __future__ import annotations

import html
import re
import unicodedata
from collections.abc import Callable
from functools import cache, cached_property
from typing import Any

import numpy as np
import regex

Span = tuple[int, int]
"""A start, and the offset just past the end."""

_MOST_TRIES = 5000
_PADDING = "\u200b"
_QUOTATION_MARKS = '"`\u00ab\u00b4\u00bb\u02bc\u2018\u2019\u201a\u201c\u201d\u201e\u2032\u2033\u05f3\u05f4'
_PLAIN_FORMS = {
    **dict.fromkeys(_QUOTATION_MARKS, "'"),
    **dict.fromkeys("\u2010\u2011\u2012\u2013\u2014\u2015\u2212\u05be", "-"),
    **dict.fromkeys("\n\r\v\f\x85\u2028\u2029", "\n"),
    "\u0131": "i",
}
# Soft hyphens and marks of direction, a Turkish I's dot, Arabic's stretching, the optional vowels of Hebrew
# and Arabic, and the styles of emoji.
_OPTIONAL = regex.compile(r"[\p{Cf}\u0307\u0640\u0591-\u05c7\u064b-\u0652\u0670\ufe00-\ufe0f]")
_ESCAPE = re.compile(r"&#?\w{2,8};|\\[nrt\"]")
_GAP = re.compile(r"[\s-]+")
_GAP_WITH_A_LINE_BREAK = re.compile(r"[ -]*\n[\s-]*")
_INSIDE_A_NUMBER = re.compile(r"(?<=\d)[.,]?\d|(?<=\d[.,])\d")
_LETTER = regex.compile(r"[\p{L}\p{M}]")
_WITHOUT_WORD_GAPS = regex.compile(r"[\p{Han}\p{Kana}\p{Hira}\p{Hangul}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}]")
_WITH_PREFIXES = regex.compile(r"[\p{Arabic}\p{Hebrew}]")
_LONGEST_AFFIX = 4


class _Translation(dict[int, str]):
    """A table for `str.translate` that works out each character when it first meets it."""

    def __init__(self, translate: Callable[[str], str]) -> None:
        self._translate = translate

    def __missing__(self, code: int) -> str:
        self[code] = self._translate(chr(code))
        return self[code]


def _plain_form(character: str) -> str:
    if character in _PLAIN_FORMS:
        return _PLAIN_FORMS[character]
    if character.isspace():
        return " "
    decomposed = unicodedata.normalize("NFKD", unicodedata.normalize("NFKD", character).casefold())
    return "".join(_PLAIN_FORMS.get(one, one) for one in _OPTIONAL.sub("", decomposed))


_PLAIN = _Translation(_plain_form)
_WITHOUT_GAPS = _Translation(lambda character: _GAP.sub("", _plain_form(character)))
_LENGTHS_WITHOUT_GAPS = _Translation(lambda character: chr(len(character.translate(_WITHOUT_GAPS))))


def _unescaped(text: str) -> str:
    """Replaces the escapes of HTML and JSON by what they stand for, padded so that no offset changes."""

    def meaning(escape: re.Match[str]) -> str:
        if escape[0].startswith("&"):
            return html.unescape(escape[0]).ljust(len(escape[0]), _PADDING)
        return _PADDING + '"' if escape[0].endswith('"') else "\n "

    return _ESCAPE.sub(meaning, text)


def _with_single_gaps(text: str) -> str:
    return _GAP.sub(lambda gap: "-" if "-" in gap[0] else " ", text)


def plain(text: str) -> str:
    """Returns a form that is equal for texts which differ only in case, white space and typography."""
    return _with_single_gaps(_unescaped(text).translate(_PLAIN)).strip()


@cache
def _continues_a_word(character: str) -> bool:
    return bool(_LETTER.match(character)) and not _WITHOUT_WORD_GAPS.match(character)


class Searchable:
    def __init__(self, text: str) -> None:
        self._text = _unescaped(text)

    @cached_property
    def _without_gaps(self) -> tuple[str, Any]:
        """The plain text without spaces and hyphens, and the offset that each of its characters had."""
        lengths = np.frombuffer(self._text.translate(_LENGTHS_WITHOUT_GAPS).encode(), np.uint8)
        return self._text.translate(_WITHOUT_GAPS), np.repeat(np.arange(len(lengths)), lengths)

    def find_all(self, quote: str) -> list[Span]:
        """Returns the places where the quote stands as whole words, or if there are none, with an affix."""
        words = plain(quote).strip("- ")
        letters, (text, offsets) = _GAP.sub("", words), self._without_gaps
        as_whole_words, with_affixes, at = [], [], -1
        for _ in range(_MOST_TRIES if letters else 0):
            if (at := text.find(letters, at + 1)) < 0:
                break
            start, end = int(offsets[at]), int(offsets[at + len(letters) - 1]) + 1
            if _INSIDE_A_NUMBER.match(self._text, start) or _INSIDE_A_NUMBER.match(self._text, end):
                continue
            prefix, suffix = self._letters_beyond(start, -1), self._letters_beyond(end - 1, 1)
            if not (prefix or suffix):
                if self._has_the_gaps_of(words, start, end):
                    as_whole_words.append((start, end))
            elif _may_be_affixes(words, prefix, suffix) and self._has_the_gaps_of(words, start, end):
                with_affixes.append((start, end))
        return as_whole_words or with_affixes

    def _letters_beyond(self, offset: int, step: int) -> int:
        """Counts the further letters of the word at an offset, up to one more than an affix may have."""
        for count in range(_LONGEST_AFFIX + 2):
            at = offset + count * step
            if not (0 <= at < len(self._text) and _continues_a_word(self._text[at])):
                return max(0, count - 1)
        return _LONGEST_AFFIX + 1

    def _has_the_gaps_of(self, words: str, start: int, end: int) -> bool:
        """Returns whether the text has its spaces and hyphens where the words do. A line break may stand anywhere."""
        found = self._text[start:end].translate(_PLAIN).strip()
        if _with_single_gaps(found) == words:
            return True
        lines = [re.escape(_with_single_gaps(line)) for line in _GAP_WITH_A_LINE_BREAK.split(found)]
        return len(lines) > 1 and bool(re.fullmatch("[ -]?".join(lines), words))


def _may_be_affixes(words: str, prefix: int, suffix: int) -> bool:
    """Returns whether so many letters before and after the words leave them the same words.

    Many languages add endings to a name. Arabic and Hebrew also join articles and prepositions to its start.
    """
    if max(prefix, suffix) > _LONGEST_AFFIX:
        return False
    if _WITH_PREFIXES.match(words):
        return len(words) >= 3
    return not prefix and len(words) >= 4
