"""What an INPUT or OUTPUT names: one local file, a path for Spark, or a table."""

from __future__ import annotations

import io
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, TextIO

import pyarrow as pa

from spark_llm.errors import ConfigError

FORMATS = {".parquet": "parquet", ".jsonl": "json", ".ndjson": "json", ".json": "json", ".csv": "csv", ".tsv": "csv"}
COMPRESSIONS = {".gz": "gzip", ".gzip": "gzip", ".bz2": "bzip2", ".zst": "zstd", ".zstd": "zstd"}
COMPRESSIONS.update({".deflate": "deflate", ".snappy": "snappy", ".lz4": "lz4"})
# The others are in Hadoop's own framing, which only Spark reads and writes.
_CODECS_OF_ARROW = {"gzip": "gzip", "bzip2": "bz2", "zstd": "zstd"}
KINDS = "Use a table's name, or a path that ends in .parquet, .jsonl, .json, .csv or .tsv, or pass {flag}."
# Tables whose folders hold Parquet files that are no longer part of them.
TABLE_LOGS = {"_delta_log": "delta", ".hoodie": "hudi"}
_NAME = r"(?:`(?:[^`]|``)+`|\w+)"
_TABLE = re.compile(rf"(?!\d){_NAME}(\.{_NAME}){{0,2}}")
_OTHER_FILES = (".txt", ".xlsx", ".xls", ".xz", ".zip", ".orc", ".avro", ".xml", *COMPRESSIONS)


def suffix_of(name: str) -> str:
    """Returns a name's suffix, which for a compressed text file is the one before the last."""
    path = Path(name.lower())
    inner = Path(path.stem).suffix
    return inner if path.suffix in COMPRESSIONS and FORMATS.get(inner) in ("csv", "json") else path.suffix


@dataclass(frozen=True)
class Place:
    name: str
    suffix: str
    """Or the format after a dot, where that was given. Empty for a table."""

    @classmethod
    def of(cls, name: str, format: str | None = None, flag: str = "--format") -> Place:
        suffix, path = suffix_of(name), Path(name)
        if format:
            return cls(name, "" if format.lower() == "table" else f".{format.lower()}")
        if suffix not in FORMATS and path.is_dir():
            # As Spark does, this passes over all that begins with a dot or an underscore, such as a table's log.
            files = (
                file for file in sorted(path.rglob("*")) if not re.search(r"(^|/)[._]", str(file.relative_to(path)))
            )
            suffix = next((suffix_of(file.name) for file in files if suffix_of(file.name) in FORMATS), "")
        if suffix in FORMATS:
            return cls(name, suffix)
        if not _TABLE.fullmatch(name) or path.exists() or suffix in _OTHER_FILES:
            documents = " For PDF, Word and HTML files, pass --format documents." if flag == "--format" else ""
            raise ConfigError(f"Cannot tell the format of {name}. {KINDS.format(flag=flag)}{documents}")
        return cls(name, "")

    @property
    def format(self) -> str:
        return FORMATS.get(self.suffix, self.suffix[1:] or "table")

    @property
    def table_parts(self) -> list[str]:
        return re.findall(_NAME, self.name)

    @property
    def is_local(self) -> bool:
        return bool(self.suffix) and not re.match(r"\w+:/", self.name)

    @property
    def is_file(self) -> bool:
        is_pattern = "*" in self.name and not os.path.exists(self.name)
        is_folder = self.name.endswith("/") or os.path.isdir(self.name) or self.suffix not in FORMATS
        return self.is_local and not (is_folder or is_pattern) and self.compression in (None, *_CODECS_OF_ARROW)

    @property
    def compression(self) -> str | None:
        """The file's compression, as Spark names it."""
        return COMPRESSIONS.get(Path(self.name).suffix.lower()) if self.format in ("csv", "json") else None

    def open_bytes(self) -> BinaryIO:
        """Opens one local file, and unpacks it while it is read."""
        if not self.compression:
            return open(self.name, "rb")
        return io.BufferedReader(pa.input_stream(self.name, _CODECS_OF_ARROW[self.compression]))

    def open_text_to_write(self, path: Path) -> TextIO:
        """Opens a text file for writing, compressed as this place's name says."""
        stream = pa.output_stream(str(path), _CODECS_OF_ARROW.get(self.compression or ""))
        return io.TextIOWrapper(stream, "utf-8", "backslashreplace", newline="")

    @property
    def for_spark(self) -> str:
        """The name as Spark needs it. On YARN a bare path would mean HDFS."""
        return f"file://{os.path.abspath(self.name)}" if self.is_local else self.name

    @property
    def delimiter(self) -> str:
        return "\t" if self.suffix == ".tsv" else ","


def missing_package(format: str, error: Exception) -> ConfigError | None:
    if not re.search("DATA_SOURCE_NOT_FOUND|Failed to find (the )?data source|DELTA_CONFIGURE", str(error)):
        return None
    if format != "delta":
        return ConfigError(f"This Spark has no format {format!r}. Correct it, or add its jar with spark.jars.packages.")
    return ConfigError(
        "That is a Delta table, and this Spark lacks Delta. Add the package io.delta:delta-spark for your Spark with "
        "spark.jars.packages, and set spark.sql.extensions and spark.sql.catalog.spark_catalog as its guide says."
    )
