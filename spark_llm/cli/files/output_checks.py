"""OUTPUT is checked before any server starts: it must be writable, lasting, and nothing that the run still needs."""

from __future__ import annotations

import glob
import os
import secrets
from collections.abc import Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from urllib.parse import urlsplit

from pyspark.sql import SparkSession

from spark_llm.cli.files.places import FORMATS, KINDS, Place, missing_package
from spark_llm.errors import ConfigError, first_line
from spark_llm.spark.executors import read_layout, read_settings
from spark_llm.spark.file_system import files_under, is_shared, remove, resolved


def check_local(place: Place, source: Place, checkpoint: str | None, overwrite: bool) -> None:
    """Raises ConfigError for those faults of the output that can be found without Spark."""
    if place.suffix and checkpoint and _is_within(checkpoint, place.name):
        raise ConfigError(f"The output {place.name} would replace the checkpoint. Choose another.")
    if place.suffix and source.suffix:
        _refuse_overlap(place, place.name, source.name, overwrite)
    if not place.is_local:
        return
    path = Path(place.name)
    if path.exists() and not overwrite:
        raise _exists(place)
    sign_of_spark = path / ("_delta_log" if place.format == "delta" else "_SUCCESS")
    if path.is_dir() and any(path.iterdir()) and not sign_of_spark.exists():
        raise ConfigError(f"{place.name} is a folder that Spark did not write, so it is not replaced. Choose another.")
    if not path.absolute().parent.is_dir() or not os.access(path.absolute().parent, os.W_OK):
        raise ConfigError(f"The output's folder {path.parent} does not exist, or cannot be written.")


def check_report(report: str, others: Sequence[Place]) -> None:
    """Raises ConfigError if the report cannot be written, or would replace an input or the output."""
    path = Path(report).absolute()
    if "://" in report or path.is_dir() or not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise ConfigError(f"--report must name a local file in a folder that can be written, not {report}.")
    for place in others:
        if place.suffix and _is_within(report, place.name):
            raise ConfigError(f"--report {report} would be written over or into {place.name}. Choose another name.")


def _refuse_overlap(place: Place, output: str, source: str, overwrite: bool) -> None:
    """Raises ConfigError if the output would replace an input.

    A source may be a pattern, and may be a folder that holds the output.
    """
    local = urlsplit(source).path if source.startswith("file:") else source
    for one in (source, *glob.glob(local)):
        if _is_within(one, output):
            raise ConfigError(f"The output {place.name} would replace the input. Choose another.")
    pattern = resolved(source).split("/")
    path = resolved(output).split("/")
    is_read = len(path) >= len(pattern) and all(map(fnmatchcase, path, pattern))
    if is_read and overwrite and (os.path.exists(output) or not place.is_local):
        raise ConfigError(f"The output {place.name} would replace a part of the input. Choose another.")


def _is_within(path: str, folder: str) -> bool:
    return f"{resolved(path)}/".startswith(f"{resolved(folder)}/")


def check_with_spark(spark: SparkSession, place: Place, source: Place, overwrite: bool) -> None:
    if place.format == "table":
        database = ".".join(place.table_parts[:-1])
        if database and not spark.catalog.databaseExists(database):
            kinds = KINDS.format(flag="--output-format")
            raise ConfigError(f"The output {place.name} reads as a table, and there is no database {database}. {kinds}")
        exists = spark.catalog.tableExists(place.name)
    else:
        try:
            exists = not place.is_local and files_under(spark, place.name) is not None
            _check_that_it_lasts(spark, place)
        except ConfigError:
            raise
        except Exception as error:
            reason = ConfigError(f"Cannot write to the output {place.name}: {first_line(error)}")
            raise missing_package(place.format, error) or reason from None
    if exists and not overwrite:
        raise _exists(place)
    if "table" in (place.format, source.format) and (exists or place.format != "table"):
        for output in _locations(spark, place):
            for read in _locations(spark, source):
                _refuse_overlap(place, output, read, overwrite)


def _locations(spark: SparkSession, place: Place) -> list[str]:
    """Returns the names under which a place is known. A table is known by its full name and by its files."""
    if place.format != "table":
        return [place.name]
    found = []
    with suppress(Exception):  # a catalog may not say
        table = spark.catalog.getTable(place.name)
        found.append(f"table://{table.catalog}.{table.namespace}.{table.name}".lower())
        found += spark.table(place.name).inputFiles()[:1]
    return found


def _check_that_it_lasts(spark: SparkSession, place: Place) -> None:
    """Raises ConfigError unless all nodes share the output's file system.

    Spark reports success even where each node has written to a disk of its own.
    """
    cluster = read_settings(spark)
    trial = f"{place.for_spark.rstrip('/')}-trial-{secrets.token_hex(4)}"
    if place.suffix not in FORMATS:
        try:
            spark.range(0).write.format(place.format).save(trial)
        finally:
            remove(spark, trial)
    is_on_a_node = cluster.says("spark.submit.deployMode", "cluster")
    if place.for_spark.startswith("file:") and cluster.manager != "local" and (is_on_a_node or not place.is_file):
        is_in_container = is_on_a_node and place.for_spark.startswith(f"file://{os.getcwd()}/")
        if is_in_container or not is_shared(spark, trial, max(1, read_layout(spark, cluster).slots)):
            why = "would go with the driver's container" if place.is_file else "is not one folder for the whole cluster"
            raise ConfigError(f"The output {place.name} {why}. Use shared storage, such as s3a://, hdfs:// or a mount.")


def _exists(place: Place) -> ConfigError:
    return ConfigError(f"The output {place.name} exists. Pass --overwrite to replace it.")
