"""A local JSON file as a stream of records: JSON Lines, an array, or objects laid out over several lines."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Sequence
from decimal import Decimal
from typing import Any, TextIO

from spark_llm import limits
from spark_llm.cli.files.places import suffix_of
from spark_llm.errors import ConfigError

Record = dict[str, Any]

_CHUNK = 1 << 20
_LONGEST_LISTS_OF_A_ROW = 10
_SPACE = re.compile(r"\s*")


def _refuse_duplicate_keys(pairs: list[tuple[str, Any]]) -> Record:
    record = dict(pairs)
    if len(record) < len(pairs):
        raise ValueError("an object has the same key twice")
    return record


_decode = json.JSONDecoder(
    parse_float=Decimal, parse_constant=lambda _: None, object_pairs_hook=_refuse_duplicate_keys
).raw_decode


def _table_layout(only: Record, wanted: Sequence[str], name: str) -> str | None:
    """Returns how a file's only object lays out a table, if it seems to."""
    if only.keys() >= {"columns", "data"} or only.keys() == {"schema", "data"}:
        return "under the key data, as pandas' orient='split' and 'table' do"
    values = list(only.values())
    if values and all(isinstance(value, dict) and value.keys() == values[0].keys() for value in values):
        if all(map(str.isdigit, only)):
            return "by row number, as pandas' orient='index' does"
        by_column = "by column, as pandas' default orient='columns' does"
        is_numbered = bool(values[0]) and all(map(str.isdigit, values[0]))
    elif values and all(isinstance(value, list) and len(value) == len(values[0]) > 1 for value in values):
        if any(isinstance(item, dict) for value in values for item in value):
            return None
        if len(values) > 1 and len(values[0]) <= _LONGEST_LISTS_OF_A_ROW:  # such as tags and their scores
            return None
        by_column = "as a list for each column"
        is_numbered = False
    else:
        return None
    # One row looks the same, but is likelier in a file of lines, or where the template reads into its objects.
    is_lines = suffix_of(name) in (".jsonl", ".ndjson") or is_written_by_spark(name)
    reads_into = any("." in field and field not in only for field in wanted)
    return by_column if not reads_into and (is_numbered or not is_lines) else None


def is_written_by_spark(name: str) -> bool:
    return bool(re.search(r"(^|/)part-\d{5,}[-.][^/]*$", name))


def _is_too_deep(record: Record) -> bool:
    level: list[Any] = [record]
    for _ in range(limits.FILE_DEPTH):
        below: list[Any] = []
        for container in level:
            items = container.values() if isinstance(container, dict) else container
            below += [item for item in items if isinstance(item, dict | list)]
        if not below:
            return False
        level = below
    return True


class JsonRecords:
    def __init__(self, file: TextIO, name: str, wanted: Sequence[str] = ()) -> None:
        """Reads from an open file. `wanted` are the template's fields."""
        self._wanted = wanted
        self._file = file
        self._name = name
        self._text = ""
        self._at = 0
        self._lines_before = 0

    def __iter__(self) -> Iterator[Record]:
        is_first = True
        while self._peek():
            if not self._consume("["):
                record = self._record()
                if is_first and not self._peek():
                    self._refuse_whole_table(record)
                yield record
            elif not self._consume("]"):
                yield self._record()
                while not self._consume("]"):
                    if not self._consume(","):
                        raise self._error("the array needs a comma or its closing bracket")
                    yield self._record()
            is_first = False

    def _refuse_whole_table(self, only: Record) -> None:
        if layout := _table_layout(only, self._wanted, self._name):
            raise ConfigError(
                f"{self._name} is one object that holds a whole table {layout}. Save a row to a line, as pandas does "
                "with to_json(orient='records', lines=True). If it is one row, put it in square brackets."
            )

    def _record(self) -> Record:
        if self._peek() != "{":
            raise self._error('each row must be an object, such as {"text": "..."}')
        while True:
            try:
                record, end = _decode(self._text, self._at)
                break
            except json.JSONDecodeError as error:
                may_go_on = error.pos > len(self._text) - 32 or error.msg.startswith("Unterminated")
                if may_go_on and len(self._text) - self._at > limits.LINE_CHARACTERS:
                    raise self._error(f"a row has over {limits.LINE_CHARACTERS:,} characters") from None
                if not (may_go_on and self._read_more()):
                    raise self._error(error.msg, error.pos) from None
            except ValueError as error:
                raise self._error(str(error)) from None
            except RecursionError:
                record = None
                end = self._at
                break
        if record is None or _is_too_deep(record):
            raise self._error(f"a row is nested more than {limits.FILE_DEPTH} levels deep")
        self._at = end
        return dict(record)

    def _peek(self) -> str:
        """Returns the next character that is not white space, or "" at the end of the file."""
        while True:
            space = _SPACE.match(self._text, self._at)
            self._at = space.end() if space else self._at
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def _consume(self, sign: str) -> bool:
        """Moves past `sign` if it comes next, and returns whether it did."""
        if self._peek() != sign:
            return False
        self._at += 1
        return True

    def _read_more(self) -> bool:
        if more := self._file.read(max(_CHUNK, len(self._text) - self._at)):
            self._lines_before += self._text.count("\n", 0, self._at)
            self._text = self._text[self._at :] + more
            self._at = 0
        return bool(more)

    def _error(self, reason: str, position: int | None = None) -> ConfigError:
        line = self._lines_before + self._text.count("\n", 0, position or self._at) + 1
        return ConfigError(f"Line {line} of {self._name} cannot be read as JSON: {reason}.")
