"""`schema=`: from DDL, a Spark type, a Pydantic model or a JSON Schema, to a constraint and a column type."""

from __future__ import annotations

import dataclasses
import itertools
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

import regex
from pyspark.sql import SparkSession, functions, types

from spark_llm import limits
from spark_llm.errors import ConfigError, first_line
from spark_llm.schema import pydantic_models, schema_checks
from spark_llm.schema.grammar import decodable
from spark_llm.schema.nodes import TYPE_OF_VALUE, Json, alternatives, children
from spark_llm.schema.structured import INTEGER_BITS, OutputSchema, Shape

_SIMPLE: dict[str, tuple[types.DataType, Json]] = {
    "string": (types.StringType(), {"type": "string"}),
    "boolean": (types.BooleanType(), {"type": "boolean"}),
    "byte": (types.ByteType(), {"type": "integer"}),
    "short": (types.ShortType(), {"type": "integer"}),
    "integer": (types.IntegerType(), {"type": "integer"}),
    "long": (types.LongType(), {"type": "integer"}),
    "float": (types.FloatType(), {"type": "number"}),
    "double": (types.DoubleType(), {"type": "number"}),
    "date": (types.DateType(), {"type": "string", "format": "date"}),
    "timestamp": (types.TimestampType(), {"type": "string", "format": "date-time"}),
    "timestamp_ntz": (types.TimestampNTZType(), {"type": "string", "format": "date-time"}),
}
_ENVELOPES = ("response_format", "text", "format", "json_schema", "schema", "function", "parameters")
_FROM_JSON = {"string": "string", "boolean": "boolean", "integer": "long", "number": "double"}


def output_schema(schema: object, spark: SparkSession | None) -> OutputSchema:
    try:
        return _to_output_schema(schema, spark)
    except RecursionError:
        raise schema_checks.too_deep() from None


def _to_output_schema(schema: object, spark: SparkSession | None) -> OutputSchema:
    if isinstance(schema, str):
        schema_checks.check_document_size(schema)
        schema = _parse_json(schema) if schema.lstrip().startswith("{") else _parse_ddl(schema, spark)
    if isinstance(schema, types.DataType):
        schema_checks.check_type_size(schema)
        shape = _shape_of(schema, "schema")
        validation = _to_json(schema, strict=False)
        constraint = decodable(_to_json(schema, strict=True))
        return OutputSchema(shape, constraint, validation, _fingerprint(validation, shape))
    if isinstance(schema, type) and hasattr(schema, "model_json_schema"):
        # What a factory gives stays out of the fingerprint, or date.today would void a checkpoint every night.
        fingerprint = _from_json_schema(pydantic_models.json_schema(schema, call_factories=False)).fingerprint
        whole = _from_json_schema(pydantic_models.json_schema(schema, call_factories=True))
        return _with_model(dataclasses.replace(whole, fingerprint=fingerprint), schema)
    if isinstance(schema, type) and hasattr(schema, "schema_json"):  # Pydantic 1, as on Databricks
        return _with_model(_from_json_schema(json.loads(schema.schema_json())), schema)
    if not isinstance(schema, Mapping):
        raise ConfigError(
            f"schema must be DDL, a Spark type, a Pydantic model or a JSON Schema, not {type(schema).__name__}."
        )
    schema_checks.check_document_size(dict(schema))
    document = _unwrap_envelope(schema)
    schema_checks.refuse_names_and_types(document)
    return _from_json_schema(dict(document))


def _unwrap_envelope(given: Mapping[str, Any]) -> Mapping[str, Any]:
    """Takes a schema out of the `response_format`, `text.format` or tool in which OpenAI's API wraps it."""
    if given.get("type") == "json_object":
        raise ConfigError("{'type': 'json_object'} names no fields, and a column needs them. Pass a schema or DDL.")
    is_plain = all(isinstance(given.get(name, ""), str) for name in ("name", "description"))
    may_be_envelope = (
        is_plain
        and given.keys() <= {*_ENVELOPES, "type", "name", "description", "strict"}
        and given.get("type") in (None, "json_schema", "function")
    )
    if not may_be_envelope:
        return given
    for key in _ENVELOPES:
        inner = given.get(key)
        if not isinstance(inner, Mapping):
            continue
        schema = _unwrap_envelope(inner)
        # Only these hold the schema itself. {"text": {"type": "string"}} is a dict of names and types.
        if schema is not inner or key in ("json_schema", "schema", "parameters"):
            return schema
    return given


def _with_model(schema: OutputSchema, model: type) -> OutputSchema:
    return dataclasses.replace(schema, is_lax=True, pickled_model=pydantic_models.pickled_if_it_validates(model))


