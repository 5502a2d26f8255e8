"""The checkpoint that a command keeps beside its output until it succeeds, so that a failure loses no answer."""

from __future__ import annotations

import os
import secrets
import shlex
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from pyspark.sql import SparkSession

from spark_llm.checkpoint.folder import OF_A_COMMAND, Folder
from spark_llm.cli.files.places import Place
from spark_llm.errors import SparkLLMError, first_line
from spark_llm.log import logger
from spark_llm.serving.driver.backends import Backend, EndpointBackend
from spark_llm.spark import file_system
from spark_llm.spark.executors import read_layout, read_settings


@contextmanager
def own_checkpoint(spark: SparkSession, output: Place, backend: Backend) -> Iterator[str | None]:
    """Yields the checkpoint's path, or None where it cannot be written."""
    try:
        path = _prepared(spark, output)
    except Exception as error:
        logger.warning("A failure would lose this run's answers; checkpoint= keeps them. %s", first_line(error))
        yield None
        return
    try:
        yield path
    except BaseException:
        with suppress(Exception):  # Spark may be what failed
            if Folder(spark, path).tasks():
                logger.warning("The answers so far are in %s. %s", path, _how_to_go_on(spark, backend))
            else:
                file_system.remove(spark, path)
        raise
    file_system.remove(spark, path)


def _how_to_go_on(spark: SparkSession, backend: Backend) -> str:
    if isinstance(backend, EndpointBackend) and (deployment := backend.deployment(spark)).unverified_urls:
        return (
            "The server does not say which weights it has, so the same command starts afresh. If they have not "
            f"changed, add --weights {shlex.quote(deployment.info.model)} to go on from these answers."
        )
    return "The same command goes on from them, if it can tell that the weights are the same."


def _prepared(spark: SparkSession, output: Place) -> str:
    if output.format == "table":
        path = (
            f"{spark.conf.get('spark.sql.warehouse.dir')}/{'.'.join(output.table_parts).replace('`', '')}{OF_A_COMMAND}"
        )
    else:
        path = output.for_spark.rstrip("/") + OF_A_COMMAND
    folder, cluster = Folder(spark, path), read_settings(spark)
    if output.is_local:  # the answers are as private as the output may be
        os.makedirs(path.removeprefix("file://"), 0o700, exist_ok=True)
    if not folder.formats and not (output.is_local and cluster.manager == "local" and not cluster.is_connect):
        try:
            if not file_system.is_shared(
                spark, f"{path}/_{secrets.token_hex(4)}", max(1, read_layout(spark, cluster).slots)
            ):
                raise SparkLLMError(f"{path} is not one folder for the whole cluster.")
        except Exception:
            file_system.remove(spark, path)
            raise
    return path
