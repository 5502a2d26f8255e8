"""The Spark plan of a call over a whole table: each row's request and its identity, and the requests' order."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest

from pyspark.sql import Column, DataFrame, Window
from pyspark.sql import functions as F

from spark_llm.errors import ConfigError, first_line
from spark_llm.requests.frames import inputs
from spark_llm.requests.frames.columns import IDENTITY, sample_errors
from spark_llm.requests.frames.fixed_texts import refuse_fields_in
from spark_llm.requests.frames.parts import Part, RowValues
from spark_llm.requests.recipe import Recipe
from spark_llm.serving.driver.backends import Capacity

BLOCK_BYTES = 128
_MOST_BLOCKS = 256
_MOST_TASKS = 10_000
# The last rows of a task leave its server half empty, unless another task runs beside it.
_ROWS_A_TASK_ALONE = 64
_ROWS_A_TASK_AMONG_OTHERS = 8
_DRAWS_A_COLUMN = 1 << 40


@dataclass(frozen=True)
class Load:
    """The requests that are still to be sent."""

    requests: int
    mean_bytes: int
    skew: float
    """The length of the request that a random byte belongs to, over the mean length."""

    @classmethod
    def of(cls, requests: int, size: float | None, squares: float | None) -> Load:
        """Makes a Load from the aggregates in MEASURES."""
        return cls(requests, int(size / requests), (squares or 0) * requests / size**2) if size else cls(0, 0, 1.0)


MEASURES = {
    "requests": "count(request)",
    "size": "sum(double(octet_length(request)))",
    "squares": "sum(pow(octet_length(request), 2))",
}


EarlierKeys = Callable[[Part, RowValues], "Column | None"]


def check_columns(df: DataFrame, recipe: Recipe) -> None:
    """Raises ConfigError, with the argument's name, if the recipe reads what the DataFrame does not have."""
    refuse_fields_in("system", recipe.options.get("system"), df.columns)
    field_columns(df, recipe)
    for name, column in zip_longest(recipe.per_row, recipe.option_columns, fillvalue="images"):
        inputs.check_resolves(df, column, f"{name} is a column")  # type: ignore[arg-type]
    if (where := recipe.options.get("where")) is not None:
        try:
            df.where(where).schema  # noqa: B018 (Connect checks a plan only when asked about it)
        except Exception as error:
            raise ConfigError(f"where is not a condition on this DataFrame: {first_line(error)}") from None


def field_columns(df: DataFrame, recipe: Recipe) -> list[Column]:
    return [inputs.column_of(df, name, "The template") for name in recipe.fields]


def keyed(
    df: DataFrame,
    parts: Sequence[Part],
    earlier_keys: EarlierKeys = lambda part, values: None,
    extras: Mapping[str, Column] | None = None,
) -> DataFrame:
    """Returns the input's columns as c0, c1, ..., so that no name can clash, then `extras`, and each part's own
    columns.

    Those are its `request` and the IDENTITY of that, and `earlier_keys` for a store that has an older format.
    """
    columns = dict(extras or {})
    for part in parts:
        columns.update({part.name(name): one for name, one in _request_columns(df, part, earlier_keys).items()})
    names = [f"c{index}" for index in range(len(df.columns))]
    rows = df.select("*", *columns.values()).toDF(*names, *columns)
    hashed = [part.name("keyed") if part.name("keyed") in columns else part.name("request") for part in parts]
    keys = [
        f"sha2(concat('{part.task}', {one}), 256) as {part.name('key')}"
        for part, one in zip(parts, hashed, strict=True)
    ]
    only_in_keys = {name for part in parts for name in part.recipe.key_fields if name not in part.recipe.fields}
    told_apart_by = [name for name, given in zip(names, df.columns, strict=True) if given not in only_in_keys]
    rows = rows.selectExpr("*", *keys).withColumns({part.name("draw"): _draw(part, told_apart_by) for part in parts})
    return rows.drop(*(part.name(name) for part in parts for name in ("keyed", "sampled")))


def _request_columns(df: DataFrame, part: Part, earlier_keys: EarlierKeys) -> dict[str, Column]:
    recipe = part.recipe
    fields, given = field_columns(df, recipe), recipe.option_columns
    options, limit, columns = list(given), F.lit(recipe.options.get("max_tokens", 0)), {}
    if not recipe.is_greedy:
        own = dict(zip(recipe.per_row, options, strict=False))
        columns["sampled"] = own["seed"].isNull() if "seed" in own else F.lit(True)
        if "temperature" in own:
            is_zero = own["temperature"].cast("string").rlike(r"^0(\.0*)?(E-\d+)?$")
            columns["sampled"] &= ~F.coalesce(is_zero, F.lit(getattr(recipe, "temperature", 1) == 0))
    if "max_tokens" in recipe.per_row:
        at = recipe.per_row.index("max_tokens")
        columns["keyed"] = inputs.request(recipe, fields, [*options[:at], *options[at + 1 :]])
        options[at] = _token_limit(options[at])
        limit = F.coalesce(options[at], limit)
    columns.update(request=inputs.request(recipe, fields, options), max_tokens=limit.cast("long"))
    if (keys := earlier_keys(part, RowValues(fields, given, columns.get("keyed", columns["request"])))) is not None:
        columns["earlier_keys"] = keys
    if recipe.key_fields:
        columns["keyed"] = inputs.request(recipe, [*map(inputs.named, recipe.key_fields)], options)
    return columns


def _token_limit(column: Column) -> Column:
    """Returns a row's own max_tokens.

    Every value that is not a valid limit becomes -1, which its row is refused for.
    """
    text = column.cast("string")
    is_valid = text.rlike(r"^[1-9]\d{0,9}$") & (F.typeof(column) != "string")
    return F.when(is_valid, text.cast("long")).when(column.isNotNull(), -1)


