"""A schema as `extract` uses it: listed for the model, with every field asked for, and with room for quotes."""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from decimal import Decimal
from typing import Any

from spark_llm.errors import RowError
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
from spark_llm.schema.structured import OutputSchema, storable

Path = tuple[str | int, ...]


@dataclass(frozen=True, kw_only=True)
class FieldSchema(OutputSchema):
    """Its `constraint` is what the model is asked for. A reply is cut back to the user's schema before it is parsed."""

    declared: Json
    """The constraint of the user's own schema."""
    has_quotes: bool

    @classmethod
    def of(cls, schema: OutputSchema, *, has_quotes: bool) -> FieldSchema:
        own = {one.name: getattr(schema, one.name) for one in fields(schema)}
        own["constraint"] = asked = _asked_for(schema.constraint, has_quotes)
        has_quotes = asked != _asked_for(schema.constraint, False)
        return cls(**own, declared=schema.constraint, has_quotes=has_quotes)

    def for_chunks(self) -> FieldSchema:
        """Returns the schema for one chunk.

        What a document must state, a chunk need not. Only the merged answer is validated.
        """
        return replace(
            self, constraint=_all_optional(self.constraint), validation=_all_optional(self.declared), pickled_model=None
        )

    def parse(self, text: str) -> Any:
        return super().parse(as_json(without_added_nulls(self.split(text)[0], self.declared)))

    def as_a_whole(self, merged: Any) -> Any:
        """Returns a value that was merged from chunks, in the form that a whole document would have been given."""
        return _completed(merged, self.declared)

    def split(self, text: str) -> tuple[Any, dict[Path, str]]:
        """Returns a reply's value as plain JSON, and the model's quotes by the path of their fields."""
        quotes: dict[Path, str] = {}
        try:
            return _without_quotes(json.loads(text, parse_float=Decimal), self.declared, (), quotes), quotes
        except (ValueError, RecursionError) as error:
            raise RowError("invalid_output", f"The answer is not JSON: {error}.") from None

    def description_of(self, path: Path) -> str | None:
        node = self.declared
        for step in path:
            node = schema_at(node, step)
        description: str | None = node.get("description") or non_null(node).get("description")
        return description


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


def _quote_names(node: Json) -> dict[str, str]:
    """Returns the name of the quote's field, for each field that needs one.

    Plain text is its own quote. A number, a date or a label may be spelt otherwise in the document.
    """
    names, properties = {}, node.get("properties", {})
    for name, child in properties.items():
        main = non_null(child)
        kinds = main.get("type") if isinstance(main.get("type"), list) else [main.get("type")]
        is_plain = "string" in kinds and not ("enum" in main or main.get("format") == "date" or "pattern" in main)  # type: ignore[operator]
        if not is_plain and not {"object", "array"} & set(kinds):  # type: ignore[arg-type]
            names[name] = f"{name}_quote"
            while names[name] in properties:
                names[name] += "_"
    return names


def _asked_for(schema: Json, has_quotes: bool) -> Any:
    """Requires every field, since a model skips optional ones without a look at them."""
    return rewritten(schema, lambda node: with_all_required(_with_quote_fields(node) if has_quotes else node))


def _with_quote_fields(node: Json) -> Json:
    """Adds an optional field for a quote after each field that needs one."""
    if not (quotes := _quote_names(node)):
        return node
    properties = {}
    for name, child in node["properties"].items():
        properties[name] = child
        if name in quotes:
            properties[quotes[name]] = or_null({"type": "string"})
    return {**node, "properties": properties}


def _all_optional(node: Any) -> Any:
    """Makes every field optional. The items of a list stay as they are, since a chunk can leave one out."""
    if not isinstance(node, dict):
        return node
    node = {key: value for key, value in node.items() if key not in ("minItems", "minProperties")}
    if "items" in node:
        return node
    node = children(node, _all_optional)
    if node.get("properties"):
        node["properties"] = {name: or_null(child) for name, child in node["properties"].items()}
    return node


def _completed(value: Any, node: Json) -> Any:
    main = non_null(node)
    if value is None and not takes_null(node):
        value = [] if "items" in main else {} if main.get("type") == "object" else None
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
        return [_without_quotes(item, schema_at(node, at), (*path, at), quotes) for at, item in enumerate(value)]
    if not isinstance(value, dict):
        return storable(value) if isinstance(value, str) else value
    names = _quote_names(non_null(node))
    quotes.update(
        {(*path, name): storable(value[key]) for name, key in names.items() if isinstance(value.get(key), str)}
    )
    own = {storable(name): item for name, item in value.items() if name not in names.values()}
    return {name: _without_quotes(item, schema_at(node, name), (*path, name), quotes) for name, item in own.items()}
