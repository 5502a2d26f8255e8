"""Runs a verb from INPUT to OUTPUT."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from decimal import Decimal

from pyspark.sql import DataFrame, types
from pyspark.sql import functions as F

from spark_llm.cli import documents
from spark_llm.cli.config import FLAGS, Config
from spark_llm.cli.files.places import Place
from spark_llm.cli.files.record_files import AS_TYPED, POSITION
from spark_llm.cli.files.writing import Output
from spark_llm.cli.job import Job, opened_job, write_report
from spark_llm.cli.messages import with_flags
from spark_llm.cli.own_checkpoint import own_checkpoint
from spark_llm.display import counted
from spark_llm.errors import ConfigError, InferenceError, RowError
from spark_llm.execution.outcome import Result
from spark_llm.execution.task import Preview, Task
from spark_llm.log import logger
from spark_llm.requests.frames import inputs
from spark_llm.requests.frames.columns import column_type
from spark_llm.requests.recipe import Recipe
from spark_llm.schema.json_text import as_text
from spark_llm.spark.frames import union
from spark_llm.stats import CallReport

_PROMPTS_SHOWN = 3
_CHARACTERS_SHOWN = 2000


def run_job(task: Task, config: Config) -> None:
    is_of_lines = task.inputs()["df"] is None
    target = Place.of(config.output or "", "jsonl" if is_of_lines else config.output_format, "--output-format")
    with opened_job(task, config, target) as job:
        task, llm = job.task, job.llm
        flattened = _flattened_fields(task, job.recipes, job.frames[0].columns) if config.flatten else []
        unread, files = _unread_files(job)
        unread.check(task, files)
        if config.dry_run:
            (recipe,) = job.recipes.values()
            _show(task.preview(job.rows, recipe, _PROMPTS_SHOWN, _CHARACTERS_SHOWN), target)
            return

        def record(report: CallReport) -> None:
            write_report(config.report, unread.added_to(report))

        own = own_checkpoint(job.spark, target, llm._backend)
        with nullcontext(config.checkpoint) if config.checkpoint else own as checkpoint:
            with llm:
                recipes = task.recipes(job.rows, llm._backend.defaults(job.spark))  # now that the model is known
                settings = replace(job.settings, checkpoint=checkpoint, is_unasked=not config.checkpoint)
                result = task.call_prepared(llm._backend, job.rows, recipes, settings, record)
            done = result.judged()
            (outcome,) = result.outcomes
            failed, skipped = outcome.failed_rows, outcome.counts["skipped"]
            if failed and failed == outcome.counts["rows"] - skipped:
                raise InferenceError(f"No row got an answer, so {target.name} was not written. The reason is above.")
            unread.check(task, files, failed)
            failed += unread.count
            skipped = max(0, skipped - unread.count)
            _write(job, config, target, result, done, flattened)
            written = done.count()
    if skipped and "where" not in task.options:
        logger.warning("Empty fields left %s unanswered. To send those too, pass null_as=''.", counted(skipped, "row"))
    failures = f" {failed:,} failed, and got no answer." if failed else ""
    logger.info("Wrote %s to %s.%s", counted(written, "row"), target.name, failures)


def _unread_files(job: Job) -> tuple[documents.Unread, int]:
    """Returns the documents that cannot be read, and the number of all. Other formats have none."""
    frames = [frame for place, frame in zip(job.sources, job.frames, strict=True) if place.format == documents.FORMAT]
    if not frames:
        return documents.Unread(), 0
    return documents.Unread.among(union(frames)), union(frames).count()


def _write(job: Job, config: Config, target: Place, result: Result, done: DataFrame, flattened: list[str]) -> None:
    task = job.task
    added = [*flattened, *(name for name in done.columns if name not in result.names)]
    prefixes = [f"{struct}_" for struct in task.input_structs] or [""]
    from_csv: set[str] = set()
    for prefix, place, frame in zip(prefixes, job.sources, job.frames, strict=True):
        if place.format == "csv":
            from_csv.update(prefix + name for name in frame.columns)
    output = Output(target, config.overwrite, from_csv - set(added), config.mark_formulas)
    if (line := task.output_line()) is not None:
        output.write_lines(done.select(line.alias("value"), POSITION))
    elif task.input_structs:
        output.write(_with_structs_spread(done, task.input_structs))
    else:
        output.write(_arranged(done, result, is_flattened=bool(flattened)))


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
