"""`udf`, `embed_udf` and `score_udf`: any recipe as a lazy pandas UDF."""

from __future__ import annotations

import dataclasses
import hashlib
import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from pyspark import TaskContext
from pyspark.sql import Column, types
from pyspark.sql.pandas.functions import pandas_udf

from spark_llm.errors import ConfigError, did_you_mean, leaving_task
from spark_llm.log import logger
from spark_llm.operators.udf import sql_timestamps
from spark_llm.operators.udf.answer_store import StoreOwner
from spark_llm.operators.udf.lazy_column import LazyColumn
from spark_llm.operators.udf.replay import Use
from spark_llm.requests.frames import inputs
from spark_llm.requests.frames.columns import column_shape, column_type, column_values
from spark_llm.requests.frames.fixed_texts import refuse_fields_in
from spark_llm.requests.options import CommonOptions, EmbedOptions, TextOptions, check_fixed_size, checked, names_of
from spark_llm.requests.pooling import ScoreRecipe, VectorRecipe
from spark_llm.requests.recipe import Recipe
from spark_llm.requests.template import names_in_braces
from spark_llm.requests.text_recipes import check_together, parse_template, text_recipe
from spark_llm.schema.conversion import spark_type
from spark_llm.schema.structured import with_timestamps
from spark_llm.serving.connectors import Connector, SupervisorConnector
from spark_llm.serving.driver.backends import Backend, Defaults
from spark_llm.spark import jobs, spark_internals
from spark_llm.spark.executors import read_settings

_TIME_ZONE = "spark.sql.session.timeZone"
_SECRET_WITHOUT_A_LINK = secrets.token_bytes(32)


def udf(backend: Backend, template: str | None, options: Mapping[str, Any]) -> LLMFunction:
    given = checked(options, names_of(TextOptions), "udf")
    defaults = backend.defaults()
    check_fixed_size({"template": template, **given})
    check_together(given)
    recipe = text_recipe(None if template is None else parse_template(template, given), given, defaults)
    if recipe.template:
        refuse_fields_in("system", recipe.options.get("system"), [name.split(".")[0] for name in recipe.fields])
    return _function(recipe, backend, defaults)


def embed_udf(backend: Backend, options: Mapping[str, Any]) -> LLMFunction:
    return _function(VectorRecipe(checked(options, names_of(EmbedOptions), "embed_udf")), backend, backend.defaults())


def score_udf(backend: Backend, options: Mapping[str, Any]) -> LLMFunction:
    return _function(ScoreRecipe(checked(options, names_of(CommonOptions), "score_udf")), backend, backend.defaults())


def _function(recipe: Recipe, backend: Backend, defaults: Defaults) -> LLMFunction:
    spark = defaults.spark
    connector = backend.connector
    if connector.link is None and (names := list(names_in_braces(recipe.options.get("system") or ""))):
        logger.warning("system is not a template, so {%s} is sent as it is, even if a column has that name.", names[0])
    # Answers would cross the network unencrypted on their way to another executor's store.
    shares_answers = bool(spark and connector.link and not read_settings(spark).encrypts_traffic)
    # Else nothing would keep an Endpoint from contradicting itself when Spark evaluates a filter twice.
    is_deterministic = recipe.is_repeatable and (shares_answers or isinstance(connector, SupervisorConnector))
    column = LazyColumn(recipe, connector)
    use = Use(column.call, _store_owner(connector), stores_answers=shares_answers or connector.link is None)
    time_zone = (spark.conf.get(_TIME_ZONE) if spark else None) or "UTC"
    return _Uncalled(column, use, time_zone, is_deterministic)


def _store_owner(connector: Connector) -> StoreOwner | None:
    """Returns None for an Endpoint without a link to the driver, since nothing would end its stores."""
    link = connector.link
    if isinstance(connector, SupervisorConnector):
        secret = link.secret if link else _SECRET_WITHOUT_A_LINK
        return StoreOwner(connector.lease.id, secret, link, f"stopped-{connector.lease.id}")
    return StoreOwner(link.recipient, link.secret, link, None) if link else None


