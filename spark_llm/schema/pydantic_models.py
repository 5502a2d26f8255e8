"""A Pydantic model as a JSON Schema, and as a pickle for the workers if it has validators to run."""

from __future__ import annotations

import io
import sys
import sysconfig
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from pyspark import cloudpickle

from spark_llm.errors import ConfigError, first_line
from spark_llm.schema.nodes import Json

DIGITS = "x-decimal-digits"
_registry_lock = threading.Lock()


def json_schema(model: Any, call_factories: bool) -> Json:
    from pydantic.json_schema import GenerateJsonSchema

    class Generator(GenerateJsonSchema):
        def default_schema(self, schema: Any) -> Json:
            factory = schema.get("default_factory")
            if call_factories and factory and not schema.get("default_factory_takes_data"):
                # One value serves all rows, so a factory such as uuid4 gives none.
                value = factory()
                if value == factory():
                    schema = {**schema, "default": value}
            return super().default_schema(schema)

        def decimal_schema(self, schema: Any) -> Json:
            scale = schema.get("decimal_places")
            precision = min(schema.get("max_digits") or 38, 38)
            if scale is not None:
                digits = [precision, scale]
            elif precision < 38:
                digits = [38, min(18, 38 - precision)]
            else:
                digits = [38, 18]
            limits = {"ge": "minimum", "gt": "exclusiveMinimum", "le": "maximum", "lt": "exclusiveMaximum"}
            bounds = {word: float(schema[name]) for name, word in limits.items() if schema.get(name) is not None}
            return {"type": "number", DIGITS: digits, **bounds}

    try:
        return dict(model.model_json_schema(schema_generator=Generator))
    except Exception as error:
        raise ConfigError(f"Unsupported schema: {first_line(error)}") from None


def pickled_if_it_validates(model: Any) -> bytes | None:
    """Pickles a model, or returns None if its JSON Schema says all that there is to check."""
    if hasattr(model, "__pydantic_core_schema__"):  # Pydantic 2
        validates = _checks_beyond_json_schema(model.__pydantic_core_schema__)
    else:
        validates = _has_validators(model)
    if not validates:
        return None
    pickled = io.BytesIO()
    try:
        with _by_value(model):
            _Pickler(pickled).dump(model)  # type: ignore[no-untyped-call]
    except Exception as error:
        raise ConfigError(
            f"The validators of {model.__name__} cannot be sent to the executors: {first_line(error)}. They must not "
            "use Spark, a lock or a connection."
        ) from None
    return pickled.getvalue()


def _checks_beyond_json_schema(node: Any) -> bool:
    """Returns whether a core schema runs a function, or has a rule that JSON Schema cannot state."""
    if isinstance(node, list | tuple):
        return any(map(_checks_beyond_json_schema, node))
    if not isinstance(node, dict):
        return False
    if str(node.get("type")).startswith(("function-", "url")):
        return True
    if any(isinstance(node.get(rule), str | bool) for rule in ("post_init", "now_op", "tz_constraint")):
        return True
    return any(
        _checks_beyond_json_schema(part) for key, part in node.items() if key not in ("serialization", "default")
    )


def _has_validators(kind: Any) -> bool:
    """Returns whether a model of Pydantic 1, or any inside it, has validators."""
    if any(getattr(kind, f"__{name}validators__", None) for name in ("", "pre_root_", "post_root_")):
        return True
    inner = [field.outer_type_ for field in getattr(kind, "__fields__", {}).values()]
    return any(map(_has_validators, [*inner, *getattr(kind, "__args__", ())]))


@contextmanager
def _by_value(model: Any) -> Iterator[None]:
    """Has the model's module pickled by value. The program's own module may be on the driver alone."""
    module = sys.modules.get(model.__module__)
    with _registry_lock:
        is_installed = (getattr(module, "__file__", None) or "").startswith(sysconfig.get_path("purelib"))
        if module is None or is_installed or module.__name__ in cloudpickle.cloudpickle.list_registry_pickle_by_value():
            yield
            return
        cloudpickle.register_pickle_by_value(module)
        try:
            yield
        finally:
            cloudpickle.unregister_pickle_by_value(module)


class _Pickler(cloudpickle.CloudPickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)  # type: ignore[no-untyped-call]
        self._left_out: set[int] = set()

    def persistent_id(self, value: Any) -> int | None:
        return 0 if id(value) in self._left_out else None

    def reducer_override(self, value: Any) -> Any:
        # Pydantic 2 keeps the variables of the function that defined a model, and Spark's session may be one.
        if isinstance(value, type) and (variables := vars(value).get("__pydantic_parent_namespace__")):
            self._left_out.add(id(variables))
        # Pydantic 1's compiled functions cannot be pickled, so a field is made again from its declaration.
        if type(value).__name__ == "ModelField" and type(value).__module__.startswith("pydantic"):
            names = ("name", "class_validators", "model_config", "default", "default_factory", "required", "alias")
            declared = {name: getattr(value, name) for name in (*names, "field_info")}
            return _field, (type(value), {**declared, "type_": value.annotation})
        return super().reducer_override(value)  # type: ignore[no-untyped-call]


def _field(kind: Any, declared: dict[str, Any]) -> Any:
    return kind(**declared)
