"""The part of a JSON Schema that vLLM's grammar (xgrammar) enforces with JSON Schema's own meaning.

A constraint that it misreads rules out valid values without a word, so the rest is left to the validation.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from typing import Any

from spark_llm.schema.nodes import Json, children, rewritten

_KEPT = (
    *("type", "enum", "const", "anyOf", "oneOf", "title", "description"),
    *("properties", "required", "additionalProperties", "minProperties", "maxProperties"),
    *("items", "minItems", "maxItems"),
)
_FORMATS = ("date", "duration", "email", "uuid", "uri", "ipv4", "ipv6")
_REFUSED_BY_OLD_VERSIONS = ("format", "propertyNames", "minProperties", "maxProperties")
_DATE = "[0-9]{4}-(0[1-9]|1[0-2])-(0[1-9]|[12][0-9]|3[01])"
_TIME = r"([01][0-9]|2[0-3]):[0-5][0-9](:[0-5][0-9](\.[0-9]{1,6})?)?(Z|[+-][01][0-9]:[0-5][0-9])?"
# These formats demand an offset, which the model would have to invent for a local time.
TIME_PATTERNS = {"time": f"^{_TIME}$", "date-time": f"^{_DATE}[T ]{_TIME}$"}
# The grammar matches a pattern against the whole string as JSON spells it. So the pattern must be anchored, and
# must not match a quote, a backslash or a line break. Its \w is ASCII alone.
_LITERAL = r"""[^\\\[\]()|.^$"*+?{}\x00-\x1f]|\\[d.\-+*?()\[\]{}|^$/]"""
_RANGE = r"[a-z]-[a-z]|[A-Z]-[A-Z]|\d-\d"
_CLASS = rf"\[-?(?:{_RANGE}|(?!-){_LITERAL}|[.+*?()|$])+-?\]"
_REPEAT = r"(?:[*+?]|\{\d+(?:,\d*)?\})?"
_ATOM = rf"(?:{_CLASS}|{_LITERAL}){_REPEAT}"
_EXACT_PATTERN = re.compile(rf"\^(?:{_ATOM}|\((?:\?:)?(?:{_ATOM}|\|)+\){_REPEAT})+\$")


def decodable(node: Any) -> Any:
    """Returns the part of a schema that the grammar enforces rightly.

    Length bounds are left out, since they forbid quotes; so are a float's, which allow only six decimals.
    """
    if not isinstance(node, dict):
        return node
    kept = {key: value for key, value in node.items() if key in _KEPT}
    if node.get("format") in _FORMATS:
        kept["format"] = node["format"]
    elif node.get("format") in TIME_PATTERNS:
        kept["pattern"] = TIME_PATTERNS[node["format"]]
    elif _EXACT_PATTERN.fullmatch(node.get("pattern", "")):
        kept["pattern"] = node["pattern"]
    if node.get("type") in ("integer", ["integer", "null"], ["null", "integer"]):
        kept.update(_integer_bounds(node))
    if node.get("properties"):
        # A field that the column does not have would be paid for and thrown away.
        kept.setdefault("additionalProperties", False)
    elif isinstance(names := node.get("propertyNames"), dict) and "enum" in names:
        # The grammar lets a key come twice, and a model can go on so until max_tokens.
        kept.update(propertyNames=names, maxProperties=min(len(names["enum"]), node.get("maxProperties", math.inf)))
    return children(kept, decodable)


def for_old_versions(schema: Json) -> Json:
    """Leaves out formats and rules about keys, for which old versions of the grammar refuse a whole schema.

    A pattern takes the place of the date format.
    """

    def change(node: Json) -> Json:
        kept = {key: value for key, value in node.items() if key not in _REFUSED_BY_OLD_VERSIONS}
        return {**kept, "pattern": f"^{_DATE}$"} if node.get("format") == "date" else kept

    return dict(rewritten(schema, change))


def _integer_bounds(node: Json) -> Json:
    """Returns an integer's bounds as inclusive ones. The grammar takes only whole numbers of 64 bits."""
    inclusive: dict[str, tuple[str, Callable[[float], int]]] = {
        "minimum": ("minimum", math.ceil),
        "maximum": ("maximum", math.floor),
        "exclusiveMinimum": ("minimum", lambda bound: math.floor(bound) + 1),
        "exclusiveMaximum": ("maximum", lambda bound: math.ceil(bound) - 1),
    }
    return {
        name: rounded(node[word])
        for word, (name, rounded) in inclusive.items()
        if type(node.get(word)) in (int, float) and abs(node[word]) < 2**62
    }
