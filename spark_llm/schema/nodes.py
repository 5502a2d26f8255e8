"""The steps into and through a JSON Schema, for all code that walks one."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

Json = dict[str, Any]
TYPE_OF_VALUE = {str: "string", bool: "boolean", int: "integer", float: "number", type(None): "null"}


def children(node: Json, change: Callable[[Any], Any]) -> Json:
    """Returns the node with `change` applied to each schema directly inside it."""
    changed = dict(node)
    for key, value in node.items():
        if key in ("properties", "patternProperties"):
            changed[key] = {name: change(child) for name, child in value.items()}
        elif key in ("anyOf", "oneOf", "allOf", "prefixItems"):
            changed[key] = [change(child) for child in value]
        elif key in ("items", "additionalProperties", "propertyNames", "not", "contains", "if", "then", "else"):
            changed[key] = change(value)
    return changed


def alternatives(node: Json) -> list[Json]:
    return node.get("anyOf") or node.get("oneOf") or []


def takes_null(node: Json) -> bool:
    kind = node.get("type")
    return (
        "null" in (kind if isinstance(kind, list) else [kind])
        or None in node.get("enum", ())
        or any(map(takes_null, alternatives(node)))
    )


def non_null(node: Any) -> Json:
    """Returns the schema of an optional value without its null."""
    if not isinstance(node, dict):
        return {}
    for option in alternatives(node):
        if option.get("type") != "null":
            return non_null(option)
    return node


def schema_at(node: Json, step: str | int) -> Json:
    """Returns the schema of a field, or for a number that of an item."""
    node = non_null(node)
    if isinstance(step, int):
        inner = node.get("items")
    else:
        inner = node.get("properties", {}).get(step, node.get("additionalProperties"))
    return inner if isinstance(inner, dict) else {}


def or_null(node: Json) -> Json:
    return node if takes_null(node) else {"anyOf": [node, {"type": "null"}]}


def rewritten(node: Any, change: Callable[[Json], Json]) -> Any:
    """Applies `change` to every schema in this one, from the inside out. It gets a copy, which it may modify."""
    if not isinstance(node, dict):
        return node
    return change(children(node, lambda child: rewritten(child, change)))


def with_all_required(node: Json) -> Json:
    """Makes every field of one object required, and lets those that were optional be null instead."""
    if not node.get("properties"):
        return node
    required = node.get("required", ())
    properties = {name: child if name in required else or_null(child) for name, child in node["properties"].items()}
    return {**node, "properties": properties, "required": list(properties)}
