"""Pydantic's lax reading of JSON, for a reply that a server did not constrain. Executors need no Pydantic."""

from __future__ import annotations

import datetime
import re
from contextlib import suppress
from decimal import Decimal
from typing import Any

from spark_llm.schema.nodes import alternatives

_TRUTH = {
    **dict.fromkeys(("0", "off", "f", "false", "n", "no"), False),
    **dict.fromkeys(("1", "on", "t", "true", "y", "yes"), True),
}
_MIDNIGHT = re.compile(r"(\d{4}-\d\d-\d\d)[Tt _]00:00(:00(\.0+)?)?([Zz]|[-+]\d\d:?\d\d)?")
_FENCE = "```"
_LANGUAGE = re.compile(r"json\w*|[a-z]+(?=[ \t]*\r?\n.*\S)", re.I | re.S)
_EPOCH = datetime.datetime(1970, 1, 1, tzinfo=datetime.timezone.utc)
# Above this, Pydantic takes a Unix time for milliseconds.
_LARGEST_SECONDS = 2 * 10**10


def coerced(value: Any, node: Any) -> Any:
    """Returns the value as the type that the schema names, where Pydantic would convert it; else as it is."""
    if value is None or not isinstance(node, dict):
        return value
    if options := [one for one in alternatives(node) if one.get("type") != "null"]:
        return coerced(value, options[-1] if options[0].get("type") == "integer" else options[0])
    if isinstance(value, dict):
        item = node.get("additionalProperties")
        return {key: coerced(part, node.get("properties", {}).get(key, item)) for key, part in value.items()}
    if isinstance(value, list):
        items = [coerced(item, node.get("items")) for item in value]
        if node.get("uniqueItems"):
            return [item for at, item in enumerate(items) if item not in items[:at]]
        return items
    if node.get("type") == "boolean":
        if isinstance(value, str):
            return _TRUTH.get(value.lower(), value)
        return {0: False, 1: True}.get(value, value)
    with suppress(ArithmeticError, ValueError):
        if node.get("type") in ("integer", "number"):
            number = Decimal(value)
            if number.is_finite():
                is_integer = node["type"] == "integer" and number.adjusted() < 40 and number == int(number)
                return int(number) if is_integer else number
        if node.get("format") in ("date", "date-time"):
            return _moment(value, node["format"])
    return value


def _moment(value: Any, kind: str) -> Any:
    """Writes a Unix time in ISO format. Where a date is due, it cuts off a time of midnight."""
    if not isinstance(value, bool) and re.fullmatch(r"-?\d+(\.\d+)?", str(value)):
        seconds = Decimal(value) / (1000 if abs(Decimal(value)) > _LARGEST_SECONDS else 1)
        value = (_EPOCH + datetime.timedelta(microseconds=round(seconds * 10**6))).isoformat()
    midnight = kind == "date" and isinstance(value, str) and _MIDNIGHT.fullmatch(value)
    return midnight[1] if midnight else value


def without_fence(reply: str) -> str:
    """Returns what stands in the reply's only code fence. A reply that is bare JSON, or has none, stays as it is."""
    before, _, rest = reply.partition(_FENCE)
    inside, closing, _ = rest.rpartition(_FENCE)
    # In JSON a fence can stand only inside a string, which holds no line break.
    if not closing or before.lstrip().startswith(("{", "[", '"')) or re.search(rf"\n[ \t]*{_FENCE}", inside):
        return reply
    language = _LANGUAGE.match(inside)
    return inside[language.end() if language else 0 :].strip()
