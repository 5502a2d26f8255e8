"""Runs a verb from INPUT to OUTPUT. It checks what it can before a server starts, the quickest first."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from typing import Any

from pyspark.sql import DataFrame, types
from pyspark.sql import functions as F

from spark_llm.checkpoint import placement
from spark_llm.checkpoint.folder import Folder
from spark_llm.cli import batch, pairs
from spark_llm.cli.config import FLAGS, Config
from spark_llm.cli.files import output_checks, reading
from spark_llm.cli.files.csv_records import loosely
from spark_llm.cli.files.places import Place
from spark_llm.cli.files.record_files import AS_TYPED, POSITION
from spark_llm.cli.files.writing import Output
from spark_llm.cli.messages import with_flags
from spark_llm.cli.own_checkpoint import own_checkpoint
from spark_llm.cli.session import llm_for, open_session
from spark_llm.display import counted
from spark_llm.errors import ConfigError, InferenceError, RowError
from spark_llm.execution import plan
from spark_llm.execution.outcome import Result
from spark_llm.execution.runner import CallSettings
from spark_llm.execution.task import Task, call_settings
from spark_llm.log import logger
from spark_llm.operators.labels.labelling import Labelling
from spark_llm.operators.matching.join import Join
from spark_llm.operators.matching.task import Matching
from spark_llm.operators.summarize.task import Summarize
from spark_llm.requests.frames import inputs
from spark_llm.requests.frames.columns import IDENTITY, column_type
from spark_llm.requests.recipe import Recipe
from spark_llm.requests.template import Template
from spark_llm.serving.driver.backends import Defaults
from spark_llm.serving.vllm.markers import Markers
from spark_llm.serving.vllm.thinking import Thinking

_PROMPTS_SHOWN = 3
_CHARACTERS_SHOWN = 2000


def run_job(task: Task, config: Config) -> None:
    interval = CallSettings.checkpoint_interval if config.checkpoint_interval is None else config.checkpoint_interval
    settings = call_settings(config.checkpoint, interval, config.max_requests)
    # A verb without a template takes and gives lines of JSON.
    template = Template.parse(task.template) if hasattr(task, "template") else None
    source = Place.of(config.input or "", config.format if template else "jsonl")
    target = Place.of(config.output or "", config.output_format if template else "jsonl", "--output-format")
    sources = [source, pairs.right_place(config)] if isinstance(task, Join) else [source]
    labelled_places = [Place.of(config.calibrate_on)] if config.calibrate_on else []
    read_places = [*sources, *labelled_places, *(Place(file, ".txt") for file in config.files)]
    for place in read_places:
        output_checks.check_local(target, place, config.checkpoint, config.overwrite)
    given = [reading.Input(source, config, pairs.of_side(task, "left") if isinstance(task, Matching) else template)]
    if isinstance(task, Join):
        of_right = Config(encoding=config.right_encoding, delimiter=config.delimiter)
        given.append(reading.Input(sources[1], of_right, pairs.of_side(task, "right"), "--right-encoding"))
    if len(files := [one.file for one in given if one.file]) == len(given):
        _fitted(task, [list(file.kinds) for file in files], sources)

    of_labelled = Config(encoding=config.calibrate_encoding, delimiter=config.delimiter)
    labelled = (
        reading.Input(labelled_places[0], of_labelled, template, "--calibrate-encoding") if labelled_places else None
    )

    needs_catalog = any(place.format == "table" for place in (*read_places, target))
    with open_session(config, needs_catalog=needs_catalog, output=target) as spark, ExitStack() as opened:
        frames = [opened.enter_context(one.opened(spark)) for one in given]
        df, task = frames[0], _fitted(task, [one.drop(POSITION, AS_TYPED).columns for one in frames], sources)
        if isinstance(task, Join):
            task = replace(task, right=frames[1])
        if labelled and isinstance(task, Labelling):
            wanted = [field.replace("`", "") for field in Template.parse(task.template).fields]
            labelled_rows = opened.enter_context(labelled.opened(spark))
            task = replace(task, calibrate=_spelt_like(labelled_rows, [*df.columns, *wanted, "label"]))
        rows, recipes = task.prepared(df, Defaults(Thinking.from_name(config.model or ""), spark))
        flattened = _flattened_fields(task, recipes, df.columns) if config.flatten else []
        for place in (*sources, *labelled_places):
            output_checks.check_with_spark(spark, target, place, config.overwrite)
        if config.checkpoint:
            placement.checked(Folder(spark, config.checkpoint))
        llm = llm_for(spark, config)
        task.check_input(rows, None if config.endpoint else llm._backend.models)
        if config.dry_run:
            _show_plan(task, rows, recipes, target)
            return
        own = own_checkpoint(spark, target, llm._backend)
        with nullcontext(config.checkpoint) if config.checkpoint else own as checkpoint:
            with llm:
                result = task.call(
                    llm._backend, df, replace(settings, checkpoint=checkpoint, is_unasked=not config.checkpoint)
                )
            done = result.judged()
            (outcome,) = result.outcomes
            failed, skipped = outcome.failed_rows, outcome.counts["skipped"]
            if failed and failed == outcome.counts["rows"] - skipped:
                raise InferenceError(f"No row got an answer, so {target.name} was not written. The reason is above.")
            added = [*flattened, *(name for name in done.columns if name not in result.names)]
            is_from_csv = all(place.format == "csv" for place in sources)
            output = Output(target, config.overwrite, added, is_from_csv, config.mark_formulas)
            if isinstance(task, Join):
                output.write(pairs.as_columns(done))
            elif template:
                output.write(_arranged(done, result, is_flattened=bool(flattened)))
            else:
                output.write_lines(done.select(batch.as_line().alias("value"), POSITION))
            written = done.count()
    if skipped and "where" not in task.options:
        logger.warning("Empty fields left %s unanswered. To send those too, pass null_as=''.", counted(skipped, "row"))
    failures = f" {failed:,} failed, and got no answer." if failed else ""
    logger.info("Wrote %s to %s.%s", counted(written, "row"), target.name, failures)


def _fitted(task: Task, columns_of_each: list[list[str]], sources: list[Place]) -> Task:
    """The task with each column spelt as the input spells it. Rows keep the input's order within a group."""
    if isinstance(task, Matching):
        return pairs.fitted(task, [*zip(columns_of_each, (place.name for place in sources), strict=True)])
    (columns,), (source,) = columns_of_each, sources

    def fitted(names: list[str] | None) -> list[str]:
        return [reading.fit_name(name, columns, source.name) for name in names or ()]

    changes: dict[str, Any] = {}
    if hasattr(task, "template"):
        changes["template"] = reading.fit_template(Template.parse(task.template), columns, source.name)
    if hasattr(task, "by") and hasattr(task, "order_by"):
        changes.update(by=fitted(task.by), order_by=[*fitted(task.order_by), POSITION])
    if "images" in task.options:
        changes["options"] = {**task.options, "images": [f"`{name}`" for name in fitted(task.options["images"])]}
    return replace(task, **changes)


