"""`summarize`: one answer for each group. A large group is answered in parts, which are combined in a tree."""

from __future__ import annotations

import asyncio
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import pandas as pd
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql.pandas.functions import pandas_udf

from spark_llm.display import counted
from spark_llm.driver import jobs
from spark_llm.driver.backends import Backend
from spark_llm.driver.connectors import Connector
from spark_llm.errors import ConfigError, InferenceError, RowError, first_line, leaving_task, without_quotation
from spark_llm.log import logger
from spark_llm.operators.arguments import (
    Location,
    check_frame,
    open_runner,
    parse_template,
    refuse_options,
    text_recipe,
)
from spark_llm.rows.answerer import check_size, row_failure
from spark_llm.rows.summary_parts import PartRecipe, SummaryRecipe
from spark_llm.rows.template import Template, as_text, filled
from spark_llm.rows.text_answerer import USUAL_TOKENS
from spark_llm.rows.text_recipe import TextRecipe
from spark_llm.stats import ErrorRate
from spark_llm.table import chunks, inputs, plan, session_settings
from spark_llm.table.columns import column_type
from spark_llm.table.fixed_texts import refuse_fields_in
from spark_llm.table.runner import Runner

Columns = Column | str | Sequence[Column | str] | None

# These are in checkpoints' keys, so a change has every stored summary paid for again.
_OF_A_PART = "\n\nThe text above is one part of a longer one. For this part: "
_OF_ANSWERS = (
    "\n\nThe passages above are answers for the parts of one text, in order. Combine them into one answer to this: "
)
_CONTEXT_IF_UNKNOWN = 8192
_LEAST_CHUNK_TOKENS = 24
_MOST_LEVELS = 40


def summarize(
    backend: Backend,
    df: DataFrame,
    template: str,
    instruction: str,
    by: Columns,
    output: str,
    order_by: Columns,
    chunk_tokens: int | None,
    checkpoint: Location,
    interval: float,
    options: Mapping[str, Any],
) -> DataFrame:
    check_frame(df)
    refuse_options("summarize", options, "images", "truncate")
    if not isinstance(instruction, str) or not instruction.strip():
        raise ConfigError("instruction must say what to do with the texts, such as 'List the main complaints.'")
    if chunk_tokens is not None and (type(chunk_tokens) is not int or chunk_tokens < _LEAST_CHUNK_TOKENS):
        raise ConfigError(f"chunk_tokens must be a whole number, {_LEAST_CHUNK_TOKENS} or more, not {chunk_tokens!r}.")
    given = text_recipe(template, options, backend.defaults(df.sparkSession))
    if given.per_row:
        raise ConfigError(f"{given.per_row[0]} cannot be a Column here, since a request holds many rows.")
    grouping = _listed(df, by, "by")
    rows, keys = _texts(df, given, grouping, _listed(df, order_by, "order_by")), df.select(*grouping).columns
    check_frame(df.select(*grouping), output)
    refuse_fields_in("instruction", instruction, df.columns)
    plain = {**given.options, "details": True, "max_error_rate": 1}
    plain.pop("where", None)
    final = SummaryRecipe(**{**vars(given), "template": parse_template("{prompt}"), "options": plain})

    with open_runner(df, backend, checkpoint, interval) as runner:
        budget = _chunk_tokens(runner, df, final, instruction, chunk_tokens)
        rows = runner.keep(rows)
        refused = rows.where("error is not null")
        if counts := {kind: count for kind, count in refused.groupBy("error.kind").count().collect()}:  # noqa: C416
            if given.options.get("on_error") == "raise":
                raise row_failure(*refused.select("error").collect()[0][0])
            runner.add_counts({"rows": sum(counts.values()), **{f"error.{kind}": n for kind, n in counts.items()}})
        incomplete = refused.groupBy("group").agg(F.min("error").alias("error"))
        texts = rows.where("text is not null").join(incomplete, "group", "left_anti")
        answers = _answers(runner, texts, instruction, budget, final, incomplete)
        groups = rows.select("group", "keys").dropDuplicates(["group"])
        done = runner.detached(groups.join(answers, "group", "left"))
        error = F.concat_ws(": ", "answer.error.kind", "answer.error.message")
        count, failed, example = done.agg(F.count("answer"), F.count("answer.error"), F.max(error)).collect()[0]
        ErrorRate(given.options.get("max_error_rate"), count, failed, example or "").check()
        if failed:
            logger.warning(
                "There is no summary for %s. One failed with %s", counted(failed, "group"), without_quotation(example)
            )
    answer = F.col("answer" if given.options.get("details") else "answer.value")
    return done.select(*(F.col(f"keys.k{at}") for at in range(len(keys))), answer).toDF(*keys, output)


def _listed(df: DataFrame, columns: Columns, argument: str) -> list[Column]:
    given = [] if columns is None else list(columns) if isinstance(columns, list | tuple) else [columns]
    listed = [inputs.column_of(df, one, argument) for one in given]
    try:
        df.select(*listed).schema  # noqa: B018 (Connect checks a plan only when asked about it)
    except Exception as error:
        raise ConfigError(f"{argument} takes columns or their names, without desc(): {first_line(error)}") from None
    return listed


