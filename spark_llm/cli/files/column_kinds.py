"""The type of each column of a JSON file. Where values have no one type, that part of them is text."""

from __future__ import annotations

from decimal import Decimal
from typing import Any

import pyarrow as pa

from spark_llm.schema.json_text import as_text

Kind = Any
"""None while only nulls have been seen, a key of `_TYPES`, a list of its items' kind, or a dict of its fields'."""

_TYPES = {"text": pa.string(), "boolean": pa.bool_(), "integer": pa.int64(), "long": pa.int64(), "double": pa.float64()}
# A double would round an integer that is "long".
_WIDER = {frozenset(("integer", "long")): "long", frozenset(("integer", "double")): "double"}


def kind_of(value: Any) -> Kind:
    if value is None:
        return None
    if isinstance(value, str):
        return "text"
    if isinstance(value, bool):
        return "boolean"
    if isinstance(value, int):
        if abs(value) <= 2**53:
            return "integer"
        return "long" if -(2**63) <= value < 2**63 else "text"
    if isinstance(value, Decimal):
        return "double" if Decimal(repr(float(value))) == value else "text"
    if isinstance(value, dict):
        return {key: kind_of(item) for key, item in value.items()}
    items = None
    for item in value:
        items = merged(items, kind_of(item))
    return [items]


def merged(known: Kind, new: Kind) -> Kind:
    """Returns the kind that holds the values of both. It may change `known` in place."""
    if known is None:
        return new
    if new is None or known == new:
        return known
    if isinstance(known, dict) and isinstance(new, dict):
        known.update({key: merged(known.get(key), kind) for key, kind in new.items()})
        return known
    if isinstance(known, list) and isinstance(new, list):
        return [merged(known[0], new[0])]
    return _WIDER.get(frozenset((str(known), str(new))), "text")


def field_count(kind: Kind) -> int:
    if isinstance(kind, dict):
        return len(kind) + sum(map(field_count, kind.values()))
    return field_count(kind[0]) if isinstance(kind, list) else 0


def arrow_type(kind: Kind) -> pa.DataType:
    if isinstance(kind, list):
        return pa.list_(arrow_type(kind[0]))
    if isinstance(kind, dict) and kind:
        return pa.struct([(key, arrow_type(part)) for key, part in kind.items()])
    return _TYPES[kind or "text"]


def conformed(value: Any, kind: Kind) -> Any:
    """Returns the value as Arrow takes it for this kind."""
    if value is None:
        return None
    if isinstance(kind, list):
        return [conformed(item, kind[0]) for item in value]
    if isinstance(kind, dict) and kind:
        return {key: conformed(item, kind[key]) for key, item in value.items()}
    if kind == "text" or kind == {}:
        return as_text(value).encode(errors="replace")
    return float(value) if kind == "double" else value
