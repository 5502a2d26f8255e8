"""`filter`: the rows for which the answer is yes. With targets, a cheap classifier takes the clear cases."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

from pyspark.sql import DataFrame

from spark_llm.errors import ConfigError
from spark_llm.execution.outcome import Result
from spark_llm.execution.runner import Runner
from spark_llm.execution.task import argument, check_new_column, check_share
from spark_llm.operators.labels import yes_or_no
from spark_llm.operators.labels.cascade.targets import RecallAndPrecision
from spark_llm.operators.labels.labelling import Labelling
from spark_llm.operators.labels.scoring import Scoring
from spark_llm.requests.options import OF_FREE_ANSWERS, Flag, TextOptions, names_of
from spark_llm.requests.recipe import Recipe
from spark_llm.serving.driver.backends import Defaults


@dataclass(frozen=True, kw_only=True)
class Filter(Labelling):
    """Keep the rows for which --prompt gets a yes."""

    verb = "filter"
    keeps_failed_rows = False
    template_argument = "question"
    may_reorder_template = True
    option_names = names_of(TextOptions, but=("choices", "schema", "details", *OF_FREE_ANSWERS))

    threshold: float = yes_or_no.threshold_argument()
    recall: float | None = argument(
        Flag(float, "Spare calls, and still find this share of the model's rows.", "SHARE"), None
    )
    precision: float | None = argument(
        Flag(float, "Spare calls, and still have the model agree to this share.", "SHARE"), None
    )
    probability: str | None = yes_or_no.probability_argument()

    @property
    def target(self) -> RecallAndPrecision | None:
        recall, precision = self.recall or 1, self.precision or 1
        return None if recall == precision == 1 else RecallAndPrecision(recall, precision, self.confidence)

    @property
    def scoring(self) -> Scoring:
        return yes_or_no.scoring(self.calibrate, self.threshold, self.probability)

    def check(self) -> None:
        super().check()
        yes_or_no.check_threshold(self.threshold)
        check_share("recall", self.recall)
        check_share("precision", self.precision)
        if self.features is not None and self.recall is None and self.precision is None:
            raise ConfigError("features is for the classifier, which only recall= or precision= turns on.")

    def recipes(self, df: DataFrame, defaults: Defaults) -> dict[str, Recipe]:
        if self.probability is not None:
            check_new_column(self.probability, df.columns, "probability")
        recipe = yes_or_no.recipe(self.template, self.options, defaults)
        self.scoring.check_server(recipe)
        return {"answer": recipe}

    def run(self, runner: Runner, df: DataFrame, recipes: Mapping[str, Recipe]) -> Result:
        result, _ = self.labelled(runner, df, recipes)
        new = {self.probability: yes_or_no.probability_of_yes("answer_0")} if self.probability else {}
        return replace(
            result, shown=result.table(yes_or_no.is_yes("answer_0", self.threshold), new), needs_every_row=True
        )
