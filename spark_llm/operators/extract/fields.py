"""A schema as `extract` uses it: with every field asked for, and with room for quotes."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from decimal import Decimal
from typing import Any

from spark_llm.errors import ConfigError, RowError, did_you_mean
from spark_llm.operators.extract.support.excerpt import Kind
from spark_llm.operators.extract.support.tracing import Path
from spark_llm.schema.grammar import TIME_PATTERNS
from spark_llm.schema.json_text import as_text
from spark_llm.schema.nodes import (
    Json,
    children,
    non_null,
    or_null,
    rewritten,
    schema_at,
    takes_null,
    with_all_required,
)
from spark_llm.schema.strict import without_added_nulls
from spark_llm.schema.structured import TIMESTAMPS, OutputSchema, Shape, storable

ROOT = "answer"
"""The name of the value of a schema that has no fields."""


@dataclass(frozen=True)
class Reply:
    value: Any
    """As plain JSON, in the form of the user's schema."""
    quotes: Mapping[Path, str]
    probabilities: Mapping[Path, float]


@dataclass(frozen=True, kw_only=True)
class FieldSchema(OutputSchema):
    """Its `constraint` is what the model is asked for. A reply is cut back to the user's schema before it is parsed."""

    declared: Json
    """The constraint of the user's own schema."""
    composed: tuple[str, ...] = ()
    has_quotes: bool
    is_wrapped: bool = False
    """Whether the value is asked for as the field ROOT of an object, so that its quote can stand beside it."""

    @classmethod
    def of(cls, schema: OutputSchema, composed: Sequence[str] = ()) -> FieldSchema:
        plain = cls.with_quotes_of_scalars(schema)
        is_wrapped = schema.shape.kind != "struct" and _quote_schema(schema.constraint) is not None
        root = schema.constraint
        if is_wrapped:
            root = {"type": "object", "properties": {ROOT: root}, "required": [ROOT], "additionalProperties": False}
        asked = rewritten(root, lambda node: with_all_required(_with_quote_fields(node, of_lists=True)))
        has_quotes = asked != rewritten(root, with_all_required)
        _check_composed(composed, schema.shape)
        return replace(plain, constraint=asked, composed=tuple(composed), has_quotes=has_quotes, is_wrapped=is_wrapped)

    @classmethod
    def with_quotes_of_scalars(cls, schema: OutputSchema) -> FieldSchema:
        """Returns the form on which checkpoints' keys and the sizes of chunks rest. It must never change.

        Every field is required, since a model skips optional ones without a look at them.
        """
        own = {one.name: getattr(schema, one.name) for one in fields(schema)}
        own["constraint"] = rewritten(
            schema.constraint, lambda node: with_all_required(_with_quote_fields(node, of_lists=False))
        )
        has_quotes = own["constraint"] != rewritten(schema.constraint, with_all_required)
        return cls(**own, declared=schema.constraint, has_quotes=has_quotes)

    def for_chunks(self) -> FieldSchema:
        """Returns the schema for one chunk.

        What a document must state, a chunk need not. Only the merged answer is validated.
        """
        return replace(
            self, constraint=_all_optional(self.constraint), validation=_all_optional(self.declared), pickled_model=None
        )

    def parse(self, text: str) -> Any:
        return self.typed(self.read(text).value)

    def typed(self, value: Any) -> Any:
        """Validates a value in the form of the user's schema, and converts it. Raises RowError."""
        return super().parse(as_json(without_added_nulls(value, self.declared)))

    def as_a_whole(self, merged: Any) -> Any:
        """Returns a value that was merged from chunks, in the form that a whole document would have been given."""
        return _completed(merged, self.declared)

    def read(self, text: str, probabilities: Sequence[float] = ()) -> Reply:
        """Parts a reply into its value and its quotes. `probabilities` are those of its `leaves`, in order."""
        quotes: dict[Path, str] = {}
        try:
            whole = json.loads(text, parse_float=Decimal)
            by_path = dict(zip((path for path, _ in leaves(whole)), probabilities, strict=False))
            if not (self.is_wrapped and isinstance(whole, dict) and ROOT in whole):
                return Reply(_without_quotes(whole, self.declared, (), quotes), quotes, by_path)
            value = _without_quotes(whole, {"properties": {ROOT: self.declared}}, (), quotes)[ROOT]
        except (ValueError, RecursionError) as error:
            raise RowError("invalid_output", f"The answer is not JSON: {error}.") from None
        inside = {path[1:]: one for path, one in by_path.items() if path[0] == ROOT}
        return Reply(value, {path[1:]: one for path, one in quotes.items()}, inside)

    def written(self, value: Any, quotes: Mapping[Path, str]) -> Any:
        """Returns the reply that `read` would part into this value and these quotes."""
        if not self.is_wrapped:
            return _with_quotes(value, self.declared, (), quotes)
        inside = {(ROOT, *path): quote for path, quote in quotes.items()}
        return _with_quotes({ROOT: value}, {"properties": {ROOT: self.declared}}, (), inside)

    def description_of(self, path: Path) -> str | None:
        node = self.declared
        for step in path:
            node = schema_at(node, step)
        description: str | None = node.get("description") or non_null(node).get("description")
        return description

    def is_composed(self, name: str) -> bool:
        """Returns whether the model words this field itself. `name` has no step into a list or a map."""
        return any(f"{name}.".startswith(f"{one}.") for one in self.composed)


