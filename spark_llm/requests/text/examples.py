"""Examples as the model gets them: worded as a real row is, and answered as the grammar would allow."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from spark_llm.errors import ConfigError, RowError
from spark_llm.requests.template import Template
from spark_llm.schema import lenient_json
from spark_llm.schema.json_text import as_text
from spark_llm.schema.structured import OutputSchema


@dataclass(frozen=True)
class Wording:
    """What a verb puts round the user's template."""

    before: str = ""
    after: str = ""
    in_keys: Wording | None = None
    """The verb's first wording, which stands for this one in checkpoints' keys."""

    def around(self, template: Template) -> Template:
        # `between` adds parts even for empty texts, and the parts are in checkpoints' keys.
        return template.between(self.before, self.after) if self.before or self.after else template

    def round(self, given: str | Mapping[str, Any], template: Template | None = None) -> str:
        """Returns an example's input as a whole prompt."""
        return self.before + _prompt_of(given, template) + self.after


def in_key(answer: Any) -> str:
    """Returns an example's answer in a checkpoint's keys. A change here has every call with examples paid for again."""
    if hasattr(answer, "model_dump_json"):
        return str(answer.model_dump_json(by_alias=True))
    return answer if isinstance(answer, str) else json.dumps(answer, ensure_ascii=False, default=str)


def _prompt_of(given: str | Mapping[str, Any], template: Template | None) -> str:
    """Returns an example's input as a prompt.

    A dict fills the template's fields. A string fills its only field, or else is the whole prompt.
    """
    if isinstance(given, str):
        return template.render([given]) if template and len(template.fields) == 1 else given
    if template is None:
        raise ConfigError("Without a template, an example's input must be a whole prompt, and not a dict.")
    values = {str(name).casefold(): value for name, value in given.items()}
    names = [field.replace("`", "") for field in template.fields]
    if missing := [name for name in names if values.get(name.casefold()) is None]:
        raise ConfigError(f"An example has no value for the template's field {missing[0]!r}.")
    return template.render([as_text(values[name.casefold()]) for name in names])


def text_of(answer: Any) -> str:
    return answer if isinstance(answer, str) else json.dumps(answer, ensure_ascii=False, default=_as_json)


def _as_json(value: Any) -> Any:
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json", by_alias=True)
    if hasattr(value, "schema_json"):  # Pydantic 1
        return json.loads(value.json(by_alias=True))
    return value.tolist() if hasattr(value, "tolist") else str(value)  # the first is NumPy's


def label_of(answer: Any, labels: Sequence[str], number: int) -> str:
    if (label := text_of(answer)) not in labels:
        raise ConfigError(
            f"The answer of example {number} is {label[:80]!r}, which is not one of the labels: "
            f"{', '.join(labels[:20])}."
        )
    return label


def json_of(answer: Any, schema: OutputSchema, number: int) -> str:
    """Returns an example's answer as JSON, with the schema's order of fields and the usual spaces."""
    try:
        value = _in_order(lenient_json.coerced(_plain(answer, schema), schema.constraint), schema.constraint)
        text = json.dumps(value, ensure_ascii=False) if isinstance(value, str) else as_text(value)
        schema.parse(text)
    except (RowError, ValueError) as error:
        raise ConfigError(f"The answer of example {number} does not fit the schema. {error}") from None
    return text


def _plain(answer: Any, schema: OutputSchema) -> Any:
    if hasattr(answer, "asDict"):  # a Row
        answer = answer.asDict(recursive=True)
    if isinstance(answer, str) and schema.shape.kind in ("string", "date", "timestamp", "timestamp_ntz"):
        with suppress(ValueError):
            return json.loads(answer) if answer.startswith('"') else answer
        return answer
    return json.loads(text_of(answer), parse_float=Decimal)


def _in_order(value: Any, node: Any) -> Any:
    """Puts a value's fields in the schema's order.

    A field that is left out, and that the grammar demands, becomes null.
    """
    if not isinstance(node, dict):
        return value
    if value is None:
        if isinstance(node.get("type"), str) and node["type"] != "null":
            raise ValueError("It has a null, or lacks a field, where the model must give a value.")
        return None
    for option in node.get("anyOf") or node.get("oneOf") or ():
        if option.get("type") != "null":
            return _in_order(value, option)
    if isinstance(value, list):
        return [_in_order(item, node.get("items")) for item in value]
    if not isinstance(value, dict):
        return value
    if not (fields := node.get("properties")):
        return {key: _in_order(item, node.get("additionalProperties")) for key, item in value.items()}
    if unknown := [name for name in value if name not in fields]:
        raise ValueError(f"It has the field {unknown[0]!r}, which the schema lacks.")
    names = [name for name in fields if name in value or name in node.get("required", ())]
    return {name: _in_order(value.get(name), fields[name]) for name in names}
