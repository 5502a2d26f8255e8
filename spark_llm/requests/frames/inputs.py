"""A row's values on their way from Spark to the worker.

From Python they travel as one JSON string: pandas would round 64-bit integers beside nulls, and one string
is also what `generate` compares and sorts. A function registered for SQL gets its arguments as they are.
"""

from __future__ import annotations

import datetime
import math
from collections.abc import Iterable, Iterator, Sequence
from decimal import Decimal
from typing import Any

import msgspec
import numpy as np
import pandas as pd
import pyarrow as pa
from pyspark.sql import Column, DataFrame, functions, types

from spark_llm import limits
from spark_llm.errors import ConfigError, RowError, did_you_mean, first_line
from spark_llm.requests.answerer import too_much_text
from spark_llm.requests.options import is_column
from spark_llm.requests.recipe import Recipe
from spark_llm.requests.text import media
from spark_llm.schema.json_text import not_utf_8

_decode = msgspec.json.Decoder(float_hook=Decimal).decode
NO_VALUES = "{}"
"""The request of a row that is skipped."""
IS_REFUSED = '{"refused":'
"""How the request of a row begins that is refused before it is encoded."""
_EXACT_IN_A_FLOAT = 2**53
_ROUNDED = RowError("bad_input", "A number above 2^53 may have lost digits in pandas. Cast it to string in the SQL.")
_REFUSALS = {"text": too_much_text, "images": media.too_large, "encoding": not_utf_8}
_ROOM_FOR_COMMAS = 4096


def named(name: str) -> Column:
    """Returns the column of exactly this name, dots and all."""
    return functions.col(f"`{name.replace('`', '``')}`")


def column_of(df: DataFrame, column: object, reader: str) -> Column:
    """Returns the column that an argument names.

    A column whose whole name matches comes before a nested field, or a column of an alias.
    """
    if not isinstance(column, str):
        return as_column(column)
    if column in df.columns:
        return named(column)
    if (bare := column.replace("`", "")) in df.columns and bare.partition(".")[0] not in df.columns:
        return named(bare)
    # Spark logs a whole plan for a name that it cannot resolve, so it is asked only about one that may be right.
    if "`" in column or "." in column or column.lower() in map(str.lower, df.columns):
        check_resolves(df, as_column(column), f"{reader} reads {column!r}")
        return as_column(column)
    names = [name for name in df.columns if not name.startswith("_spark_llm")]
    raise ConfigError(
        f"{reader} reads {column!r}, a column that the DataFrame lacks.{did_you_mean(column, names)} "
        f"Its columns: {', '.join(names[:30])}."
    )


def vectors_of(df: DataFrame, features: object) -> Column:
    column = column_of(df, features, "features")
    try:
        kind = df.select(column).schema[0].dataType
    except Exception as error:
        raise ConfigError(f"features names no column: {first_line(error)}") from None
    if not (isinstance(kind, types.ArrayType) and isinstance(kind.elementType, types.NumericType)):
        raise ConfigError(f"features must be an array of numbers, as llm.embed() gives, not {kind.simpleString()}.")
    return column.cast("array<float>")


def check_resolves(df: DataFrame, column: Column, what: str) -> None:
    try:
        df.select(column).schema  # noqa: B018 (Connect checks a plan only when asked about it)
    except Exception as error:
        raise ConfigError(f"{what}, which Spark cannot work out: {first_line(error)}") from None


def as_column(value: object) -> Column:
    if isinstance(value, str):
        return functions.col(value)
    if not is_column(value):
        raise ConfigError(f"Expected a column or its name, not {type(value).__name__}. For a constant use lit().")
    return value  # type: ignore[return-value]


def to_json(columns: Sequence[Column], moment: str = "yyyy-MM-dd HH:mm:ss.SSSSSS") -> Column:
    options = {"timestampFormat": moment, "timestampNTZFormat": moment, "ignoreNullFields": "false"}
    return functions.to_json(functions.struct(*columns), options)


def encode(fields: Sequence[Column], options: Sequence[Column] = ()) -> Column:
    """Checkpoints are keyed by this string: a change to it makes every stored answer be paid for again."""
    values = [column.alias(f"v{index}") for index, column in enumerate([*fields, *options])]
    hints = [_hint(column).alias(f"t{index}") for index, column in enumerate(fields)]
    return to_json([*values, *hints])


