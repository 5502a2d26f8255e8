"""Packs texts, in order, into chunks that fit a number of tokens. No character is dropped or repeated."""

from __future__ import annotations

import asyncio
import itertools
import math
import re
from collections.abc import Awaitable, Callable

SEPARATOR = "\n\n"
CONTEXT_IF_UNKNOWN = 8192
LEAST_CHUNK_TOKENS = 24
# Paragraphs, lines, sentences, words.
_BOUNDARIES = [re.compile(one) for one in (r"\n\s*\n", r"\n", r"[.!?]\s+|[\u3002\uff01\uff1f]", r"\s+")]
# Tokens are not spread evenly, so parts are cut a little short.
_FILL = 0.93


async def pack(
    texts: list[str], budget: int, count: Callable[[str], Awaitable[int]], separator: str = SEPARATOR
) -> list[str]:
    whole = separator.join(texts)
    # A token is at least a byte.
    if len(whole.encode()) <= budget or (tokens := await count(whole)) <= budget or len(whole) == 1:
        return [whole]
    parts = max(2, math.ceil(tokens / budget / _FILL))
    if len(texts) == 1:
        texts, separator = _split(whole), ""
    runs = _runs(texts, len(separator), math.ceil(len(whole) / parts * 1.05))
    return [
        chunk
        for chunks in await asyncio.gather(*(pack(run, budget, count, separator) for run in runs))
        for chunk in chunks
    ]


def overlap(text: str, characters: int) -> str:
    """Returns the end of a chunk that the next one repeats: at most this long, and from a natural boundary if it has
    one.
    """
    end = text[len(text) - min(characters, len(text) // 2) :]
    for boundary in _BOUNDARIES:
        if (found := boundary.search(end)) and found.end() <= len(end) // 2:
            return end[found.end() :]
    return end


def halves(text: str) -> list[str]:
    """Cuts a text at a natural boundary near its middle. A single character stays whole."""
    if len(text) < 2:
        return [text]
    pieces = _split(text)
    ends = list(itertools.accumulate(map(len, pieces[:-1])))
    middle = min(ends, key=lambda end: abs(2 * end - len(text)))
    return [text[:middle], text[middle:]]


def _split(text: str) -> list[str]:
    """Cuts a text at the most natural kind of boundary that it has."""
    for boundary in _BOUNDARIES:
        if ends := [found.end() for found in boundary.finditer(text) if found.end() < len(text)]:
            return [text[start:end] for start, end in itertools.pairwise([0, *ends, len(text)])]
    step = max(1, len(text) // 64)
    return [text[start : start + step] for start in range(0, len(text), step)]


def _runs(texts: list[str], gap: int, size: int) -> list[list[str]]:
    """Divides the texts into two or more runs, each of about `size` characters.

    A text joins the run that its middle falls into.
    """
    runs: dict[int, list[str]] = {}
    at = 0
    for text in texts:
        runs.setdefault((at + len(text) // 2) // size, []).append(text)
        at += len(text) + gap
    return list(runs.values()) if len(runs) > 1 else [texts[: len(texts) // 2], texts[len(texts) // 2 :]]
