"""What a stored answer rests on besides its key. It is reused only while all of its conditions hold.

An option such as `null_as` changes few rows. In the key, it would have the whole table paid for again.
"""

from __future__ import annotations

import hashlib
import json
from typing import Any

from spark_llm.requests.answer import Answer
from spark_llm.requests.recipe import Recipe
from spark_llm.transport.messages import ServerInfo

OPTIONS_OF_SOME_ROWS = ("truncate", "null_as", "allowed_media_domains")
STAND_IN = "stand_in="
"""How the condition begins that the served model answers for another."""
KNOWS_OTHER_SERVERS = "knows_other_servers"
"""Marks an error. Earlier releases gave up on some refusals and replies of servers other than vLLM."""


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:12]


class Conditions:
    def __init__(self, recipe: Recipe, info: ServerInfo) -> None:
        self._recipe = recipe
        self._variant = f"variant={info.variant}"
        self._options = {name: f"{name}={digest(recipe.options.get(name))}" for name in OPTIONS_OF_SOME_ROWS}
        self._of_the_recipe = recipe.conditions
        self._adapters = {name: f"adapter={digest([name, root])}" for name, root in info.adapters}

    @property
    def holding(self) -> list[str]:
        return [
            KNOWS_OTHER_SERVERS,
            self._variant,
            *self._options.values(),
            *self._adapters.values(),
            *self._of_the_recipe,
        ]

    def of(self, answer: Answer, values: list[Any]) -> list[str]:
        if answer.error_kind or answer.is_skipped:
            found = [self._variant, *self._options.values(), KNOWS_OTHER_SERVERS]
        else:
            found = [self._variant, self._options["truncate"]] if answer.truncated else [self._variant]
            is_filled = None in values[: len(self._recipe.fields)] or not all(self._recipe.images_in(values))
            if is_filled:
                found.append(self._options["null_as"])
        if self._adapters and values and (adapter := self._adapters.get(self._recipe.model_of(values) or "")):
            found.append(adapter)
        return [*found, *self._of_the_recipe]
