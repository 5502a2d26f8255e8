"""What `classify` and `filter` share: the cascade, and the report on the labels."""

from __future__ import annotations

from abc import abstractmethod
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from pyspark.sql import Column, DataFrame

from spark_llm.display import counted
from spark_llm.execution.outcome import Result
from spark_llm.execution.runner import Runner
from spark_llm.execution.task import Priced, Task, argument, check_share
from spark_llm.log import logger
from spark_llm.operators.labels.cascade.loop import RuleSearch, find_rule
from spark_llm.operators.labels.cascade.table import CascadeTable, classifier_input
from spark_llm.operators.labels.cascade.targets import Rule, Target
from spark_llm.operators.labels.scoring import Scoring, calibrate_argument, confidence_argument, only_recipe
from spark_llm.requests.conditions import digest
from spark_llm.requests.options import Flag
from spark_llm.requests.recipe import Recipe
from spark_llm.requests.text.correction import Correction
from spark_llm.requests.text.recipe import TextRecipe
from spark_llm.requests.text_recipes import check_together, parse_template
from spark_llm.serving.driver.backends import Defaults

LABELS_SHOWN = 30
_ROWS_TO_JUDGE = 30
_NEARLY_ALL = 0.85


@dataclass(frozen=True, kw_only=True)
class Labelling(Task):
    confidence: float = confidence_argument()
    features: Column | str | None = argument(Flag(str, "A column of embeddings for the classifier.", "NAME"), None)
    calibrate: bool | DataFrame = calibrate_argument()

    @property
    @abstractmethod
    def target(self) -> Target | None:
        """What the cascade must reach. None has the model label every row."""

    @property
    def scoring(self) -> Scoring:
        return Scoring(self.calibrate)

    def check(self) -> None:
        parse_template(self.template, self.options)
        check_together(self.options)
        check_share("confidence", self.confidence, may_be_whole=False)
        self.scoring.check()

    def prepared(self, df: DataFrame, defaults: Defaults) -> tuple[DataFrame, dict[str, Recipe]]:
        rows, recipes = super().prepared(df, defaults)
        _, recipe = only_recipe(recipes)
        if self.target:
            classifier_input(rows, recipe, self.features)
        self.scoring.check_labelled_rows(recipe)
        return rows, recipes

    def labelled(self, runner: Runner, df: DataFrame, recipes: Mapping[str, Recipe]) -> tuple[Result, RuleSearch]:
        (output, recipe), target = only_recipe(recipes), self.target
        recipe = self.scoring.corrected(runner, recipe)
        features = classifier_input(df, recipe, self.features) if target else None
        table = CascadeTable(runner, df, output, recipe, features, _rules_of_a_guess(target, recipe.correction))
        if table.settled_rows:
            logger.info(
                "An earlier call has settled %s. The promise for those stands.", counted(table.settled_rows, "row")
            )
        finding = find_rule(table, target) if target else RuleSearch(Rule())
        if finding.why_none:
            logger.info("%s, so the model gets every %s.", finding.why_none, "new row" if table.settled_rows else "row")
        result = table.finish(finding.rule)
        if finding.sample:
            counts = result.outcomes[0].counts
            decided, rows = counts["classifier_rows"], counts["rows"] - counts["skipped"]
            avoided = f"{table.requests_avoided:,} of {table.requests:,} requests"
            share = f"{table.requests_avoided / table.requests:.0%}"
            logger.info("%s", f"The classifier decided {decided:,} of {rows:,} rows, and avoided {avoided} ({share}).")
        self._report_counts(runner, result, recipe)
        return result, finding

    def _report_counts(self, runner: Runner, result: Result, recipe: TextRecipe) -> None:
        labels, is_ranking = recipe.options.get("choices") or (), recipe.correction and recipe.correction.threshold == 0
        by_label = result.rows.where("answer_0.value is not null").groupBy("answer_0.value").count()
        counts = Counter({**dict.fromkeys(labels, 0), **dict(runner.workspace.collect(by_label))})
        listed = ", ".join(f"{label} {count:,}" for label, count in counts.most_common(LABELS_SHOWN))
        logger.info("Rows for each label: %s%s.", listed, ", ..." if len(counts) > LABELS_SHOWN else "")
        ((label, most),) = counts.most_common(1)
        if counts.total() >= _ROWS_TO_JUDGE and most >= _NEARLY_ALL * counts.total() and not is_ranking:
            if isinstance(self.calibrate, bool) and recipe.scores_labels:
                step = "label 30 rows and pass them as calibrate=, with the answer in a column `label`"
            else:
                step = "give examples=, or use a larger model"
            logger.warning(
                "%s of %s rows got %r. If you expect otherwise, put the text first and the question last in the "
                "template, and %s.",
                *(f"{most:,}", f"{counts.total():,}", label, step),
            )

    def priced(self, runner: Runner, df: DataFrame, recipes: Mapping[str, Recipe]) -> Priced:
        advice = "This is the most that it can cost. How many calls the classifier spares depends on the answers."
        priced = self.scoring.priced(runner, recipes, partial(super().priced, runner, df))
        return replace(priced, advice=advice if self.target else None)

    @property
    def about(self) -> dict[str, Any]:
        return {"verb": self.verb, "template": self.template}


def _rules_of_a_guess(target: Target | None, correction: Correction | None) -> str:
    """Returns a hash of the promise and of the correction. It is in the keys of stored guesses."""
    numbers = [float(one) for one in vars(target).values()] if target else []
    if correction:  # rounded, since another machine may fit it with other last digits
        numbers += [round(one, 4) for one in (correction.scale, *(correction.biases or ()))]
    return digest([numbers, correction and correction.threshold])
