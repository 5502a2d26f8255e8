"""The columns that one call adds, each with its recipe and its task in a checkpoint."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from pyspark.sql import Column

from spark_llm.requests.frames.columns import IDENTITY
from spark_llm.requests.recipe import Recipe


@dataclass(frozen=True, eq=False)
class Part:
    """One of the columns that a call adds."""

    number: int
    recipe: Recipe
    task: str = ""
    twins: int = 0
    """The columns before it that have the same task. Sampled ones must not share their draws."""

    def name(self, column: str) -> str:
        return f"{column}_{self.number}"

    @property
    def identity(self) -> list[str]:
        return [self.name(column) for column in IDENTITY]


@dataclass(frozen=True)
class RowValues:
    """A part's columns on the user's DataFrame."""

    fields: Sequence[Column]
    options: Sequence[Column]
    keyed: Column
    """The string that, after the task, is hashed into the key of a recipe without `key_fields`."""


def parts_of(recipes: Mapping[str, Recipe], model_for: Callable[[Recipe], str] = lambda recipe: "") -> list[Part]:
    """Returns a part for each recipe. `model_for` gives the identity by which its task knows the model."""
    tasks = {name: recipe.fingerprint(model_for(recipe)) for name, recipe in recipes.items()}
    return [
        Part(number, recipe, tasks[name], sum(other < name and task == tasks[name] for other, task in tasks.items()))
        for number, (name, recipe) in enumerate(recipes.items())
    ]
