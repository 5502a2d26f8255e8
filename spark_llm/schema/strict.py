"""A schema as OpenAI's API enforces it: an object at the root, and every field required. Replies are mapped back."""

from __future__ import annotations

import json
from decimal import Decimal
from typing import Any

from spark_llm.schema.json_text import as_text
from spark_llm.schema.nodes import TYPE_OF_VALUE, Json, alternatives, rewritten, takes_null, with_all_required

_ROOT = "value"
_FORMATS = ("date", "duration", "email", "uuid", "ipv4", "ipv6")
_MOST_LEVELS = 10


class StrictSchema:
    def __init__(self, schema: Json) -> None:
        self._schema = schema
        self._is_wrapped = schema.get("type") != "object"

    def request_fields(self, *, with_patterns: bool) -> Json:
        """Returns the `response_format` that asks for this schema.

        A map cannot be strict. The model then only sees the schema, and the reply is validated as always.
        """
        root = self._schema
        if self._is_wrapped:
            root = {"type": "object", "properties": {_ROOT: root}, "required": [_ROOT], "additionalProperties": False}
        is_strict = _can_be_strict(root, _MOST_LEVELS)
        schema = rewritten(rewritten(root, _strict) if is_strict else root, _with_list_of_types)
        named = {
            "name": "answer",
            "schema": schema if with_patterns else rewritten(schema, _without_pattern),
            "strict": is_strict,
        }
        return {"response_format": {"type": "json_schema", "json_schema": named}}

    def as_asked(self, example: str) -> str:
        """Wraps an example answer in an object, if the schema in the request is wrapped in one."""
        return f'{{"{_ROOT}": {example}}}' if self._is_wrapped else example

    def as_declared(self, reply: str) -> str:
        """Maps a reply back to the schema that the user declared.

        A reply that is not JSON, or that needs no change, stays as it is.
        """
        try:
            given = json.loads(reply, parse_float=Decimal)
        except (ValueError, RecursionError):
            return reply
        value = given
        if self._is_wrapped and isinstance(value, dict) and list(value) == [_ROOT]:
            value = value[_ROOT]
        value = without_added_nulls(value, self._schema)
        if value == given:
            return reply
        return json.dumps(value, ensure_ascii=False) if isinstance(value, str) else as_text(value)


def _can_be_strict(node: Any, levels: int) -> bool:
    if not isinstance(node, dict) or node.get("additionalProperties") or "propertyNames" in node or levels < 0:
        return False
    inside = list(node.get("properties", {}).values())
    if "items" in node:
        inside.append(node["items"])
    if not all(_can_be_strict(one, levels - 1) for one in inside):
        return False
    return all(_can_be_strict(one, levels) for one in alternatives(node))


def _strict(node: Json) -> Json:
    strict = {key: value for key, value in node.items() if key not in ("minProperties", "maxProperties")}
    if "oneOf" in strict:
        strict["anyOf"] = strict.pop("oneOf")
    if strict.get("format") not in _FORMATS:
        strict.pop("format", None)
    if "const" in strict:
        strict["enum"] = [strict.pop("const")]
    if "enum" in strict and "type" not in strict:
        kinds = list(dict.fromkeys(TYPE_OF_VALUE[type(value)] for value in strict["enum"]))
        strict["type"] = kinds if len(kinds) > 1 else kinds[0]
    return {**with_all_required(strict), "additionalProperties": False} if strict.get("properties") else strict


def _with_list_of_types(node: Json) -> Json:
    """Writes options as `"type": [t, "null"]`, since Databricks refuses anyOf. The reply is validated as declared."""
    if not (options := alternatives(node)):
        return node
    merged: Json = {}
    for option in options:
        merged.update(option)
    merged.update((key, value) for key, value in node.items() if key not in ("anyOf", "oneOf"))
    kinds = list(dict.fromkeys(kind for option in options for kind in _types(option)))
    merged["type"] = kinds if len(kinds) > 1 else kinds[0]
    merged.pop("const", None)
    merged.pop("enum", None)
    values_by_option = [_values(option) for option in options]
    if all(values_by_option):
        merged["enum"] = list(dict.fromkeys(value for values in values_by_option for value in values))
    return merged


def _values(node: Json) -> list[Any]:
    """Returns the only values that the node allows, or none if it allows others."""
    if node.get("type") == "null":
        return [None]
    return [node["const"]] if "const" in node else list(node.get("enum", ()))


def _types(node: Json) -> list[str]:
    kind = node.get("type") or [TYPE_OF_VALUE[type(value)] for value in _values(node)] or "object"
    return kind if isinstance(kind, list) else [kind]


def _without_pattern(node: Json) -> Json:
    """Moves a pattern into the description, where the model may still see it."""
    if pattern := node.pop("pattern", None):
        node["description"] = f"{node.get('description', '')} It must match {pattern}".strip()
    return node


def without_added_nulls(value: Any, node: Any) -> Any:
    """Leaves out again each null field that was optional and could not be null, so that it gets its default."""
    if not isinstance(node, dict):
        return value
    for option in alternatives(node):
        value = without_added_nulls(value, option)
    if isinstance(value, list):
        return [without_added_nulls(item, node.get("items")) for item in value]
    if not isinstance(value, dict) or not (fields := node.get("properties")):
        return value
    optional = {name for name in fields if name not in node.get("required", ()) and not takes_null(fields[name])}
    kept = {name: item for name, item in value.items() if item is not None or name not in optional}
    return {name: without_added_nulls(item, fields.get(name)) for name, item in kept.items()}
