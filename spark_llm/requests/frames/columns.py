"""Answers as Spark columns: straight from a UDF, or by way of the flat records that a store holds."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection
from datetime import datetime
from typing import Any

import msgspec
from pyspark.sql import Column, types
from pyspark.sql import functions as F

from spark_llm.requests.answer import ERROR, Answer
from spark_llm.requests.recipe import Recipe
from spark_llm.schema.conversion import spark_type
from spark_llm.schema.structured import Shape, with_timestamps

_PLAIN = {one.name: one.metadata for one in dataclasses.fields(Answer) if one.metadata}
_IN_DETAILS = [name for name, column in _PLAIN.items() if column["in_details"]]
_SHAPES = {"string": Shape("string"), "int": Shape("integer"), "boolean": Shape("boolean")}
_to_json = msgspec.json.encode

IDENTITY = {"key": "string", "draw": "bigint", "max_tokens": "bigint"}
"""The part of a record that tells one request from another."""
RECORD = {
    **IDENTITY,
    **{"value": "string", "vector": "array<float>", "extras": "string"},
    **{name: column["kind"] for name, column in _PLAIN.items()},
    "call": "string",
}
_ORIGIN = Shape("struct", {"call": Shape("string"), "subject": Shape("string")})
"""A last field of `details` while a call runs. `call` got the answer, and is null once a call has returned it without
an error. `subject` names what has failed, in the same way on every night."""
_TOKENS = ("prompt_tokens", "completion_tokens")
IS_SKIPPED = "(coalesce(error_kind, value, text) is null and vector is null)"
"""In SQL, whether a record is that of a row without a prompt."""


def sample_errors(extras: str) -> str:
    """Returns SQL for an array with the kind of each sample's error, or a null.

    Null for a record that has no samples.
    """
    return f"from_json({extras}, 'samples array<struct<error: struct<kind: string>>>').samples.error.kind"


def ddl(columns: dict[str, str]) -> str:
    return ", ".join(f"{name} {kind}" for name, kind in columns.items())


def _details_shape(recipe: Recipe) -> Shape:
    usual = {name: _SHAPES[_PLAIN[name]["kind"]] for name in _IN_DETAILS}
    fields = {"value": recipe.result, **usual, "reused": Shape("boolean"), "error": ERROR, **recipe.extra_details}
    return Shape("struct", fields)


def column_shape(recipe: Recipe) -> Shape:
    return _details_shape(recipe) if recipe.options.get("details") else recipe.result


def column_type(recipe: Recipe) -> types.DataType:
    return spark_type(column_shape(recipe))


def column_values(answers: list[Answer], recipe: Recipe, timestamp: Callable[[datetime, str], Any]) -> list[Any]:
    """Returns a lazy UDF's values. `timestamp` gives the form in which Spark gets one of those."""
    if recipe.result.has_timestamps:
        answers = [
            dataclasses.replace(one, value=with_timestamps(one.value, recipe.result, timestamp)) for one in answers
        ]
    if not recipe.options.get("details"):
        return [answer.value for answer in answers]
    return [None if answer.is_skipped else _as_details(answer, recipe) for answer in answers]


def _as_details(answer: Answer, recipe: Recipe) -> dict[str, Any]:
    usual = {name: getattr(answer, name) for name in ("value", *_IN_DETAILS, "error")}
    extras = {name: (answer.extras or {}).get(name) for name in recipe.extra_details}
    return {**usual, "reused": answer.is_cached, **extras}


def to_record(answer: Answer, stored_as: str) -> tuple[Any, ...]:
    """Returns all of RECORD between IDENTITY and `call`."""
    value, vector = (None, answer.value) if stored_as == "vector" else (answer.value, None)
    if stored_as == "json" and value is not None:
        value = value_as_json(value)
    extras = answer.extras and _to_json(answer.extras).decode()
    return value, vector, extras, *(getattr(answer, name) for name in _PLAIN)


def value_as_json(value: Any) -> str:
    return _to_json({"v": value}).decode()


def details(recipe: Recipe, open_calls: Collection[str]) -> Column:
    """Returns `details` and its `origin`, from the columns of a record and `is_stored`. Null for a skipped row."""
    value = F.col("vector" if recipe.stored_as == "vector" else "value")
    if recipe.stored_as == "json":
        value = F.from_json(value, types.StructType().add("v", spark_type(recipe.result)))["v"]
    error = F.expr("if(error_kind is null, null, named_struct('kind', error_kind, 'message', error_message))")
    parsed = F.from_json("extras", spark_type(Shape("struct", recipe.extra_details)))  # type: ignore[arg-type]
    extras = {name: parsed[name] for name in recipe.extra_details}
    has_failed = error.isNotNull()
    if count := recipe.options.get("n"):  # a checkpoint may hold more, and the first ones may be those that failed
        extras["samples"] = F.slice(extras["samples"], 1, count)
        failures = F.array_compact(extras["samples"]["error"])
        too_many = 1 if recipe.options.get("on_error") == "raise" else count
        error = F.coalesce(error, F.when(F.size(failures) >= too_many, failures[0]))
        value = F.when(error.isNull(), F.slice(value, 1, count))
        has_failed |= F.size(failures) > 0
    # A failure stays open until a call has accepted it, which the checkpoint notes apart.
    call = F.when(has_failed | F.col("call").isin(*open_calls), F.col("call"))
    origin = F.struct(call.alias("call"), F.when(has_failed, F.concat_ws(" ", "key", "draw")).alias("subject"))
    reused = F.expr("is_stored or coalesce(is_cached, false)")
    usual = {name: F.col(name) for name in _IN_DETAILS}
    fields = {"value": value, **usual, "reused": reused, "error": error, **extras, "origin": origin}
    return F.when(F.expr(f"not {IS_SKIPPED}"), F.struct(*(one.alias(name) for name, one in fields.items())))


def empty_details(recipe: Recipe) -> Column:
    """Returns the `details` of an answer that no request gave, to be filled in with `withField`."""
    kind = spark_type(Shape("struct", {**_details_shape(recipe).fields, "origin": _ORIGIN}))
    return F.from_json(F.lit('{"reused": false, "truncated": false}'), kind)  # type: ignore[arg-type]


def costs_of_parts(part: str) -> list[Column]:
    """Returns the aggregates over the `details` of an answer's parts that `with_costs_of_parts` reads."""
    sums = [f"sum({part}.{name}) as all_{name}" for name in _TOKENS]
    paid = [f"sum(if({part}.reused, 0, {part}.{name})) as paid_{name}" for name in _TOKENS]
    return list(map(F.expr, [f"every({part}.reused) as all_reused", *sums, *paid]))


def with_costs_of_parts(answer: Column) -> Column:
    """Adds the tokens of an answer's parts. It is `reused` only if they all are, and else has just what was paid."""
    is_reused = answer["reused"] & F.coalesce("all_reused", F.lit(True))
    whole = answer.withField("reused", is_reused)
    for name in _TOKENS:
        own = F.coalesce(F.when(is_reused | ~answer["reused"], answer[name]), F.lit(0))
        of_parts = F.when(is_reused, F.col(f"all_{name}")).otherwise(F.col(f"paid_{name}"))
        whole = whole.withField(name, (own + F.coalesce(of_parts, F.lit(0))).cast("int"))
    return F.when(F.col("all_reused").isNull(), answer).otherwise(whole)
