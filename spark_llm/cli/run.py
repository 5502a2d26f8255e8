"""Runs a verb from INPUT to OUTPUT. It checks what it can before a server starts, the quickest first."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from decimal import Decimal
from typing import Any

from pyspark.sql import DataFrame, types
from pyspark.sql import functions as F

from spark_llm.checkpoint import placement
from spark_llm.checkpoint.folder import Folder
from spark_llm.cli.config import FLAGS, Config
from spark_llm.cli.files import output_checks, reading
from spark_llm.cli.files.csv_records import loosely
from spark_llm.cli.files.places import FORMATS, Place, suffix_of
from spark_llm.cli.files.record_files import AS_TYPED, POSITION
from spark_llm.cli.files.writing import Output
from spark_llm.cli.messages import with_flags
from spark_llm.cli.own_checkpoint import own_checkpoint
from spark_llm.cli.session import llm_for, open_session
from spark_llm.cli.verbs import argument_flags
from spark_llm.display import counted
from spark_llm.errors import ConfigError, InferenceError, RowError
from spark_llm.execution.outcome import Result
from spark_llm.execution.runner import CallSettings
from spark_llm.execution.task import Preview, Task, call_settings
from spark_llm.log import logger
from spark_llm.requests.frames import inputs
from spark_llm.requests.frames.columns import column_type
from spark_llm.requests.recipe import Recipe
from spark_llm.requests.template import Template
from spark_llm.schema.json_text import as_text
from spark_llm.serving.driver.backends import Defaults
from spark_llm.serving.vllm.thinking import Thinking

_PROMPTS_SHOWN = 3
_CHARACTERS_SHOWN = 2000


def run_job(task: Task, config: Config) -> None:
    interval = CallSettings.checkpoint_interval if config.checkpoint_interval is None else config.checkpoint_interval
    settings = call_settings(config.checkpoint, interval, config.max_requests)
    fields = task.inputs()
    is_of_lines = fields["df"] is None
    source = Place.of(config.input or "", "jsonl" if is_of_lines else config.format)
    target = Place.of(config.output or "", "jsonl" if is_of_lines else config.output_format, "--output-format")
    others = [name for name in fields if name != "df"]
    sources = [source, *(_place_of_argument(config, name) for name in others)]
    labelled_places = [Place.of(config.calibrate_on)] if config.calibrate_on else []
    read_places = [*sources, *labelled_places, *(Place(file, ".txt") for file in config.files)]
    for place in read_places:
        output_checks.check_local(target, place, config.checkpoint, config.overwrite)
    given = [reading.Input(source, config, fields["df"])]
    for name, place in zip(others, sources[1:], strict=True):
        given.append(_further_input(place, config, name, fields[name]))
    if len(files := [one.file for one in given if one.file]) == len(given):
        _respelt(task, [list(file.kinds) for file in files], sources)
    labelled = [_further_input(place, config, "calibrate", ["label"]) for place in labelled_places]
    needs_catalog = any(place.format == "table" for place in (*read_places, target))
    with open_session(config, needs_catalog=needs_catalog, output=target) as spark, ExitStack() as opened:
        df, *other_frames = frames = [opened.enter_context(one.opened(spark)) for one in given]
        task = _respelt(task, [one.drop(POSITION, AS_TYPED).columns for one in frames], sources)
        arguments: dict[str, Any] = dict(zip(others, other_frames, strict=True))
        if labelled and "calibrate" in argument_flags(type(task)):
            wanted = [field.replace("`", "") for field in Template.parse(task.template).fields]
            labelled_rows = opened.enter_context(labelled[0].opened(spark))
            arguments["calibrate"] = _spelt_like(labelled_rows, [*df.columns, *wanted, "label"])
        task = replace(task, **arguments)
        rows, recipes = task.prepared(df, Defaults(Thinking.from_name(config.model or ""), spark))
        flattened = _flattened_fields(task, recipes, df.columns) if config.flatten else []
        for place in (*sources, *labelled_places):
            output_checks.check_with_spark(spark, target, place, config.overwrite)
        if config.checkpoint:
            placement.checked(Folder(spark, config.checkpoint))
        llm = llm_for(spark, config)
        task.check_input(rows, None if config.endpoint else llm._backend.models)
        if all(place.format == "csv" for place in sources):
            task.check_untyped_input(rows)
        if config.dry_run:
            (recipe,) = recipes.values()
            _show(task.preview(rows, recipe, _PROMPTS_SHOWN, _CHARACTERS_SHOWN), target)
            return
        own = own_checkpoint(spark, target, llm._backend)
        with nullcontext(config.checkpoint) if config.checkpoint else own as checkpoint:
            with llm:
                recipes = task.recipes(rows, llm._backend.defaults(spark))  # now that the model is known
                settings = replace(settings, checkpoint=checkpoint, is_unasked=not config.checkpoint)
                result = task.call_prepared(llm._backend, rows, recipes, settings)
            done = result.judged()
            (outcome,) = result.outcomes
            failed, skipped = outcome.failed_rows, outcome.counts["skipped"]
            if failed and failed == outcome.counts["rows"] - skipped:
                raise InferenceError(f"No row got an answer, so {target.name} was not written. The reason is above.")
            added = [*flattened, *(name for name in done.columns if name not in result.names)]
            prefixes = [f"{struct}_" for struct in task.input_structs] or [""]
            from_csv = {
                prefix + name
                for prefix, place, frame in zip(prefixes, sources, frames, strict=True)
                for name in frame.columns
                if place.format == "csv"
            }
            output = Output(target, config.overwrite, from_csv - set(added), config.mark_formulas)
            if (line := task.output_line()) is not None:
                output.write_lines(done.select(line.alias("value"), POSITION))
            elif task.input_structs:
                output.write(_with_structs_spread(done, task.input_structs))
            else:
                output.write(_arranged(done, result, is_flattened=bool(flattened)))
            written = done.count()
    if skipped and "where" not in task.options:
        logger.warning("Empty fields left %s unanswered. To send those too, pass null_as=''.", counted(skipped, "row"))
    failures = f" {failed:,} failed, and got no answer." if failed else ""
    logger.info("Wrote %s to %s.%s", counted(written, "row"), target.name, failures)


def _place_of_argument(config: Config, argument: str) -> Place:
    name = config.arguments[argument]
    return Place.of(name, None if suffix_of(name) in FORMATS else config.format)


def _further_input(place: Place, config: Config, argument: str, fields: Sequence[str] | None) -> reading.Input:
    """Returns a table beside INPUT. It has a flag of its own for its encoding."""
    own = Config(encoding=getattr(config, f"{argument}_encoding"), delimiter=config.delimiter)
    return reading.Input(place, own, fields, f"--{argument}-encoding")


def _respelt(task: Task, columns_of_each: list[list[str]], sources: list[Place]) -> Task:
    names = (place.name for place in sources)
    return task.respelt([reading.Spellings(*table) for table in zip(columns_of_each, names, strict=True)])


def _spelt_like(df: DataFrame, names: list[str]) -> DataFrame:
    """Renames the columns that are spelt loosely. `left_title`, as `join` writes it, stands for `left.title`."""
    spellings = {loosely(name.replace(".", "_", 1)): name for name in names} | {loosely(name): name for name in names}
    return df.toDF(*(spellings.get(loosely(column), column) for column in df.columns))


def _flattened_fields(task: Task, recipes: Mapping[str, Recipe], columns: list[str]) -> list[str]:
    (recipe,) = recipes.values()
    if not isinstance(kind := column_type(recipe), types.StructType):
        raise ConfigError("--flatten needs a --schema with fields, such as 'product string, happy boolean'.")
    taken = [name.lower() for name in task.kept_columns(columns)]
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


def _with_structs_spread(done: DataFrame, structs: Sequence[str]) -> DataFrame:
    """Gives each field of these first columns a column of its own, such as `left_title`, in the inputs' order."""
    columns, objects = [], []
    for struct in structs:
        names = done.select(f"{struct}.*").columns
        fields = {name: F.col(struct)[name] for name in names if name not in (POSITION, AS_TYPED)}
        columns += [field.alias(f"{struct}_{name}") for name, field in fields.items()]
        plain = F.to_json(
            F.struct(*(field.alias(name) for name, field in fields.items())), {"ignoreNullFields": "false"}
        )
        objects.append(F.coalesce(F.col(struct)[AS_TYPED], plain) if AS_TYPED in names else plain)

    def as_typed(*rows: str) -> str:
        records = zip(structs, (json.loads(row, parse_float=Decimal) for row in rows), strict=True)
        spread = {f"{struct}_{name}": value for struct, record in records for name, value in record.items()}
        return as_text(spread).encode(errors="backslashreplace").decode()

    others = map(inputs.named, done.columns[len(structs) :])
    ordered = done.orderBy(*(F.col(struct)[POSITION] for struct in structs))
    typed = F.udf(as_typed, "string", useArrow=False)(*objects).alias(AS_TYPED)
    return ordered.select(*columns, typed, *others, F.monotonically_increasing_id().alias(POSITION))


def _show(preview: Preview, target: Place) -> None:
    print(preview.headline.format(output=target.name))
    for prompt in preview.prompts:
        if prompt is None:
            text = "(its fields are empty or --where rules it out, so it is skipped)"
        elif isinstance(prompt, RowError):
            text = f"(it fails with {prompt.kind}: {with_flags(str(prompt), FLAGS)})"
        else:
            text = prompt
        printable = (c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text[:_CHARACTERS_SHOWN])
        print("---", "".join(printable), sep="\n")
