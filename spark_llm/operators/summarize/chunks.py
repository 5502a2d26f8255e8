"""A table's rows as texts in groups, and each group's texts as chunks that fit the model's context."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import pandas as pd
from pyspark.sql import Column, DataFrame, Window
from pyspark.sql import functions as F
from pyspark.sql.pandas.functions import pandas_udf

from spark_llm.errors import RowError
from spark_llm.execution import plan
from spark_llm.execution.cutting import Cut, cut_texts
from spark_llm.requests.answerer import Answerer, check_size
from spark_llm.requests.frames import inputs
from spark_llm.requests.recipe import Recipe
from spark_llm.requests.template import Template, filled
from spark_llm.requests.text.packing import pack
from spark_llm.schema.json_text import as_text
from spark_llm.serving.connectors import Connector
from spark_llm.spark.frames import sql_row_hash
from spark_llm.transport.messages import Transport

# Spark cuts a group into segments by their bytes, and a task packs a segment by its tokens. No group that fits
# the context has this many bytes for each token.
_SEGMENT_BYTES_A_TOKEN = 64
_LARGEST_SEGMENT = 4 << 20
# With its offset, since a clock that is put back shows two hours alike.
_MOMENT = "yyyy-MM-dd HH:mm:ss.SSSSSS[XXX]"


def texts(df: DataFrame, recipe: Recipe, by: Sequence[Column], order_by: Sequence[Column]) -> DataFrame:
    """Returns each row's `keys`, `order`, `text` or `error`, and `hash`."""
    template, null_as = recipe.template, recipe.options.get("null_as")
    assert template

    def render(batches: Iterator[pd.Series]) -> Iterator[pd.DataFrame]:
        for batch in batches:
            rendered = [_rendered(template, row, null_as) for row in batch]
            yield pd.DataFrame(rendered, columns=["text", "kind", "message"], dtype=object)

    udf = pandas_udf(render, "text string, kind string, message string")  # type: ignore[call-overload]
    row = udf.asNondeterministic()(inputs.request(recipe, plan.field_columns(df, recipe), ()))
    rows = df.select(_struct(by).alias("keys"), _struct(order_by).alias("order"), row.alias("row"))
    error = "if(row.kind is null, null, struct(row.kind, row.message)) as error"
    rows = rows.selectExpr("keys", "order", "row.text", error)
    return rows.selectExpr("*", f"{sql_row_hash(rows, ('keys', 'order', 'text'))} as hash")


def with_group(rows: DataFrame) -> DataFrame:
    """Adds a text `group`, which is the same for the rows that `groupBy` would put together."""
    name = F.sha2(inputs.to_json([F.col("keys")], _MOMENT), 256)
    # Equal keys can be spelt differently: under a collation, or as 0.0 and -0.0.
    kinds = rows.schema["keys"].dataType.simpleString()
    can_differ = any(word in kinds for word in ("collate", "float", "double")) and "map<" not in kinds
    return rows.withColumn("group", F.min(name).over(Window.partitionBy("keys")) if can_differ else name)


def _struct(columns: Sequence[Column]) -> Column:
    return F.struct(*(one.alias(f"k{at}") for at, one in enumerate([*columns, F.lit(0)])))


def _rendered(template: Template, request: str, null_as: str | None) -> tuple[str | None, str | None, str | None]:
    """Returns the row's text, or the kind and the message of its error."""
    try:
        if not (values := inputs.decode(request)) or (given := filled(values, template.fields, null_as)) is None:
            return None, None, None
        parts = [as_text(value) for value in given]
        check_size(template.size(parts))
    except RowError as error:
        return None, error.kind, str(error)
    return template.render(parts), None, None


def segment_bytes(budget: int) -> int:
    return min(_LARGEST_SEGMENT, _SEGMENT_BYTES_A_TOKEN * budget)


def segments(texts: DataFrame, budget: int) -> DataFrame:
    """Cuts each group's texts into segments, with the columns `group`, `segment` and `texts`.

    Ties in the order go by the text.
    """
    before = "partition by group order by order, text rows between unbounded preceding and 1 preceding"
    start = f"coalesce(sum(octet_length(text) + 2) over ({before}), 0) as start"
    placed = texts.selectExpr("group", "text", start)
    grouped = placed.groupBy("group", F.expr(f"start div {segment_bytes(budget)} as segment"))
    return grouped.agg(F.expr("sort_array(collect_list(struct(start, text))).text as texts"))


def chunks(segments: DataFrame, budget: int, connector: Connector) -> DataFrame:
    """Gives `group`, `order` and `text` again, and `is_whole` for a group's only chunk."""

    def packer(transport: Transport) -> Cut:
        answerer = Answerer({"cache": False}, transport)

        async def count(text: str) -> int:
            return await answerer.count_tokens({"prompt": answerer.markers.escape(text), "add_special_tokens": False})

        return lambda texts: pack(texts, budget, count)

    numbered = cut_texts(segments, packer, connector)
    is_whole = "count(*) over (partition by group) = 1 as is_whole"
    return numbered.selectExpr("group", "struct(segment, number) as order", "text", is_whole)