@dataclass(frozen=True, repr=False, eq=False)
class LLMFunction:
    """Call it on columns, or pass it to `spark.udf.register`, which reads the camel-case attributes."""

    _column: LazyColumn
    _use: Use
    _time_zone: str
    deterministic: bool = True
    _python_udfs: dict[str, Any] = field(default_factory=dict, init=False)

    def __call__(self, *columns: Column | str, **rebound: Column | str) -> Column:
        recipe = self._recipe
        fields = self._bind(columns, rebound)
        if recipe.is_repeatable:  # Spark must see two calls on the same columns as one expression
            name = hashlib.sha256(f"{self._column.call} {fields}".encode(errors="replace")).hexdigest()[:12]
            udf = self._python_udfs[name] = self._python_udfs.get(name) or self._python_udf(name)
        else:  # each use is a draw of its own
            udf = self._python_udf(secrets.token_hex(6))
        result: Column = udf(inputs.request(recipe, fields, recipe.option_columns))
        if isinstance(self.returnType, types.StructType):
            result = result["v"]
        if recipe.result.has_timestamps:
            result = result.cast(self.returnType)
        return result.alias(recipe.name)

    def __repr__(self) -> str:
        return f"<{self._recipe.name}({', '.join(self._recipe.fields)}) -> {self.returnType.simpleString()}>"

    @property
    def returnType(self) -> types.DataType:
        return column_type(self._recipe)

    @property
    def evalType(self) -> int:
        return int(self._python_udf("").evalType)

    @property
    def func(self) -> Callable[[Iterator[Any]], Iterator[Any]]:
        if "where" in self._recipe.options:
            raise ConfigError(
                "where= cannot be registered for SQL. There, pass IF(condition, text, NULL) as the argument."
            )
        column = self._column
        recipe = self._recipe
        kind = self.returnType
        zone = self._time_zone
        use = dataclasses.replace(self._use, is_in_sql=True)
        count = len(recipe.fields) + len(recipe.option_columns)

        def in_sql(batches: Iterator[Any]) -> Iterator[Any]:
            context = TaskContext.get()
            timestamp = partial(sql_timestamps.for_pandas, (context and context.getLocalProperty(_TIME_ZONE)) or zone)
            check = partial(with_timestamps, shape=recipe.result, change=timestamp)
            rows = inputs.from_pandas(spark_internals.with_arrow_input(batches, sql_timestamps.as_text), count)
            with leaving_task():
                for answers in column.answers(use, rows, inputs.plain, check if recipe.result.has_timestamps else None):
                    yield _to_pandas(column_values(answers, recipe, timestamp), kind)

        return jobs.only_on_this_release(in_sql)

    def asNondeterministic(self) -> LLMFunction:
        return dataclasses.replace(self, deterministic=False)

    @property
    def _recipe(self) -> Recipe:
        return self._column.recipe

    def _python_udf(self, name: str) -> Any:
        """Returns a pandas UDF from a request to its value. Timestamps come as text, since pandas lacks some years."""
        column = self._column
        recipe = self._recipe
        use = dataclasses.replace(self._use, name=f"{recipe.name}_{name}")
        kind = spark_type(column_shape(recipe).with_timestamps_as_text())
        # A pandas UDF cannot return a null struct, but it can return a struct that holds one.
        is_wrapped = isinstance(kind, types.StructType)

        @jobs.only_on_this_release
        def answer(batches: Iterator[pd.Series]) -> Iterator[Any]:
            for answers in column.answers(use, (batch.tolist() for batch in batches), inputs.decode):
                values = _series(column_values(answers, recipe, lambda moment, _: moment.isoformat()))
                yield values.to_frame("v") if is_wrapped else values

        def function(batches: Iterator[pd.Series]) -> Iterator[pd.Series]:
            yield from answer(batches)

        function.__name__ = use.name
        returned = types.StructType().add("v", kind) if is_wrapped else kind
        udf = pandas_udf(function, returned)  # type: ignore[call-overload]
        return udf if self.deterministic else udf.asNondeterministic()

    def _bind(self, columns: Sequence[Column | str], rebound: dict[str, Column | str]) -> list[Column]:
        names = [name.replace("`", "") for name in self._recipe.fields]
        for name in rebound:
            if name not in names:
                raise ConfigError(f"{self!r} has no field {name!r}.{did_you_mean(name, names)}")
        bound = {**dict(zip(names, columns, strict=False)), **rebound}
        is_complete = len(bound) == len(names) or (self._recipe.template and not columns)
        if len(bound) != len(columns) + len(rebound) or not is_complete:
            hint = " Or pass none, to read the columns of those names." if self._recipe.template else ""
            raise ConfigError(f"{self!r} takes one column for each of: {', '.join(names)}.{hint}")
        return [inputs.as_column(bound.get(name, path)) for name, path in zip(names, self._recipe.fields, strict=True)]


class _Uncalled(LLMFunction):
    """Given a UDF in place of a column, PySpark names only its type, so that is where the advice must stand."""


_Uncalled.__name__ = "LLMFunction, which must first be called on its columns, as in llm.udf(...)('prompt')"


def _series(values: list[Any]) -> pd.Series[Any]:
    """Returns the values as a Series of objects.

    pandas then neither rounds an integer beside a null nor makes a table of lists.
    """
    array = np.empty(len(values), object)
    for index, value in enumerate(values):
        array[index] = value
    return pd.Series(array, dtype=object)


def _to_pandas(values: list[Any], kind: types.DataType) -> Any:
    if not isinstance(kind, types.StructType):
        return _series(values)
    return pd.DataFrame({name: _series([value and value[name] for value in values]) for name in kind.names})
