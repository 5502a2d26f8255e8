"""`udf`, `embed_udf` and `score_udf`: any recipe as a lazy pandas UDF."""

from __future__ import annotations

import dataclasses
import secrets
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd
from pyspark import TaskContext
from pyspark.sql import Column, types
from pyspark.sql import functions as F
from pyspark.sql.pandas.functions import pandas_udf

from spark_llm.cluster import spark_internals
from spark_llm.cluster.executors import read_settings
from spark_llm.driver.backends import Backend, Defaults
from spark_llm.errors import ConfigError, as_raised_in_task, did_you_mean, leaving_task
from spark_llm.operators.text_recipes import check_together, parse_template, text_recipe
from spark_llm.rows.answering import Answering
from spark_llm.rows.options import CommonOptions, EmbedOptions, TextOptions, checked, names_of
from spark_llm.rows.pooling import ScoreRecipe, VectorRecipe
from spark_llm.rows.recipe import Recipe
from spark_llm.rows.template import names_in_braces
from spark_llm.table import inputs
from spark_llm.table.columns import column_type, column_values
from spark_llm.table.fixed_texts import not_a_template, refuse_fields_in
from spark_llm.table.worker.partition import answer_batches, within_error_rate
from spark_llm.table.worker.replay import Replay
from spark_llm.worker.connectors import Connector, SupervisorConnector

_TIME_ZONE = "spark.sql.session.timeZone"


def udf(backend: Backend, template: str | None, options: Mapping[str, Any]) -> LLMFunction:
    given, defaults = checked(options, names_of(TextOptions), "udf"), backend.defaults()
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
    spark, connector = defaults.spark, backend.connector
    # Answers would cross the network unencrypted on their way to the driver.
    can_replay = bool(spark and connector.link and not read_settings(spark).encrypts_traffic)
    # Else nothing would keep an Endpoint from contradicting itself when Spark evaluates a filter twice.
    may_repeat = can_replay or isinstance(connector, SupervisorConnector)
    time_zone = (spark.conf.get(_TIME_ZONE) if spark else None) or "UTC"
    return _Uncalled(_Evaluation(recipe, connector, can_replay, time_zone), recipe.is_repeatable and may_repeat)


@dataclass(frozen=True)
class _Evaluation:
    """What a UDF does in a Python worker."""

    recipe: Recipe
    connector: Connector
    can_replay: bool
    time_zone: str
    call: str = field(default_factory=lambda: secrets.token_hex(6))

    def values(
        self, name: str | None, batches: Iterable[list[Any]], decode: Callable[[Any], list[Any]]
    ) -> Iterator[list[Any]]:
        """Within one query, evaluations with the same `name` give a row the same answer."""
        recipe, connector, context = self.recipe, self.connector, TaskContext.get()
        time_zone = (context.getLocalProperty(_TIME_ZONE) if context else None) or self.time_zone
        replay = Replay(recipe, connector.link if self.can_replay and name else None, name or "", decode)
        batches = answer_batches(
            lambda transport: Answering(recipe, transport, decode),
            connector,
            self.call,
            replay.recalled(batches),
            rows_per_request=recipe.rows_per_request,
            flush=spark_internals.flush_worker_output,
        )
        answered = map(replay.recorded, batches)
        with leaving_task():
            for answers in within_error_rate(answered, recipe.options.get("max_error_rate"), connector, self.call):
                yield column_values(answers, recipe, time_zone)


@dataclass(frozen=True, repr=False, eq=False)
class LLMFunction:
    """Call it on columns, or pass it to `spark.udf.register`, which reads the camel-case attributes."""

    _evaluation: _Evaluation
    deterministic: bool = True

    def __call__(self, *columns: Column | str, **rebound: Column | str) -> Column:
        recipe = self._recipe
        request = inputs.request(recipe, self._bind(columns, rebound), recipe.option_columns)
        for name in names_in_braces(recipe.options.get("system") or ""):
            # Only Spark knows which columns the UDF will stand beside.
            is_column = F.typeof(F.struct("*")).rlike(rf"(?i)[<,]`?\Q{name}\E`?:")
            refusal = F.raise_error(as_raised_in_task(not_a_template("system", name)))
            request = F.when(is_column, refusal).otherwise(request)
        # Each use of a sampled UDF is a draw of its own.
        udf = self._python_udf if recipe.is_repeatable else self._new_python_udf(secrets.token_hex(6))
        result: Column = udf(request)
        return (result["v"] if isinstance(self.returnType, types.StructType) else result).alias(recipe.name)

    def __repr__(self) -> str:
        return f"<{self._recipe.name}({', '.join(self._recipe.fields)}) -> {self.returnType.simpleString()}>"

    @property
    def returnType(self) -> types.DataType:
        return column_type(self._recipe)

    @property
    def evalType(self) -> int:
        return int(self._python_udf.evalType)

    @property
    def func(self) -> Callable[[Iterator[Any]], Iterator[Any]]:
        if "where" in self._recipe.options:
            raise ConfigError(
                "where= cannot be registered for SQL. There, pass IF(condition, text, NULL) as the argument."
            )
        # SQL has one function for all uses, so the draws of a sampled one could not be told apart.
        values = partial(self._evaluation.values, self._evaluation.call if self._recipe.is_repeatable else None)
        kind = self.returnType
        count = len(self._recipe.fields) + len(self._recipe.option_columns)

        def in_sql(batches: Iterator[Any]) -> Iterator[Any]:
            with leaving_task():
                for batch in values(inputs.from_pandas(batches, count), inputs.plain):
                    yield _to_pandas(batch, kind)

        return in_sql

    def asNondeterministic(self) -> LLMFunction:
        return dataclasses.replace(self, deterministic=False)

    @property
    def _recipe(self) -> Recipe:
        return self._evaluation.recipe

    @cached_property
    def _python_udf(self) -> Any:
        return self._new_python_udf(self._evaluation.call)

    def _new_python_udf(self, name: str) -> Any:
        values, kind = partial(self._evaluation.values, name), self.returnType
        # A pandas UDF cannot return a null struct, but it can return a struct that holds one.
        is_wrapped = isinstance(kind, types.StructType)

        def function(batches: Iterator[pd.Series]) -> Iterator[pd.Series]:
            for batch in values((batch.tolist() for batch in batches), inputs.decode):
                yield _series(batch).to_frame("v") if is_wrapped else _series(batch)  # type: ignore[misc]

        function.__name__ = self._recipe.name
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
    """Objects, so that pandas neither rounds an integer beside a null nor makes a table of lists."""
    array = np.empty(len(values), object)
    for index, value in enumerate(values):
        array[index] = value
    return pd.Series(array, dtype=object)


def _to_pandas(values: list[Any], kind: types.DataType) -> Any:
    if not isinstance(kind, types.StructType):
        return _series(values)
    return pd.DataFrame({name: _series([value and value[name] for value in values]) for name in kind.names})
