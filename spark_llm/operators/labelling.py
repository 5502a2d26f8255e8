"""What `classify` and `filter` share: a label for every row, from the model or within a promise from a classifier."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from pyspark.sql import Column, DataFrame

from spark_llm.cascade.loop import Finding, find_rule
from spark_llm.cascade.targets import Rule, Target
from spark_llm.driver.backends import Defaults
from spark_llm.log import logger
from spark_llm.operators.task import (
    Priced,
    Task,
    argument,
    check_share,
    template_argument,
)
from spark_llm.operators.text_recipes import check_together, parse_template
from spark_llm.rows.options import Flag
from spark_llm.rows.recipe import Recipe
from spark_llm.table.cascade_table import CascadeTable, classifier_input
from spark_llm.table.outcome import Result
from spark_llm.table.runner import Runner


@dataclass(frozen=True, kw_only=True)
class Labelling(Task):
    template: str = template_argument()
    confidence: float = argument(Flag(float, "How sure the promise is. Default: 0.95.", "SHARE"), 0.95)
    features: Column | str | None = argument(Flag(str, "A column of embeddings for the classifier.", "NAME"), None)

    @property
    @abstractmethod
    def target(self) -> Target | None:
        """None has the model label every row."""

    def check(self) -> None:
        parse_template(self.template, self.options)
        check_together(self.options)
        check_share("confidence", self.confidence, may_be_whole=False)

    def prepared(self, df: DataFrame, defaults: Defaults) -> tuple[DataFrame, dict[str, Recipe]]:
        rows, recipes = super().prepared(df, defaults)
        for recipe in recipes.values() if self.target else ():
            classifier_input(rows, recipe, self.features)
        return rows, recipes

    def labelled(self, runner: Runner, df: DataFrame, recipes: Mapping[str, Recipe]) -> tuple[Result, Finding]:
        ((output, recipe),), target = recipes.items(), self.target
        table = CascadeTable(
            runner, df, output, recipe, classifier_input(df, recipe, self.features) if target else None
        )
        finding = find_rule(table, target) if target else Finding(Rule())
        if finding.why_none:
            logger.info("%s, so the model gets every row.", finding.why_none)
        result = table.finish(finding.rule)
        if finding.sample:
            counts = result.outcomes[0].counts
            decided, rows = counts["classifier_rows"], counts["rows"] - counts["skipped"]
            logger.info(
                "%s",
                f"The classifier decided {decided:,} of {rows:,} rows, and avoided {decided / rows:.0%} of the calls.",
            )
        return result, finding

    def priced(self, runner: Runner, df: DataFrame, recipes: Mapping[str, Recipe]) -> Priced:
        advice = "This is the most that it can cost. How many calls the classifier spares depends on the answers."
        return replace(super().priced(runner, df, recipes), advice=advice if self.target else None)

    @property
    def about(self) -> dict[str, Any]:
        return {"verb": self.verb, "template": self.template}
