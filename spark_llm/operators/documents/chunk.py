"""`chunk`: a row for each piece of a long text, by the served model's own tokens."""

from __future__ import annotations

from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import asynccontextmanager, closing
from dataclasses import dataclass, replace
from typing import Any

import pandas as pd
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql.pandas.functions import pandas_udf

from spark_llm.errors import ConfigError, leaving_task
from spark_llm.execution.ordered_map import Handler, OrderedMap
from spark_llm.execution.outcome import no_failed_rows
from spark_llm.execution.runner import CallSettings, Runner
from spark_llm.execution.task import Record, check_frame
from spark_llm.operators.documents.spans import LEAST_TOKENS, spans
from spark_llm.requests.answerer import Answerer
from spark_llm.requests.frames import inputs
from spark_llm.serving.connectors import Connector
from spark_llm.serving.driver.backends import Backend
from spark_llm.spark import executor_copies, jobs, session_settings

_TEXTS_AT_ONCE = 16
_TEXTS_A_BATCH = {"spark.sql.execution.arrow.maxRecordsPerBatch": "32"}
_PIECES = "array<struct<text: string, start: int, end: int>>"
Piece = dict[str, Any]


@dataclass(frozen=True)
class Cutter:
    connector: Connector
    tokens: int | None
    overlap: int

    def __post_init__(self) -> None:
        if self.tokens is not None and (type(self.tokens) is not int or self.tokens < LEAST_TOKENS):
            raise ConfigError(f"tokens must be a whole number, {LEAST_TOKENS} or more, not {self.tokens!r}.")
        if type(self.overlap) is not int or self.overlap < 0:
            raise ConfigError(f"overlap must be a whole number of tokens, 0 or more, not {self.overlap!r}.")
        if self.tokens is not None:
            self._check_overlap(self.tokens)

    def _check_overlap(self, tokens: int) -> None:
        if self.overlap > min(tokens // 2, tokens - LEAST_TOKENS):
            raise ConfigError(f"overlap={self.overlap} is too much for chunks of {tokens:,} tokens. Use at most half.")

    def cut(self, batches: Iterable[pd.Series]) -> Iterator[pd.Series]:
        """Yields the pieces of each text, which comes as UTF-8."""
        ordered = OrderedMap(self._open, lambda text: len(text or b""), inputs.size_of)
        with leaving_task(), closing(ordered.run(batch.tolist() for batch in batches)) as results:
            for pieces in results:
                yield pd.Series(pieces, dtype=object)

    @asynccontextmanager
    async def _open(self) -> AsyncIterator[Handler[bytes | None, list[Piece]]]:
        async with self.connector.open() as transport:
            server = Answerer({"cache": False}, transport)
            tokens = self.tokens or await _what_the_context_holds(server)
            self._check_overlap(tokens)

            async def count(text: str) -> int:
                return await server.count_tokens({"prompt": text, "add_special_tokens": False})

            async def pieces(encoded: bytes | None) -> list[Piece]:
                text = (encoded or b"").decode(errors="replace")
                found = await spans(text, tokens, self.overlap, count)
                return [{"text": text[start:end], "start": start, "end": end} for start, end in found]

            yield Handler(pieces, lambda: _TEXTS_AT_ONCE)


async def _what_the_context_holds(server: Answerer) -> int:
    """Returns the context without the special tokens that the model puts round a text."""
    if not (server.can_tokenize and server.info.max_model_len):
        raise ConfigError(f"{server.info.model} does not say what its context holds. Pass tokens=.")
    bare = await server.count_tokens({"prompt": "Hi", "add_special_tokens": False})
    return server.info.max_model_len - (await server.count_tokens({"prompt": "Hi"}) - bare)


def chunk(
    backend: Backend, df: DataFrame, column: Column | str, tokens: int | None, overlap: int, record: Record
) -> DataFrame:
    check_frame(df)
    cutter = Cutter(backend.connector, tokens, overlap)
    text = _text_column(df, column)
    long_one = column.strip("`") if isinstance(column, str) else df.select(column).columns[0]
    others = [name for name in df.columns if name.lower() != long_one.lower()]
    if "chunk" in map(str.lower, others):
        raise ConfigError("The DataFrame already has a column 'chunk'. Rename it, or drop it.")
    cut = jobs.only_on_this_release(cutter.cut)

    def pieces(batches: Iterator[pd.Series]) -> Iterator[pd.Series]:
        yield from cut(batches)

    udf = pandas_udf(pieces, _PIECES).asNondeterministic()  # type: ignore[call-overload]
    kept = [inputs.named(name) for name in others]
    rows = df.select(*kept, udf(text.cast("binary")).alias("_spark_llm_pieces"))
    rows = rows.select(*kept, F.posexplode_outer("_spark_llm_pieces").alias("_spark_llm_index", "_spark_llm_piece"))
    rows = rows.select(*kept, _chunk_column(has_pages=dict(df.dtypes).get("page_starts", "").startswith("array")))
    spark = df.sparkSession
    with (
        Runner(spark, backend, CallSettings(), {"verb": "chunk"}) as runner,
        session_settings.tuned(spark, _TEXTS_A_BATCH),
    ):
        done = executor_copies.detached_if_possible(rows, runner.workspace.paid_for)
        count = done.count()
    record(replace(runner.report(), rows=count, failed=no_failed_rows(df)))
    return done


def _text_column(df: DataFrame, column: object) -> Column:
    text = inputs.column_of(df, column, "chunk")
    kind = df.select(text).dtypes[0][1]
    if kind == "binary":
        raise ConfigError("chunk takes text, not binary. For files, get that from spark_llm.read_documents().")
    if not kind.startswith(("string", "varchar", "char", "void")):
        raise ConfigError(f"chunk takes a column of text, not {kind}.")
    return text.cast("string")


def _chunk_column(*, has_pages: bool) -> Column:
    piece = F.col("_spark_llm_piece")
    fields = {"text": piece["text"], "index": F.col("_spark_llm_index"), "start": piece["start"], "end": piece["end"]}
    if has_pages:
        begun = F.filter("page_starts", lambda start: start <= piece["start"])
        fields["page"] = F.when(F.col("page_starts").isNotNull(), F.size(begun))
    return F.when(piece.isNotNull(), F.struct(*(one.alias(name) for name, one in fields.items()))).alias("chunk")
