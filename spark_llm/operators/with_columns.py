"""`with_columns`: several UDFs over a table in one pass."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from pyspark.sql import DataFrame

from spark_llm.errors import ConfigError
from spark_llm.execution.task import Task, no_template
from spark_llm.operators.udf.function import LLMFunction
from spark_llm.requests.recipe import Recipe
from spark_llm.serving.connectors import Connector
from spark_llm.serving.driver.backends import Defaults

_EXAMPLE = "{'summary': llm.udf('{doc}\\nSummarise.')}"


@dataclass(frozen=True, kw_only=True)
class WithColumns(Task):
    verb = "with_columns"
    option_names = ()

    template: str = no_template()
    columns: Mapping[str, LLMFunction]
    connector: Connector

    def check(self) -> None:
        if not isinstance(self.columns, Mapping) or not self.columns:
            raise ConfigError(f"with_columns takes a dict of names and UDFs, such as {_EXAMPLE}.")
        for name, udf in self.columns.items():
            if not isinstance(name, str) or not name:
                raise ConfigError(f"Each key of columns must be the name of a new column, not {name!r}.")
            if not isinstance(udf, LLMFunction):
                raise ConfigError(
                    f"The column {name!r} is a {type(udf).__name__}. Pass the UDF without calling it: {_EXAMPLE}."
                )
            if not udf._column.connector.leads_to(self.connector):
                raise ConfigError(
                    f"The UDF for {name!r} belongs to other servers. Call with_columns on the llm that made it."
                )
        if len({name.lower() for name in self.columns}) < len(self.columns):
            raise ConfigError("Two of the new columns differ only in case, which Spark ignores. Rename one.")

    def recipes(self, df: DataFrame, defaults: Defaults) -> dict[str, Recipe]:
        taken = {name.lower() for name in df.columns}
        if clashes := [name for name in self.columns if name.lower() in taken]:
            raise ConfigError(f"The DataFrame already has a column {clashes[0]!r}. Give the new one another name.")
        return {name: udf._recipe for name, udf in self.columns.items()}