def _draw(part: Part, names: list[str]) -> Column:
    """Numbers sampled duplicates, so that they stay apart.

    The order follows from the rows alone. If Spark numbered a lost partition again in another order, the shuffle
    that follows would lose some rows and double others.
    """
    if part.recipe.is_greedy or "seed" in part.recipe.options:
        return F.lit(0).cast("long")
    is_sampled = ~F.col(part.name("request")).startswith(inputs.IS_REFUSED) & F.col(part.name("sampled"))
    order = F.when(is_sampled, F.xxhash64(inputs.to_json([F.col(name) for name in names])))
    number = F.row_number().over(Window.partitionBy(part.name("key"), part.name("max_tokens")).orderBy(order)) - 1
    return F.when(is_sampled, number.cast("long") + part.twins * _DRAWS_A_COLUMN).otherwise(0)


def stacked(rows: DataFrame, parts: Sequence[Part], columns: Sequence[str], shared: Sequence[str] = ()) -> DataFrame:
    """Returns a row for each row and part that has a request. A union would read the frame once for each part."""
    each = [
        [f"{part.number} as part", *(f"{part.name(name)} as {name}" for name in columns), *shared] for part in parts
    ]
    structs = ", ".join(f"struct({', '.join(one)})" for one in each)
    selected = [f"inline(array({structs}))"] if len(parts) > 1 else each[0]
    return rows.selectExpr(*selected).where(f"request != '{inputs.NO_VALUES}'")


def without_answered(requests: DataFrame, parts: Sequence[Part]) -> DataFrame:
    """Leaves each row with either its `request` or its `stored` record.

    A request for further samples takes the stored ones along.
    """
    errors, lacking = sample_errors("stored.extras"), []
    for part in parts:
        if count := part.recipe.options.get("n"):
            first = f"slice({errors}, 1, {count})"
            # With a seed, a sample would fail again in the same way.
            usable = first if part.recipe.is_repeatable else f"filter({first}, kind -> kind is null)"
            lacking.append(f"(part = {part.number} and {errors} is not null and size({usable}) < {count})")
    if not lacking:
        return requests.withColumn("request", F.expr("if(stored is null, request, null)"))
    lacks = F.expr(" or ".join(lacking))
    extended = F.expr("""concat(left(request, length(request) - 1), ',"v_earlier":', stored.extras, '}')""")
    request = F.when(F.col("stored").isNull(), F.col("request")).when(lacks, extended)
    return requests.withColumns({"request": request, "stored": F.when(lacks, None).otherwise(F.col("stored"))})


def task_count(load: Load, capacity: Capacity) -> int:
    """Returns the number of Spark tasks for a load.

    Every slot gets a task, if there is work for it. More than that lets Spark even out uneven work.
    """
    if load.requests <= capacity.servers * capacity.window:
        return max(1, min(load.requests, capacity.servers))
    shares_server = capacity.slots > capacity.servers
    size = capacity.sequences * (_ROWS_A_TASK_AMONG_OTHERS if shares_server else _ROWS_A_TASK_ALONE)
    for_skew = min(16, round(2 * load.skew)) if load.skew > 1.25 else 1
    rounds = max(math.ceil(load.requests / capacity.slots / size), for_skew)
    return max(1, min(load.requests, capacity.slots * min(rounds, 64, max(1, _MOST_TASKS // capacity.slots))))


def with_blocks(requests: DataFrame) -> DataFrame:
    """Adds `blocks`, one hash for each block of the request.

    Sorting by them puts shared prefixes together, as sorting the text would, with a key a thirtieth the size, and
    scatters unrelated rows so that the long ones spread.
    """
    starts = f"sequence(1, length(data), {BLOCK_BYTES})"
    hashes = f"transform({starts}, start -> hash(substr(data, start, {BLOCK_BYTES})))"
    start = f"substr(cast(substr(request, 1, {_MOST_BLOCKS * BLOCK_BYTES}) as binary), 1, {_MOST_BLOCKS * BLOCK_BYTES})"
    # As a lambda's variable the bytes are read in place; as a column, each block would copy them all.
    return requests.selectExpr("*", f"transform(array({start}), data -> {hashes})[0] as blocks")


def in_prefix_order(requests: DataFrame, tasks: int, with_adapters: Sequence[Part] = ()) -> DataFrame:
    """Sorts the requests into ranges of equal size, so that a huge group or a prefix common to all is split too.

    `with_adapters` are the call's parts, if the server has adapters. A request's adapter then comes first, since vLLM
    runs only a few at a time, and caches each one's prefixes apart.
    """
    # A first field that ends within the first block is a shared prefix too, which the blocks' hashes do not show.
    first_block = f"string(substr(binary(left(request, {BLOCK_BYTES})), 1, {BLOCK_BYTES}))"
    leading = {"lead": F.expr(f"""hash(substring_index({first_block}, ',"v1":', 1))""")}
    if with_adapters:
        leading = {"adapter": F.coalesce(*map(_adapter_of, with_adapters)), **leading}
    order = [*leading, "blocks", *IDENTITY, "part"]
    ranged = requests.withColumns(leading).select(*order, "request").repartitionByRange(tasks, *order)
    return ranged.sortWithinPartitions(*order).drop(*leading, "blocks")


def _adapter_of(part: Part) -> Column:
    """Returns the adapter of a request of this part, and null for the other parts' requests."""
    of_all = F.lit(part.recipe.options.get("adapter") or "")
    of_row = part.recipe.sql_model_of_row
    return F.when(F.col("part") == part.number, F.coalesce(F.expr(of_row), of_all) if of_row else of_all)
