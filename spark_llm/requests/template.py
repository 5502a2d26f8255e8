"""Prompt templates. A field names a column and nothing else, and a value is only ever text."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import regex  # its \w, unlike that of re, covers the vowel signs of scripts such as Hindi and Thai

from spark_llm import limits
from spark_llm.errors import ConfigError, RowError

_NAME = r"(?:`(?:[^`]|``)+`|\w(?:[\w -]*\w)?)"
_TOKEN = regex.compile(rf"\{{\{{|\}}\}}|\{{ *({_NAME}(?:\.{_NAME})*) *\}}|[{{}}]")


@dataclass(frozen=True)
class Template:
    parts: tuple[str | int, ...]
    """Literal text, and indexes into `fields`."""
    fields: tuple[str, ...]

    @classmethod
    def parse(cls, text: object) -> Template:
        if not isinstance(text, str):
            raise ConfigError(f"The template must be a string such as '{{review}}', not {type(text).__name__}.")
        parts: list[str | int] = []
        fields: list[str] = []
        end = 0
        for token in _TOKEN.finditer(text):
            parts.append(text[end : token.start()])
            end = token.end()
            if name := token[1]:
                if name not in fields:
                    fields.append(name)
                if len(fields) > limits.TEMPLATE_FIELDS:
                    raise ConfigError(
                        f"The template names over {limits.TEMPLATE_FIELDS} columns. Put them in one with "
                        "struct() or concat_ws(), and name that."
                    )
                parts.append(fields.index(name))
            elif len(token[0]) == 2:
                parts.append(token[0][0])
            else:
                raise ConfigError(
                    f"The brace at character {token.start() + 1} of the template "
                    f"({text[token.start() : token.start() + 30]!r}) is not part of a column name. "
                    'Double literal braces: {{"label": "..."}}. Put an unusual column name in backticks: '
                    "{`price.usd`}. Formats, indexes and expressions belong in a column of their own."
                )
        return cls((*parts, text[end:]), tuple(fields))

    @property
    def is_bare_field(self) -> bool:
        return [part for part in self.parts if not isinstance(part, str) or part.strip()] == [0]

    @property
    def ends_in_question(self) -> bool:
        return str(self.parts[-1]).rstrip().endswith(("?", "\uff1f", "\u061f"))

    def between(self, before: str, after: str) -> Template:
        """Returns the template with these texts on either side. They are taken as they are."""
        return Template((before + str(self.parts[0]), *self.parts[1:], after), self.fields)

    def __str__(self) -> str:
        """Returns the template as a user would write it."""
        return "".join(
            part.replace("{", "{{").replace("}", "}}") if isinstance(part, str) else f"{{{self.fields[part]}}}"
            for part in self.parts
        )

    def pieces(self, values: Sequence[str]) -> list[str]:
        return [part if isinstance(part, str) else values[part] for part in self.parts]

    def render(self, values: Sequence[str]) -> str:
        return "".join(self.pieces(values))

    def size(self, values: Sequence[str]) -> int:
        """Counts the characters that `render` would give. A field may be used thousands of times."""
        return sum(map(len, self.pieces(values)))


def names_in_braces(text: str) -> list[str]:
    """Returns the columns that the text would read if it were a template."""
    paths = (token[1] for token in _TOKEN.finditer(text) if token[1])
    return list(dict.fromkeys(path[1:-1] if regex.fullmatch("`[^`]+`", path) else path.split(".")[0] for path in paths))


def filled(values: Sequence[Any], names: Sequence[str], null_as: str | None) -> list[Any] | None:
    """Returns the values with `null_as` for each null. None if all are null, so that the row is skipped."""
    if None not in values:
        return list(values)
    if null_as is not None:
        return [null_as if value is None else value for value in values]
    nulls = [name for name, value in zip(names, values, strict=True) if value is None]
    if len(nulls) == len(values):
        return None
    raise RowError(
        "bad_input", f"The field {nulls[0]} is null, and others are not. To send such rows, pass null_as=''."
    )
