"""Shortens a row's values until its prompt fits. vLLM's own truncation would cut the template too."""

from __future__ import annotations

import math
from collections.abc import Awaitable, Callable

from spark_llm.errors import RowError

_ROUNDS = 24


def shorten(values: list[str], characters: int) -> list[str]:
    """Takes about this many characters off the longest value, then off the longest two, and so on."""
    lengths = sorted((len(value) for value in values), reverse=True)
    cap = 0
    for count in range(1, len(lengths) + 1):
        cap = (sum(lengths[:count]) - characters) // count
        if count == len(lengths) or cap >= lengths[count]:
            break
    return [value[: max(cap, 0)] for value in values]


def within_size(values: list[str], limit: int, size: Callable[[list[str]], int]) -> list[str]:
    """Shortens the values until the prompt has at most `limit` characters.

    `size` gives the characters of the whole prompt, in which a value may stand many times.
    """
    while (whole := size(values)) > limit and whole > (fixed := size([""] * len(values))) <= limit:
        values = shorten(values, math.ceil(sum(map(len, values)) * (whole - limit) / (whole - fixed)))
    return values


async def fit(values: list[str], budget: int, count: Callable[[list[str]], Awaitable[int]]) -> list[str]:
    """Shortens the values until the prompt has at most `budget` tokens.

    `count` gives the tokens of the whole prompt for these values.
    """
    # No tokenizer packs this many characters into a token, so a huge value need not be counted whole.
    values = [value[: 32 * budget] for value in values]
    tokens = await count(values)
    if tokens <= budget:
        return values
    fixed = await count([""] * len(values))
    if fixed >= budget:
        raise RowError(
            "too_long",
            f"The instructions alone take {fixed} tokens of the {budget} left for a prompt. "
            "Lower max_tokens or raise max_model_len.",
        )
    for _ in range(_ROUNDS):
        size = sum(map(len, values))
        values = shorten(values, size * (tokens - budget) // (tokens - fixed) + max(4, size // 200))
        tokens = await count(values)
        if tokens <= budget:
            break
    return values
