"""`generate`: text, typed values or labels for every row of a table."""

from __future__ import annotations

from dataclasses import dataclass

from pyspark.sql import DataFrame

from spark_llm.execution.task import Task, check_new_column, output_argument
from spark_llm.requests.options import TextOptions, names_of
from spark_llm.requests.recipe import Recipe
from spark_llm.requests.text_recipes import check_together, parse_template, text_recipe
from spark_llm.serving.driver.backends import Defaults


@dataclass(frozen=True, kw_only=True)
class Generate(Task):
    """Add a column `answer` to every row of INPUT, and write the result to OUTPUT."""

    verb = "generate"
    command = "run"
    may_reorder_template = True
    option_names = names_of(TextOptions)

    output: str = output_argument("answer")

    def check(self) -> None:
        parse_template(self.template, self.options)
        check_together(self.options)

    def recipes(self, df: DataFrame, defaults: Defaults) -> dict[str, Recipe]:
        check_new_column(self.output, df.columns)
        return {self.output: text_recipe(parse_template(self.template, self.options), self.options, defaults)}
