"""Each group's texts, in order, as chunks that fit the model's context."""

from __future__ import annotations

from collections import deque
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, closing

import pandas as pd
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from spark_llm.errors import leaving_task
from spark_llm.execution.ordered_map import Handler, OrderedMap
from spark_llm.requests.answerer import Answerer
from spark_llm.requests.frames import inputs
from spark_llm.requests.text.packing import pack
from spark_llm.serving.connectors import Connector

# Spark cuts a group into segments by their bytes, and a task packs a segment by its tokens. No group that fits
# the context has this many bytes for each token.
_SEGMENT_BYTES_A_TOKEN = 64
_LARGEST_SEGMENT = 4 << 20
_SEGMENTS_AT_ONCE = 16


def segment_bytes(budget: int) -> int:
    return min(_LARGEST_SEGMENT, _SEGMENT_BYTES_A_TOKEN * budget)


def segments(texts: DataFrame, budget: int) -> DataFrame:
    """From `group`, `order` and `text`, gives `group`, `segment` and `texts`. Ties in the order go by the text."""
    before = "partition by group order by order, text rows between unbounded preceding and 1 preceding"
    start = f"coalesce(sum(octet_length(text) + 2) over ({before}), 0) as start"
    placed = texts.selectExpr("group", "text", start)
    grouped = placed.groupBy("group", F.expr(f"start div {segment_bytes(budget)} as segment"))
    return grouped.agg(F.expr("sort_array(collect_list(struct(start, text))).text as texts"))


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

            yield Handler(lambda texts: pack(texts, budget, count), lambda: _SEGMENTS_AT_ONCE)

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
    numbered = packed.selectExpr("group", "segment", "posexplode(texts) as (number, text)")
    is_whole = "count(*) over (partition by group) = 1 as is_whole"
    return numbered.selectExpr("group", "struct(segment, number) as order", "text", is_whole)
