"""The Spark plan of a call over a whole table: which requests are distinct, and their order and partitions."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from pyspark.sql import Column, DataFrame, Window
from pyspark.sql import functions as F

from spark_llm.driver.backends import Capacity
from spark_llm.errors import ConfigError, first_line
from spark_llm.rows.recipe import Recipe
from spark_llm.table import checkpoint_format_1, inputs
from spark_llm.table.columns import IDENTITY, from_record, is_skipped
from spark_llm.table.fixed_texts import refuse_fields_in

BLOCK_BYTES = 128
_MOST_BLOCKS = 256
_MOST_TASKS = 10_000
# Spark Connect takes a plan of fewer than 50 steps, the user's included, so no plan may deepen with each part.
_JOINS_IN_A_PLAN = 16
_OUTCOME = ("found", "is_skipped", "error_kind", "error_message", "finish_reason", "truncated")
# The last rows of a task leave its server half empty, unless another task runs beside it.
_ROWS_A_TASK_ALONE = 64
_ROWS_A_TASK_AMONG_OTHERS = 8


@dataclass(frozen=True)
class Load:
    requests: int
    mean_bytes: int
    skew: float
    """The length of the request that a random byte belongs to, over the mean length."""
    checksum: tuple[int, int] = (0, 0)


@dataclass(frozen=True)
class Part:
    """One of the columns that a call adds."""

    number: int
    recipe: Recipe
    task: str = ""
    format_1_task: str | None = None

    def name(self, column: str) -> str:
        return f"{column}_{self.number}"

    def renamed(self, *columns: str) -> list[Column]:
        """This part's number, and its columns under their plain names."""
        return [F.lit(self.number).alias("part"), *(F.col(self.name(one)).alias(one) for one in columns)]

    def of(self, frame: DataFrame, *columns: str) -> DataFrame:
        return frame.select(*self.renamed(*columns))


def stacked(frame: DataFrame, parts: Sequence[Part], *columns: str) -> DataFrame:
    """A row for each row and part. A union would read the frame, and repeat its plan, once for each part."""
    if len(parts) == 1:
        return parts[0].of(frame, *columns)
    return frame.select(F.inline(F.array(*(F.struct(*part.renamed(*columns)) for part in parts))))


def keyed(df: DataFrame, parts: Sequence[Part]) -> DataFrame:
    """The input's columns as c0, c1, ..., so that no name can clash, then each part's `request` and its identity."""
    columns = {part.name(name): column for part in parts for name, column in _request_columns(df, part).items()}
    try:
        selected = df.select("*", *columns.values())
        names = [f"c{index}" for index in range(len(selected.columns) - len(columns))]
    except Exception as error:
        reason = first_line(error)
        raise ConfigError(f"The template or an option reads a column that the DataFrame lacks: {reason}") from None
    keys = {}
    for part in parts:
        source = part.name("keyed") if part.name("keyed") in columns else part.name("request")
        keys[part.name("key")] = F.sha2(F.concat(F.lit(part.task), F.col(source)), 256)
    draws = {part.name("draw"): _draw(part, names).cast("long") for part in parts}
    rows = selected.toDF(*names, *columns).withColumns(keys).withColumns(draws)
    return rows.drop(*(part.name(name) for part in parts for name in ("keyed", "sampled")))


def field_columns(df: DataFrame, recipe: Recipe) -> list[Column]:
    return [inputs.column_of(df, name, "The template") for name in recipe.fields]


def _request_columns(df: DataFrame, part: Part) -> dict[str, Column]:
    recipe, where = part.recipe, part.recipe.options.get("where")
    refuse_fields_in("system", recipe.options.get("system"), df.columns)
    fields, is_wanted = field_columns(df, recipe), F.lit(True) if where is None else inputs.condition(where)
    options, limit = list(recipe.option_columns), F.lit(recipe.options.get("max_tokens", 0))
    sampled = F.lit(not recipe.is_repeatable)
    if "seed" in recipe.per_row and not recipe.is_greedy:
        sampled = options[recipe.per_row.index("seed")].isNull()
    columns = {"sampled": sampled & is_wanted}
    if part.format_1_task:
        columns["format_1_key"] = F.when(
            is_wanted, checkpoint_format_1.key(part.format_1_task, fields, options, recipe)
        )
    if "max_tokens" in recipe.per_row:
        at = recipe.per_row.index("max_tokens")
        columns["keyed"] = inputs.request(recipe, fields, [*options[:at], *options[at + 1 :]])
        options[at] = _token_limit(options[at])
        limit = F.coalesce(options[at], limit)
    request = inputs.request(recipe, fields, options)
    return {**columns, "request": request, "max_tokens": limit.cast("long")}


def _token_limit(column: Column) -> Column:
    """Every value that is not a valid limit becomes -1, which its row is refused for."""
    text = column.cast("string")
    return F.when(text.rlike(r"^[1-9]\d{0,9}$") & (F.typeof(column) != "string"), text.cast("long")).when(
        column.isNotNull(), -1
    )


