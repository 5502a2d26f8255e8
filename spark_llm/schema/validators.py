"""A Pydantic model's own validators, run on a reply in a worker. Pydantic 1 and 2 both work."""

from __future__ import annotations

import dataclasses
import datetime
import enum
import io
import pickle
from decimal import Decimal
from typing import Any

from spark_llm.errors import ConfigError, RowError


class _Unpickler(pickle.Unpickler):
    def persistent_load(self, left_out: Any) -> None:
        return None


def load_model(pickled: bytes) -> Any:
    try:
        return _Unpickler(io.BytesIO(pickled)).load()
    except Exception as error:
        raise ConfigError(
            f"The executors cannot load the schema's validators: {type(error).__name__}: {error}. Install what they "
            "import on the executors, with the driver's version of Pydantic."
        ) from None


def validated(model: Any, text: str) -> Any:
    """The reply as the validators leave it, in the terms of JSON."""
    try:
        instance = model.model_validate_json(text) if hasattr(model, "model_validate_json") else model.parse_raw(text)
    except Exception as error:  # a validator may raise anything
        problems = error.errors() if hasattr(error, "errors") else []
        said = "; ".join(f"{'.'.join(map(str, one['loc']))}: {one['msg']}" for one in problems) or repr(error)
        raise RowError(
            "invalid_output", f"The answer fails Pydantic's validation. The validator said: {said}"
        ) from None
    return _as_json(instance)


def _as_json(value: Any) -> Any:
    """Not Pydantic's own dump, whose serializers and exclusions would not fit the column's type."""
    kind = type(value)
    if (fields := getattr(kind, "model_fields", None) or getattr(kind, "__fields__", None)) is not None:
        if "__root__" in fields or getattr(kind, "__pydantic_root_model__", False):
            return _as_json(getattr(value, next(iter(fields))))
        return {_name_in_schema(name, field): _as_json(getattr(value, name)) for name, field in fields.items()}
    if dataclasses.is_dataclass(kind):
        return {field.name: _as_json(getattr(value, field.name)) for field in dataclasses.fields(kind)}
    if isinstance(value, dict):
        return {str(_as_json(key)): _as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return [_as_json(item) for item in value]
    if isinstance(value, enum.Enum):
        return _as_json(value.value)
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    return value if value is None or isinstance(value, str | int | float | Decimal) else str(value)


def _name_in_schema(name: str, field: Any) -> str:
    alias = getattr(field, "validation_alias", None) or field.alias
    names = getattr(alias, "choices", [alias])
    return next((one for one in names if isinstance(one, str)), name)
