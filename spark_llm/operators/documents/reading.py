"""`read_documents`: a row for each file, with its text or with why it has none."""

from __future__ import annotations

import importlib.util
import os
import re
from collections.abc import Iterable, Iterator
from urllib.parse import unquote

import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F

from spark_llm import limits
from spark_llm.errors import ConfigError, first_line, leaving_task
from spark_llm.operators.documents import formats
from spark_llm.operators.documents.formats import Document
from spark_llm.operators.documents.parser_process import ParserProcess
from spark_llm.spark import jobs

_SCHEMA = "path string, text string, page_starts array<int>, error struct<kind: string, message: string>"
_ERROR = pa.struct([("kind", pa.string()), ("message", pa.string())])
_IN_ARROW = pa.schema(
    [("path", pa.string()), ("text", pa.string()), ("page_starts", pa.list_(pa.int32())), ("error", _ERROR)]
)
_CHARACTERS_A_BATCH = 4 << 20
_parser = ParserProcess()
"""A Python worker keeps it from task to task, since it takes longer to start than a file does to parse."""


def read_documents(
    spark: SparkSession | DataFrame, path: str | os.PathLike[str] | DataFrame | None = None
) -> DataFrame:
    """Returns a lazy row for each PDF, Word, HTML, Markdown or text file: `path`, `text`, `page_starts` and `error`.

    `path` is a file, a folder with its subfolders, a glob, or a DataFrame with the columns `path` and `content`.
    A file that cannot be read has a null text, and an error that says why.

        documents = spark_llm.read_documents(spark, "s3a://bucket/contracts")
    """
    source = spark if path is None else path
    _check_packages("The driver")
    if isinstance(source, str | os.PathLike) and hasattr(spark, "createDataFrame"):
        files = _files_at(spark, os.fspath(source))  # type: ignore[arg-type]
    elif hasattr(source, "sparkSession"):
        files = _given_files(source)  # type: ignore[arg-type]
    else:
        raise ConfigError("read_documents takes a SparkSession and a path, or a DataFrame with `path` and `content`.")
    return files.mapInArrow(jobs.only_on_this_release(_parse_batches), _SCHEMA)


def _files_at(spark: SparkSession, path: str) -> DataFrame:
    """Returns each file's `path` and `length`, and its `content` unless it is empty or too large."""
    try:
        files = spark.read.format("binaryFile").option("recursiveFileLookup", "true").load(path)
        listed = [(re.sub(r"^(\w+:)///", r"\1/", unquote(file)),) for file in files.inputFiles()]
    except Exception as error:
        raise ConfigError(f"Cannot read the documents at {path}: {first_line(error)}") from None
    # Spark lists an empty file, and gives no row for it.
    sizes = spark.createDataFrame(listed, "path string").join(files.select("path", "length"), "path", "left").fillna(0)
    is_readable = F.col("length").between(1, limits.DOCUMENT_BYTES)
    readable = files.where(is_readable).select("path", "length", "content")
    return readable.unionByName(sizes.where(~is_readable), allowMissingColumns=True)


def _given_files(df: DataFrame) -> DataFrame:
    kinds = {name.lower(): kind for name, kind in df.dtypes}
    if "path" not in kinds or kinds.get("content") not in ("binary", "string"):
        raise ConfigError(
            "read_documents needs the columns `path` and `content`, as the format binaryFile gives them. This "
            f"DataFrame has: {', '.join(df.columns[:30])}."
        )
    content = F.col("content").cast("binary")
    length = F.coalesce(F.length(content), F.lit(0))
    small = F.when(length <= limits.DOCUMENT_BYTES, content)
    return df.select(F.col("path").cast("string").alias("path"), length.alias("length"), small.alias("content"))


def _check_packages(where: str) -> None:
    for name in formats.PACKAGES:
        if importlib.util.find_spec(name) is None:
            raise ConfigError(
                f"{where} lacks {name}, which read_documents needs. Install spark-llm-batch[documents] on the driver "
                "and the executors."
            )


def _parse_batches(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    rows: list[dict[str, object]] = []
    characters = 0
    with leaving_task():
        _check_packages("An executor")
        for batch in batches:
            for path, length, content in zip(*batch.columns, strict=True):
                document = _read(path.as_py() or "", length.as_py(), content)
                rows.append({"path": path.as_py(), **document._asdict()})
                characters += len(document.text or "")
                if characters > _CHARACTERS_A_BATCH:
                    yield pa.RecordBatch.from_pylist(rows, _IN_ARROW)
                    rows, characters = [], 0
        if rows:
            yield pa.RecordBatch.from_pylist(rows, _IN_ARROW)


def _read(path: str, length: int, content: pa.BinaryScalar) -> Document:
    return formats.refusal(path, length) or _parser.parse(path, content.as_py())
