"""What an INPUT or OUTPUT names: one local file, a path for Spark, or a table."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass
from pathlib import Path

from spark_llm.errors import ConfigError

FORMATS = {".parquet": "parquet", ".jsonl": "json", ".ndjson": "json", ".json": "json", ".csv": "csv", ".tsv": "csv"}
KINDS = "Use a table's name, or a path that ends in .parquet, .jsonl, .json, .csv or .tsv, or pass {flag}."
# Tables whose folders hold Parquet files that are no longer part of them.
TABLE_LOGS = {"_delta_log": "delta", ".hoodie": "hudi"}
_NAME = r"(?:`(?:[^`]|``)+`|\w+)"
_TABLE = re.compile(rf"(?!\d){_NAME}(\.{_NAME}){{0,2}}")
_OTHER_FILES = (".txt", ".xlsx", ".xls", ".gz", ".zip", ".orc", ".avro", ".xml")


@dataclass(frozen=True)
class Place:
    name: str
    suffix: str
    """Or the format after a dot, where that was given. Empty for a table."""

    @classmethod
    def of(cls, name: str, format: str | None = None, flag: str = "--format") -> Place:
        suffix, path = Path(name).suffix.lower(), Path(name)
        if format:
            return cls(name, "" if format.lower() == "table" else f".{format.lower()}")
        if suffix not in FORMATS and path.is_dir():
            # As Spark does, this passes over all that begins with a dot or an underscore, such as a table's log.
            files = (
                file for file in sorted(path.rglob("*")) if not re.search(r"(^|/)[._]", str(file.relative_to(path)))
            )
            suffix = next((file.suffix for file in files if file.suffix in FORMATS), "")
        if suffix in FORMATS:
            return cls(name, suffix)
        if not _TABLE.fullmatch(name) or path.exists() or suffix in _OTHER_FILES:
            raise ConfigError(f"Cannot tell the format of {name}. {KINDS.format(flag=flag)}")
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
        return self.is_local and not (is_folder or is_pattern)

    @property
    def for_spark(self) -> str:
        """On YARN a bare path would mean HDFS."""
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
