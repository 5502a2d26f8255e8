"""Any value as the text that a model reads. Unlike `json.dumps`, it keeps a Decimal's digits."""

from __future__ import annotations

import json
from decimal import Decimal
from typing import Any

from spark_llm.errors import RowError


def as_text(value: Any) -> str:
    """Returns a string as it is, an array, a struct or a map as JSON, and a number without a needless exponent."""
    if isinstance(value, str):
        return value
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            raise not_utf_8() from None
    if isinstance(value, list):
        return f"[{', '.join(map(_nested, value))}]"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_nested(as_text(key))}: {_nested(item)}" for key, item in value.items()) + "}"
    if value is None or isinstance(value, bool):
        return json.dumps(value)
    if isinstance(value, Decimal):
        return format(value, "f" if abs(value.adjusted()) <= 38 else "g")
    return str(value)


def _nested(value: Any) -> str:
    is_bare = value is None or isinstance(value, int | float | Decimal | list | dict)
    return as_text(value) if is_bare else json.dumps(as_text(value), ensure_ascii=False)


def not_utf_8() -> RowError:
    return RowError(
        "bad_input",
        "A value is not valid UTF-8. For a PDF or Word file, get its text from spark_llm.read_documents(). Decode text "
        "in another encoding first, as with decode(cast(x as binary), 'ISO-8859-1').",
    )
