"""Whether a prediction is the truth, as Spark expressions."""

from __future__ import annotations

import math
import operator
from dataclasses import dataclass, replace
from functools import reduce
from typing import cast

from pyspark.sql import Column, DataFrame, types
from pyspark.sql import functions as F

from spark_llm.errors import ConfigError, did_you_mean, first_line
from spark_llm.requests.frames import inputs

_FRACTIONS = types.FloatType | types.DoubleType
_LABELS = types.StringType | types.BooleanType | types.IntegralType
_DETAILS_FIELDS = {"value", "finish_reason", "error"}
# A float has seven digits.
_TOLERANCE = 1e-6
_SPACE = r"[\s\p{Z}\uFEFF]"
_NUMBER = r"^[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d{1,3})?$"
# 1,234 alone could also be a fraction.
_WITH_THOUSANDS = r"^[-+]?[1-9]\d{0,2}((,\d{3}){2,}|(,\d{3})+\.\d+)$"
_DECIMAL = types.DecimalType(38, 9)


@dataclass(frozen=True)
class Typed:
    column: Column
    kind: types.DataType
    name: str

    @classmethod
    def of(cls, df: DataFrame, name: object, argument: str) -> Typed:
        """Returns a column with its type. A `details` struct stands for its value."""
        if not isinstance(name, str):
            raise ConfigError(f"{argument} takes the names of columns, not a {type(name).__name__}.")
        column = inputs.column_of(df, name, argument)
        kind = df.select(column).schema[0].dataType
        if isinstance(kind, types.StructType) and set(kind.names) >= _DETAILS_FIELDS:
            column = column["value"]
            kind = kind["value"].dataType
        return cls(column, kind, name).without_nan()

    def without_nan(self) -> Typed:
        """Replaces NaN, which is how pandas says null."""
        if not isinstance(self.kind, _FRACTIONS):
            return self
        return Typed(F.when(~F.isnan(self.column), self.column), self.kind, self.name)

    def field(self, name: str) -> Typed:
        assert isinstance(self.kind, types.StructType)
        found = [one for one in self.kind.fields if one.name == name]
        found = found or [one for one in self.kind.fields if one.name.lower() == name.lower()]
        if not found:
            raise ConfigError(
                f"{self.name} has no field {name!r}, which the truth has.{did_you_mean(name, self.kind.names)}"
            )
        return Typed(self.column[found[0].name], found[0].dataType, f"{self.name}.{name}").without_nan()

    def item(self, column: Column) -> Typed:
        """Returns `column` as an element of this array, or a value of this map."""
        assert isinstance(self.kind, types.ArrayType | types.MapType)
        kind = self.kind.elementType if isinstance(self.kind, types.ArrayType) else self.kind.valueType
        return Typed(column, kind, f"{self.name}[]").without_nan()

    def trimmed(self) -> Typed:
        """Returns a text without the white space round it."""
        if not isinstance(self.kind, types.StringType):
            return self
        return replace(self, column=F.regexp_replace(self.column, rf"\A{_SPACE}++|(?<!{_SPACE}){_SPACE}++\z", ""))

    @property
    def is_label(self) -> bool:
        return isinstance(self.kind, _LABELS)


def verdicts(df: DataFrame, truth: Typed, predicted: Typed) -> dict[str, Column]:
    """Returns whether each field is right, by its name. What is not a struct has one field, without a name.

    A row without a prediction has failed, and earns nothing for the fields whose truth is null.
    """
    found = {name: predicted.column.isNotNull() & _is_equal(*pair) for name, pair in _fields(truth, predicted).items()}
    try:
        df.select(*found.values()).schema  # noqa: B018 (Connect checks a plan only when asked about it)
    except Exception as error:
        raise ConfigError(f"{_cannot_compare(truth, predicted)} {first_line(error)}") from None
    return found


def _fields(truth: Typed, predicted: Typed) -> dict[str, tuple[Typed, Typed]]:
    """Pairs the fields of two structs by their names, down to those that are no structs."""
    if not isinstance(truth.kind, types.StructType):
        return {"": (truth, predicted)}
    if not isinstance(predicted.kind, types.StructType):
        raise _cannot_compare(truth, predicted)
    pairs = {}
    for name in truth.kind.names:
        for inner, pair in _fields(truth.field(name), predicted.field(name)).items():
            path = f"{name}.{inner}" if inner else name
            pairs[path] = pair
    return pairs


def unreadable_truth(truth: Typed, predicted: Typed) -> Column | None:
    """Returns a message for a row whose truth is a text that cannot be read as the prediction's type, else null.

    None where the types rule that out.
    """
    found = [_unreadable_field(*pair) for pair in _fields(truth, predicted).values()]
    messages = [message for message in found if message is not None]
    return F.coalesce(*messages) if messages else None


def _unreadable_field(truth: Typed, predicted: Typed) -> Column | None:
    if _are_collections(truth, predicted):
        other = predicted.item(F.lit(None))  # only its type matters
        if unreadable_truth(truth.item(F.lit(None)), other) is None:
            return None
        items = truth.column if isinstance(truth.kind, types.ArrayType) else F.map_values(truth.column)
        return F.array_min(F.transform(items, lambda item: cast(Column, unreadable_truth(truth.item(item), other))))
    if not isinstance(truth.kind, types.StringType) or isinstance(predicted.kind, types.StringType | types.NullType):
        return None
    is_unread = without_blanks(truth, predicted).column.isNotNull() & of_one_type(truth, predicted)[0].column.isNull()
    end = f"', which cannot be read as the {predicted.kind.simpleString()} that {predicted.name} is."
    return F.when(
        is_unread, F.concat(F.lit(f"{truth.name} has the value '"), F.substring(truth.column, 1, 80), F.lit(end))
    )


