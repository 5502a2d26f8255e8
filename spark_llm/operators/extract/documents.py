"""Cuts the documents that do not fit a request into chunks."""

from __future__ import annotations

from collections import deque
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, closing

import msgspec
import pandas as pd
from pyspark.sql import DataFrame

from spark_llm.errors import RowError, leaving_task
from spark_llm.execution.ordered_map import Handler, OrderedMap
from spark_llm.operators.extract.recipes import DocumentRecipe
from spark_llm.requests.frames import columns, inputs
from spark_llm.requests.frames.columns import IDENTITY
from spark_llm.serving.connectors import Connector

_DOCUMENTS_AT_ONCE = 16


def chunks(requests: DataFrame, recipe: DocumentRecipe, connector: Connector) -> DataFrame:
    """For each chunk: its document's IDENTITY, its `number`, and the Chunk as `json`. A document that fits has none."""

    @asynccontextmanager
    async def open_handler() -> AsyncIterator[Handler[list[str], list[str]]]:
        async with connector.open() as transport:
            answerer, encode = recipe.answerer(transport), msgspec.json.Encoder(decimal_format="number").encode

            async def cut(request: list[str]) -> list[str]:
                try:
                    return [encode(one).decode() for one in await answerer.chunks(inputs.decode(*request))]
                except RowError:  # it goes as a whole, and fails there or is split when it is refused
                    return []

            yield Handler(cut, lambda: _DOCUMENTS_AT_ONCE)

    def cut_partition(batches: Iterator[pd.DataFrame]) -> Iterator[pd.DataFrame]:
        identities: deque[list[tuple[object, ...]]] = deque()

        def read() -> Iterator[list[list[str]]]:
            for batch in batches:
                identities.append(list(batch[list(IDENTITY)].itertuples(index=False)))
                yield [[request] for request in batch["request"]]

        with leaving_task(), closing(OrderedMap(open_handler, inputs.size_of, inputs.size_of).run(read())) as found:
            for batch in found:
                pairs = zip(identities.popleft(), batch, strict=True)
                rows = [(*identity, *numbered) for identity, each in pairs for numbered in enumerate(each)]
                yield pd.DataFrame(rows, columns=[*IDENTITY, "number", "json"], dtype=object)

    return requests.select(*IDENTITY, "request").mapInPandas(
        cut_partition, f"{columns.ddl(IDENTITY)}, number int, json string"
    )
