"""The commands that run a verb over a table. They check what they can before a server starts, the quickest first."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from pyspark.sql import DataFrame, types
from pyspark.sql import functions as F

from spark_llm.cli import output_checks, reading
from spark_llm.cli.config import Config, read_labels
from spark_llm.cli.messages import with_flags
from spark_llm.cli.places import Place
from spark_llm.cli.record_files import AS_TYPED, POSITION
from spark_llm.cli.session import llm_for, open_session
from spark_llm.cli.writing import Output
from spark_llm.display import counted
from spark_llm.driver.backends import Defaults
from spark_llm.engine.thinking import Thinking
from spark_llm.errors import ConfigError, InferenceError, RowError
from spark_llm.log import logger
from spark_llm.operators.arguments import check_share, text_recipe
from spark_llm.rows.options import EmbedOptions, checked
from spark_llm.rows.prompts import read_row
from spark_llm.rows.template import Template
from spark_llm.rows.text_recipe import TextRecipe
from spark_llm.table import inputs, plan
from spark_llm.table.checkpoint import Checkpoint
from spark_llm.table.columns import column_type
from spark_llm.table.fixed_texts import refuse_fields_in

_PROMPTS_SHOWN = 3
_COLUMNS = {"run": "answer", "embed": "embedding", "classify": "label", "summarize": "summary"}


def run_job(verb: str, config: Config) -> None:
    own = _own_arguments(verb, config)
    source = Place.of(config.input or "", config.format)
    target = Place.of(config.output or "", config.output_format, "--output-format")
    shared = {name: value for name, value in config.options.items() if name != "dimensions"}
    text_recipe(config.prompt, {**shared, "schema": None}, Defaults())
    template = Template.parse(config.prompt)
    output_checks.check_local(target, source, config.checkpoint, config.overwrite)
    given = reading.Input(source, config, template)
    if given.file:
        reading.fit_template(template, list(given.file.kinds), source.name)

    with (
        open_session(config, needs_catalog="table" in (source.format, target.format), output=target) as spark,
        given.opened(spark) as df,
    ):
        columns = df.drop(POSITION, AS_TYPED).columns
        prompt = reading.fit_template(template, columns, source.name)
        if verb == "summarize":
            fit = partial(reading.fit_name, columns=columns, source=source.name)
            own.update(by=[*map(fit, config.by)], order_by=[*map(fit, config.order_by), POSITION])
        recipe = text_recipe(prompt, shared, Defaults(Thinking.from_name(config.model or ""), spark))
        added = _added_columns(own.get("output"), recipe, config.flatten, own.get("by", columns))
        requests = plan.keyed(df, [plan.Part(0, recipe)])
        output_checks.check_with_spark(spark, target, source, config.overwrite)
        if config.checkpoint:
            Checkpoint(spark, config.checkpoint)
        refuse_fields_in("--instruction", config.instruction, columns)
        llm = llm_for(spark, config)
        if config.dry_run:
            _show_plan(requests, _as_sent(verb, recipe, own), target)
            return
        call: Callable[..., DataFrame] = getattr(llm, "generate" if verb == "run" else verb)
        with llm:
            done = call(df, prompt, **config.saving, **own, **config.options)

        stats, value = llm.stats(), inputs.named(own.get("output", POSITION))
        failed = sum(stats.errors.values())
        rows, answered = done.agg(
            F.count("*"), F.count(value["value"] if config.options.get("details") else value)
        ).collect()[0]
        if failed and (failed == stats.rows if verb == "filter" else not answered):
            raise InferenceError(f"No row got an answer, so {target.name} was not written. The reason is above.")
        if verb == "summarize":
            done = done.orderBy(*map(inputs.named, own["by"]), F.lit("")).withColumn(
                POSITION, F.monotonically_increasing_id()
            )
        if config.flatten:
            done = (
                done.withColumnRenamed(own["output"], "_spark_llm_fields")
                .select("*", "_spark_llm_fields.*")
                .drop("_spark_llm_fields")
            )
        Output(target, config.overwrite, added, source.format == "csv", config.mark_formulas).write(done)
    if (blank := rows - answered - failed) > 0 and "where" not in shared:
        logger.warning("Empty fields left %s unanswered. To send those too, pass --null-as ''.", counted(blank, "row"))
    logger.info(
        "Wrote %s to %s.%s", counted(rows, "row"), target.name, f" {failed:,} failed, and got no answer." * bool(failed)
    )


def _own_arguments(verb: str, config: Config) -> dict[str, Any]:
    """The verb's, other than its template and options."""
    needed = {
        "INPUT": config.input,
        "OUTPUT": config.output,
        "--prompt": config.prompt,
        "--model": config.model or config.endpoint,
    }
    needed.update(
        {"classify": {"--labels": config.labels}, "summarize": {"--instruction": config.instruction}}.get(verb, {})
    )  # type: ignore[call-overload]
    if missing := [name for name, value in needed.items() if not value]:
        raise ConfigError(f"Missing {', '.join(missing)}. See spark-llm {verb} --help.")
    if config.limit is not None and config.limit < 1:
        raise ConfigError("--limit must be 1 or more.")
    for name in ("agreement", "recall", "precision", "confidence"):
        check_share(f"--{name}", getattr(config, name))
    names = {
        "classify": ("agreement", "confidence", "features"),
        "filter": ("recall", "precision", "confidence", "features"),
        "summarize": ("instruction", "chunk_tokens"),
    }
    own = {name: value for name in names.get(verb, ()) if (value := getattr(config, name)) is not None}
    if verb == "classify":
        own["labels"] = read_labels(config.labels)
        text_recipe(config.prompt, {"choices": list(own["labels"])}, Defaults())
    if verb == "embed":
        checked(config.options, EmbedOptions)
    return {**own, "output": config.column or _COLUMNS[verb]} if verb in _COLUMNS else own


def _added_columns(column: str | None, recipe: TextRecipe, flatten: bool, kept: list[str]) -> list[str]:
    added, taken = [column] if column else [], [name.lower() for name in kept]
    if column and column.lower() in taken:
        raise ConfigError(f"The input already has a column named {column}. Name the new one with --column.")
    if flatten:
        if not isinstance(kind := column_type(recipe), types.StructType):
            raise ConfigError("--flatten needs a --schema with fields, such as 'product string, happy boolean'.")
        if clashes := [name for name in kind.names if name.lower() in taken]:
            raise ConfigError(f"The input already has a column named {clashes[0]}. Rename that field of --schema.")
        return list(kind.names)
    return added


def _as_sent(verb: str, recipe: TextRecipe, own: dict[str, Any]) -> TextRecipe:
    if verb == "classify":
        from spark_llm.operators.classify import with_labels

        return with_labels(recipe, own["labels"])
    if verb == "filter":
        from spark_llm.operators.filter import as_question

        return as_question(recipe)
    return recipe


def _show_plan(requests: DataFrame, recipe: TextRecipe, target: Place) -> None:
    assert recipe.template
    part = plan.Part(0, recipe)
    rows, distinct = requests.count(), plan.distinct_requests(requests, [part]).count()
    print(f"{counted(rows, 'row')}, {distinct:,} distinct, would be written to {target.name}. The first prompts:")
    for found in part.of(requests, "request").take(_PROMPTS_SHOWN):
        try:
            row = read_row(recipe, inputs.decode(found.request))
            text = recipe.text(row.texts) if row else "(its fields are empty or --where rules it out, so it is skipped)"
        except RowError as error:
            text = f"(it fails with {error.kind}: {with_flags(str(error))})"
        print("---", "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text[:2000]), sep="\n")
