"""The arguments by which `nearest`, `join` and `deduplicate` name columns of two tables."""

from __future__ import annotations

import importlib.util
import socket
import sys
from collections.abc import Sequence
from functools import partial
from numbers import Integral
from typing import Any

from pyspark.sql import Column, DataFrame, SparkSession, types
from pyspark.sql import functions as F

from spark_llm import limits
from spark_llm.errors import ConfigError, first_line
from spark_llm.operators.matching.sides import Compared
from spark_llm.requests.frames import inputs
from spark_llm.requests.options import shown
from spark_llm.spark import jobs

SIDES = ("left", "right")
Paired = Column | str | tuple[Column | str, Column | str]
"""One column for both tables, or the left one's and the right one's."""


def check_neighbours(argument: str, count: object) -> None:
    if isinstance(count, bool) or not isinstance(count, Integral) or not 1 <= int(count) <= limits.NEIGHBOURS:
        raise ConfigError(f"{argument} must be a whole number from 1 to {limits.NEIGHBOURS:,}, not {shown(count)}.")


def check_packages(spark: SparkSession, features: object) -> None:
    """Raises ConfigError if the driver or an executor lacks the package that the search needs."""
    check = partial(_check_package, "sparse_dot_topn" if features is None else "faiss")
    check()
    jobs.run_tasks(spark, check, 1, "check the packages")


def _check_package(module: str) -> None:
    if importlib.util.find_spec(module) is None:
        raise ConfigError(
            f"This call needs {module}, which {sys.executable} on {socket.gethostname()} lacks. Install the extra "
            "spark-llm-batch[matching] on the driver and on the executors."
        )


def for_each_side(argument: str, given: Any) -> tuple[Any, Any]:
    """Returns the left and the right value of an argument. One name stands for both sides."""
    if not isinstance(given, list | tuple):
        return given, given
    if len(given) != 2:
        raise ConfigError(f"{argument} takes one column's name, or a pair of the left's and the right's.")
    return given[0], given[1]


def two_tables(
    left: DataFrame, right: DataFrame, fields: Sequence[Sequence[Column]], features: Any, on: Any
) -> list[Compared]:
    """Describes what is compared in each of two tables. `fields` has each side's columns of text."""
    tables, names = (left, right), [f"The {side} table" for side in SIDES]
    vectors = (
        [None, None] if features is None else list(map(inputs.vectors_of, tables, for_each_side("features", features)))
    )
    equal = [_of_one_type(left, right, *for_each_side("on", one)) for one in _conditions(left, right, on)]
    return [
        Compared(tables[at], names[at], fields[at], vectors[at], [columns[at] for columns in equal]) for at in (0, 1)
    ]


def one_table(df: DataFrame, fields: Sequence[Column], features: Any, on: Any) -> Compared:
    names = [] if on is None else on if isinstance(on, list | tuple) else [on]
    equal = [_of_one_type(df, df, name, name)[0] for name in names]
    return Compared(df, "The table", fields, None if features is None else inputs.vectors_of(df, features), equal)


def _conditions(left: DataFrame, right: DataFrame, on: Any) -> list[Any]:
    """Returns the conditions in `on`.

    A tuple is one pair, and a list has several names or pairs. Two names that can only be a pair are one.
    """
    is_two_names = isinstance(on, list | tuple) and len(on) == 2 and all(isinstance(name, str) for name in on)
    if isinstance(on, tuple) and is_two_names and on[0] != on[1] and {*on} <= {*left.columns} & {*right.columns}:
        raise ConfigError(
            f"on={on!r} is ambiguous, since both tables have both columns. Pass on={[*on]!r} if both must be equal, "
            f"or on={[on]!r} to compare the left {on[0]} with the right {on[1]}."
        )
    if not isinstance(on, list):
        return [] if on is None else [on]
    if is_two_names:
        own, other = on
        if own in left.columns and other in right.columns and own not in right.columns and other not in left.columns:
            return [on]
    return on


def _of_one_type(left: DataFrame, right: DataFrame, own: object, other: object) -> tuple[Column, Column]:
    first, second = inputs.column_of(left, own, "on (left)"), inputs.column_of(right, other, "on (right)")
    try:
        both = left.select(first.alias("value")).union(right.select(second))
        kind = both.select("value", F.xxhash64("value")).schema[0].dataType
    except Exception as error:
        raise ConfigError(f"on cannot compare {shown(own)} with {shown(other)}: {first_line(error)}") from None
    if any(df.select(column).dtypes[0][1] == "string" for df, column in ((left, first), (right, second))):
        kind = types.StringType()  # Spark 4 would read the text as a number, and fail on one that is none
    return first.cast(kind), second.cast(kind)
