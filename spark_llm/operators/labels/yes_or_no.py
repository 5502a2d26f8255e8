"""What `filter`, `join` and `deduplicate` share: a question, and the probability from which on its answer is yes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, ClassVar

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from spark_llm.errors import ConfigError
from spark_llm.execution.runner import Runner
from spark_llm.execution.task import argument
from spark_llm.operators.labels.labelling import Labelling
from spark_llm.requests.options import Flag
from spark_llm.requests.recipe import Recipe
from spark_llm.requests.text.correction import Correction
from spark_llm.requests.text.examples import Wording
from spark_llm.requests.text.recipe import TextRecipe
from spark_llm.requests.text_recipes import parse_template, text_recipe
from spark_llm.serving.driver.backends import Defaults

_NO, _YES = "No", "Yes"
_ASK = f"\n\nAnswer {_YES} or {_NO}."


def probability_argument() -> Any:
    return argument(Flag(str, "Add a column of this name, with the probability of yes.", "NAME"), None)


def probability_of_yes(answer: str) -> Column:
    return F.col(f"{answer}.probabilities")[_YES]


@dataclass(frozen=True, kw_only=True)
class YesOrNo(Labelling):
    threshold: float = argument(Flag(float, "The probability from which on it is a yes. Default: 0.5.", "P"), 0.5)

    synonyms: ClassVar[Mapping[str, str]] = {"true": _YES, "yes": _YES, "1": _YES, "false": _NO, "no": _NO, "0": _NO}

    @property
    def needing_probabilities(self) -> str | None:
        if getattr(self, "probability", None) is not None:
            return "probability"
        return "threshold" if self.threshold != YesOrNo.threshold else super().needing_probabilities

    def check(self) -> None:
        super().check()
        if isinstance(self.threshold, bool) or not isinstance(self.threshold, Real) or not 0 <= self.threshold <= 1:
            raise ConfigError(f"threshold must be a probability from 0 to 1, not {self.threshold!r}.")

    def recipes(self, df: DataFrame, defaults: Defaults) -> dict[str, Recipe]:
        template, options = parse_template(self.template, self.options), {**self.options, "choices": [_NO, _YES]}
        if not template.ends_in_question:
            return {"answer": text_recipe(template, options, defaults, Wording(after=_ASK), synonyms=self.synonyms)}
        # After a question, that wording had a small model say yes to every row.
        recipe = text_recipe(template, options, defaults, synonyms=self.synonyms)
        return {"answer": replace(recipe, earlier_template=template.between("", _ASK))}

    def correction(self, runner: Runner, recipe: TextRecipe) -> Correction | None:
        if not self.needing_probabilities:
            return None
        return replace(super().correction(runner, recipe) or Correction(), threshold=float(self.threshold))

    def is_yes(self, answer: str) -> Column:
        """Between equal probabilities the model's own label is No, and a row at the threshold is a yes."""
        return (F.col(f"{answer}.value") == _YES) | (probability_of_yes(answer) >= self.threshold)
