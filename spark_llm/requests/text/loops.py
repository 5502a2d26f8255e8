"""Tells an answer that goes round in circles from one that is only long and regular.

A table, a list or code brings something new in each row, however little. A loop repeats itself to the letter, apart
from the numbers of a list.
"""

from __future__ import annotations

import re
from collections import Counter

from spark_llm.errors import RowError

_STALE_TOKENS = 384
"""An answer loops once it has written its last so many tokens for the third time."""
_LIST_NUMBER = re.compile(r"^([ \t*#-]*(?:Step )?)\d+(?:\.\d+)*(?=[.):](?:\s|\*|$))|^\d+$", re.M)
_COUNT_ASKED_FOR = re.compile(r"(?:write|repeat|print|say)\b.{0,120}?(\d[\d,]*) (?:times|lines|rows|copies)", re.I)
_LONGEST_LABEL = 24


def is_loop(text: str, tokens: int, prompt: str) -> bool:
    """Returns whether an unfinished answer of so many tokens repeats itself, more often than its prompt explains."""
    # The last line may end in the middle of a list's number.
    said = _without_list_numbers(text.rstrip(" \t*#-.):0123456789"))
    size = len(said) * _STALE_TOKENS // max(1, tokens)
    if not 0 < size < len(said):
        return False
    end = said[-size:]
    second = said.rfind(end, 0, len(said) - 1)
    if second < 0 or said.rfind(end, 0, second + size - 1) < 0:
        return False
    unit = said[second + size :]
    if not any(character.isalpha() for character in unit):  # such as a matrix of zeros
        return False
    return said.count(unit) > _repeats_explained(prompt, unit, has_numbers=bool(_LIST_NUMBER.search(text[-size:])))


def error(tokens: int) -> RowError:
    return RowError(
        "cut_off",
        f"The answer was repeating itself in a loop, and was stopped after {tokens:,} tokens. Reword the prompt, use a "
        "larger model or repetition_penalty=1.1, or pass max_tokens to keep such answers.",
    )


def _without_list_numbers(text: str) -> str:
    return _LIST_NUMBER.sub(r"\1#", text)


def _repeats_explained(prompt: str, unit: str, *, has_numbers: bool) -> int:
    """Returns how often a good answer might repeat itself, since it copies or answers the items of the prompt."""
    given = _without_list_numbers(prompt)
    lines = Counter(line for line in given.splitlines() if line.strip())
    counts = [given.count(unit.strip()), *lines.values()]
    counts += [int(number.replace(",", "")) for number in _COUNT_ASKED_FOR.findall(prompt) if len(number) < 9]
    if has_numbers:
        counts.append(len(_LIST_NUMBER.findall(prompt)))
    if len(unit.strip()) <= _LONGEST_LABEL:  # it may be the same label for each word or item
        counts.append(len(re.findall(r"\w+|\S", prompt)))
    return max(counts)
