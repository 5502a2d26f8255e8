"""What `extract` puts round the user's template. A small model did worse with the fields as a list or before the text,
and much worse after a made-up example with other fields.
"""

from __future__ import annotations

from spark_llm.operators.extract.fields import FieldSchema, as_json
from spark_llm.requests.text.examples import Wording
from spark_llm.schema.nodes import Json, non_null, schema_at
from spark_llm.schema.structured import Shape

_KINDS = {"string": "text", "boolean": "true or false", "date": "date as YYYY-MM-DD"}
_KINDS.update(dict.fromkeys(("timestamp", "timestamp_ntz"), "date and time as YYYY-MM-DDThh:mm:ss"))
_KINDS.update(dict.fromkeys(("byte", "short", "integer", "long"), "whole number"))
_KINDS.update(dict.fromkeys(("float", "double", "decimal"), "number"))
_ABOUT_QUOTES = " A field that ends in _quote holds the exact words that state the one before it."


def for_the_model(schema: FieldSchema, instruction: str | None) -> Wording:
    """Returns the wording that is sent. It may change freely, and stored answers are still found."""
    but = f", except for {', '.join(sorted(schema.composed))}" if schema.composed else ""
    rules = f"Copy each value exactly from the text{but}. Use null for any that the text does not state."
    return _asking(schema, instruction, rules + _ABOUT_QUOTES if schema.has_quotes else rules)


def in_keys(schema: FieldSchema, instruction: str | None, *, has_quotes: bool) -> Wording:
    """Returns the wording that stands in checkpoints' keys. It must never change, nor may what it is made of."""
    rules = "Use null if not stated."
    return _asking(schema, instruction, rules + _ABOUT_QUOTES if has_quotes else rules)


def _asking(schema: FieldSchema, instruction: str | None, rules: str) -> Wording:
    if schema.shape.kind == "struct":
        listed = _listed(schema.declared, schema.shape)
    else:
        listed = _listed({"properties": {"answer": schema.declared}}, Shape("struct", {"answer": schema.shape}))
    own = f"{instruction.strip()}\n" if instruction else ""
    return Wording(after=f"\n\n{own}From this text, give JSON with {listed}. {rules}")


def question(name: str, description: str | None, values: list[str]) -> str:
    """Returns the question that follows the passages in which chunks have found different values for one field."""
    listed = "".join(f"- {value}\n" for value in values)
    field = f"{name} ({description})" if description else name
    return f"These are passages of one document. What is its {field}?\n{listed}Answer with the value alone."


def _listed(node: Json, shape: Shape) -> str:
    listed = []
    for name, part in shape.fields.items():
        child, words = schema_at(node, name), []
        description = child.get("description") or non_null(child).get("description")
        while part.item:
            words.append("list of" if part.kind == "array" else "object of any keys, each with")
            child, part = schema_at(child, 0 if part.kind == "array" else ""), part.item
        if labels := [as_json(label) for label in non_null(child).get("enum", ()) if label is not None]:
            words.append(f"one of {', '.join(labels)}")
        else:
            words.append(_KINDS.get(part.kind) or f"object with {_listed(child, part)}")
        listed.append(f"{name} ({' '.join(words)}{f': {description}' if description else ''})")
    return ", ".join(listed)
