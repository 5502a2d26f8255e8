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
_ANY_NUMBER = types.DecimalType(38, 12)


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
    equal: list[Any] = [_of_one_type(left, right, *for_each_side("on", one)) for one in _conditions(left, right, on)]
    kinds = [kind for _, _, kind in equal]
    return [
        Compared(tables[at], names[at], fields[at], vectors[at], [one[at] for one in equal], kinds) for at in (0, 1)
    ]


def one_table(df: DataFrame, fields: Sequence[Column], features: Any, on: Any) -> Compared:
    names = [] if on is None else on if isinstance(on, list | tuple) else [on]
    equal = [_of_one_type(df, df, name, name) for name in names]
    vector = None if features is None else inputs.vectors_of(df, features)
    return Compared(df, "The table", fields, vector, [column for column, _, _ in equal], [kind for _, _, kind in equal])


def check_spellings_of_numbers(left: Compared, right: Compared) -> None:
    """Raises ConfigError if two texts under `on` are one number, and one of them has no equal in the other table."""
    for own, other, kind in zip(left.on, right.on, left.kinds_of_on, strict=True):
        if not isinstance(kind, types.StringType):
            continue
        sides = [
            table.df.select(column.alias("text"), F.lit(at).alias("side"))
            for at, (table, column) in enumerate(((left, own), (right, other)))
        ]
        texts = sides[0].union(sides[1]).groupBy("text").agg(F.expr("collect_set(side) as sides"))
        numbers = texts.groupBy(F.expr(f"try_cast(text as {_ANY_NUMBER.simpleString()}) as number")).agg(
            F.expr("sort_array(collect_list(text)) as texts"),
            F.expr("size(array_distinct(flatten(collect_list(sides)))) = 2 as is_in_both"),
            F.expr("min(size(sides)) = 1 as lacks_an_equal"),
        )
        if found := numbers.where("number is not null and is_in_both and lacks_an_equal").orderBy("number").head():
            raise ConfigError(
                f"on= compares the texts {found.texts[0]!r} and {found.texts[1]!r}, which differ, and are the same "
                "number. Write that column alike in both tables, or use Parquet or JSON, which have types."
            )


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


def _of_one_type(
    left: DataFrame, right: DataFrame, own: object, other: object
) -> tuple[Column, Column, types.DataType]:
    """Returns two columns, and the type as which they are compared. As in Spark, a text takes the other one's type."""
    first, second = inputs.column_of(left, own, "on (left)"), inputs.column_of(right, other, "on (right)")
    problem = f"on cannot compare {shown(own)} with {shown(other)}"
    try:
        both = left.select(first.alias("value")).union(right.select(second))
        kind = both.select("value", F.xxhash64("value")).schema[0].dataType
    except Exception as error:
        raise ConfigError(f"{problem}: {first_line(error)}") from None
    if isinstance(kind, types.ArrayType):
        raise ConfigError(
            f"{problem}, since they are lists. To pair rows that share an item, explode() the lists first. To pair "
            "equal lists, compare their array_join()."
        )
    kinds = [df.select(column).schema[0].dataType for df, column in ((left, first), (right, second))]
    if len(not_text := [one for one in kinds if not isinstance(one, types.StringType)]) == 1:
        kind = _ANY_NUMBER if isinstance(not_text[0], types.IntegralType | types.DecimalType) else not_text[0]
    return first, second, kind