def of_one_type(truth: Typed, predicted: Typed) -> tuple[Typed, Typed]:
    """Reads text beside another type as that type, so that "Yes" is true and "3" is 3."""
    truth = truth.trimmed()
    predicted = predicted.trimmed()
    truth_is_text = isinstance(truth.kind, types.StringType)
    predicted_is_text = isinstance(predicted.kind, types.StringType)
    if truth_is_text == predicted_is_text:
        return truth, predicted
    text, other = (truth, predicted) if truth_is_text else (predicted, truth)
    if not isinstance(other.kind, types.AtomicType | types.NullType):
        raise _cannot_compare(truth, predicted)
    if isinstance(other.kind, types.NullType):
        return truth, predicted
    kind = _DECIMAL if isinstance(other.kind, types.IntegralType) else other.kind
    read = Typed(_try_cast(text.column, kind), kind, text.name)
    return (read, other) if truth_is_text else (other, read)


def _try_cast(text: Column, kind: types.DataType) -> Column:
    """Casts a text, and gives null for what does not fit, whatever spark.sql.ansi.enabled says.

    Spark 3.5 has no such method.
    """
    if isinstance(kind, types.BooleanType):
        lower = F.lower(text)
        return F.when(lower.isin("true", "yes", "y", "t", "1"), True).when(
            lower.isin("false", "no", "n", "f", "0"), False
        )
    if isinstance(kind, types.NumericType):
        number = F.when(text.rlike(_NUMBER), text).when(text.rlike(_WITH_THOUSANDS), F.translate(text, ",", ""))
        if isinstance(kind, _FRACTIONS):
            return number.cast(kind)
        return F.when(F.abs(number.cast("double")) < 1e28, number).cast(_DECIMAL)
    return F.try_to_timestamp(text).cast(kind)


def _is_equal(truth: Typed, predicted: Typed) -> Column:
    """Returns a comparison that is never null. What lies inside an array or a map is compared as a field is."""
    if isinstance(truth.kind, types.StructType):
        return reduce(operator.and_, (_is_equal(*pair) for pair in _fields(truth, predicted).values()), F.lit(True))
    if _are_collections(truth, predicted):
        is_equal = _have_equal_items(truth, predicted)
    else:
        is_equal = _are_equal_values(*of_one_type(truth, predicted))
    are_both_null = without_blanks(truth, predicted).column.isNull() & predicted.column.isNull()
    return are_both_null | F.coalesce(is_equal, F.lit(False))


def without_blanks(truth: Typed, predicted: Typed) -> Typed:
    """Returns the truth, in which a blank text beside another type is null, as an empty cell is."""
    if isinstance(truth.kind, types.StringType) and not isinstance(predicted.kind, types.StringType):
        return replace(truth, column=F.when(truth.trimmed().column != "", truth.column))
    return truth


def _are_collections(truth: Typed, predicted: Typed) -> bool:
    return isinstance(truth.kind, types.ArrayType | types.MapType) and type(truth.kind) is type(predicted.kind)


def _have_equal_items(truth: Typed, predicted: Typed) -> Column:
    def is_equal(one: Column, other: Column) -> Column:
        return _is_equal(truth.item(one), predicted.item(other))

    if isinstance(truth.kind, types.ArrayType):
        fit = F.size(truth.column) == F.size(predicted.column)
        each = F.zip_with(truth.column, predicted.column, is_equal)
    else:
        fit = F.array_sort(F.map_keys(truth.column)) == F.array_sort(F.map_keys(predicted.column))
        each = F.map_values(F.map_zip_with(truth.column, predicted.column, lambda _, one, other: is_equal(one, other)))
    return fit & F.forall(each, lambda one: one)


def _are_equal_values(left: Typed, right: Typed) -> Column:
    kinds = (left.kind, right.kind)
    one = left.column
    other = right.column
    are_numbers = [isinstance(kind, types.NumericType) for kind in kinds]
    if any(are_numbers) and any(isinstance(kind, types.BooleanType) for kind in kinds):
        return one.cast("double") == other.cast("double")
    if all(are_numbers) and any(isinstance(kind, _FRACTIONS) for kind in kinds):
        tolerance = _TOLERANCE if any(isinstance(kind, types.FloatType) for kind in kinds) else _TOLERANCE**2
        is_close = F.abs(one.cast("double") - other.cast("double")) <= tolerance * F.abs(one.cast("double"))
        return (one == other) | (is_close & (F.abs(one.cast("double")) < math.inf))
    return one == other


def _cannot_compare(truth: Typed, predicted: Typed) -> ConfigError:
    return ConfigError(
        f"{predicted.name} is {predicted.kind.simpleString()}, and cannot be compared with {truth.name}, which is "
        f"{truth.kind.simpleString()}. Cast one of them, or name a field."
    )
