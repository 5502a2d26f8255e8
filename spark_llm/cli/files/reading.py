"""INPUT as a DataFrame whose rows are numbered, and the template fitted to its columns."""

from __future__ import annotations

import re
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet
from pyspark import StorageLevel
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql.pandas.types import from_arrow_schema

from spark_llm.cli import documents
from spark_llm.cli.config import Config
from spark_llm.cli.files.csv_records import loosely
from spark_llm.cli.files.folders import read_folder
from spark_llm.cli.files.places import KINDS, TABLE_LOGS, Place, missing_package
from spark_llm.cli.files.record_files import POSITION, RecordFile, Rules, check_columns
from spark_llm.cli.files.text_files import TextFile
from spark_llm.errors import ConfigError, did_you_mean, first_line
from spark_llm.spark import executor_copies
from spark_llm.spark.executors import read_settings
from spark_llm.spark.file_system import files_under
from spark_llm.spark.frames import union

_FIRST_NAME = re.compile(r"`((?:[^`]|``)+)`|[^.]+")


class Input:
    def __init__(self, place: Place, config: Config, fields: Sequence[str] | None, flag: str = "--encoding") -> None:
        """Describes one input.

        Without `fields` it reads lines. A local CSV or JSON file is checked now, before Spark starts. `flag` is the one
        that names this input's encoding.
        """
        wanted = [field.replace("`", "") for field in fields or ()]
        format = "lines" if fields is None else place.format
        self._place = place
        self._rules = Rules(format, wanted, config.encoding, config.separator, config.names, config.limit, flag)
        self._is_text = format in ("csv", "json", "lines")
        self.file: RecordFile | None = None
        if place.is_file and not Path(place.name).exists():
            raise ConfigError(f"The input {place.name} does not exist.")
        if place.is_file and self._is_text:
            self.file = RecordFile(TextFile(place.name, place.open_bytes, config.encoding, flag), self._rules)
            check_columns(self.file.kinds, place.name)

    @contextmanager
    def opened(self, spark: SparkSession) -> Iterator[DataFrame]:
        """Yields the rows, each with its POSITION."""
        place = self._place
        with ExitStack() as held:
            try:
                if self.file:
                    df = held.enter_context(_from_driver(spark, self.file))
                elif place.format == documents.FORMAT:
                    df = held.enter_context(documents.opened(spark, place, self._rules.limit))
                elif self._is_text:
                    df = held.enter_context(read_folder(spark, place, self._rules))
                else:
                    df = self._read_by_spark(spark, place := _as_its_log_says(spark, place))
            except ConfigError:
                raise
            except Exception as error:
                hint = f" {KINDS.format(flag='--format')}" if place.format == "table" else ""
                reason = ConfigError(f"Cannot read {place.name}: {first_line(error)}{hint}")
                raise missing_package(place.format, error) or reason from None
            yield df

    def _read_by_spark(self, spark: SparkSession, place: Place) -> DataFrame:
        rules = self._rules
        if place.format == "table":
            df = spark.table(place.name)
        else:
            # Left to itself, Spark turns a row that it cannot parse into nulls.
            options = {"mode": "FAILFAST", **({"encoding": rules.encoding} if rules.encoding else {})}
            df = spark.read.format(place.format).options(**options).load(place.for_spark)
        df = df.toDF(*rules.names) if rules.names else df
        df = df.withColumn(POSITION, F.monotonically_increasing_id())
        return df.limit(rules.limit) if rules.limit else df


@contextmanager
def _from_driver(spark: SparkSession, file: RecordFile) -> Iterator[DataFrame]:
    """Yields a local file as a DataFrame. The driver holds one table at a time."""
    cluster, frames, rows = read_settings(spark), [], 0
    is_one_machine = cluster.manager == "local" and not cluster.is_connect
    with tempfile.TemporaryDirectory(prefix="spark-llm-") as folder:
        for table in file.tables(file.kinds):
            table = table.append_column(POSITION, pa.array(range(rows, rows + len(table)), pa.int64()))
            rows += len(table)
            if is_one_machine:
                pyarrow.parquet.write_table(table, f"{folder}/{rows}.parquet")
                continue
            values = list(zip(*(column.to_pylist() for column in table.columns), strict=True))
            frames.append(spark.createDataFrame(values, from_arrow_schema(table.schema)))
            if frames[1:]:  # a small file stays with the driver, which outlasts executors
                frames[-1] = executor_copies.detached(frames[-1], StorageLevel.DISK_ONLY_2)
                frames[-1].count()
        yield spark.read.parquet(f"file://{folder}") if is_one_machine else union(frames)


@dataclass
class Spellings:
    """An input's column names. It finds a name whatever its case and its spaces."""

    columns: list[str]
    source: str
    position: str = POSITION

    def column(self, name: str) -> str:
        if len(found := _like(name, self.columns)) != 1:
            problem = "has several columns like" if found else "has no column"
            listed = ", ".join(self.columns[:30])
            raise ConfigError(
                f"{self.source} {problem} {name!r}.{did_you_mean(name, self.columns)} Its columns: {listed}."
            )
        return found[0]

    def field(self, path: str) -> str:
        head = _FIRST_NAME.match(path)
        assert head
        # A column whose whole name matches, dots and all, comes before a nested field.
        name, rest = (path, "") if _like(path, self.columns) else (head[1] or head[0], path[head.end() :])
        return f"`{self.column(name).replace('`', '``')}`{rest}"


def _like(name: str, columns: list[str]) -> list[str]:
    return [name] if name in columns else [column for column in columns if loosely(column) == loosely(name)]


def _as_its_log_says(spark: SparkSession, place: Place) -> Place:
    """Returns the place with the format that its table's log shows, if it has one.

    Read as plain Parquet, a Delta table would give back its deleted rows. So would one of its partitions.
    """
    if place.format == "parquet" and not place.is_file:
        root = re.sub(r"(/[^/]*[=*][^/]*)*/?$", "", place.for_spark)
        for log, format in TABLE_LOGS.items():
            if files_under(spark, f"{root}/{log}") is not None:
                return Place(place.name, f".{format}")
    return place
