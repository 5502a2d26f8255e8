"""How a call reads its labels' probabilities: with which calibration, and from which threshold on."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from pyspark.sql import DataFrame

from spark_llm.errors import ConfigError
from spark_llm.execution.runner import Runner
from spark_llm.execution.task import Priced, argument
from spark_llm.operators.labels import calibrating
from spark_llm.requests.options import Flag
from spark_llm.requests.recipe import Recipe
from spark_llm.requests.text.correction import Correction
from spark_llm.requests.text.recipe import TextRecipe


def calibrate_argument() -> Any:
    return argument(Flag(bool, "Take out the model's leaning towards some labels."), False)


def confidence_argument() -> Any:
    return argument(Flag(float, "How sure the promise is. Default: 0.95.", "SHARE"), 0.95)


def only_recipe(recipes: Mapping[str, Recipe]) -> tuple[str, TextRecipe]:
    """Returns the name and the recipe of a call's one column."""
    ((output, recipe),) = recipes.items()
    assert isinstance(recipe, TextRecipe)
    return output, recipe


@dataclass(frozen=True)
class Scoring:
    calibrate: bool | DataFrame
    synonyms: Mapping[str, str] = field(default_factory=dict)
    """Other ways, in lower case, in which an example or a labelled row may give a label."""
    threshold: float | None = None
    """For two labels, the probability from which on the second one wins."""
    other_argument: str | None = None
    """An argument beside `calibrate` that needs the probabilities."""

    @property
    def argument_needing_probabilities(self) -> str | None:
        return self.other_argument or (None if self.calibrate is False else "calibrate")

    def check(self) -> None:
        if not isinstance(self.calibrate, bool) and not hasattr(self.calibrate, "sparkSession"):
            kind = type(self.calibrate).__name__
            raise ConfigError(f"calibrate must be True, False or a Spark DataFrame of labelled rows, not a {kind}.")

    def check_server(self, recipe: TextRecipe) -> None:
        """Raises ConfigError if probabilities are needed, and the recipe's server will not give them."""
        if (name := self.argument_needing_probabilities) and not recipe.scores_labels:
            raise ConfigError(
                f"{name}= needs the labels' probabilities. Only vLLM 0.8.5 or later gives them, and only while the "
                f"model does not think. Leave {name}= out."
            )

    def check_labelled_rows(self, recipe: TextRecipe) -> None:
        calibrating.check(self.calibrate, recipe, self.synonyms)

    def corrected(self, runner: Runner, recipe: TextRecipe) -> TextRecipe:
        """Returns the recipe with its correction. Calibration sends the requests that it needs for that."""
        correction = calibrating.correction(runner, self.calibrate, recipe, self.synonyms)
        if self.threshold is not None and self.argument_needing_probabilities:
            correction = replace(correction or Correction(), threshold=float(self.threshold))
        return replace(recipe, correction=correction)

    def priced(
        self, runner: Runner, recipes: Mapping[str, Recipe], price: Callable[[Mapping[str, Recipe]], Priced]
    ) -> Priced:
        """Returns what `price` finds for the rows, with the requests of calibration added."""
        output, recipe = only_recipe(recipes)
        if self.argument_needing_probabilities:  # the correction is not known yet, so any may be needed
            recipes = {output: replace(recipe, correction=Correction())}
        priced = price(recipes)
        if self.calibrate is False:
            return priced
        rows, asking = calibrating.rows_to_ask(runner.workspace.spark, self.calibrate, recipe)
        return replace(priced, calibration=[runner.requests(runner.read(rows, {output: asking}))])
