"""A folder of documents as INPUT. A file that cannot be read is a failed row."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from pyspark.sql import DataFrame, SparkSession, Window
from pyspark.sql import functions as F

from spark_llm.cli.files.places import Place
from spark_llm.cli.files.record_files import POSITION
from spark_llm.display import counted
from spark_llm.errors import ConfigError, InferenceError
from spark_llm.execution.task import Task
from spark_llm.log import logger
from spark_llm.operators.documents.reading import read_documents
from spark_llm.spark import executor_copies
from spark_llm.stats import CallReport, ErrorRate

FORMAT = "documents"


@contextmanager
def opened(spark: SparkSession, place: Place, limit: int | None) -> Iterator[DataFrame]:
    """Yields the documents, each with its POSITION in the order of their paths. They are parsed once."""
    documents = read_documents(spark, place.for_spark)
    with executor_copies.kept(documents.limit(limit) if limit else documents) as kept:
        if kept.isEmpty():
            raise ConfigError(f"{place.name} has no files, apart from any whose names begin with _ or a dot.")
        places = kept.select("path", F.row_number().over(Window.orderBy("path")).cast("long").alias(POSITION))
        yield kept.join(places, "path")


@dataclass(frozen=True)
class Unread:
    """The files that have no text. The call takes them for rows without a prompt."""

    count: int = 0
    example: str = ""

    @classmethod
    def among(cls, documents: DataFrame) -> Unread:
        example = "min(if(text is null, path || ': ' || error.message, null))"
        found = documents.selectExpr("count_if(text is null)", example, "count_if(error.kind = 'partly_scanned')")
        count, first, partly = found.collect()[0]
        if count:
            logger.warning("%s cannot be read. One is %s", counted(count, "file"), first)
        if partly:
            logger.warning("Scanned pages are missing from the text of %s. See `error`.", counted(partly, "file"))
        return cls(count, first or "")

    def check(self, task: Task, rows: int, other_failures: int = 0) -> None:
        """Raises InferenceError if the command may not go on without these files, out of so many."""
        options = task.options
        would_hide_them = not task.keeps_failed_rows and not {"on_error", "max_error_rate"} & options.keys()
        if self.count and (options.get("on_error") == "raise" or would_hide_them or self.count == rows):
            fix = "Mend them." if self.count == rows else "To go on without them, pass on_error='null'."
            raise InferenceError(f"{counted(self.count, 'file')} cannot be read. {fix} One is {self.example}")
        if self.count:
            ErrorRate(options.get("max_error_rate"), rows, self.count + other_failures, self.example).check()

    def added_to(self, report: CallReport) -> CallReport:
        if not self.count:
            return report
        errors = {**report.errors, "bad_input": report.errors.get("bad_input", 0) + self.count}
        return replace(report, errors=errors, skipped=max(0, report.skipped - self.count))
