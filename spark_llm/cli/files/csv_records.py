"""A local CSV file as a stream of records. What is ambiguous is refused, with the line and the fix."""

from __future__ import annotations

import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import partial
from typing import TextIO

from spark_llm import limits
from spark_llm.cli.files.json_records import Record, is_written_by_spark
from spark_llm.errors import ConfigError, did_you_mean
from spark_llm.log import logger

_DELIMITERS = ",;\t|"
_TITLE_ROWS = 30
_COMMENT = re.compile(r"\s*(#+\s*\S|#+\s+$|//)")
Rows = list[tuple[int, list[str]]]
"""Each with its line."""


def loosely(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip()).casefold()


class Quotes(Enum):
    """How a quote is written inside a value."""

    DOUBLED = auto()
    AFTER_BACKSLASH = auto()
    """As Spark writes by default. It doubles a backslash only inside quotes."""
    PLAIN = auto()
    """Many programs write tabs without quoting, and a quote is then a character like any other."""


@dataclass(frozen=True)
class CsvLayout:
    delimiter: str
    header: tuple[str, ...] = ()
    header_line: int = 0
    """0 for a file without one."""
    quotes: Quotes = Quotes.DOUBLED

    @property
    def columns(self) -> list[str]:
        """The names of the columns.

        Each use of a name that repeats gets a number, so that no flag can mean one of them by chance.
        """
        # A spreadsheet leaves empty columns without a name; pandas leaves its index without one.
        names = [cell.strip() or f"column_{index + 1}" for index, cell in enumerate(self.header)]
        uses = Counter(map(str.lower, names))
        taken = set(uses)
        columns = []
        for name in names:
            if uses[name.lower()] > 1:
                number = 1
                while f"{name}_{number}".lower() in taken:
                    number += 1
                name = f"{name}_{number}"
                taken.add(name.lower())
            columns.append(name)
        return columns

    def check_names(self, wanted: Sequence[str], name: str) -> None:
        renamed = [
            (cell.strip(), new)
            for cell, new in zip(self.header, self.columns, strict=True)
            if cell.strip() not in ("", new)
        ]
        for old, _ in renamed:
            if loosely(old) in map(loosely, wanted):
                raise ConfigError(f"The header of {name} has {old!r} twice, and the prompt reads it. Rename one.")
        if renamed:
            logger.info(
                "The header of %s repeats a name. Those columns are now %s.", name, ", ".join(new for _, new in renamed)
            )

    def records(self, file: TextIO, name: str) -> Iterator[Record]:
        header = [cell.strip() for cell in self.header]
        columns = self.columns
        last_named = max(index for index, column in enumerate(header) if column)
        for line, cells in self.rows(file, name):
            if line == self.header_line:
                continue
            if len(cells) <= last_named or any(cell.strip() or len(header) == 1 for cell in cells[len(header) :]):
                raise ConfigError(
                    f"Line {line} of {name} has {len(cells)} values, and there are {len(header)} columns. Put quotes "
                    "round a value that holds the delimiter or a line break, and remove any footer."
                )
            # A line break in a value is the same text whichever system saved the file.
            yield {
                column: cell.replace("\r\n", "\n").replace("\r", "\n") or None
                for column, given, cell in zip(columns, header, cells, strict=False)
                if given or cell.strip()
            }

    def rows(self, file: TextIO, name: str, *, strict: bool = True) -> Iterator[tuple[int, list[str]]]:
        """Yields the rows that are not empty, from the header on, each with the number of its line."""
        csv.field_size_limit(limits.LINE_CHARACTERS)
        first = max(1, self.header_line)
        line = first
        # "a, b, c" in the header shows that the space belongs to the delimiter.
        head, *others = self.header or ("",)
        is_padded = bool(others) and head == head.strip() and all(cell[:1] == " " for cell in others)
        lines: Iterator[str] = itertools.islice(bounded_lines(file, name), first - 1, None)
        reader = csv.reader(
            _with_doubled_quotes(lines) if self.quotes is Quotes.AFTER_BACKSLASH else lines,
            delimiter=self.delimiter,
            strict=strict,
            skipinitialspace=is_padded,
            quoting=csv.QUOTE_NONE if self.quotes is Quotes.PLAIN else csv.QUOTE_MINIMAL,
        )
        try:
            for cells in reader:
                if (
                    strict
                    and self.delimiter == "\t"
                    and any("\t" in cell and re.search(r"[\r\n].*\t", cell) for cell in cells)
                ):
                    raise csv.Error("a quote in it seems to run on into the next row")
                if any(map(str.strip, cells)):
                    yield line, cells
                line = first + reader.line_num
        except csv.Error as error:
            if strict:
                raise ConfigError(
                    f"The row at line {line} of {name} is not valid CSV ({error}). "
                    'Close its quotes, and write a quote inside a value as "".'
                ) from None


def bounded_lines(file: TextIO, name: str) -> Iterator[str]:
    for number, line in enumerate(iter(partial(file.readline, limits.LINE_CHARACTERS), ""), 1):
        if len(line) == limits.LINE_CHARACTERS:
            raise ConfigError(
                f"Line {number} of {name} has over {limits.LINE_CHARACTERS:,} characters. Split it into rows."
            )
        yield line


def _with_doubled_quotes(lines: Iterator[str]) -> Iterator[str]:
    """Rewrites quotes from Spark's way of escaping them into the standard one.

    Raises csv.Error for what Spark would not have written.
    """
    is_inside = False
    closed_at = -1

    def rewritten(sign: re.Match[str]) -> str:
        nonlocal is_inside, closed_at
        if sign[0] == '"':
            if sign.start() == closed_at:
                raise csv.Error("a quote is doubled")
            is_inside = not is_inside
            closed_at = -1 if is_inside else sign.end()
        elif is_inside and sign[0] == "\\":
            raise csv.Error("a backslash stands alone")
        elif is_inside:
            return '""' if sign[0] == '\\"' else "\\"
        return sign[0]

    for line in lines:
        closed_at = -1
        yield re.sub(r'\\[\\"]?|"', rewritten, line)


