"""The two tables of a match: a copy of each one's rows, and its items."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from pyspark.sql import Column, DataFrame, types
from pyspark.sql import functions as F

from spark_llm.display import counted
from spark_llm.errors import ConfigError, SparkLLMError
from spark_llm.execution.runner import CHANGED, Checksum
from spark_llm.log import logger
from spark_llm.requests.frames import inputs
from spark_llm.spark.frames import sql_row_hash
from spark_llm.spark.workspace import Workspace

CHARACTERS_READ = 10_000
_LEAST_CHARACTERS_A_FIELD = 200


@dataclass(frozen=True)
class Compared:
    """A user's DataFrame, and its columns that are compared."""

    df: DataFrame
    name: str
    """As messages call it."""
    fields: Sequence[Column]
    vector: Column | None
    on: Sequence[Column]
    kinds_of_on: Sequence[types.DataType]
    """The type as which each of those is compared."""


class Side:
    """`rows` has each `row` and its `item`, which is null for a row that nothing can match.

    `items` has the `item`, its `scope` under `on`, its `fields`, their `text`, any `vector`, and the count of its
    `rows`. It leaves out those that cannot be searched. An item is a distinct text in a scope.
    """

    def __init__(self, workspace: Workspace, compared: Compared) -> None:
        self._workspace, self.name = workspace, compared.name
        self.has_vectors = compared.vector is not None
        self.rows = workspace.keep(_with_items(compared), is_users_query=True)
        self.row_hash = sql_row_hash(self.rows, ("row", "item"))
        self._as_read = self.rows
        found = workspace.totals(
            self.rows,
            rows="count(*)",
            hashes=f"sum({self.row_hash})",
            searched=f"count_if({self._is_searched})",
            partly_null="count_if(item is not null and not is_whole)",
            with_item="count(item)",
            text_bytes="coalesce(sum(octet_length(text)), 0)",
            widths="array(min(array_size(vector)), max(array_size(vector)))" if self.has_vectors else "array()",
        )
        self._seen = Checksum(found.rows, found.hashes or 0)
        self.count: int = found.searched
        """Of the rows that are searched."""
        self.partly_null: int = found.partly_null
        self.lacks_vectors = found.with_item > found.searched
        self.widths: set[int] = {width for width in found.widths if width is not None}
        self.mean_bytes: float = found.text_bytes / max(1, found.rows) + 4 * max(self.widths, default=0)
        if left_out := found.rows - found.searched:
            lacks = ["text"] if compared.fields else []
            lacks += ["usable vector"] if self.has_vectors else []
            lacks += ["value in a column of on="] if compared.on else []
            logger.warning(
                "%s has %s with no %s. The search leaves such rows out.",
                self.name,
                counted(left_out, "row"),
                " or no ".join(lacks),
            )

    def find_items(self) -> None:
        same = [f"first({name}) as {name}" for name in ("scope", "fields", "text", "is_whole")]
        # Equal texts may have vectors that differ in their last digits.
        vector = ["min_by(vector, xxhash64(vector)) as vector"] if self.has_vectors else []
        counts = ["count(*) as rows", "min(digest) != max(digest) as is_collision"]
        while True:
            grouped = self.rows.where(self._is_searched).groupBy("item")
            self.items = self._workspace.keep(grouped.agg(*map(F.expr, [*counts, *same, *vector])))
            distinct, collisions = self._workspace.totals(
                self.items, count="count(*)", collisions="collect_list(if(is_collision, item, null))"
            )
            self.distinct: int = distinct
            if not collisions:
                return
            is_shared = F.col("item").isin(collisions)
            self.rows = self.rows.withColumn(
                "item", F.when(is_shared, F.xxhash64("item", "digest")).otherwise(F.col("item"))
            )

    def without_vector(self) -> DataFrame:
        """Returns each `item` that has a text, but no vector by which to search."""
        items = self.rows.where("item is not null and vector is null").select("item").distinct()
        return items.join(self.items.hint("merge"), "item", "left_anti")

    def check_unchanged(self) -> None:
        found = self._workspace.totals(self._as_read, rows="count(*)", hashes=f"sum({self.row_hash})")
        if Checksum(found.rows, found.hashes or 0) != self._seen:
            raise SparkLLMError(CHANGED)

    @property
    def _is_searched(self) -> str:
        return "item is not null and vector is not null" if self.has_vectors else "item is not null"