def _from_json_schema(document: Json) -> OutputSchema:
    from jsonschema import Draft202012Validator, FormatChecker, SchemaError, validators

    formats = FormatChecker(())
    formats.checks("regex", regex.error)(lambda pattern: not isinstance(pattern, str) or bool(regex.compile(pattern)))
    try:
        validators.validator_for(document, Draft202012Validator).check_schema(document, formats)  # type: ignore[call-arg]
    except SchemaError as error:
        raise ConfigError(f"schema is not a valid JSON Schema, at {error.json_path}: {error.message}") from None
    whole = _inline_references(document, document, (), itertools.count())
    schema_checks.check_document_size(whole)
    validation = _with_plain_keys(whole)
    shape = _shape_from_json(validation, "schema")
    schema_checks.check_type_size(spark_type(shape))
    return OutputSchema(shape, decodable(validation), validation, _fingerprint(whole, shape))


def _fingerprint(document: Json, shape: Shape) -> str:
    """Returns the schema's part of checkpoint keys, the names of Shape's fields included.

    The order of fields matters to the model.
    """
    return json.dumps([document, dataclasses.asdict(shape)], default=str)


def _with_plain_keys(node: Any) -> Any:
    """Writes a map's keys as `propertyNames` and as text, since Pydantic gives those of dict[IntEnum, X] as numbers."""
    if not isinstance(node, dict):
        return node
    is_map = not node.get("properties") and not isinstance(node.get("additionalProperties"), dict)
    if is_map and len(node.get("patternProperties", ())) == 1:
        node = dict(node)
        ((pattern, item),) = node.pop("patternProperties").items()
        node.update(additionalProperties=item, propertyNames={**node.get("propertyNames", {}), "pattern": pattern})
    names = node.get("propertyNames")
    if isinstance(names, dict):
        only_key = [names["const"]] if "const" in names else None
        if keys := names.get("enum", only_key):
            texts = [key if isinstance(key, str) else json.dumps(key) for key in keys]
            node = {**node, "propertyNames": {"type": "string", "enum": texts}}
    return children(node, _with_plain_keys)


def spark_type(shape: Shape) -> types.DataType:
    """Returns the Spark type of a shape. Everything in it is nullable, since a failed row is null."""
    if shape.kind == "struct":
        return types.StructType([types.StructField(name, spark_type(part)) for name, part in shape.fields.items()])
    if shape.item is not None:
        item = spark_type(shape.item)
        return types.ArrayType(item) if shape.kind == "array" else types.MapType(types.StringType(), item)
    return types.DecimalType(*shape.digits) if shape.kind == "decimal" else _SIMPLE[shape.kind][0]


def _unsupported(path: str, what: str, fix: str) -> ConfigError:
    return ConfigError(f"Unsupported schema: {path} {what}. {fix}")


