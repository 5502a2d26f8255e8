"""`embed`: a vector for every row of a table."""

from __future__ import annotations

from dataclasses import dataclass

from pyspark.sql import DataFrame

from spark_llm.execution.task import Task, check_new_column, output_argument
from spark_llm.requests.options import EmbedOptions, names_of
from spark_llm.requests.pooling import VectorRecipe
from spark_llm.requests.recipe import Recipe
from spark_llm.requests.text_recipes import parse_template
from spark_llm.serving.driver.backends import Defaults


@dataclass(frozen=True, kw_only=True)
class Embed(Task):
    """Add a column `embedding` to every row."""

    verb = "embed"
    option_names = names_of(EmbedOptions)

    output: str = output_argument("embedding")

    def check(self) -> None:
        parse_template(self.template, self.options)

    def recipes(self, df: DataFrame, defaults: Defaults) -> dict[str, Recipe]:
        check_new_column(self.output, df.columns)
        return {self.output: VectorRecipe(self.options, parse_template(self.template, self.options))}
