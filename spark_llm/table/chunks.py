"""Each group's texts, in order, as chunks that fit the model's context."""

from __future__ import annotations

from collections import deque
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, closing

import pandas as pd
from pyspark.sql import DataFrame, Window
from pyspark.sql import functions as F

from spark_llm.driver.connectors import Connector
from spark_llm.errors import leaving_task
from spark_llm.rows.answerer import Answerer
from spark_llm.rows.packing import pack
from spark_llm.table import inputs
from spark_llm.table.ordered_map import Handler, OrderedMap

# Spark cuts a group into segments by their bytes, and a task packs a segment by its tokens. No group that fits
# the context has this many bytes for each token.
_SEGMENT_BYTES_A_TOKEN = 64
_LARGEST_SEGMENT = 4 << 20
_SEGMENTS_AT_ONCE = 16


def segment_bytes(budget: int) -> int:
    return min(_LARGEST_SEGMENT, _SEGMENT_BYTES_A_TOKEN * budget)


def segments(texts: DataFrame, budget: int) -> DataFrame:
    """From `group`, `order` and `text`, gives `group`, `segment` and `texts`. Ties in the order go by the text."""
    window = Window.partitionBy("group").orderBy("order", "text").rowsBetween(Window.unboundedPreceding, 0)
    size = F.octet_length("text") + 2
    placed = texts.select("group", "text", (F.sum(size).over(window) - size).alias("start"))
    grouped = placed.groupBy("group", F.floor(F.col("start") / segment_bytes(budget)).alias("segment"))
    return grouped.agg(F.sort_array(F.collect_list(F.struct("start", "text")))["text"].alias("texts"))


def chunks(segments: DataFrame, budget: int, connector: Connector) -> DataFrame:
    """Gives `group`, `order` and `text` again, and `is_whole` for a group's only chunk."""

    @asynccontextmanager
    async def open_handler() -> AsyncIterator[Handler[list[str], list[str]]]:
        async with connector.open() as transport:
            answerer = Answerer({"cache": False}, transport)

            async def count(text: str) -> int:
                return await answerer.count_tokens(
                    {"prompt": answerer.markers.escape(text), "add_special_tokens": False}
                )

            yield Handler(lambda texts: pack(texts, budget, count), _SEGMENTS_AT_ONCE)

    def pack_partition(batches: Iterator[pd.DataFrame]) -> Iterator[pd.DataFrame]:
        places: deque[pd.DataFrame] = deque()

        def read() -> Iterator[list[list[str]]]:
            for batch in batches:
                places.append(batch[["group", "segment"]])
                yield [list(texts) for texts in batch["texts"]]

        with leaving_task(), closing(OrderedMap(open_handler, inputs.size_of, inputs.size_of).run(read())) as packed:
            for batch in packed:
                yield places.popleft().assign(texts=pd.Series(batch, dtype=object).to_numpy())

    packed = segments.mapInPandas(pack_partition, "group string, segment long, texts array<string>")
    numbered = packed.select("group", "segment", F.posexplode("texts").alias("number", "text"))
    is_whole = F.count("*").over(Window.partitionBy("group")) == 1
    return numbered.select("group", F.struct("segment", "number").alias("order"), "text", is_whole.alias("is_whole"))