def _spelt_like(df: DataFrame, names: list[str]) -> DataFrame:
    spellings = {loosely(name): name for name in names}
    return df.toDF(*(spellings.get(loosely(column), column) for column in df.columns))


def _flattened_fields(task: Task, recipes: Mapping[str, Recipe], columns: list[str]) -> list[str]:
    (recipe,) = recipes.values()
    if not isinstance(kind := column_type(recipe), types.StructType):
        raise ConfigError("--flatten needs a --schema with fields, such as 'product string, happy boolean'.")
    taken = [name.lower() for name in getattr(task, "by", columns)]
    if clashes := [name for name in kind.names if name.lower() in taken]:
        raise ConfigError(f"The input already has a column named {clashes[0]}. Rename that field of --schema.")
    return list(kind.names)


def _arranged(done: DataFrame, result: Result, *, is_flattened: bool) -> DataFrame:
    if POSITION not in done.columns:  # groups, which go in the order of their keys
        done = done.orderBy(*map(inputs.named, result.names), F.lit(""))
        done = done.withColumn(POSITION, F.monotonically_increasing_id())
    if is_flattened:
        (name,) = result.columns
        done = done.withColumnRenamed(name, "_spark_llm_fields").select("*", "_spark_llm_fields.*")
    return done.drop("_spark_llm_fields")


def _show_plan(task: Task, df: DataFrame, recipes: Mapping[str, Recipe], target: Place) -> None:
    (part,) = plan.parts_of(recipes, "")
    if isinstance(task, Matching):
        rows = plan.keyed(task.rows(df), [part])
        print(f"{counted(df.count(), 'row')} would be matched for {target.name}. The prompts of some pairs:")
    elif isinstance(task, Summarize):
        groups, prompts = task.preview(df, part.recipe, _PROMPTS_SHOWN, _CHARACTERS_SHOWN // 2)
        print(f"{counted(groups, 'group')} of {counted(df.count(), 'row')} would be written to {target.name}.", end=" ")
        print("The first prompts, which are cut into parts if they are too long:")
        for prompt in prompts:
            _show(prompt)
        return
    else:
        rows = plan.keyed(df, [part])
        distinct = plan.stacked(rows, [part], [*IDENTITY, "request"]).select(*IDENTITY).distinct().count()
        count = counted(rows.count(), "row")
        print(f"{count}, {distinct:,} distinct, would be written to {target.name}. The first prompts:")
    for (request,) in rows.select(part.name("request")).take(_PROMPTS_SHOWN):
        try:
            text = part.recipe.shown(inputs.decode(request), Markers(()))
        except RowError as error:
            text = f"(it fails with {error.kind}: {with_flags(str(error), FLAGS)})"
        _show("(its fields are empty or --where rules it out, so it is skipped)" if text is None else text)


def _show(prompt: str) -> None:
    printable = (c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in prompt[:_CHARACTERS_SHOWN])
    print("---", "".join(printable), sep="\n")
