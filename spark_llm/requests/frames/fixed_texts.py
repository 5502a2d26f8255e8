"""Texts that are sent as they are, such as `system`. A column's name in braces there is a mistake."""

from __future__ import annotations

from collections.abc import Iterable

from spark_llm.errors import ConfigError
from spark_llm.requests.template import names_in_braces


def refuse_fields_in(argument: str, text: object, columns: Iterable[str]) -> None:
    known = {name.replace("`", "").lower() for name in columns}
    for name in names_in_braces(text) if isinstance(text, str) else ():
        if name.lower() in known:
            raise not_a_template(argument, name)


def not_a_template(argument: str, name: str) -> ConfigError:
    other_way = (
        f" Or pass a Column: system=F.format_string('... %s ...', {name!r}). To send the braces, pass F.lit(text)."
        if argument == "system"
        else " To send the braces, rename that column."
    )
    return ConfigError(
        f"{argument} is not a template, so {{{name}}} would be sent as it is, and not as the column's value. Move "
        f"{{{name}}} into the template.{other_way}"
    )
