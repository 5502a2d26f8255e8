"""The Spark session and the manager of a command."""

from __future__ import annotations

import json
import logging
import os
import shutil
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from pyspark.sql import SparkSession

from spark_llm.cli.config import Config
from spark_llm.cli.files.places import Place
from spark_llm.endpoint import Endpoint
from spark_llm.errors import ConfigError
from spark_llm.manager import ServerManager
from spark_llm.spark.spark_internals import is_connect, use_python_of_conf
from spark_llm.verbs import Verbs


@contextmanager
def open_session(config: Config, *, needs_catalog: bool = False, output: Place | None = None) -> Iterator[SparkSession]:
    warnings.filterwarnings("ignore", "PySpark does not yet fully support")
    # These print a Java stack as JSON for each error that we go on to explain.
    for name in ("DataFrameQueryContextLogger", "SQLQueryContextLogger"):
        logging.getLogger(name).disabled = True
    conf = {key: value if isinstance(value, str) else json.dumps(value) for key, value in config.conf.items()}
    if config.master:
        conf["spark.master"] = config.master
    if "PYSPARK_GATEWAY_PORT" not in os.environ and "SPARK_REMOTE" not in os.environ:
        # Under spark-submit all of this is the platform's to choose.
        if not os.environ.get("JAVA_HOME") and not shutil.which("java"):
            raise ConfigError("Spark needs Java 17. Install it, or set JAVA_HOME.")
        os.environ.setdefault("PYSPARK_PYTHON", sys.executable)
        quiet = {"spark.log.level": "OFF", "spark.ui.showConsoleProgress": "false", "spark.app.name": "spark-llm"}
        quiet["spark.ui.enabled"] = "false"  # its page would show the template to anyone who can reach this machine
        catalog = {"spark.sql.catalogImplementation": "hive"} if needs_catalog else {}
        conf = {**quiet, **catalog, **conf}
    is_the_platforms = SparkSession.getActiveSession() is not None or "DATABRICKS_RUNTIME_VERSION" in os.environ
    spark = SparkSession.builder.config(map=dict(conf)).getOrCreate()
    if is_the_platforms:
        yield spark
        return
    try:
        if not is_connect(spark):
            use_python_of_conf(spark)
            _check_catalog(spark, output)
        yield spark
    finally:
        spark.stop()


def _check_catalog(spark: SparkSession, output: Place | None) -> None:
    if output and output.format == "table" and spark.conf.get("spark.sql.catalogImplementation") == "in-memory":
        catalog = output.table_parts[0].strip("`") if output.table_parts[2:] else spark.catalog.currentCatalog()
        if catalog == "spark_catalog":
            raise ConfigError(
                f"The table {output.name} would be forgotten when this program ends, since Spark's catalog is in "
                "memory. Give spark-submit --conf spark.sql.catalogImplementation=hive, or write to a path."
            )


def llm_for(spark: SparkSession, config: Config) -> Verbs:
    if not config.endpoint:
        return manager_for(spark, config, config.model or "")
    if config.engine_args or config.command or config.adapters:
        raise ConfigError(
            "--engine-arg, --adapters and --command are for servers that this command starts, not for --endpoint."
        )
    return Endpoint(
        config.endpoint,
        model=config.model,
        api_key=os.environ.get("SPARK_LLM_API_KEY"),
        weights=config.weights,
        max_concurrency=config.max_concurrency,
    )


def manager_for(spark: SparkSession, config: Config, model: str, waived: Sequence[str] = ()) -> ServerManager:
    # A token in the shell is meant for the model, and executors do not inherit the shell.
    token = {"HF_TOKEN": os.environ["HF_TOKEN"]} if os.environ.get("HF_TOKEN") else None
    return ServerManager(
        spark,
        _absolute_if_local(model),
        engine_args=config.engine_args,
        env=token,
        command=config.command or None,
        on_demand=config.on_demand,
        executors_per_server=1 if config.executors_per_server is None else config.executors_per_server,
        log_dir=config.log_dir,
        skip_checks=[*config.skip_checks, *waived],
        adapters={name: _absolute_if_local(str(source)) for name, source in config.adapters.items()},
    )


def _absolute_if_local(source: str) -> str:
    return os.path.abspath(source) if os.path.isdir(source) else source
