"""A reading: what the model has said about some text. It is stored unchecked, so that any later check can use it."""

from __future__ import annotations

import bisect
import itertools
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from spark_llm.operators.extract.fields import ROOT, FieldSchema, Reply, kind_of
from spark_llm.operators.extract.support.excerpt import Excerpt, Kind, Place
from spark_llm.operators.extract.support.tracing import Path, Trace, Tree, assign_places
from spark_llm.schema.nodes import Json, non_null, schema_at
from spark_llm.schema.structured import Shape

_END_OF_REASONING = re.compile(r".*(?:</(?:seed:)?think>|\[/THINK\]|<\|message\|>)|\s*```\w*", re.S)
_JSON_TOKEN = re.compile(r'("(?:[^"\\]|\\.)*")(\s*:)?|-?\d[\d.eE+-]*|true|false', re.S)


class Reading(msgspec.Struct, omit_defaults=True):
    reply: str
    places: list[Place]
    """Those of the row that the request has shown."""
    probabilities: list[float] | None = None
    """Of the reply's scalars, in order. None where the server gave none."""


class ReadingsOfAWhole(msgspec.Struct, omit_defaults=True):
    """The `extras` of a document that was sent whole."""

    readings: list[Reading] | None = None
    """Those of its parts, if the server refused it. Else the record's `text` is its one reply."""
    value_probabilities: list[float] | None = None


def _scalars(json: str, start: int = 0) -> list[re.Match[str]]:
    """Returns the stated values in a text of JSON, without the keys."""
    return [found for found in _JSON_TOKEN.finditer(json, start) if not found[2] and found[0] != '""']


def value_probabilities(tokens: Sequence[Mapping[str, Any]], reply: str) -> list[float]:
    """Returns the probability of each stated value of a reply: the product of those of its tokens.

    It returns none if the tokens do not spell such a reply.
    """
    text = "".join(token["token"] for token in tokens)
    ends = list(itertools.accumulate(len(token["token"]) for token in tokens))
    sums = list(itertools.accumulate((min(0.0, token["logprob"] or 0.0) for token in tokens), initial=0.0))
    reasoning = None if text.endswith(reply) else _END_OF_REASONING.match(text)
    probabilities = []
    for scalar in _scalars(text, reasoning.end() if reasoning else max(0, text.rfind(reply))):
        first, last = bisect.bisect_right(ends, scalar.start()), bisect.bisect_left(ends, scalar.end())
        probabilities.append(float(f"{math.exp(sums[last + 1] - sums[first]):.4g}"))
    return probabilities if len(probabilities) == len(_scalars(reply)) else []


def traced(
    reply: Reply,
    excerpt: Excerpt,
    schema: FieldSchema,
    min_probability: float | None = None,
    *,
    is_checked: bool = True,
) -> Tree:
    """Returns a reply's value with each scalar judged and placed. A blank one counts as null."""

    def tree_of(value: Any, node: Json, shape: Shape, path: Path, name: str) -> Tree:
        if isinstance(value, dict) and shape.kind == "struct":
            prefix, known = name and f"{name}.", [key for key in value if key in shape.fields]
            return {
                key: tree_of(value[key], schema_at(node, key), shape.fields[key], (*path, key), prefix + key)
                for key in known
            }
        if isinstance(value, dict) and shape.item:
            return {
                key: tree_of(one, schema_at(node, key), shape.item, (*path, key), name) for key, one in value.items()
            }
        if isinstance(value, list) and shape.item:
            inner = schema_at(node, 0)
            return [tree_of(one, inner, shape.item, (*path, at), name) for at, one in enumerate(value)]
        if value is None or (isinstance(value, str) and not value.strip()):
            return None
        kind, quote, probability = kind_of(node, shape), reply.quotes.get(path), reply.probabilities.get(path)
        needs_support = is_checked and not schema.is_composed(name or ROOT) and "const" not in non_null(node)
        if needs_support and kind is Kind.TEXT and isinstance(value, str) and "maxLength" not in non_null(node):
            value = excerpt.in_own_words(value)
        supports = excerpt.supports_of(value, kind, quote)
        is_likely = min_probability is None or (probability or 0.0) >= min_probability
        is_kept = schema.is_composed(name or ROOT) or (is_likely and (bool(supports) or not needs_support))
        return Trace(value, value if kind is Kind.TEXT else quote, probability, needs_support, is_kept, supports)

    tree = tree_of(reply.value, schema.declared, schema.shape, (), "")
    assign_places(tree, excerpt)
    return tree
