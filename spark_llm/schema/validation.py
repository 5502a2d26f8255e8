"""Validates a value against a JSON Schema, and says what is wrong without quoting the value."""

from __future__ import annotations

import itertools
import json
import math
from collections.abc import Iterator, Mapping
from fractions import Fraction
from functools import cached_property
from typing import Any
from urllib.parse import unquote

import regex

_PATTERN_SECONDS = 1


class SchemaValidator:
    def __init__(self, schema: Mapping[str, Any]) -> None:
        self._schema = schema

    def problem_of(self, value: Any) -> str | None:
        """Returns the first rule that the value breaks, as in `at $.total (type: "number")`, or None."""
        problem = next(self._validator.iter_errors(value), None)
        if problem is None:
            return None
        # jsonschema's own message would quote the value, and its path the keys of a map.
        steps = itertools.pairwise(problem.absolute_schema_path)
        path = ".".join(["$", *(str(name) for keyword, name in steps if keyword == "properties")])
        return f"at {path} ({problem.validator}: {json.dumps(problem.validator_value)[:200]})"

    @cached_property
    def _validator(self) -> Any:
        from jsonschema import Draft202012Validator, ValidationError
        from jsonschema.validators import extend, validator_for

        def multiple_of(validator: Any, step: float, value: Any, schema: Any) -> Iterator[ValidationError]:
            """Checks with fractions, since in floats 19.99 is no multiple of 0.01."""
            if validator.is_type(value, "number") and (
                value in (math.inf, -math.inf) or Fraction(str(value)) % Fraction(str(step))
            ):
                yield ValidationError("not a multiple")

        # Python's own re, which jsonschema uses, lacks classes such as \p{L}.
        def pattern(validator: Any, wanted: str, value: Any, schema: Any) -> Iterator[ValidationError]:
            try:
                if isinstance(value, str) and not regex.search(wanted, value, timeout=_PATTERN_SECONDS):
                    yield ValidationError("no match")
            except TimeoutError:
                yield ValidationError("no match in time")

        standard = validator_for(self._schema, Draft202012Validator)
        keywords = {"multipleOf": multiple_of, "pattern": pattern}
        return extend(standard, keywords)(self._schema)  # type: ignore[no-untyped-call]


def is_self_contained(schema: Any) -> bool:
    """Returns whether it is a valid JSON Schema whose references all point into it, so that nothing is fetched."""
    from jsonschema import Draft202012Validator
    from jsonschema.validators import validator_for

    nodes = [schema]
    for node in nodes:
        if isinstance(node, dict):
            references = [node[word] for word in ("$ref", "$dynamicRef") if isinstance(node.get(word), str)]
            if isinstance(node.get("$id"), str) or not all(_points_into(schema, one) for one in references):
                return False
            nodes += node.values()
        elif isinstance(node, list):
            nodes += node
    standard = validator_for(schema, Draft202012Validator) if isinstance(schema, dict) else Draft202012Validator
    return bool(standard(standard.META_SCHEMA).is_valid(schema))


def _points_into(schema: Any, reference: str) -> bool:
    start, *steps = unquote(reference).split("/")
    try:
        for escaped in steps:
            step = escaped.replace("~1", "/").replace("~0", "~")
            schema = schema[int(step) if isinstance(schema, list) else step]
    except (LookupError, TypeError, ValueError):
        return False
    return start == "#"


def refuse_constant(name: str) -> None:
    """Raises ValueError for NaN and Infinity, which `json.loads` would take."""
    raise ValueError(f"{name} is not a JSON number")
