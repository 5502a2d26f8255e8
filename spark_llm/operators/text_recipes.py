"""The recipe of a verb that has a language model answer a template."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from spark_llm.driver.backends import Defaults
from spark_llm.errors import ConfigError
from spark_llm.rows.options import OPTIONS, Options, is_column
from spark_llm.rows.template import Template
from spark_llm.rows.text.generation import TextRecipe
from spark_llm.rows.text.prompts import example_text
from spark_llm.table import inputs
from spark_llm.table.schemas.conversion import output_schema


def parse_template(text: str | None, options: Options) -> Template:
    if text is None:
        raise ConfigError("A template is needed. For a column that holds whole prompts, use '{prompt}'.")
    template = Template.parse(text)
    if not template.fields and "images" not in options:
        raise ConfigError(
            "The template names no column, so every row would get the same prompt. Name one in braces, as in "
            "'Summarise: {review}'; for a column that holds whole prompts, use '{prompt}'."
        )
    return template


def check_together(options: Options) -> None:
    if "schema" in options and "choices" in options:
        raise ConfigError("Pass schema or choices, not both. A schema can hold an enum.")
    if "images" in options and options.get("chat") is False:
        raise ConfigError("Images need the chat route. Leave out chat=False.")


def text_recipe(template: Template | None, given: Mapping[str, Any], defaults: Defaults) -> TextRecipe:
    """`given` has been through `checked`."""
    options: Any = {**defaults.options, **given}
    schema, images = options.pop("schema", None), options.pop("images", [])
    per_row = {name: options.pop(name) for name, one in OPTIONS.items() if one.per_row and is_column(options.get(name))}
    if examples := options.get("examples"):
        options["examples"] = [(prompt, example_text(answer)) for prompt, answer in examples]
    typed = None if schema is None else output_schema(schema, defaults.spark)
    columns = (*per_row.values(), *map(inputs.as_column, images if isinstance(images, list | tuple) else [images]))
    return TextRecipe(options, template, tuple(per_row), columns, typed, defaults.thinking, defaults.server)
