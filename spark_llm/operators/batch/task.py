"""`batch`: requests in OpenAI's batch format, and their results in that format."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import pandas as pd
from pyspark.sql import Column, DataFrame, Row, Window
from pyspark.sql import functions as F
from pyspark.sql.pandas.functions import pandas_udf

from spark_llm import limits
from spark_llm.errors import ConfigError, did_you_mean
from spark_llm.execution.outcome import Result
from spark_llm.execution.runner import Runner
from spark_llm.execution.task import Priced, Task, no_template
from spark_llm.log import logger
from spark_llm.operators.batch.lines import IS_TOO_LONG, Line, read_line
from spark_llm.operators.batch.recipe import RequestRecipe
from spark_llm.requests.frames.inputs import named, to_json
from spark_llm.requests.options import BatchOptions, names_of
from spark_llm.requests.recipe import Recipe
from spark_llm.serving.driver.backends import Defaults, ServedModels
from spark_llm.transport.routes import ROUTES_THAT_VLLM_LACKS

_FIELDS = ("custom_id", "method", "url", "body")
_RESULT = ("id", "custom_id", "response", "error")
_KEPT = "kept "
_MOST_MODELS = 10_000
_LINE = "custom_id string, url string, body string, problem string, is_repeatable boolean, sorted_body string"


@dataclass(frozen=True, kw_only=True)
class Batch(Task):
    """Run the requests of INPUT, a file in OpenAI's batch format, and write their results to OUTPUT."""

    verb = "batch"
    option_names = names_of(BatchOptions)

    template: str = no_template()

    def check(self) -> None:
        """Checks nothing, since this verb has only options."""

    def rows(self, df: DataFrame) -> DataFrame:
        """Returns the fields of a Line, and then the columns that pass through, under names that cannot clash with
        those.
        """
        line, read = _line(df)
        others = [name for name in df.columns if name not in read]
        if clashes := [name for name in others if name.lower() in _RESULT]:
            raise ConfigError(f"The result has a column {clashes[0]!r} of its own. Rename or drop the DataFrame's.")
        kept = [_KEPT + name for name in others]
        # The key's own column goes last, so that sampled lines are numbered as they were without it.
        *own, last = (f"line.{name}" for name in Line._fields)
        return df.select(line, *map(named, others)).toDF("line", *kept).select(*own, *map(named, kept), last)

    def recipes(self, df: DataFrame, defaults: Defaults) -> dict[str, Recipe]:
        options: Any = {**defaults.options, **self.options}
        return {"answer": RequestRecipe(options, None, ("seed",), (F.when(F.col("is_repeatable"), 0),))}

    def check_input(self, rows: DataFrame, models: ServedModels | None) -> None:
        """Raises ConfigError if no line can run. `models` are given where the server will be a vLLM of our own."""
        lacks_route = F.col("url").isin(*ROUTES_THAT_VLLM_LACKS) & F.lit(models is not None)
        problems = rows.select(
            F.coalesce("problem", F.when(lacks_route, F.format_string("vLLM has no route %s.", "url"))).alias("problem")
        )
        if problems.where("problem is null").head() is None:
            first = problems.head()
            if first is not None:
                raise ConfigError(f"No line of the input can run. The first: {first.problem}")
        if models:
            _stood_in_for(_named_models(rows).collect(), models)

    def output_line(self) -> Column:
        """Returns a line of OpenAI's batch format. The body is JSON already, and goes into it as it is."""

        def members(*names: str) -> Column:
            return F.regexp_replace(F.to_json(F.struct(*names), {"ignoreNullFields": "false"}), r"\}\z", "")

        body = F.coalesce(F.regexp_replace("response.body", r"[\r\n]", ""), F.lit("null"))
        response = F.concat(members("response.status_code", "response.request_id"), F.lit(',"body":'), body, F.lit("}"))
        response = F.when(F.col("response").isNotNull(), response).otherwise("null")
        return F.concat(members("id", "custom_id", "error"), F.lit(',"response":'), response, F.lit("}"))

    def priced(self, runner: Runner, df: DataFrame, recipes: Mapping[str, Recipe]) -> Priced:
        return super().priced(runner, *_for_the_served_model(runner, df, recipes))

    def run(self, runner: Runner, df: DataFrame, recipes: Mapping[str, Recipe]) -> Result:
        result = runner.answer(*_for_the_served_model(runner, df, recipes))
        done = result.table(new={"answer": F.col("answer_0")})
        status = F.col("answer.status")
        kept = [name for name in df.columns if name.startswith(_KEPT)]
        digest = F.substring(F.sha2(F.concat_ws(" ", "custom_id", "url", "body"), 256), 1, 32)
        repeat = F.lit(1)
        first_duplicate = done.groupBy(digest).count().where("count > 1").limit(1)
        if runner.workspace.collect(first_duplicate):  # else nothing is shuffled
            order = F.xxhash64(to_json([*map(named, kept), F.col("answer.value")]))
            repeat = F.row_number().over(Window.partitionBy(digest).orderBy(order))
        done = done.withColumn("repeat", repeat)
        name = F.concat(digest, F.expr("if(repeat = 1, '', concat('_', repeat))"))
        response = F.struct(status.alias("status_code"), name.alias("request_id"), F.col("answer.value").alias("body"))
        error = F.col("answer.error").cast("struct<code: string, message: string>")
        own = F.concat(F.lit("batch_req_"), name), "custom_id", F.when(status.isNotNull(), response), error
        shown = done.select(*own, *map(named, kept)).toDF(*_RESULT, *(name.removeprefix(_KEPT) for name in kept))
        return replace(result, shown=shown)


