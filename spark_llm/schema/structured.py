"""Replies under a schema: validated, since some servers ignore the constraint, and converted exactly."""

from __future__ import annotations

import dataclasses
import datetime
import decimal
import enum
import io
import json
import math
import pickle
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from decimal import Decimal
from functools import cached_property
from typing import Any

from dateutil.parser import isoparse

from spark_llm.errors import ConfigError, RowError
from spark_llm.schema import lenient_json
from spark_llm.schema.validation import SchemaValidator, refuse_constant

INTEGER_BITS = {"byte": 8, "short": 16, "integer": 32, "long": 64}
TIMESTAMPS = ("timestamp", "timestamp_ntz")
_WIDE = decimal.Context(prec=80, rounding=decimal.ROUND_HALF_UP)
_FLOAT_MAX = 3.4028234663852886e38


@dataclass(frozen=True)
class Shape:
    """A Spark type in plain terms. `kind` is the type's `typeName()`."""

    kind: str
    fields: dict[str, Shape] = field(default_factory=dict)
    item: Shape | None = None
    digits: tuple[int, int] = (38, 18)
    default: Any = None

    @property
    def has_timestamps(self) -> bool:
        parts = [self.item] if self.item else self.fields.values()
        return self.kind in TIMESTAMPS or any(part.has_timestamps for part in parts)

    def with_timestamps_as_text(self) -> Shape:
        fields = {name: part.with_timestamps_as_text() for name, part in self.fields.items()}
        kind = "string" if self.kind in TIMESTAMPS else self.kind
        return replace(self, kind=kind, fields=fields, item=self.item and self.item.with_timestamps_as_text())


@dataclass(frozen=True)
class OutputSchema:
    shape: Shape
    constraint: dict[str, Any]
    """What the server decodes under."""
    validation: dict[str, Any]
    fingerprint: str
    is_lax: bool = False
    """Whether a value is read as Pydantic reads it, so that "5" is a number."""
    pickled_model: bytes | None = field(default=None, repr=False)
    """A Pydantic model that has validators. It then judges a reply in place of `validation`."""

    def parse(self, text: str) -> Any:
        """Returns a reply's typed value, or raises RowError.

        A timestamp without an offset stays without one, for the session's zone to settle.
        """
        exact = _validated_by_model(self._model, text) if self.pickled_model else self._validated(text)
        try:
            return _convert(exact, self.shape)
        except (ValueError, ArithmeticError) as error:
            raise RowError("invalid_output", f"The answer does not fit the column: {error}.") from None
        except (TypeError, AttributeError):
            if not self.pickled_model:
                raise
            raise RowError("invalid_output", "A validator returned a value of another type than its field's.") from None

    def load_validators(self) -> None:
        """Unpickles the Pydantic model. Raises ConfigError if its validators cannot be loaded in this process."""
        self._model  # noqa: B018

    def _validated(self, text: str) -> Any:
        try:
            exact = json.loads(text, parse_float=decimal.Decimal, parse_constant=refuse_constant)
            if self.is_lax:
                exact = lenient_json.coerced(exact, self.validation)
            plain = _with_floats(exact)
        except (ValueError, ArithmeticError, RecursionError) as error:
            raise RowError("invalid_output", f"The answer is not JSON: {error}.") from None
        if problem := self._validator.problem_of(plain):
            raise RowError("invalid_output", f"The answer breaks the schema {problem}.")
        return exact

    @cached_property
    def _model(self) -> Any:
        return self.pickled_model and _load_model(self.pickled_model)

    @cached_property
    def _validator(self) -> SchemaValidator:
        return SchemaValidator(self.validation)


def _with_floats(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_floats(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_floats(item) for item in value]
    return float(value) if isinstance(value, decimal.Decimal) else value


def _convert(value: Any, shape: Shape) -> Any:
    kind = shape.kind
    if value is None or (kind == "boolean" and isinstance(value, bool)):
        return value
    if kind == "boolean" or (kind == "array" and not isinstance(value, list)):
        raise TypeError
    if kind == "struct":
        return {name: _convert(value.get(name, part.default), part) for name, part in shape.fields.items()}
    if shape.item is not None:
        if kind == "map":
            return {storable(key): _convert(item, shape.item) for key, item in value.items()}
        return [_convert(item, shape.item) for item in value]
    if kind == "string":
        return storable(value)
    if kind in INTEGER_BITS:
        limit = 1 << (INTEGER_BITS[kind] - 1)
        if not -limit <= value < limit or value != int(value):
            raise ValueError(f"a number is not a {INTEGER_BITS[kind]}-bit integer")
        return int(value)
    if kind == "decimal":
        precision, scale = shape.digits
        number = decimal.Decimal(str(value))
        if number.adjusted() <= 38:
            number = number.quantize(decimal.Decimal(1).scaleb(-scale), context=_WIDE)
        if number.copy_abs() >= 10 ** (precision - scale):
            raise ValueError(f"a number is too large for decimal({precision},{scale})")
        return number
    if kind in ("float", "double"):
        value = float(value)
        if not math.isfinite(value) or (kind == "float" and abs(value) > _FLOAT_MAX):
            raise ValueError(f"a number is too large for {kind}")
        return value
    return _moment(value, kind)


def storable(value: str) -> str:
    """Replaces half a surrogate pair, which JSON can spell and Arrow cannot store."""
    return value if value.isascii() else value.encode(errors="replace").decode()


def _moment(text: str, kind: str) -> datetime.date:
    try:
        if len(text) < 10:
            raise ValueError
        if kind == "date":
            return datetime.date.fromisoformat(text)
        moment: datetime.datetime = isoparse(text)
    except ValueError:
        raise ValueError(f"a value is not a real ISO {kind}") from None
    if kind == "timestamp_ntz":
        return moment.replace(tzinfo=None)
    with suppress(OverflowError):  # the last hours of 9999 keep their offset
        return moment.astimezone(datetime.timezone.utc) if moment.tzinfo else moment
    return moment


def with_timestamps(value: Any, shape: Shape, change: Callable[[datetime.datetime, str], Any]) -> Any:
    """Returns the value with `change(timestamp, kind)` in place of each timestamp."""
    if value is None:
        return None
    if shape.kind == "struct":
        return {name: with_timestamps(value[name], part, change) for name, part in shape.fields.items()}
    if shape.item is not None and shape.kind == "map":
        return {key: with_timestamps(item, shape.item, change) for key, item in value.items()}
    if shape.item is not None:
        return [with_timestamps(item, shape.item, change) for item in value]
    return change(value, shape.kind) if shape.kind in TIMESTAMPS else value


class _Unpickler(pickle.Unpickler):
    def persistent_load(self, left_out: Any) -> None:
        return None


def _load_model(pickled: bytes) -> Any:
    try:
        return _Unpickler(io.BytesIO(pickled)).load()
    except Exception as error:
        raise ConfigError(
            f"The executors cannot load the schema's validators: {type(error).__name__}: {error}. Install what they "
            "import on the executors, with the driver's version of Pydantic."
        ) from None


def _validated_by_model(model: Any, text: str) -> Any:
    """Returns the reply as the validators leave it, in the terms of JSON."""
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
    """Converts a model's value into the terms of JSON. Pydantic's own dump would not always fit the column's type."""
    kind = type(value)
    fields = getattr(kind, "model_fields", None) or getattr(kind, "__fields__", None)
    if fields is not None:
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