def _parse_json(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        raise ConfigError(f"schema starts like JSON, but is not: {error}.") from None


def _parse_ddl(ddl: str, spark: SparkSession | None) -> types.DataType:
    if spark is None:
        raise ConfigError("A DDL schema is parsed by Spark. Start the SparkSession first, or pass a StructType.")
    depths = itertools.accumulate(1 if sign == "<" else -1 for sign in re.findall("[<>]", ddl))
    if max(depths, default=0) > 100:
        raise schema_checks.too_deep()  # Spark's parser would run out of stack
    try:
        if re.fullmatch(r"\s*((array|map|struct)\s*<.*>|\w+\s*(\(.*\))?)\s*", ddl, re.I | re.S):
            return spark.range(0).select(functions.lit(None).cast(ddl)).schema[0].dataType
        return spark.createDataFrame([], ddl).schema
    except RecursionError:
        raise
    except Exception as error:
        raise ConfigError(
            f"schema is not valid DDL, such as 'fault string, severity int': {first_line(error)}"
        ) from None


def _struct(fields: list[tuple[str, Shape]], path: str) -> Shape:
    if not fields:
        raise _unsupported(path, "is an object without properties", "Name them, or give additionalProperties a type.")
    if len({name.lower() for name, _ in fields}) < len(fields):
        raise _unsupported(path, "has two fields that Spark would take for one", "Rename one.")
    return Shape("struct", dict(fields))


def _shape_of(kind: types.DataType, path: str) -> Shape:
    if isinstance(kind, types.StructType):
        return _struct([(f.name, _shape_of(f.dataType, f"{path}.{f.name}")) for f in kind.fields], path)
    if isinstance(kind, types.ArrayType):
        return Shape("array", item=_shape_of(kind.elementType, f"{path}[]"))
    if isinstance(kind, types.MapType) and isinstance(kind.keyType, types.StringType):
        return Shape("map", item=_shape_of(kind.valueType, f"{path}[]"))
    if isinstance(kind, types.DecimalType):
        return Shape("decimal", digits=(kind.precision, kind.scale))
    if kind.typeName() not in _SIMPLE:
        raise _unsupported(
            path, f"is {kind.simpleString()}, which JSON cannot hold", "Use string, and cast it afterwards."
        )
    return Shape(kind.typeName())


def _to_json(kind: types.DataType, *, strict: bool, nullable: bool = False) -> Json:
    """Returns the JSON Schema of a Spark type.

    `strict` is for the grammar. There a field may be null unless it is NOT NULL, and an element may not.
    """
    node: Json
    if isinstance(kind, types.StructType):
        properties = {}
        for field in kind.fields:
            described = {"description": field.metadata["comment"]} if "comment" in field.metadata else {}
            properties[field.name] = {**_to_json(field.dataType, strict=strict, nullable=field.nullable), **described}
        node = {"type": "object", "properties": properties, "required": kind.names, "additionalProperties": not strict}
    elif isinstance(kind, types.ArrayType):
        node = {
            "type": "array",
            "items": _to_json(kind.elementType, strict=strict, nullable=kind.containsNull and not strict),
        }
    elif isinstance(kind, types.MapType):
        values = _to_json(kind.valueType, strict=strict, nullable=kind.valueContainsNull and not strict)
        node = {"type": "object", "additionalProperties": values}
    elif isinstance(kind, types.DecimalType):
        node = {"type": "number" if kind.scale else "integer"}
    else:
        node = dict(_SIMPLE[kind.typeName()][1])
        bits = INTEGER_BITS.get(kind.typeName(), 64)
        if strict and bits < 64:
            limit = 1 << (bits - 1)
            node.update(minimum=-limit, maximum=limit - 1)
    if nullable and strict:  # older grammars pass over the keywords beside a list of types
        return {"anyOf": [node, {"type": "null"}]}
    return {**node, "type": [node["type"], "null"]} if nullable else node


def _inline_references(node: Any, document: Json, within: tuple[str, ...], steps: Iterator[int]) -> Any:
    """Replaces each `$ref` by its target. `within` holds the references that are being replaced further up."""
    if not isinstance(node, dict):
        return node
    # An optional field takes several nodes, so this only ends a runaway. The types are counted afterwards.
    if next(steps) > 5 * limits.SCHEMA_TYPES:
        raise schema_checks.too_many_types()
    node = {key: value for key, value in node.items() if key not in ("$defs", "definitions")}
    if list(node.get("allOf", ())) and len(node["allOf"]) == 1 and isinstance(node["allOf"][0], dict):
        return _inline_references({**node.pop("allOf")[0], **node}, document, within, steps)
    reference = node.pop("$ref", None)
    if reference is None:
        return children(node, lambda child: _inline_references(child, document, within, steps))
    if reference in within or reference == "#":
        raise _unsupported(reference, "is recursive, and a Spark type cannot be", "Spell out the levels.")
    target: Any = document if reference.startswith("#/") else None
    for part in reference.split("/")[1:]:
        target = target.get(part.replace("~1", "/").replace("~0", "~")) if isinstance(target, dict) else None
    if not isinstance(target, dict):
        raise _unsupported(reference, "is not defined in the schema", "Put it under $defs.")
    return _inline_references({**target, **node}, document, (*within, reference), steps)


def _shape_from_json(node: Any, path: str) -> Shape:
    if not isinstance(node, dict) or "allOf" in node or "prefixItems" in node:
        raise _unsupported(path, "is a tuple, a blend or of any type", "Give it one type.")
    if options := alternatives(node):
        shapes = [
            _shape_from_json(one, path) for one in options if not isinstance(one, dict) or one.get("type") != "null"
        ]
        if {shape.kind for shape in shapes} == {"long", "double"}:
            return Shape("double")
        if not shapes or any(shape != shapes[0] for shape in shapes):
            raise _unsupported(path, "is a union of types, and a column has one", "Use one optional field for each.")
        return shapes[0]
    values = node.get("enum") or ([node["const"]] if "const" in node else [])
    named = node.get("type") or [TYPE_OF_VALUE.get(type(value), "any") for value in values]
    kinds = ({named} if isinstance(named, str) else set(named)) - {"null"}
    if kinds == {"integer", "number"}:
        kinds = {"number"}
    if len(kinds) != 1 or kinds == {"any"}:
        raise _unsupported(path, "has no single type", "Give it one type, or one and null.")
    (kind,) = kinds
    if kind == "object":
        if not node.get("properties") and isinstance(node.get("additionalProperties"), dict):
            return Shape("map", item=_shape_from_json(node["additionalProperties"], f"{path}[]"))
        fields = [
            (name, dataclasses.replace(_shape_from_json(child, f"{path}.{name}"), default=child.get("default")))
            for name, child in node.get("properties", {}).items()
        ]
        return _struct(fields, path)
    if kind == "array":
        return Shape("array", item=_shape_from_json(node.get("items"), f"{path}[]"))
    if pydantic_models.DIGITS in node:
        return Shape("decimal", digits=tuple(node[pydantic_models.DIGITS]))
    moment = {"date": "date", "date-time": "timestamp"}.get(node.get("format", "")) if kind == "string" else None
    return Shape(moment or _FROM_JSON[kind])
