"""Where a text is cut into chunks. The cuts are those of `extract` and `summarize`."""

from __future__ import annotations

import asyncio
import itertools
from collections.abc import Awaitable, Callable

from spark_llm.requests.text import packing

Count = Callable[[str], Awaitable[int]]
LEAST_TOKENS = 4
"""A single character can take that many."""
_CHARACTERS_A_REQUEST = 1_000_000


async def spans(text: str, tokens: int, overlap: int, count: Count) -> list[tuple[int, int]]:
    """Returns the start and the end of each chunk. None has white space at either end, or more than `tokens`."""

    async def count_trimmed(part: str) -> int:
        return await count(part.strip()) if part.strip() else 0

    if len(text) <= _CHARACTERS_A_REQUEST and await count_trimmed(text) <= tokens:
        parts = [text]
    else:
        parts = []
        for block in _blocks(text):
            parts += await packing.pack([block], tokens - overlap, count_trimmed)
    starts = itertools.accumulate(map(len, parts), initial=0)
    own = [_trimmed(text, start, start + len(part)) for start, part in zip(starts, parts, strict=False) if part.strip()]
    if not overlap:
        return own
    later = [_with_overlap(text, before, span, tokens, overlap, count) for before, span in itertools.pairwise(own)]
    return own[:1] + await asyncio.gather(*later)


def _blocks(text: str) -> list[str]:
    """Cuts a text until a server can count each part in one request."""
    waiting, blocks = [text], []
    while waiting:
        if len(block := waiting.pop()) > _CHARACTERS_A_REQUEST:
            waiting += reversed(packing.halves(block))
        else:
            blocks.append(block)
    return blocks


def _trimmed(text: str, start: int, end: int) -> tuple[int, int]:
    part = text[start:end]
    return start + len(part) - len(part.lstrip()), start + len(part.rstrip())


async def _with_overlap(
    text: str, before: tuple[int, int], span: tuple[int, int], tokens: int, overlap: int, count: Count
) -> tuple[int, int]:
    """Returns the span with up to `overlap` tokens of the one before it."""
    previous = text[before[0] : before[1]]
    characters = len(previous) * overlap // max(1, await count(previous))
    while repeated := packing.overlap(previous, characters).lstrip():
        start = before[1] - len(repeated)
        if await count(repeated) <= overlap and await count(text[start : span[1]]) <= tokens:
            return start, span[1]
        characters = min(characters, len(previous) // 2) * 3 // 4
    return span
