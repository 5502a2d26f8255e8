"""Cuts texts into chunks on the executors, where a server can count their tokens."""

from __future__ import annotations

from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, closing

import pandas as pd
from pyspark.sql import DataFrame

from spark_llm.errors import leaving_task
from spark_llm.execution.ordered_map import Handler, OrderedMap
from spark_llm.requests.frames import inputs
from spark_llm.serving.connectors import Connector
from spark_llm.transport.messages import Transport

Cut = Callable[[list[str]], Awaitable[list[str]]]
_ROWS_AT_ONCE = 16


def cut_texts(rows: DataFrame, cutter: Callable[[Transport], Cut], connector: Connector) -> DataFrame:
    """Replaces the last column, `texts`, by the `number` and the `text` of each chunk that they are cut into."""

    @asynccontextmanager
    async def open_handler() -> AsyncIterator[Handler[list[str], list[str]]]:
        async with connector.open() as transport:
            yield Handler(cutter(transport), lambda: _ROWS_AT_ONCE)

    def cut_partition(batches: Iterator[pd.DataFrame]) -> Iterator[pd.DataFrame]:
        other_columns: deque[pd.DataFrame] = deque()

        def read() -> Iterator[list[list[str]]]:
            for batch in batches:
                other_columns.append(batch.drop(columns="texts"))
                yield [list(texts) for texts in batch["texts"]]

        with leaving_task(), closing(OrderedMap(open_handler, inputs.size_of, inputs.size_of).run(read())) as chunks:
            for batch in chunks:
                yield other_columns.popleft().assign(texts=pd.Series(batch, dtype=object).to_numpy())

    schema = ", ".join(f"{name} {kind}" for name, kind in rows.dtypes)
    return rows.mapInPandas(cut_partition, schema).selectExpr(*rows.columns[:-1], "posexplode(texts) as (number, text)")