def too_many_columns(name: str) -> ConfigError:
    return ConfigError(
        f"{name} has over {limits.FILE_COLUMNS:,} columns, nested ones included. Keep only those that the job needs."
    )


def layouts(
    head: str, name: str, wanted: Sequence[str], delimiter: str | None, names: Sequence[str]
) -> list[CsvLayout]:
    """Returns the ways in which a file that begins so could be meant, the likeliest first."""
    if delimiter is not None and len(delimiter) != 1:
        raise ConfigError("--delimiter takes one character, or the word tab.")
    tops = {one: _top_rows(head, name, one) for one in delimiter or _DELIMITERS}
    if not any(tops.values()):
        return []
    first_row_widths = {one: len(rows[0][1]) for one, rows in tops.items() if rows}
    if names:
        # The delimiters that give one value for each name come first.
        delimiters = sorted(tops, key=lambda one: first_row_widths.get(one) != len(names))
        found = [CsvLayout(one, tuple(names)) for one in delimiters]
    else:
        if max(first_row_widths.values()) > limits.FILE_COLUMNS:
            raise too_many_columns(name)
        found = _with_header(tops, name, wanted)
    if len(found[0].header) > limits.FILE_COLUMNS:
        raise too_many_columns(name)
    ways = [Quotes.DOUBLED, Quotes.AFTER_BACKSLASH]
    if is_written_by_spark(name):
        ways.reverse()
    candidates = []
    for layout in found:
        for quotes in ways:
            candidates.append(replace(layout, quotes=quotes))
        if layout.delimiter == "\t":
            candidates.append(replace(layout, quotes=Quotes.PLAIN))
    return candidates


def _top_rows(head: str, name: str, delimiter: str) -> Rows:
    """Returns the first rows of a file that begins with `head`, as this delimiter splits them."""
    rows = CsvLayout(delimiter).rows(io.StringIO(head, newline=""), name, strict=False)
    return list(itertools.islice(rows, _TITLE_ROWS))


def _with_header(tops: dict[str, Rows], name: str, wanted: Sequence[str]) -> list[CsvLayout]:
    """Returns the layouts that have a header.

    The header is the first row that has the template's columns, which also settles the delimiter.
    """
    keys = set(map(loosely, wanted))
    if not keys:
        tops = _without_rows_above_header(tops, name)
    headers = []
    for delimiter, rows in tops.items():
        for at, (line, cells) in enumerate(rows):
            if keys <= set(map(loosely, cells)) and not _is_inside_a_table(rows, at):
                headers.append(CsvLayout(delimiter, tuple(cells), line))
    if not headers:
        cells = max((rows[0][1] for rows in tops.values() if rows), key=len)
        absent = next(one for one in wanted if loosely(one) not in map(loosely, cells))
        raise ConfigError(
            f"{name} has no column {absent!r}.{did_you_mean(absent, cells)} Its first row: {', '.join(cells)[:200]}. "
            "If it has no header, pass --names."
        )
    best = min(headers, key=lambda header: (header.header_line, -len(header.header)))
    if _count_filled(best.header) == 1:  # a title that is just a column's name loses to a wider row just below
        below = next((line for line, _ in tops[best.delimiter] if line > best.header_line), 0)
        best = next((one for one in headers if one.header_line == below and _count_filled(one.header) > 1), best)
    # One column parses under any delimiter.
    return [one for one in headers if (one.header_line, one.header) == (best.header_line, best.header)]


def _without_rows_above_header(tops: dict[str, Rows], name: str) -> dict[str, Rows]:
    """Leaves out the comments and titles at the top, where no column's name shows which row is the header."""
    tables = {}
    for delimiter, rows in tops.items():
        if not rows:
            continue
        comments = sum(1 for _ in itertools.takewhile(lambda row: _COMMENT.match(row[1][0]), rows[:-1]))
        ((width, _),) = Counter(len(cells) for _, cells in reversed(rows[comments:])).most_common(1)
        start = comments
        # A title is a row with one value above a wider table. The last row is never taken for one.
        while width > 1 and start < len(rows) - 1 and _count_filled(rows[start][1]) == 1:
            start += 1
        tables[delimiter] = width, comments, start
    widest = max(width for width, _, _ in tables.values())
    found = {}
    for delimiter, (width, comments, start) in tables.items():
        if width == widest:
            line, cells = tops[delimiter][max(0, comments - 1)]
            table_follows_comment = comments > 0 and start == comments
            looks_like_header = width > 1 and len(cells) == width and _count_filled(cells) == width
            if table_follows_comment and looks_like_header:
                raise ConfigError(
                    f"Line {line} of {name} may be a comment or the header. Remove the comment, or the header's #."
                )
            found[delimiter] = tops[delimiter][start:]
    return found


def _is_inside_a_table(rows: Rows, at: int) -> bool:
    """Returns whether a row belongs to a table that began above it.

    A title is narrower than the header, or set off from it. Else this row only holds the word.
    """
    line, cells = rows[at]
    if at == 0:
        return False
    line_above, cells_above = rows[at - 1]
    continues_rows_above = line_above == line - 1 and _count_filled(cells_above) >= _count_filled(cells)
    return continues_rows_above and (_count_filled(cells) > 1 or at == len(rows) - 1)


def _count_filled(cells: Sequence[str]) -> int:
    return sum(map(bool, cells))
