"""Operations on any DataFrame that Spark lacks."""

from __future__ import annotations

from collections.abc import Sequence

from pyspark.sql import DataFrame, types


def union(frames: Sequence[DataFrame]) -> DataFrame:
    half = len(frames) // 2
    return union(frames[:half]).unionByName(union(frames[half:])) if half else frames[0]


def sql_row_hash(rows: DataFrame, names: Sequence[str]) -> str:
    """Returns SQL for a hash of those of these columns that Spark can hash.

    Its sum tells one set of rows from another.
    """
    kinds = {field.name: field.dataType for field in rows.schema}
    hashed = ["0", *(name for name in names if _can_be_hashed(kinds[name]))]
    return f"bigint(hash({', '.join(hashed)}))"


def _can_be_hashed(kind: types.DataType) -> bool:
    if isinstance(kind, types.StructType):
        return all(_can_be_hashed(field.dataType) for field in kind.fields)
    if isinstance(kind, types.ArrayType):
        return _can_be_hashed(kind.elementType)
    plain = types.NumericType | types.StringType | types.BinaryType | types.BooleanType | types.DateType
    return isinstance(kind, plain | types.TimestampType)
