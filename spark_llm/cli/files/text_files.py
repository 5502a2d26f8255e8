"""Bytes as text. Unicode reads by itself. A code page is never guessed, since nothing tells one from another."""

from __future__ import annotations

import codecs
import io
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import BinaryIO, TextIO

from spark_llm.errors import ConfigError

_NOT_TEXT = {
    b"PK\x03\x04": "a zip file or a workbook",
    b"\x1f\x8b": "compressed",
    b"PAR1": "Parquet",
    b"\xd0\xcf\x11\xe0": "a workbook",
}


@dataclass(frozen=True)
class TextFile:
    name: str
    open_bytes: Callable[[], BinaryIO]
    encoding: str | None = None
    flag: str | None = "--encoding"
    """The command-line flag that names this file's encoding, or None if there is no such flag."""

    @classmethod
    def at(cls, path: str | Path, encoding: str | None = None) -> TextFile:
        return cls(str(path), lambda: open(path, "rb"), encoding)

    @contextmanager
    def opened(self) -> Iterator[TextIO]:
        """Opens the file as text, past any byte order mark and with its line ends as they are."""
        encoding = self._encoding
        try:
            with io.TextIOWrapper(self.open_bytes(), encoding, newline="") as file:
                has_mark = file.read(1) == "\ufeff"
            with io.TextIOWrapper(self.open_bytes(), encoding, newline="") as file:
                if has_mark:
                    file.read(1)
                yield file
        except UnicodeError:
            what = self.encoding or encoding.upper().removesuffix("-SIG")
            fix = (
                f"Save it as UTF-8, or name its encoding, such as {self.flag} cp1252."
                if self.flag
                else "Save it as UTF-8."
            )
            raise ConfigError(f"Line {self._bad_line(encoding)} of {self.name} is not {what}. {fix}") from None
        except OSError as error:
            raise self._unreadable(error) from None

    def _unreadable(self, error: OSError) -> ConfigError:
        return ConfigError(f"Cannot read {self.name}: {str(error.strerror or error).rstrip('.')}.")

    @cached_property
    def _encoding(self) -> str:
        try:
            with self.open_bytes() as file:
                start = file.read(4)
            encoding = self.encoding or json.detect_encoding(start)
            is_contradicted = not codecs.lookup(encoding).name.startswith("utf") and self._is_unicode(start)
        except OSError as error:
            raise self._unreadable(error) from None
        except LookupError:
            raise ConfigError(f"There is no encoding {self.encoding!r}. Try utf-8, utf-16 or cp1252.") from None
        for magic, what in _NOT_TEXT.items():
            if start.startswith(magic):
                raise ConfigError(
                    f"{self.name} is {what}, not text. Unpack it, export it as CSV, or correct its extension."
                )
        if is_contradicted:
            raise ConfigError(
                f"{self.name} is Unicode, and {self.flag} {self.encoding} would garble it. Leave that out, and save "
                "any other files of the same input as UTF-8."
            )
        return encoding

    def _is_unicode(self, start: bytes) -> bool:
        """Returns whether the file shows itself to be Unicode.

        Text in a code page is hardly ever valid UTF-8, unless it is all ASCII.
        """
        if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            return True
        try:
            with io.TextIOWrapper(self.open_bytes(), "utf-8") as file:
                # All of it is read, since a later part may not be UTF-8.
                are_ascii = [text.isascii() for text in iter(partial(file.read, 1 << 20), "")]
                return not all(are_ascii)
        except UnicodeError:
            return False

    def _bad_line(self, encoding: str) -> int:
        with io.TextIOWrapper(self.open_bytes(), encoding, errors="spark_llm.mark") as file:
            return next((number for number, line in enumerate(file, 1) if _MARK in line), 1)


_MARK = "\udc00"  # no decoder gives half a surrogate pair
codecs.register_error("spark_llm.mark", lambda error: (_MARK, getattr(error, "end", 0)))


def read_text(path: Path) -> str:
    """Reads a file of settings, to which --encoding does not apply."""
    with replace(TextFile.at(path), flag=None).opened() as file:
        return file.read()
