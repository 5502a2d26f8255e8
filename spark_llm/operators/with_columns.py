"""`with_columns`: several UDFs over a table in one pass."""

from __future__ import annotations

from collections.abc import Mapping

from pyspark.sql import DataFrame

from spark_llm.driver.backends import Backend
from spark_llm.errors import ConfigError
from spark_llm.operators.arguments import Location, check_frame, open_runner
from spark_llm.operators.udf import LLMFunction


def with_columns(
    backend: Backend, df: DataFrame, columns: Mapping[str, LLMFunction], checkpoint: Location, interval: float
) -> DataFrame:
    example = "{'summary': llm.udf('{doc}\\nSummarise.')}"
    if not isinstance(columns, Mapping) or not columns:
        raise ConfigError(f"with_columns takes a dict of names and UDFs, such as {example}.")
    for name, udf in columns.items():
        check_frame(df, "" if name is None else name)
        if not isinstance(udf, LLMFunction):
            raise ConfigError(
                f"The column {name!r} is a {type(udf).__name__}. Pass the UDF without calling it: {example}."
            )
        if not udf._evaluation.connector.leads_to(backend.connector):
            raise ConfigError(
                f"The UDF for {name!r} belongs to other servers. Call with_columns on the llm that made it."
            )
    if len({name.lower() for name in columns}) < len(columns):
        raise ConfigError("Two of the new columns differ only in case, which Spark ignores. Rename one.")
    with open_runner(df, backend, checkpoint, interval) as runner:
        return runner.answer(df, {name: udf._recipe for name, udf in columns.items()})
