"""A command's job up to the start of its servers. It checks what it can, the quickest first."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pyspark.sql import DataFrame, SparkSession

from spark_llm.checkpoint import placement
from spark_llm.checkpoint.folder import Folder
from spark_llm.cli.config import Config
from spark_llm.cli.files import output_checks, reading
from spark_llm.cli.files.csv_records import loosely
from spark_llm.cli.files.places import FORMATS, Place, suffix_of
from spark_llm.cli.files.record_files import AS_TYPED, POSITION
from spark_llm.cli.session import llm_for, open_session
from spark_llm.cli.verbs import argument_flags
from spark_llm.execution.runner import CallSettings
from spark_llm.execution.task import Task, call_settings
from spark_llm.log import logger
from spark_llm.requests.recipe import Recipe
from spark_llm.requests.template import Template
from spark_llm.serving.driver.backends import Defaults
from spark_llm.serving.vllm.thinking import Thinking
from spark_llm.stats import CallReport
from spark_llm.verbs import Verbs


@dataclass(frozen=True)
class Job:
    spark: SparkSession
    llm: Verbs
    """Not yet started."""
    task: Task
    """With its columns spelt as the inputs have them, and with its further tables."""
    settings: CallSettings
    sources: Sequence[Place]
    frames: Sequence[DataFrame]
    """One for each source. INPUT comes first."""
    rows: DataFrame
    recipes: Mapping[str, Recipe]
    """As far as they can be known without a server."""


@contextmanager
def opened_job(task: Task, config: Config, target: Place | None) -> Iterator[Job]:
    """Yields the job with its inputs open. `target` is the output, if the command writes one."""
    interval = CallSettings.checkpoint_interval if config.checkpoint_interval is None else config.checkpoint_interval
    settings = call_settings(config.checkpoint, interval, config.max_requests, config.retry_errors)
    fields = task.inputs()
    source = Place.of(config.input or "", "jsonl" if fields["df"] is None else config.format)
    others = [name for name in fields if name != "df"]
    sources = [source, *(_place_of_argument(config, name) for name in others)]
    labelled_places = [Place.of(config.calibrate_on)] if config.calibrate_on else []
    read_places = [*sources, *labelled_places, *(Place(file, ".txt") for file in config.files)]
    if target and config.report:
        output_checks.check_report(config.report, [*read_places, target])
        if not config.dry_run:  # so that an earlier run's is not taken for this one's
            write_report(config.report, CallReport(verb=task.verb))
    if target:
        for place in read_places:
            output_checks.check_local(target, place, config.checkpoint, config.overwrite)
    given = [reading.Input(source, config, fields["df"])]
    for name, place in zip(others, sources[1:], strict=True):
        given.append(_further_input(place, config, name, fields[name]))
    if len(files := [one.file for one in given if one.file]) == len(given):
        _respelt(task, [list(file.kinds) for file in files], sources)
    labelled = [_further_input(place, config, "calibrate", ["label"]) for place in labelled_places]
    needs_catalog = any(place.format == "table" for place in (*read_places, *filter(None, [target])))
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
        if target:
            for place in (*sources, *labelled_places):
                output_checks.check_with_spark(spark, target, place, config.overwrite)
        if config.checkpoint:
            placement.checked(Folder(spark, config.checkpoint))
        llm = llm_for(spark, config)
        task.check_input(rows, None if config.endpoint else llm._backend.models)
        if all(place.format == "csv" for place in sources):
            task.check_untyped_input(rows)
        yield Job(spark, llm, task, settings, sources, frames, rows, recipes)


def write_report(path: str | None, report: CallReport) -> None:
    if path:
        try:
            Path(path).write_text(json.dumps(report.to_dict(), indent=2) + "\n")
        except OSError as error:  # the answers matter more
            logger.warning("The report cannot be written to %s: %s", path, error.strerror)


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
