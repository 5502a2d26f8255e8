"""Writes OUTPUT. A file and a folder get the same cells, and a failure leaves an old local output whole."""

from __future__ import annotations

import csv
import json
import os
import re
import secrets
import shutil
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Any, TextIO

import pyarrow as pa
import pyarrow.parquet
from pyspark.sql import DataFrame
from pyspark.sql import functions as F
from pyspark.sql.pandas.types import to_arrow_schema

from spark_llm.cli.files.json_records import Record
from spark_llm.cli.files.places import FORMATS, Place
from spark_llm.cli.files.record_files import AS_TYPED, POSITION
from spark_llm.errors import ConfigError
from spark_llm.requests.frames.inputs import named
from spark_llm.schema.json_text import as_text

_PARTITION_BYTES = 16 << 20
# What a spreadsheet would run as a formula. A plain negative number is only a number.
_FORMULA = re.compile(r"(?![-+]?\d+(\.\d+)?\Z)(\s*[=+\-@]|[\t\r])")
_AS_ANY_PROGRAM_READS = {"escape": '"', "ignoreLeadingWhiteSpace": "false", "ignoreTrailingWhiteSpace": "false"}


@dataclass(frozen=True)
class Output:
    place: Place
    overwrite: bool = False
    from_csv: Collection[str] = ()
    """The columns whose cells came from a CSV file. They go back as they were typed."""
    marks_formulas: bool = True

    def write(self, done: DataFrame) -> None:
        place = self.place
        if place.format == "csv":
            done = self._cells(done)
        if not place.is_file:
            self._write_with_spark(done.drop(POSITION, AS_TYPED))
            return
        ordered = _in_order(done)
        with self._replacing() as draft:
            if place.format == "parquet":
                _write_parquet(ordered.drop(AS_TYPED), draft)
            elif place.format == "csv":
                with place.open_text_to_write(draft) as file:
                    writer = csv.writer(file, delimiter=place.delimiter)
                    writer.writerow(ordered.columns)
                    writer.writerows(ordered.toLocalIterator())
            else:
                records = map(_record, self._as_json(ordered).toLocalIterator())
                with place.open_text_to_write(draft) as file:
                    _write_json(records, file, is_array=place.suffix == ".json")

    def write_lines(self, lines: DataFrame) -> None:
        """Writes the column `value` as lines, in the order of POSITION."""
        if self.place.is_file:
            with self._replacing() as draft, self.place.open_text_to_write(draft) as file:
                file.writelines(f"{row.value}\n" for row in _in_order(lines).toLocalIterator())
        else:
            self._write_with_spark(lines.select("value"), "text")

    def _as_json(self, done: DataFrame, *others: str) -> DataFrame:
        """Returns each row as JSON objects, which `_record` joins. A row of a JSON file stays as it was typed."""
        typed = [AS_TYPED] if AS_TYPED in done.columns else []
        # Only the columns that follow AS_TYPED are not in it.
        following = done.columns[done.columns.index(AS_TYPED) :] if typed else done.columns
        names = [name for name in following if name not in (AS_TYPED, POSITION)]
        rest = F.to_json(F.struct(*map(named, names)), {"ignoreNullFields": "false"}) if names else F.lit("{}")
        return done.select(*others, *typed, rest)

    def _cells(self, done: DataFrame) -> DataFrame:
        """Returns every column as text, and POSITION."""
        columns = [name for name in done.columns if name not in (AS_TYPED, POSITION)]
        marked = {name for name in columns if self.marks_formulas and name not in self.from_csv}

        def cell(column: str, value: Any) -> bytes | None:
            text = "" if value is None else as_text(value)
            is_formula = isinstance(value, str) and column in marked and _FORMULA.match(text)
            return (f"'{text}" if is_formula else text).encode(errors="replace") or None

        def as_cells(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
            for batch in batches:
                json_columns = [column.to_pylist() for column in batch.columns[1:]]
                records = [_record(objects) for objects in zip(*json_columns, strict=True)]
                cells = [pa.array([cell(name, one.get(name)) for one in records], pa.string()) for name in columns]
                yield pa.record_batch([*cells, batch[0]], [*(f"c{at}" for at in range(len(columns))), POSITION])

        schema = ", ".join([*(f"c{at} string" for at in range(len(columns))), f"{POSITION} long"])
        header = [(cell(name, name) or b"").decode() for name in columns]
        return self._as_json(done, POSITION).mapInArrow(as_cells, schema).toDF(*header, POSITION)

    def _write_with_spark(self, done: DataFrame, format: str | None = None) -> None:
        place = self.place
        writer = done.write.mode("overwrite" if self.overwrite else "error")
        if place.format == "table":
            writer.saveAsTable(place.name)
            return
        writer = writer.format(format or place.format).option("ignoreNullFields", "false")
        if place.compression:
            writer = writer.option("compression", place.compression)
        if place.format == "csv":
            writer = writer.options(header="true", sep=place.delimiter, **_AS_ANY_PROGRAM_READS)
        if not (place.is_local and place.suffix in FORMATS):
            writer.save(place.for_spark)
            return
        with self._replacing() as draft:
            writer.mode("append").save(f"file://{draft}")

    @contextmanager
    def _replacing(self) -> Iterator[Path]:
        """Gives a file or a folder to write, which then takes the output's place, with its mode and its owner."""
        path = Path(os.path.realpath(self.place.name))
        draft = path.with_name(f".{path.name}.{secrets.token_hex(4)}")
        old = path.with_name(f".{path.name}.{secrets.token_hex(4)}")
        try:
            if self.place.is_file:
                draft.touch()
            else:
                draft.mkdir()
            if path.exists():
                with suppress(OSError):  # only root may give a file away
                    os.chown(draft, -1, path.stat().st_gid)
                    os.chown(draft, path.stat().st_uid, -1)
                draft.chmod(path.stat().st_mode | 0o200)
            yield draft
            if path.exists() and not self.overwrite:
                kept = draft.rename(f"{draft}{self.place.suffix}")
                raise ConfigError(f"{self.place.name} appeared during the run. The result is in {kept}.")
            if path.exists():
                shutil.copymode(path, draft)
            if path.is_dir():
                path.rename(old)
            draft.replace(path)
        finally:
            if old.exists() and not path.exists():  # the new folder has not taken its place
                old.rename(path)
            for leftover in (draft, old):
                if leftover.is_dir():
                    shutil.rmtree(leftover)
                else:
                    leftover.unlink(missing_ok=True)


def _in_order(done: DataFrame) -> DataFrame:
    """Sorts the rows into small partitions, since the driver holds one at a time."""
    size = done.agg(F.sum(F.octet_length(F.to_json(F.struct("*"))) + 200)).collect()[0][0] or 0
    return done.repartitionByRange(size // _PARTITION_BYTES + 1, POSITION).sortWithinPartitions(POSITION).drop(POSITION)


def _record(objects: Iterable[str]) -> Record:
    """Parses a row's JSON objects, and joins them into one record."""
    return {name: value for text in objects for name, value in json.loads(text, parse_float=Decimal).items()}


def _write_parquet(ordered: DataFrame, path: Path) -> None:
    """Writes one Parquet file a partition at a time, since Spark refuses to collect more than a gigabyte at once."""

    def packed(batches: Iterable[Any]) -> Iterator[Any]:
        for batch in batches:
            sink = pa.BufferOutputStream()
            with pa.ipc.new_stream(sink, batch.schema) as stream:
                stream.write_batch(batch)
            yield pa.record_batch([pa.array([sink.getvalue().to_pybytes()])], ["batch"])

    rows = ordered.mapInArrow(packed, "batch binary").toLocalIterator()
    tables = (pa.ipc.open_stream(bytes(row.batch)).read_all() for row in rows)
    first = next(tables, None)
    if first is None:
        first = to_arrow_schema(ordered.schema).empty_table()
    with pyarrow.parquet.ParquetWriter(path, first.schema) as writer:
        writer.write_table(first)
        for table in tables:
            writer.write_table(table)


def _write_json(records: Iterable[Record], file: TextIO, is_array: bool) -> None:
    if not is_array:
        file.writelines(f"{as_text(record)}\n" for record in records)
        return
    file.write("[")
    for index, record in enumerate(records):
        file.write(f"{',' if index else ''}\n{as_text(record)}")
    file.write("\n]\n")