def _named_models(rows: DataFrame) -> DataFrame:
    return rows.selectExpr("get_json_object(body, '$.model') as model").dropna().distinct().limit(_MOST_MODELS)


def _stood_in_for(named: Sequence[Row], models: ServedModels) -> str | None:
    """Returns the model that the lines name and the served one answers for, or None.

    Beside a model that is served, another one is a mistake or a comparison, and its lines go as they are.
    """
    others = sorted(row.model for row in named if row.model not in models.names)
    if len(others) > 1:
        raise ConfigError(
            f"The lines name several models that are not served: {', '.join(others[:10])}. One model would answer for "
            f"all of them. Run each model's lines by themselves. Served: {', '.join(models.names[:10])}."
        )
    if not others or len(named) > 1:
        return None
    if models.adapters:
        raise ConfigError(
            f"The lines name the model {others[0]!r}, which is not served.{did_you_mean(others[0], models.names)} This "
            f"server has adapters, so its base model cannot stand in. Name one of: {', '.join(models.names[:10])}."
        )
    return others[0] if models.stands_in else None


def _for_the_served_model(
    runner: Runner, df: DataFrame, recipes: Mapping[str, Recipe]
) -> tuple[DataFrame, dict[str, Recipe]]:
    df = runner.workspace.keep(df, is_users_query=True)
    models = runner.deployment.models
    other = _stood_in_for(_named_models(df).collect(), models) if models else None
    if other and models:
        logger.warning("The lines name the model %r, which is not served. %s answers them.", other, models.names[0])
    return df, {name: recipe.as_a(RequestRecipe, stands_in_for=other) for name, recipe in recipes.items()}


def _line(df: DataFrame) -> tuple[Column, list[str]]:
    """Returns each row as a Line, and the columns that it comes from."""
    is_typed = {"custom_id", "body"} <= set(df.columns)
    if is_typed:
        read = [name for name in (*_FIELDS, "_corrupt_record") if name in df.columns]
        text = F.to_json(F.struct(*(name for name in read if name in _FIELDS)))
        if "_corrupt_record" in read:
            text = F.coalesce("_corrupt_record", text)
    elif "value" in df.columns:
        read = ["value"]
        text = F.col("value")
    else:
        raise ConfigError(
            "batch takes the lines of a batch file in a column `value`, as spark.read.text gives them, or the columns "
            f"custom_id and body, with or without url. This DataFrame has: {', '.join(df.columns)}."
        )
    was_inferred = is_typed and df.schema["body"].dataType.typeName() == "struct"

    def parse(batches: Iterator[pd.Series]) -> Iterator[pd.DataFrame]:
        for lines in batches:
            found = [
                read_line(bytes(one or b"").removeprefix(b"\xef\xbb\xbf"), was_inferred=was_inferred) for one in lines
            ]
            yield pd.DataFrame(found, columns=list(Line._fields), dtype=object)

    udf = pandas_udf(parse, _LINE).asNondeterministic()  # type: ignore[call-overload]
    return udf(_within_limit(text).cast("binary")), read


def _within_limit(line: Column) -> Column:
    """Replaces a line that is too long by a short one, with its custom_id if that stands near either end."""
    ends = F.concat(F.substring(line, 1, 1000), F.substring(line, -1000, 1000))
    name = F.regexp_extract(ends, r'"custom_id"\s*:\s*("(?:[^"\\]|\\.)*"|\d+)', 1)
    short = F.format_string(f'{{"{IS_TOO_LONG}": true, "custom_id": %s}}', F.when(name != "", name).otherwise("null"))
    return F.when(F.length(line) > limits.LINE_CHARACTERS, short).otherwise(line)
