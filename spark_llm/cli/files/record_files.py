"""One CSV or JSON file as Arrow tables. The same rules hold whether it stands alone or in a folder."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import TextIO

import pyarrow as pa

from spark_llm import limits
from spark_llm.cli.files import column_kinds, csv_records
from spark_llm.cli.files.column_kinds import Kind
from spark_llm.cli.files.json_records import JsonRecords, Record
from spark_llm.cli.files.text_files import TextFile
from spark_llm.errors import ConfigError
from spark_llm.log import logger
from spark_llm.schema.json_text import as_text

POSITION = "_spark_llm_position"
AS_TYPED = "_spark_llm_as_typed"
"""A JSON file's row, so that its values can be written back as they were."""
_BATCH_CHARACTERS = 8 << 20
_IS_NOT_IN_LINES = re.compile(r'\s*(\[\s*\{|\{[ \t\r]*\n\s+")')


@dataclass(frozen=True)
class Rules:
    """How the files of one input are read."""

    format: str
    """csv, json, or lines for a column `value` with each line, or each object of an array."""
    wanted: Sequence[str] = ()
    """The columns that each file must have."""
    encoding: str | None = None
    delimiter: str | None = None
    names: Sequence[str] = ()
    limit: int | None = None
    encoding_flag: str = "--encoding"

    def schema(self, kinds: dict[str, Kind]) -> pa.Schema:
        fields = [(name, column_kinds.arrow_type(kind)) for name, kind in kinds.items()]
        if self.format == "json":
            fields.append((AS_TYPED, pa.string()))
        return pa.schema(fields)


class RecordFile:
    def __init__(self, file: TextFile, rules: Rules) -> None:
        """Reads the whole file, so that a fault in it shows now. One without rows has no `kinds`."""
        self._file = file
        self._rules = rules
        self._read: Callable[[TextIO, str], Iterable[Record]] = _lines
        if rules.format == "csv":
            self.kinds = self._csv_kinds()
            return
        if rules.format == "json":
            self._read = partial(JsonRecords, wanted=rules.wanted)
        else:
            with file.opened() as text:
                self._read = _objects_as_lines if _IS_NOT_IN_LINES.match(text.read(1 << 16)) else _lines
        self.kinds = {}
        for batch in _batches(self.records()):
            for record in batch:
                self.kinds = column_kinds.merged(self.kinds, column_kinds.kind_of(record))
            _check_width(self.kinds, file.name)

    def records(self) -> Iterator[Record]:
        with self._file.opened() as file:
            yield from islice(self._read(file, self._file.name), self._rules.limit)

    def tables(self, kinds: dict[str, Kind]) -> Iterator[pa.Table]:
        """Yields the records as Arrow tables. `kinds` are those of the whole input."""
        for batch in _batches(self.records()):
            columns = {
                name: [column_kinds.conformed(record.get(name), kind) for record in batch]
                for name, kind in kinds.items()
            }
            if self._rules.format == "json":
                columns[AS_TYPED] = [as_text(record).encode(errors="backslashreplace") for record in batch]
            yield pa.table(columns, self._rules.schema(kinds))

    def _csv_kinds(self) -> dict[str, Kind]:
        """Settles on the first layout under which the whole file can be read, and returns its columns' kinds."""
        rules = self._rules
        name = self._file.name
        with self._file.opened() as file:
            layouts = csv_records.layouts(file.read(1 << 20), name, rules.wanted, rules.delimiter, rules.names)
        failures = {}
        for layout in layouts:
            self._read = layout.records
            used: set[str] = set()
            try:
                for record in self.records():
                    used.update(record)
            except ConfigError as error:
                failures[layout] = error
                continue
            if layout.header_line > 1:
                logger.info("The header of %s is on line %d; what is above it is left out.", name, layout.header_line)
            layout.check_names(rules.wanted, name)
            return {column: "text" for column in layout.columns if column in used}
        if failures:
            raise next(error for layout, error in failures.items() if layout.quotes is csv_records.Quotes.DOUBLED)
        self._read = lambda file, name: ()
        return {}


def check_columns(kinds: dict[str, Kind], name: str) -> None:
    """Raises ConfigError if a whole input has no columns, too many, or two that differ only in case."""
    if not kinds:
        raise ConfigError(f"{name} has no rows.")
    _check_width(kinds, name)
    spellings = Counter(column.lower() for column in kinds)
    if twins := [column for column in kinds if spellings[column.lower()] > 1]:
        raise ConfigError(
            f"{name} has columns that differ only in case: {', '.join(twins)}. Spell them alike, or apart."
        )


def _check_width(kinds: dict[str, Kind], name: str) -> None:
    if column_kinds.field_count(kinds) > limits.FILE_COLUMNS:
        raise csv_records.too_many_columns(name)


def _lines(file: TextIO, name: str) -> Iterator[Record]:
    return ({"value": line} for line in csv_records.bounded_lines(file, name) if line.strip())


def _objects_as_lines(file: TextIO, name: str) -> Iterator[Record]:
    return ({"value": as_text(record).encode(errors="backslashreplace").decode()} for record in JsonRecords(file, name))


def _batches(records: Iterable[Record]) -> Iterator[list[Record]]:
    batch = []
    size = 0
    for record in records:
        batch.append(record)
        size += sum([100 + len(value if isinstance(value, str) else str(value)) for value in record.values()])
        if size > _BATCH_CHARACTERS:
            yield batch
            batch = []
            size = 0
    if batch:
        yield batch