def _texts(df: DataFrame, recipe: TextRecipe, by: list[Column], order_by: list[Column]) -> DataFrame:
    """Each row's `group`, `keys`, `order` and `text`."""
    plan.keyed(df, [plan.Part(0, recipe)])  # names a missing column
    assert recipe.template
    template, null_as, fields = recipe.template, recipe.options.get("null_as"), plan.field_columns(df, recipe)

    def render(batches: Iterator[pd.Series]) -> Iterator[pd.DataFrame]:
        for batch in batches:
            rendered = [_rendered(template, row, null_as) for row in batch]
            yield pd.DataFrame(rendered, columns=["text", "kind", "message"], dtype=object)

    udf = pandas_udf(render, "text string, kind string, message string").asNondeterministic()  # type: ignore[call-overload]
    row = udf(inputs.request(recipe, fields, ()))
    keys, order = (
        F.struct(*(one.alias(f"k{at}") for at, one in enumerate([*columns, F.lit(0)]))) for columns in (by, order_by)
    )
    group = F.sha2(inputs.to_json([keys.alias("keys")]), 256)
    rows = df.select(group.alias("group"), keys.alias("keys"), order.alias("order"), row.alias("row"))
    error = F.when(F.col("row.kind").isNotNull(), F.struct("row.kind", "row.message"))
    return rows.select("group", "keys", "order", "row.text", error.alias("error"))


def _rendered(template: Template, request: str, null_as: str | None) -> tuple[str | None, str | None, str | None]:
    """The row's text, or the kind and the message of its error."""
    try:
        if not (values := inputs.decode(request)) or (given := filled(values, template.fields, null_as)) is None:
            return None, None, None
        texts = [as_text(value) for value in given]
        check_size(template.size(texts))
    except RowError as error:
        return None, error.kind, str(error)
    return template.render(texts), None, None


def _chunk_tokens(runner: Runner, df: DataFrame, recipe: TextRecipe, instruction: str, given: int | None) -> int:
    """A change here cuts other chunks, and so has every stored summary paid for again."""
    measure = partial(_measure, runner.deployment.connector, recipe, _OF_ANSWERS + instruction)
    context, fixed = jobs.run_tasks(df.sparkSession, measure, 1, "measure the instruction")[0]
    answer = recipe.options.get("max_tokens") or min(USUAL_TOKENS, (context or _CONTEXT_IF_UNKNOWN) // 8)
    room = (context or _CONTEXT_IF_UNKNOWN) - fixed - answer - 8
    budget: int = given if given and not context else min(room, given or room)
    if budget < _LEAST_CHUNK_TOKENS or not fixed:
        raise ConfigError(
            f"The instruction and an answer of {answer:,} tokens leave no room for text in a context of "
            f"{context or _CONTEXT_IF_UNKNOWN:,}. Lower max_tokens, or raise max_model_len or chunk_tokens."
        )
    return budget


def _for_parts(final: TextRecipe, budget: int, wording: str) -> PartRecipe:
    """The user's limit and shape are those of the final answer alone."""
    options = {name: value for name, value in final.options.items() if name not in ("choices", "max_tokens")}
    fields: dict[str, Any] = {**vars(final), "schema": None, "options": options}
    return PartRecipe(**fields, chunk_tokens=budget, wording=wording)


def _measure(connector: Connector, recipe: TextRecipe, wording: str) -> tuple[int | None, int]:
    """The context, and the tokens of a prompt without any text: 0 if even that is too long."""

    async def ask() -> tuple[int | None, int]:
        async with connector.open() as transport:
            return transport.info.max_model_len, (await recipe.answerer(transport).cost([wording]) or (0,))[0]

    with leaving_task():
        return asyncio.run(ask())


def _answers(
    runner: Runner, texts: DataFrame, instruction: str, budget: int, final: TextRecipe, incomplete: DataFrame
) -> DataFrame:
    """Each `group` with its `answer`, which is the error of a part if one failed."""
    whole, failures, spark = [], [incomplete], texts.sparkSession
    for level in range(_MOST_LEVELS):
        segments = runner.keep(chunks.segments(texts, budget))
        largest = segments.agg(F.max(F.octet_length(F.array_join("texts", "")))).collect()[0][0] or 1
        with session_settings.tuned(spark, session_settings.for_requests(largest / 64, 1)):
            packed = runner.keep(chunks.chunks(segments, budget, runner.deployment.connector))
            parts = packed.where(~F.col("is_whole")).count()
        whole.append(_prompts(packed.where("is_whole"), (_OF_ANSWERS if level else "\n\n") + instruction))
        if not parts:
            break
        wording = (_OF_ANSWERS if level else _OF_A_PART) + instruction
        asked = _prompts(packed.where(~F.col("is_whole")), wording)
        answered = runner.answer(asked, {"answer": _for_parts(final, budget, wording)})
        failures.append(answered.groupBy("group").agg(F.min("answer.error").alias("error")).dropna())
        texts = answered.join(failures[-1], "group", "left_anti").select(
            "group", "order", F.col("answer.value").alias("text")
        )
    else:
        raise InferenceError("The partial answers do not get shorter. Lower max_tokens, or raise chunk_tokens.")
    answers = runner.answer(plan.union(whole), {"answer": final}).select("group", "answer")
    failed = F.from_json(F.lit("{}"), column_type(final)).withField("error", F.col("error"))  # type: ignore[arg-type]
    return plan.union([answers, *(frame.select("group", failed.alias("answer")) for frame in failures)])


def _prompts(packed: DataFrame, wording: str) -> DataFrame:
    return packed.select("group", "order", F.concat("text", F.lit(wording)).alias("prompt"))