def read_sides(workspace: Workspace, tables: Sequence[Compared], k: int, slots: int) -> tuple[Side, Side]:
    """Returns the left side and the right. One table is both, and its items are then not paired with themselves."""
    sides = [Side(workspace, compared) for compared in tables]
    left, right = sides[0], sides[-1]
    if len(widths := left.widths | right.widths) > 1:
        raise ConfigError(
            f"features has vectors of {min(widths):,} numbers and of {max(widths):,}. Embed every row with one model."
        )
    workspace.fit_to(round(sum(side.count * side.mean_bytes for side in sides) + left.count * k * 400), slots)
    for side in sides:
        side.find_items()
    return left, right


def _with_items(compared: Compared) -> DataFrame:
    fields = compared.fields
    columns = {
        "row": F.struct("*"),
        "scope": _struct(compared.on),
        "fields": _struct(fields),
        "text": text_of(fields),
        "is_whole": _has_no_null(fields),
        **({} if compared.vector is None else {"vector": compared.vector}),
    }
    rows = compared.df.select(*(column.alias(name) for name, column in columns.items()))
    on = [_as_kind(rows, f"scope.f{at}", kind) for at, kind in enumerate(compared.kinds_of_on)]
    if compared.vector is not None:
        # array_contains gives null for an array that has a null.
        has_only_numbers = "not array_contains(vector, float('NaN'))"
        has_a_length = "greatest(array_max(vector), -array_min(vector)) between 1e-30 and 1e30"
        rows = rows.withColumn("vector", F.expr(f"if({has_only_numbers} and {has_a_length}, vector, null)"))
    if fields:
        kind = rows.schema["fields"].dataType
        assert isinstance(kind, types.StructType)
        parts = [(F.col(f"fields.{one.name}"), one.dataType) for one in kind.fields[:-1]]
        has_content = _any([_has_content(*part) for part in parts])
        contents = [_as_bytes(*part) for part in parts]
        hashes, digests = list(map(F.xxhash64, contents)), [F.coalesce(F.md5(one), F.lit("")) for one in contents]
    else:
        has_content, hashes, digests = F.col("vector").isNotNull(), [F.col("vector")], [F.hash("vector").cast("string")]
    # Samples are drawn by these 64 bits, and are group ids. The digest tells apart the texts that share them.
    item = F.xxhash64(F.lit(compared.name), _struct(on), *hashes)
    digest = F.md5(F.concat_ws(",", F.hash(_struct(on)).cast("string"), *digests))
    return rows.withColumns(
        {"scope": _struct(on), "item": F.when(has_content & _has_no_null(on), item), "digest": digest}
    )


def _as_kind(rows: DataFrame, name: str, kind: types.DataType) -> Column:
    """Converts a column. A text that is no value of that type becomes null, and so equals nothing."""
    if rows.select(name).dtypes[0][1] == "string":
        return F.expr(f"try_cast({name} as {kind.simpleString()})")
    return F.col(name).cast(kind)


def _has_content(value: Column, kind: types.DataType) -> Column:
    """Returns whether a value, or any that it holds, is neither null nor blank."""
    if isinstance(kind, types.StructType):
        return _any([_has_content(value[one.name], one.dataType) for one in kind.fields])
    if isinstance(kind, types.MapType):
        return _has_content(F.map_values(value), types.ArrayType(kind.valueType))
    if isinstance(kind, types.ArrayType):
        return F.exists(value, lambda inner: _has_content(inner, kind.elementType))
    return value.cast("string").rlike(r"(?U)\S")


def _any(conditions: Sequence[Column]) -> Column:
    return F.coalesce(F.array_contains(F.array(F.lit(False), *conditions), True), F.lit(False))


def _as_bytes(value: Column, kind: types.DataType) -> Column:
    """Encodes a value of any type. Spark's own hash refuses a map, passes over a null, and may follow a collation."""
    text = inputs.to_json([value]) if "<" in kind.simpleString() else value.cast("string")
    return text.cast("binary")


def text_of(fields: Sequence[Column]) -> Column:
    """Returns the text whose letters are compared."""
    each = max(_LEAST_CHARACTERS_A_FIELD, CHARACTERS_READ // max(1, len(fields)))
    starts = [F.substring(field.cast("string"), 1, each) for field in fields]
    return F.substring(F.concat_ws(" ", *starts), 1, CHARACTERS_READ)


def _has_no_null(columns: Sequence[Column]) -> Column:
    return ~_any([column.isNull() for column in columns])


def _struct(columns: Sequence[Column]) -> Column:
    """Returns a struct of the columns and one more field, since Parquet has no empty struct."""
    return F.struct(*(column.alias(f"f{at}") for at, column in enumerate([*columns, F.lit(0)])))
