"""`spark-llm batch`: a file of requests in OpenAI's batch format, to a file of results in that format."""

from __future__ import annotations

from pyspark.sql import Column
from pyspark.sql import functions as F

from spark_llm.cli import output_checks
from spark_llm.cli.config import Config
from spark_llm.cli.places import Place
from spark_llm.cli.reading import Input
from spark_llm.cli.record_files import POSITION
from spark_llm.cli.session import llm_for, open_session
from spark_llm.cli.writing import Output
from spark_llm.display import counted
from spark_llm.errors import ConfigError
from spark_llm.log import logger
from spark_llm.rows.options import BatchOptions, checked


def run_batch(config: Config) -> None:
    needed = {"INPUT": config.input, "OUTPUT": config.output, "--model": config.model or config.endpoint}
    if missing := [name for name, value in needed.items() if not value]:
        raise ConfigError(f"Missing {', '.join(missing)}. See spark-llm batch --help.")
    source, target = Place.of(config.input or "", "jsonl"), Place.of(config.output or "", "jsonl")
    options = checked(config.options, BatchOptions)
    output_checks.check_local(target, source, config.checkpoint, config.overwrite)
    requests = Input(source, config, None)
    with open_session(config) as spark, requests.opened(spark) as lines:
        output_checks.check_with_spark(spark, target, source, config.overwrite)
        with llm_for(spark, config) as llm:
            done = llm.batch(lines, **config.saving, **options)  # type: ignore[misc]
        Output(target, config.overwrite).write_lines(done.select(_as_line().alias("value"), POSITION))
        rows, failed = done.agg(F.count("*"), F.count("error")).collect()[0]
    logger.info("Wrote %s to %s, %s among them.", counted(rows, "line"), target.name, counted(failed, "error"))


def _as_line() -> Column:
    """The body is JSON already, and goes into the line as it is."""

    def members(*names: str) -> Column:
        return F.regexp_replace(F.to_json(F.struct(*names), {"ignoreNullFields": "false"}), r"\}\z", "")

    body = F.coalesce(F.regexp_replace("response.body", r"[\r\n]", ""), F.lit("null"))
    response = F.concat(members("response.status_code", "response.request_id"), F.lit(',"body":'), body, F.lit("}"))
    response = F.when(F.col("response").isNotNull(), response).otherwise("null")
    return F.concat(members("id", "custom_id", "error"), F.lit(',"response":'), response, F.lit("}"))
