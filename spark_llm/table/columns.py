"""Answers as Spark columns: straight from a UDF, or by way of the flat records that a checkpoint stores."""

from __future__ import annotations

import dataclasses
import datetime
import re
import zoneinfo
from typing import Any

import msgspec
from pyspark.sql import Column, DataFrame, SparkSession, types
from pyspark.sql import functions as F

from spark_llm.errors import ConfigError
from spark_llm.rows.answer import Answer
from spark_llm.rows.recipe import Recipe
from spark_llm.rows.structured import in_zone
from spark_llm.table.schema import spark_type

_PLAIN = {one.name: one.metadata for one in dataclasses.fields(Answer) if one.metadata}
_IN_DETAILS = [name for name, column in _PLAIN.items() if column["in_details"]]
_TYPES = {"string": types.StringType(), "int": types.IntegerType(), "boolean": types.BooleanType()}
_ERROR = types.StructType().add("kind", types.StringType()).add("message", types.StringType())
_PROBABILITIES = types.MapType(types.StringType(), types.DoubleType())
_to_json = msgspec.json.encode

IDENTITY = {"key": "string", "draw": "bigint", "max_tokens": "bigint"}
"""The part of a record that tells one request from another."""
RECORD = {
    **IDENTITY,
    **{"value": "string", "vector": "array<float>", "probabilities": "string"},
    **{name: column["kind"] for name, column in _PLAIN.items()},
}
RECORD_SCHEMA = ", ".join(f"{name} {kind}" for name, kind in RECORD.items())


def column_type(recipe: Recipe) -> types.DataType:
    if not recipe.options.get("details"):
        return spark_type(recipe.result)
    kind = types.StructType().add("value", spark_type(recipe.result))
    for name in _IN_DETAILS:
        kind.add(name, _TYPES[_PLAIN[name]["kind"]])
    kind.add("error", _ERROR)
    return kind.add("probabilities", _PROBABILITIES) if "choices" in recipe.options else kind


def column_values(answers: list[Answer], recipe: Recipe, time_zone: str) -> list[Any]:
    if recipe.result.has_timestamps:
        zone = _zone(time_zone)
        answers = [dataclasses.replace(one, value=in_zone(one.value, recipe.result, zone)) for one in answers]
    kind = column_type(recipe) if recipe.options.get("details") else None
    if not isinstance(kind, types.StructType):
        return [answer.value for answer in answers]
    return [None if answer.is_blank else {name: getattr(answer, name) for name in kind.names} for answer in answers]


def _zone(name: str) -> datetime.tzinfo:
    """Spark takes a region, or an offset such as +02:00 or GMT+8."""
    if offset := re.fullmatch(r"(?:UTC?|GMT)?([-+])(\d\d?):?(\d\d)?(?::?\d\d)?", name):
        span = datetime.timedelta(hours=int(offset[2]), minutes=int(offset[3] or 0))
        return datetime.timezone(span if offset[1] == "+" else -span)
    try:
        return datetime.timezone.utc if name in ("UTC", "Z") else zoneinfo.ZoneInfo(name)
    except zoneinfo.ZoneInfoNotFoundError:
        raise ConfigError(
            f"Python does not know the time zone {name!r}. Set spark.sql.session.timeZone to a region, such as "
            "America/New_York, and install tzdata on the executors."
        ) from None


def to_record(answer: Answer, stored_as: str) -> tuple[Any, ...]:
    """All of RECORD that follows IDENTITY."""
    value, vector = (None, answer.value) if stored_as == "vector" else (answer.value, None)
    if stored_as == "json" and value is not None:
        value = _to_json({"v": value}).decode()
    probabilities = answer.probabilities and _to_json(answer.probabilities).decode()
    return value, vector, probabilities, *(getattr(answer, name) for name in _PLAIN)


def from_record(recipe: Recipe) -> Column:
    stored = value = F.col("vector" if recipe.stored_as == "vector" else "value")
    if recipe.stored_as == "json":
        value = F.from_json(stored, types.StructType().add("v", spark_type(recipe.result)))["v"]
    if not recipe.options.get("details"):
        return value
    failed = F.col("error_kind").isNotNull()
    error = F.when(failed, F.struct("error_kind", "error_message").cast(_ERROR)).alias("error")
    fields = [value.alias("value"), *map(F.col, _IN_DETAILS), error]
    if "choices" in recipe.options:
        fields.append(F.from_json("probabilities", _PROBABILITIES).alias("probabilities"))
    return F.when(~is_skipped(), F.struct(*fields))


def is_skipped() -> Column:
    """Whether a record is that of a row without a prompt."""
    return F.coalesce("error_kind", "value", "text").isNull() & F.col("vector").isNull()


def no_records(spark: SparkSession) -> DataFrame:
    return spark.range(0).selectExpr(*(f"cast(null as {kind}) as {name}" for name, kind in RECORD.items()))
