"""CSV or JSON files in a folder or at a URL. Spark fetches each file's bytes, and a task reads it as a single file."""

from __future__ import annotations

import io
import itertools
import pickle
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial, reduce
from typing import Any
from urllib.parse import unquote

import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession, types
from pyspark.sql import functions as F
from pyspark.sql.pandas.types import from_arrow_schema

from spark_llm.cli.files import column_kinds
from spark_llm.cli.files.column_kinds import Kind
from spark_llm.cli.files.places import Place
from spark_llm.cli.files.record_files import POSITION, RecordFile, Rules, check_columns
from spark_llm.cli.files.text_files import TextFile
from spark_llm.errors import ConfigError, without_footer
from spark_llm.requests.frames.inputs import named
from spark_llm.spark import executor_copies, session_settings

_ROWS_A_FILE = 1 << 36
# A value may hold line breaks, so a task gets a whole file.
_ONE_FILE_A_TASK = {
    "spark.sql.files.maxPartitionBytes": str(1 << 40),
    "spark.sql.files.openCostInBytes": str(1 << 40),
    "spark.sql.execution.arrow.maxRecordsPerBatch": "500",
}


@contextmanager
def read_folder(spark: SparkSession, place: Place, rules: Rules) -> Iterator[DataFrame]:
    """Yields a folder's rows, each with its POSITION and the columns of folders such as day=1.

    Every file is checked first.
    """
    text = spark.read.option("lineSep", "\n").text(place.for_spark)
    partitions = types.StructType(text.schema.fields[1:])
    own = [name for name in rules.wanted if name.lower() not in map(str.lower, partitions.names)]
    rules = replace(rules, wanted=own)
    about = F.col("_metadata.file_path"), F.col("_metadata.file_size"), F.col("_metadata.file_block_start")
    lines = text.select(F.col("value").cast("binary"), *about, *map(named, partitions.names))
    with ExitStack() as held:
        with session_settings.tuned(spark, _ONE_FILE_A_TASK):
            surveys = lines.mapInArrow(partial(_surveys, rules), "path string, found binary").collect()
            found = {row.path: pickle.loads(row.found) for row in sorted(surveys)}
            problems = [one for one in found.values() if isinstance(one, str)]
            if problems:
                raise ConfigError(problems[0])
            kinds = reduce(column_kinds.merged, found.values(), dict[str, Kind]())
            check_columns(kinds, place.name)
            kinds = {name: kind for name, kind in kinds.items() if name not in partitions.names}
            schema = types.StructType([*from_arrow_schema(rules.schema(kinds)), *partitions]).add(POSITION, "long")
            numbers = {path: number for number, path in enumerate(found)}
            rows = lines.mapInArrow(partial(_rows, rules, kinds, numbers), schema)
            rows = held.enter_context(executor_copies.kept(rows))
        yield rows.orderBy(POSITION).limit(rules.limit) if rules.limit else rows


def _surveys(rules: Rules, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """Yields each file's kinds of column, or what is wrong with it."""
    for file, first in _files(batches, rules):
        found: object
        try:
            if first["file_block_start"][0].as_py():
                raise ConfigError(f"This Spark cuts {file.name} into pieces. Save it as Parquet, or in smaller files.")
            found = RecordFile(file, rules).kinds
        except ConfigError as error:
            found = without_footer(str(error))
        yield pa.record_batch([first["file_path"], pa.array([pickle.dumps(found)])], ["path", "found"])


def _rows(
    rules: Rules, kinds: dict[str, Kind], numbers: dict[str, int], batches: Iterable[pa.RecordBatch]
) -> Iterator[pa.RecordBatch]:
    for file, first in _files(batches, rules):
        position = numbers[first["file_path"][0].as_py()] * _ROWS_A_FILE
        for table in RecordFile(file, rules).tables(kinds):
            for name in first.schema.names[4:]:
                table = table.append_column(name, pa.repeat(first[name][0], len(table)))
            yield from table.append_column(POSITION, pa.array(range(position, position + len(table)))).to_batches()
            position += len(table)


def _files(batches: Iterable[pa.RecordBatch], rules: Rules) -> Iterator[tuple[TextFile, pa.RecordBatch]]:
    """Yields each file of a partition, with its first row."""
    for path, pieces in itertools.groupby(_by_file(batches), lambda piece: piece["file_path"][0].as_py()):
        first = next(pieces)
        with tempfile.TemporaryFile() as spool:
            chunks = _bytes(itertools.chain([first], pieces), first["file_size"][0].as_py())  # noqa: B031
            open_bytes = partial(_Spooled.opened, spool, chunks)
            yield (
                TextFile(unquote(path).removeprefix("file:"), open_bytes, rules.encoding, rules.encoding_flag),
                first.slice(0, 1),
            )


def _by_file(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """Cuts the batches into pieces that each hold lines of only one file."""
    for batch in batches:
        start = 0
        for _, same in itertools.groupby(batch["file_path"].to_pylist()):
            count = len(list(same))
            yield batch.slice(start, count)
            start += count


def _bytes(pieces: Iterable[pa.RecordBatch], file_size: int) -> Iterator[bytes]:
    """Yields a file's bytes, with the line breaks that Spark took out."""
    size = 0
    for number, piece in enumerate(pieces):
        chunk = (b"\n" if number else b"") + b"\n".join(piece["value"].to_pylist())
        size += len(chunk)
        yield chunk
    if size == file_size - 1:  # in UTF-16 it is half a character
        yield b"\n"


class _Spooled(io.RawIOBase):
    """Lets a stream be read several times, and fetches no more of it than is read."""

    def __init__(self, spool: Any, chunks: Iterator[bytes]) -> None:
        self._spool = spool
        self._chunks = chunks
        self._at = 0

    @classmethod
    def opened(cls, spool: Any, chunks: Iterator[bytes]) -> io.BufferedReader:
        return io.BufferedReader(cls(spool, chunks), 1 << 16)

    def readable(self) -> bool:
        return True

    seekable = readable

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = offset + (self._at if whence == io.SEEK_CUR else 0)
        return self._at

    def readinto(self, buffer: Any) -> int:
        while self._spool.seek(0, io.SEEK_END) <= self._at:
            chunk = next(self._chunks, None)
            if chunk is None:
                break
            self._spool.write(chunk)
        self._spool.seek(self._at)
        count: int = self._spool.readinto(buffer)
        self._at += count
        return count
