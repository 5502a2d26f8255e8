"""Refuses a schema that is too large, or that is a dict of names and types where a JSON Schema is due."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from pyspark.sql import types

from spark_llm import limits
from spark_llm.errors import ConfigError

_DDL_NAMES = {
    **dict.fromkeys(("str", "string", "text"), "string"),
    **dict.fromkeys(("float", "double", "number"), "double"),
    **dict.fromkeys(("int", "integer", "long", "bigint"), "bigint"),
    **dict.fromkeys(("bool", "boolean"), "boolean"),
    **dict.fromkeys(("datetime", "timestamp"), "timestamp"),
    **dict.fromkeys(("list", "array"), "array<string>"),
    **{name: name for name in ("date", "smallint", "tinyint", "timestamp_ntz")},
    "decimal": "decimal(18,2)",
}
# Where a JSON Schema has a schema, or a type's name, as a value.
_MAY_HOLD_A_TYPE = {
    *("type", "items", "properties", "patternProperties", "additionalProperties", "propertyNames", "not", "contains"),
    *("anyOf", "oneOf", "allOf", "prefixItems", "if", "then", "else", "$defs", "definitions", "required", "enum"),
    *("const", "default", "examples", "example", "unevaluatedProperties", "unevaluatedItems", "dependentSchemas"),
}
_JSON_LEVELS_A_TYPE = 4


def too_deep() -> ConfigError:
    return ConfigError(f"The schema is nested more than {limits.SCHEMA_DEPTH} levels deep. Flatten it.")


def too_many_types() -> ConfigError:
    return ConfigError(
        f"The schema has over {limits.SCHEMA_TYPES:,} fields and items, where each $ref counts as all that it stands "
        "for. Ask for fewer in one call."
    )


def check_document_size(document: Any) -> None:
    """Refuses a schema that is too large. It goes level by level, so that it ends soon however the parts are shared."""
    level = [document]
    size = 0
    for _ in range(_JSON_LEVELS_A_TYPE * limits.SCHEMA_DEPTH):
        below: list[Any] = []
        for node in level:
            if isinstance(node, dict):
                inner = [*node, *node.values()]
            elif isinstance(node, list):
                inner = node
            else:
                inner = []
            size += len(node) if isinstance(node, str) else len(inner)
            if size > limits.SCHEMA_CHARACTERS:
                raise ConfigError(f"The schema has over {limits.SCHEMA_CHARACTERS:,} characters. Shorten it.")
            below += inner
        if not below:
            return
        level = below
    raise too_deep()


def check_type_size(kind: types.DataType) -> None:
    """Raises ConfigError for a Spark type that is nested too deeply, or has too many fields and items."""
    waiting = [(kind, 0)]
    count = 0
    while waiting:
        kind, depth = waiting.pop()
        if depth > limits.SCHEMA_DEPTH:
            raise too_deep()
        count += 1
        if count > limits.SCHEMA_TYPES + 1:
            raise too_many_types()
        if isinstance(kind, types.StructType):
            waiting += [(field.dataType, depth + 1) for field in kind.fields]
        elif isinstance(kind, types.ArrayType):
            waiting.append((kind.elementType, depth + 1))
        elif isinstance(kind, types.MapType):
            waiting.append((kind.valueType, depth + 1))


def refuse_names_and_types(document: Mapping[Any, Any]) -> None:
    """Raises ConfigError for a dict of names and types.

    A JSON Schema ignores a key that it does not know, so {"type": "string", "total": "double"} is a string.
    """
    kinds = {name: _as_ddl(value) for name, value in document.items()}
    named = [name for name, kind in kinds.items() if kind and name not in _MAY_HOLD_A_TYPE]
    if document.get("format") == "date" and document.get("type") == "string":
        named.remove("format")
    is_built = isinstance(document.get("properties"), dict) or isinstance(document.get("items"), dict)
    if not named or is_built:
        return
    if all(name in ("title", "description") for name in named) and not all(kinds.values()):
        return
    ddl = ", ".join(f"{_quoted(name)} {kind or 'string'}" for name, kind in kinds.items())
    raise ConfigError(
        f'schema is a dict of names and types, which is not a JSON Schema. Write it as DDL: schema="{ddl[:1000]}".'
    )


def _quoted(name: Any) -> str:
    return str(name) if str(name).isidentifier() else f"`{str(name).replace('`', '``')}`"


def _as_ddl(value: Any) -> str | None:
    """Returns the type that a person may have meant by this value, or None if it does not look like one."""
    if isinstance(value, types.DataType):
        return value.simpleString()
    if isinstance(value, list | tuple):
        item = _as_ddl(value[0]) if len(value) == 1 else None
        return item and f"array<{item}>"
    if isinstance(value, Mapping):
        fields = {name: _as_ddl(item) for name, item in value.items()}
        if fields.get("type") and (len(fields) == 1 or not all(fields.values())):
            return fields["type"]
        listed = ", ".join(f"{_quoted(name)}: {kind}" for name, kind in fields.items())
        return f"struct<{listed}>" if fields and all(fields.values()) else None
    if not isinstance(value, str):
        return _DDL_NAMES.get(getattr(value, "__name__", "").lower())
    if value.lower().startswith(("array<", "map<", "struct<", "decimal(", "varchar(")):
        return value
    is_upper_case = value == value.upper()
    return _DDL_NAMES.get(value.lower() if is_upper_case else value)