def request(recipe: Recipe, fields: Sequence[Column], options: Sequence[Column]) -> Column:
    """Returns a row's values, or why it is refused.

    That is found first, since JSON of a huge value would end the JVM.
    """
    first_image = len(options) - recipe.image_columns
    texts = [(functions.typeof(one), one.cast("string")) for one in (*fields, *options[:first_image])]
    # A conversation may hold images, so here a nested value has only to keep within the limit of a line.
    scale = limits.LINE_CHARACTERS / limits.ROW_CHARACTERS
    sizes = [functions.length(text) / functions.when(kind.contains("<"), scale).otherwise(1) for kind, text in texts]
    too_long = functions.lit(_refusal("text"))
    if recipe.options.get("truncate") and fields:
        starts = [functions.substring(text, 1, limits.ROW_CHARACTERS + 1) for _, text in texts[: len(fields)]]
        is_plain = ~functions.concat(*(kind for kind, _ in texts)).contains("<")
        is_in_fields = _total(sizes[len(fields) :]) <= limits.ROW_CHARACTERS
        too_long = functions.when(is_plain & is_in_fields, encode(starts, options)).otherwise(too_long)
    refusals = functions.when(_total(sizes) > recipe.most_characters, too_long)
    if images := [_image_bytes(one) for one in options[first_image:]]:
        refusals = refusals.when(_total(images) > limits.ROW_IMAGE_BYTES + _ROOM_FOR_COMMAS, _refusal("images"))
    if texts:
        is_garbled = functions.array_contains(functions.array(*(_is_garbled(*one) for one in texts)), True)
        refusals = refusals.when(is_garbled, _refusal("encoding"))
    if fields and not images and "null_as" not in recipe.options:
        refusals = refusals.when(functions.coalesce(*(text for _, text in texts[: len(fields)])).isNull(), NO_VALUES)
    encoded, where = refusals.otherwise(encode(fields, options)), recipe.options.get("where")
    # Spark gives a UDF every row, even inside when(). So a row that is not wanted is sent as one without values.
    return encoded if where is None else functions.when(condition(where), encoded).otherwise(NO_VALUES)


def _refusal(reason: str) -> str:
    return f'{IS_REFUSED}"{reason}"}}'


def _total(sizes: Sequence[Column]) -> Column:
    """Adds the sizes up as a tree, since Spark's analysis recurses along a chain."""
    half = len(sizes) // 2
    return _total(sizes[:half]) + _total(sizes[half:]) if half else functions.coalesce(*sizes, functions.lit(0))


def _image_bytes(images: Column) -> Column:
    share = functions.when(functions.typeof(images).contains("binary"), 1).otherwise(0.75)  # else it is base64
    return functions.octet_length(images.cast("string")) * share


def _is_garbled(kind: Column, text: Column) -> Column:
    """Returns whether a text is not valid UTF-8.

    Encoding goes through Java's strings, which replace what is not UTF-8. Nested binary is sent as base64.
    """
    is_text = (kind == "binary") | (kind.contains("string") & ~kind.contains(":binary") & ~kind.contains("binary>"))
    return functions.when(is_text, functions.encode(text, "UTF-8") != text.cast("binary"))


def condition(where: Column | str) -> Column:
    return functions.coalesce(functions.expr(where) if isinstance(where, str) else where, functions.lit(False))


def _hint(column: Column) -> Column:
    """Returns what JSON cannot say of a value. For most types Spark folds this to null when it plans the query.

    Binary is wanted as text, not as base64. No pattern leaves out a timestamp's zero fraction, so a value that
    holds timestamps comes a second time with them blanked, which tells them from text that looks like one.
    """
    kind = functions.typeof(column)
    as_text = functions.when(kind.isin("binary", "timestamp", "timestamp_ntz"), column.cast("string"))
    return as_text.when(kind.contains("timestamp"), to_json([column.alias("v")], "'-'"))


def decode(encoded: str) -> list[Any]:
    """Raises RowError for a row that `request` has refused."""
    if "refused" in (row := _decode(encoded)):
        raise _REFUSALS[row["refused"]]()
    return [_with_hint(value, row.get(f"t{name[1:]}")) for name, value in row.items() if name[0] == "v"]


