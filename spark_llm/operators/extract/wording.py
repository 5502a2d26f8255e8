"""What `extract` puts round the user's template. A small model did worse with the fields as a list or before the text,
and much worse after a made-up example with other fields.
"""

from __future__ import annotations

from spark_llm.operators.extract.fields import FieldSchema
from spark_llm.requests.text.examples import Wording


def wording(schema: FieldSchema, instruction: str | None) -> Wording:
    """It is in checkpoints' keys, so a change has every stored answer paid for again."""
    quotes = " A field that ends in _quote holds the exact words that state the one before it." * schema.has_quotes
    own = f"{instruction.strip()}\n" if instruction else ""
    asked = f"From this text, give JSON with {schema.listed()}. Use null if not stated."
    return Wording(after=f"\n\n{own}{asked}{quotes}")


def question(name: str, description: str | None, values: list[str]) -> str:
    """It follows the passages in which chunks have found different values for one field."""
    listed = "".join(f"- {value}\n" for value in values)
    field = f"{name} ({description})" if description else name
    return f"These are passages of one document. What is its {field}?\n{listed}Answer with the value alone."