def _draw(part: Part, names: list[str]) -> Column:
    """Numbers sampled duplicates, so that they stay apart.

    The order follows from the rows alone. If Spark numbered a lost partition again in another order, the shuffle
    that follows would lose some rows and double others.
    """
    if part.recipe.is_greedy or "seed" in part.recipe.options:
        return F.lit(0)
    order = F.xxhash64(inputs.to_json([F.col(name) for name in names]))
    number = F.row_number().over(Window.partitionBy(part.name("key"), part.name("max_tokens")).orderBy(order)) - 1
    return F.when(F.col(part.name("sampled")), number).otherwise(0)


def distinct_requests(rows: DataFrame, parts: Sequence[Part]) -> DataFrame:
    """With the number of `rows` that each stands for."""
    requests = stacked(rows, parts, *IDENTITY, "request")
    return requests.groupBy("part", *IDENTITY, "request").agg(F.count("*").alias("rows"))


def without_answered(requests: DataFrame, stored: Sequence[DataFrame | None]) -> DataFrame:
    """A request that has its answer among its part's `stored` becomes null. Its row stays, for the checksum."""
    each = [one.select(F.lit(at).alias("part"), *IDENTITY) for at, one in enumerate(stored) if one is not None]
    if not each:
        return requests
    found = union(each).withColumn("found", F.lit(True)).hint("merge")
    request = F.when(F.col("found").isNull(), F.col("request"))
    return requests.join(found, ["part", *IDENTITY], "left").withColumn("request", request).drop("found")


def measure(requests: DataFrame) -> Load:
    size = F.octet_length("request").cast("double")
    sums = requests.agg(F.count("request"), F.sum(size), F.sum(size * size), *_checksum(F.col("rows")))
    count, total, squares, *seen = sums.collect()[0]
    mean, skew = (int(total / count), squares * count / total**2) if count else (0, 1.0)
    return Load(count, mean, skew, (seen[0] or 0, seen[1] or 0))


def _checksum(rows: Column) -> list[Column]:
    """Two sums that tell one set of rows from another."""
    return [F.sum(rows).alias("rows"), F.sum(F.hash(*IDENTITY).cast("long") * rows).alias("hashes")]


def task_count(load: Load, capacity: Capacity) -> int:
    """Every slot gets a task. More than that lets Spark even out uneven work, at a cost for each task."""
    shares_server = capacity.slots > capacity.servers
    size = capacity.sequences * (_ROWS_A_TASK_AMONG_OTHERS if shares_server else _ROWS_A_TASK_ALONE)
    for_skew = min(16, round(2 * load.skew)) if load.skew > 1.25 else 1
    rounds = max(math.ceil(load.requests / capacity.slots / size), for_skew)
    return max(1, min(load.requests, capacity.slots * min(rounds, 64, max(1, _MOST_TASKS // capacity.slots))))


def with_blocks(requests: DataFrame) -> DataFrame:
    """One hash for each block of the request. Sorting by them puts shared prefixes together, as sorting the
    text would, with a key a thirtieth the size, and scatters unrelated rows so that the long ones spread."""
    starts = f"sequence(1, least(length(data), {_MOST_BLOCKS * BLOCK_BYTES}), {BLOCK_BYTES})"
    hashes = f"transform({starts}, start -> hash(substr(data, start, {BLOCK_BYTES})))"
    # As a lambda's variable the bytes are read in place; as a column, each block would copy them all.
    return requests.withColumn("blocks", F.expr(f"transform(array(cast(request as binary)), data -> {hashes})[0]"))


def in_prefix_order(requests: DataFrame, tasks: int) -> DataFrame:
    """Ranges of equal size, so that one huge group, or a prefix common to all, is split like any other."""
    order = ["blocks", *IDENTITY, "part"]
    ranged = requests.repartitionByRange(tasks, *order)
    return ranged.sortWithinPartitions(*order).drop("blocks")


def union(frames: Sequence[DataFrame]) -> DataFrame:
    half = len(frames) // 2
    return union(frames[:half]).unionByName(union(frames[half:])) if half else frames[0]


def joined(
    rows: DataFrame,
    names: list[str],
    parts: Sequence[Part],
    records: Sequence[DataFrame],
    keep: Callable[[DataFrame], DataFrame],
) -> DataFrame:
    """Each row with every part's `answer`, and with what `outcomes` reads."""
    result = rows.select(*names, *(part.name(name) for part in parts for name in IDENTITY))
    for part, found in zip(parts, records, strict=True):
        if part.number and part.number % _JOINS_IN_A_PLAN == 0:
            result = keep(result)
        found = found.withColumns({"found": F.lit(True), "is_skipped": is_skipped()})
        own = [F.col(name).alias(part.name(name)) for name in (*IDENTITY, *_OUTCOME)]
        answers = found.select(from_record(part.recipe).alias(part.name("answer")), *own)
        # A broadcast would bring the answers to the driver, and time out while they are being made.
        result = result.join(answers.hint("merge"), [part.name(name) for name in IDENTITY], "left")
    return result


def outcomes(result: DataFrame, parts: Sequence[Part]) -> DataFrame:
    cut = F.count_if(F.col("finish_reason") == "length").alias("cut_off"), F.count_if("truncated").alias("truncated")
    example = F.min("error_message").alias("example")
    each = stacked(result, parts, *IDENTITY, *_OUTCOME)
    return each.groupBy("part", "found", "error_kind", "is_skipped").agg(*_checksum(F.lit(1)), *cut, example)