def _with_hint(value: Any, hint: str | None) -> Any:
    if hint is None:
        return value
    return hint if isinstance(value, str) else _with_short_timestamps(value, _decode(hint)["v"])


def _with_short_timestamps(value: Any, blanked: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_short_timestamps(item, blanked[key]) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_with_short_timestamps, value, blanked))
    return value if value == blanked else _without_trailing_zeros(value)


def _without_trailing_zeros(timestamp: str) -> str:
    return timestamp.rstrip("0").removesuffix(".")


def from_pandas(batches: Iterable[Any], expected: int) -> Iterator[list[tuple[Any, ...]]]:
    try:
        for batch in batches:
            yield _rows(batch, expected)
    except (pa.ArrowException, UnicodeDecodeError) as error:
        if "Wrapping" not in str(error) and not isinstance(error, UnicodeDecodeError):
            raise
        # PySpark converts a whole batch before we see it. Only pandas 3 leaves plain strings to us.
        raise ConfigError(
            "An argument in SQL is not valid UTF-8, which pandas cannot take. Pass cast(x as binary) to lose only "
            "those rows, or decode(cast(x as binary), 'ISO-8859-1')."
        ) from None


def _rows(batch: Any, expected: int) -> list[tuple[Any, ...]]:
    columns = batch if isinstance(batch, tuple) else (batch,)
    if len(columns) != expected:
        raise ConfigError(
            f"The function takes {expected} arguments and got {len(columns)}. In SQL they are the template's fields "
            "in order of first use, then any of system, max_tokens, seed, adapter and temperature that are columns,"
            " then images."
        )
    return list(zip(*map(_values, columns), strict=True))


def _values(column: pd.Series[Any] | pd.DataFrame) -> list[Any]:
    if isinstance(column, pd.DataFrame):
        rows = zip(*(_values(column[name]) for name in column.columns), strict=True)
        return [None if all(map(_is_null, row)) else dict(zip(column.columns, row, strict=True)) for row in rows]
    if column.dtype == np.float32:
        return list(column.to_numpy())
    if column.dtype == np.float64 and column.hasnans:
        numbers: list[Any] = column.tolist()
        return [_ROUNDED if abs(value) >= _EXACT_IN_A_FLOAT else value for value in numbers]
    try:
        return column.tolist()
    except (pa.ArrowException, UnicodeDecodeError):
        return [_text_or_error(text) for text in pa.array(column)]


def _text_or_error(text: Any) -> Any:
    try:
        return text.as_py()
    except UnicodeDecodeError:
        return not_utf_8()


def _is_null(value: Any) -> bool:
    return (
        value is None
        or value is pd.NA
        or value is pd.NaT
        or (isinstance(value, float | np.floating) and math.isnan(value))
    )


def plain(value: Any) -> Any:
    """Converts a value from pandas into what `decode` would give."""
    if isinstance(value, str):
        return value
    if _is_null(value):
        return None
    if isinstance(value, RowError):
        raise value.with_traceback(None)
    if isinstance(value, np.ndarray) and value.dtype == np.float64 and (abs(value) >= _EXACT_IN_A_FLOAT).any():
        return plain(_ROUNDED)
    if isinstance(value, list | tuple | np.ndarray):
        return [plain(item) for item in value]
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, float | np.floating):
        return int(value) if float(value).is_integer() and math.fabs(value) < 1e18 else Decimal(str(value))
    if isinstance(value, datetime.datetime):
        return _without_trailing_zeros(value.strftime("%Y-%m-%d %H:%M:%S.%f"))
    if isinstance(value, bytearray):
        return bytes(value)
    return value.item() if isinstance(value, np.generic) else value


def size_of(row: Sequence[Any]) -> int:
    """Returns a row's size, without recursion, since a row that is nested too deeply must not fail the task."""
    if len(row) == 1 and isinstance(row[0], str):
        return 100 + len(row[0])
    size = 0
    values: list[Any] = [row]
    for value in values:
        size += 50
        if isinstance(value, (str, bytes, bytearray)):
            size += len(value)
        elif isinstance(value, list | tuple | dict) or (isinstance(value, np.ndarray) and value.dtype == object):
            values.extend(value.values() if isinstance(value, dict) else value)
    return size
