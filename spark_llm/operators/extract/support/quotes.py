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
_MARKUP = re.compile(r"&#?\w{2,8};|\\[nrt\"]|\*\*|^>+|<br ?/?>|</?(?:a|b|i|u|em|strong|span)\b[^<>]{0,200}>", re.M)
_GAP = re.compile(r"[\s,;-]+")
_GAP_WITH_A_LINE_BREAK = re.compile(r"[ ,;-]*\n[\s,;-]*")
_INSIDE_A_NUMBER = re.compile(r"(?<=\d)[.,]?\d|(?<=\d[.,])\d")
_BETWEEN_CELLS = re.compile(r'[^\W\d]"?,\S|\S,"?[^\W\d]')
_LAST_ACCENTS = regex.compile(r"\p{M}+$")
_LETTER = regex.compile(r"[\p{L}\p{M}]")
_WITHOUT_WORD_GAPS = regex.compile(r"[\p{Han}\p{Kana}\p{Hira}\p{Hangul}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}]")
_WITH_PREFIXES = regex.compile(r"[\p{Arabic}\p{Hebrew}]")
_LONGEST_PREFIX, _LONGEST_SUFFIX = 4, 3
_LATIN = regex.compile(r"\p{Latin}")
# A word's last letter, and then a plural or a case ending of Hungarian or Finnish. Any other finds India in Indiana.
_WITH_A_LATIN_ENDING = re.compile(
    r"[áéóőúű][nt]|(.)\1[ae]l|.(?:s|i|ig|ért|[eoö]n|[aeoö]t|b[ae]n?|r[ae]|[brt][óő]l|n[ae]k|n[áé]l|h[oeö]z|v[ae]l"
    r"|s[st][aä]|l[lt][aäe])"
)
_ONLY_PUNCTUATION = re.compile(r"[.,;:!?'()\[\]{}/_*]*")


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


def _without_markup(text: str) -> str:
    """Replaces escapes and inline markup by what they stand for, padded so that no offset changes."""

    def meaning(markup: re.Match[str]) -> str:
        if markup[0].startswith("&"):
            return html.unescape(markup[0]).ljust(len(markup[0]), _PADDING)
        if markup[0] == '\\"':
            return _PADDING + '"'
        return ("\n" if markup[0].startswith(("\\", "<br")) else "").ljust(len(markup[0]), _PADDING)

    return _MARKUP.sub(meaning, text)


def _with_single_gaps(text: str) -> str:
    def single(gap: re.Match[str]) -> str:
        return "-" if "-" in gap[0] else "," if gap[0].strip() else " "

    return _GAP.sub(single, text)


def plain(text: str) -> str:
    """Returns a form that is equal for texts which differ only in case, white space and typography."""
    return _with_single_gaps(_without_markup(text).translate(_PLAIN)).strip()


def is_in_a_row_of_csv(text: str, offset: int) -> bool:
    """Returns whether the commas round an offset part cells, which shows in one that has a word right beside it."""
    before, after = text[max(0, offset - 40) : offset], text[offset : offset + 40]
    return bool(_BETWEEN_CELLS.search(before.rpartition("\n")[2] + after.partition("\n")[0]))


@cache
def _continues_a_word(character: str) -> bool:
    return bool(_LETTER.match(character)) and not _WITHOUT_WORD_GAPS.match(character)


class Searchable:
    def __init__(self, text: str) -> None:
        self._text = _without_markup(text)

    @cached_property
    def _without_gaps(self) -> tuple[str, Any]:
        """The plain text without spaces, commas and hyphens, and the offset that each of its characters had."""
        lengths = np.frombuffer(self._text.translate(_LENGTHS_WITHOUT_GAPS).encode(), np.uint8)
        return self._text.translate(_WITHOUT_GAPS), np.repeat(np.arange(len(lengths)), lengths)

    def find_all(self, quote: str) -> list[Span]:
        """Returns the places where the quote stands as whole words, or if there are none, with an affix."""
        words = plain(quote).strip("-,. ")
        letters, (text, offsets) = _GAP.sub("", words), self._without_gaps
        as_whole_words: list[Span] = []
        with_affixes: list[Span] = []
        at = -1
        for _ in range(0 if _ONLY_PUNCTUATION.fullmatch(letters) else _MOST_TRIES):
            if (at := text.find(letters, at + 1)) < 0:
                break
            start, end = int(offsets[at]), int(offsets[at + len(letters) - 1]) + 1
            if self._is_inside_a_number(start) or self._is_inside_a_number(end):
                continue
            prefix, suffix = self._letters_beyond(start, -1), self._letters_beyond(end - 1, 1)
            if (prefix or suffix) and not _may_be_affixes(words, prefix, self._text[end - 1 : end + suffix]):
                continue
            found = self._text[start:end].translate(_PLAIN).strip()
            # An ending may lengthen the vowel before it.
            if _has_the_gaps_of(words, found) or (suffix and _has_the_gaps_of(words, _LAST_ACCENTS.sub("", found))):
                (with_affixes if prefix or suffix else as_whole_words).append((start, end))
        return as_whole_words or with_affixes

    def _is_inside_a_number(self, offset: int) -> bool:
        if not _INSIDE_A_NUMBER.match(self._text, offset):
            return False
        return not ("," in self._text[offset - 1 : offset + 1] and is_in_a_row_of_csv(self._text, offset))

    def _letters_beyond(self, offset: int, step: int) -> int:
        """Counts the further letters of the word at an offset, up to one more than an affix may have."""
        if not _continues_a_word(self._text[offset]):
            return 0
        count, offset = 0, offset + step
        while count <= _LONGEST_PREFIX and 0 <= offset < len(self._text) and _continues_a_word(self._text[offset]):
            count, offset = count + 1, offset + step
        return count


def _has_the_gaps_of(words: str, found: str) -> bool:
    """Returns whether a text has its spaces, commas and hyphens where the words do. A line break may stand anywhere."""
    if _with_single_gaps(found) == words:
        return True
    lines = [re.escape(_with_single_gaps(line)) for line in _GAP_WITH_A_LINE_BREAK.split(found)]
    return len(lines) > 1 and bool(re.fullmatch("[ ,-]?".join(lines), words))


def _may_be_affixes(words: str, prefix: int, ending: str) -> bool:
    """Returns whether the words stay the same with so many letters before them, and `ending` from their last one on.

    Many languages add endings to a name. Arabic and Hebrew also join articles and prepositions to its start.
    """
    if prefix > _LONGEST_PREFIX or len(ending) > 1 + _LONGEST_SUFFIX:
        return False
    if _WITH_PREFIXES.match(words):
        return len(words) >= 3
    is_an_ending = not _LATIN.match(ending) or _WITH_A_LATIN_ENDING.fullmatch(ending.lower())
    return not prefix and len(words) >= 4 and bool(is_an_ending)
