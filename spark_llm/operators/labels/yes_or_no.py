"""What `filter`, `join` and `deduplicate` share: a question, and the probability from which on its answer is yes."""

from __future__ import annotations

from dataclasses import replace
from numbers import Real
from typing import Any

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from spark_llm.errors import ConfigError
from spark_llm.execution.task import argument
from spark_llm.operators.labels.scoring import Scoring
from spark_llm.requests.options import Flag, Options
from spark_llm.requests.text.examples import Wording
from spark_llm.requests.text.recipe import TextRecipe
from spark_llm.requests.text_recipes import parse_template, text_recipe
from spark_llm.serving.driver.backends import Defaults

_NO, _YES = "No", "Yes"
_SYNONYMS = {"true": _YES, "yes": _YES, "1": _YES, "false": _NO, "no": _NO, "0": _NO}
_EVEN_ODDS = 0.5
_IN_KEYS = Wording(after=f"\n\nAnswer {_YES} or {_NO}.")
"""It stands in checkpoints' keys, and must never change."""
AFTER_A_STATEMENT = _IN_KEYS
AFTER_A_QUESTION = Wording()
"""The two wordings that are sent. After a question, the first had a small model say yes to every row."""


def probability_argument() -> Any:
    return argument(Flag(str, "Add a column of this name, with the probability of yes.", "NAME"), None)


def threshold_argument() -> Any:
    return argument(Flag(float, "The probability from which on it is a yes. Default: 0.5.", "P"), _EVEN_ODDS)


def check_threshold(threshold: Any) -> None:
    if isinstance(threshold, bool) or not isinstance(threshold, Real) or not 0 <= float(threshold) <= 1:
        raise ConfigError(f"threshold must be a probability from 0 to 1, not {threshold!r}.")


def scoring(calibrate: bool | DataFrame, threshold: float, probability: str | None) -> Scoring:
    if probability is not None:
        return Scoring(calibrate, _SYNONYMS, threshold, "probability")
    return Scoring(calibrate, _SYNONYMS, threshold, None if threshold == _EVEN_ODDS else "threshold")


def recipe(text: str, given: Options, defaults: Defaults) -> TextRecipe:
    """Returns the recipe that has a template answered with Yes or No."""
    template, options = parse_template(text, given), {**given, "choices": [_NO, _YES]}
    if not template.ends_in_question:
        wording = replace(AFTER_A_STATEMENT, in_keys=_IN_KEYS)
        return text_recipe(template, options, defaults, wording, synonyms=_SYNONYMS)
    wording = replace(AFTER_A_QUESTION, in_keys=Wording())
    asking = text_recipe(template, options, defaults, wording, synonyms=_SYNONYMS)
    return replace(asking, earlier_template=_IN_KEYS.around(template))


def probability_of_yes(answer: str) -> Column:
    return F.col(f"{answer}.probabilities")[_YES]


def is_yes(answer: str, threshold: float) -> Column:
    """Returns whether a row's answer counts as yes.

    Between equal probabilities the model's own label is No, and a row at the threshold is a yes.
    """
    return (F.col(f"{answer}.value") == _YES) | (probability_of_yes(answer) >= threshold)