def kind_of(node: Json, shape: Shape) -> Kind:
    main = non_null(node)
    if shape.kind == "boolean":
        return Kind.TRUTH
    if "enum" in main or "const" in main or main.get("format") == "duration":
        return Kind.LABEL
    if shape.kind == "date":
        return Kind.DATE
    if shape.kind in TIMESTAMPS:
        return Kind.TIMESTAMP
    if shape.kind != "string":
        return Kind.NUMBER
    if main.get("pattern") == TIME_PATTERNS["time"]:
        return Kind.TIME
    return Kind.FORMATTED if "pattern" in main else Kind.TEXT


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False) if isinstance(value, str) else as_text(value)


def leaves(value: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Yields each value that is stated."""
    if isinstance(value, dict | list):
        for step, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(item, (*path, step))
    elif value is not None and value != "":
        yield path, value


def spelt(path: Path) -> str:
    return "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in path).removeprefix(".")


def _names(shape: Shape, prefix: str = "") -> Iterator[str]:
    while shape.item:
        shape = shape.item
    for name, inner in shape.fields.items():
        yield prefix + name
        yield from _names(inner, f"{prefix}{name}.")


def _check_composed(composed: Sequence[str], shape: Shape) -> None:
    names = list(_names(shape)) or [ROOT]
    for name in composed:
        if name not in names:
            raise ConfigError(
                f"composed names {name!r}, a field that the schema lacks.{did_you_mean(name, names)} "
                f"Its fields: {', '.join(names[:30])}."
            )


def _types(node: Json) -> list[Any]:
    return node["type"] if isinstance(node.get("type"), list) else [node.get("type")]


def _is_container(node: Json) -> bool:
    return bool({"object", "array"} & set(_types(non_null(node))))


def _quote_schema(node: Json, *, is_item: bool = False) -> Json | None:
    """Returns the schema of a field's quote, or None if it needs none.

    Plain text is its own quote. In a list, so are numbers and dates, whose quotes would treble the answer.
    """
    main = non_null(node)
    if _is_container(main):
        key = "items" if "array" in _types(main) else "additionalProperties"
        has_items = isinstance(main.get(key), dict) and not main.get("properties")
        inner = _quote_schema(main[key], is_item=True) if has_items else None
        return inner and {"type": "array" if key == "items" else "object", key: inner}
    if is_item:
        needs_one = "boolean" in _types(main) or "enum" in main or "pattern" in main
    else:
        needs_one = "string" not in _types(main) or "enum" in main or "pattern" in main or main.get("format") == "date"
    return {"type": "string"} if needs_one else None


def _quote_names(node: Json) -> dict[str, str]:
    """Returns the name of the quote's field, for each field that needs one."""
    names, properties = {}, node.get("properties", {})
    for name, child in properties.items():
        if _quote_schema(child):
            names[name] = f"{name}_quote"
            while names[name] in properties:
                names[name] += "_"
    return names


def _with_quote_fields(node: Json, *, of_lists: bool) -> Json:
    """Adds an optional field for a quote after each field that needs one."""
    if not (quotes := _quote_names(node)):
        return node
    properties = {}
    for name, child in node["properties"].items():
        properties[name] = child
        if (quote := _quote_schema(child)) and (of_lists or not _is_container(child)):
            properties[quotes[name]] = or_null(quote)
    return {**node, "properties": properties}


def _all_optional(node: Any) -> Any:
    """Makes every field optional, also in a list's items, since a chunk may end in the middle of one."""
    if not isinstance(node, dict):
        return node
    node = children(
        {key: value for key, value in node.items() if key not in ("minItems", "minProperties")}, _all_optional
    )
    if node.get("properties"):
        node["properties"] = {name: or_null(child) for name, child in node["properties"].items()}
    return node


def _completed(value: Any, node: Json) -> Any:
    main = non_null(node)
    if value is None and not takes_null(node):
        value = [] if "items" in main else {} if main.get("type") == "object" else None
    if isinstance(value, list):
        return [_completed(item, schema_at(main, 0)) for item in value]
    if not isinstance(value, dict):
        return value
    required = main.get("required", ())
    lacks_required_field = any(value.get(name) is None and not takes_null(schema_at(main, name)) for name in required)
    if lacks_required_field and takes_null(node) and not any(leaves(value)):
        return None
    each = {name: value.get(name) for name in (*value, *required)}
    return {
        name: item if item is None and name not in required else _completed(item, schema_at(main, name))
        for name, item in each.items()
    }


def _without_quotes(value: Any, node: Json, path: Path, quotes: dict[Path, str]) -> Any:
    if isinstance(value, list):
        inner = schema_at(node, 0)
        return [_without_quotes(item, inner, (*path, at), quotes) for at, item in enumerate(value)]
    if not isinstance(value, dict):
        return storable(value) if isinstance(value, str) else value
    names = _quote_names(non_null(node))
    for name, key in names.items():
        quotes.update((at, storable(one)) for at, one in leaves(value.get(key), (*path, name)) if isinstance(one, str))
    own = {storable(name): item for name, item in value.items() if name not in names.values()}
    return {name: _without_quotes(item, schema_at(node, name), (*path, name), quotes) for name, item in own.items()}


def _with_quotes(value: Any, node: Json, path: Path, quotes: Mapping[Path, str]) -> Any:
    if isinstance(value, list):
        return [_with_quotes(item, schema_at(node, at), (*path, at), quotes) for at, item in enumerate(value)]
    if not isinstance(value, dict):
        return value
    written = {name: _with_quotes(item, schema_at(node, name), (*path, name), quotes) for name, item in value.items()}
    for name, key in _quote_names(non_null(node)).items():
        written[key] = _quotes_of(value.get(name), (*path, name), quotes)
    return written


def _quotes_of(value: Any, path: Path, quotes: Mapping[Path, str]) -> Any:
    """Returns the value with its quote in place of each scalar."""
    if isinstance(value, list):
        return [_quotes_of(item, (*path, at), quotes) or "" for at, item in enumerate(value)]
    if isinstance(value, dict):
        return {name: _quotes_of(item, (*path, name), quotes) or "" for name, item in value.items()}
    return quotes.get(path)
