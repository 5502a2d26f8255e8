"""A task's part of a search. It gets cells one after another, each as a shard's items and then a block of queries."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from spark_llm.operators.matching.search.indexes import NONE, Hits, Index, TextIndex, VectorIndex
from spark_llm.operators.matching.search.letters import KINDS, Array, Weights, products

ORDER = ("scope_id", "cell", "is_exact", "is_query", "item")
SCHEMA = "query long, found array<long>, similarity array<float>, of_nearest double, of_all double"
TEXTS = ("left_text", "right_text")
_ROWS_AT_ONCE = 500
_NEAREST_FOUND = 0.97
_EFFORTS = range(4)
_ROUNDING = 1e-5


@dataclass(frozen=True)
class Accuracy:
    """What an approximate search found of the exact one's result, for a sample of the queries."""

    effort: int
    of_nearest: float
    of_all: float


def search(index: Index, batches: Iterable[Any], k: int, *, is_exact: bool) -> Iterator[tuple[Hits, Accuracy | None]]:
    """Yields the hits for each batch of queries, and no accuracy where they are exact.

    The first batch is the sample.
    """
    k, encoded = min(k, index.size), map(index.encoded, batches)
    sample, accuracy = next(encoded), None
    truth = index.exact(sample, k)
    yield truth, None
    for number, queries in enumerate(encoded):
        if number == 0 and not is_exact:
            tried = (_accuracy(index.approximate(sample, k, effort), truth, effort) for effort in _EFFORTS)
            accuracy = next((one for one in tried if one.of_nearest >= _NEAREST_FOUND), None)
        hits = index.exact(queries, k) if accuracy is None else index.approximate(queries, k, accuracy.effort)
        yield hits, accuracy


def _accuracy(found: Hits, truth: Hits, effort: int) -> Accuracy:
    """Compares hits with the exact ones by their similarities, so that ties do not count.

    A query's own copy is always found, and so proves nothing.
    """
    wanted, rows = truth.similarities - _ROUNDING, np.arange(len(truth.similarities))
    nearest = np.minimum((truth.similarities > 1 - _ROUNDING).sum(axis=1), wanted.shape[1] - 1)
    has_nearest = found.similarities[rows, nearest] >= wanted[rows, nearest]
    return Accuracy(effort, float(has_nearest.mean()), float((found.similarities >= wanted[:, -1:]).mean()))


def hits_of_cells(weights: Weights | None, k: int, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """Yields the hits of each cell, from rows in ORDER that each have a `value`.

    That is a text if there are `weights`, and else a vector.
    """
    indexed_cell = None
    for (*cell, is_exact, is_query), runs in itertools.groupby(_runs(batches), lambda run: run[0]):
        items: deque[Array] = deque()
        values = _values(_in_even_tables(batch for _, batch in runs), items)
        if not is_query:
            index: Index = TextIndex(values, weights) if weights else VectorIndex(values)
            indexed_cell, indexed_items = cell, np.concatenate(items)
        elif cell == indexed_cell:
            for hits, accuracy in search(index, values, k, is_exact=bool(is_exact)):
                yield _as_batch(items.popleft(), hits, indexed_items, accuracy)


def learnt_weights(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    weights = Weights.learnt(texts_of(batch["text"]) for batch in batches)
    yield pa.RecordBatch.from_pydict({"weights": [weights.as_bytes()]})


def cosines(weights: Weights, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """Replaces the columns TEXTS by their cosine for each of KINDS."""
    for batch in batches:
        both = pa.concat_arrays([batch[name] for name in TEXTS]).dictionary_encode()
        first, second = np.split(both.indices.to_numpy(), 2)
        columns = {name: batch[name] for name in batch.schema.names if name not in TEXTS}
        for kind, rows in zip(KINDS, weights.vectors(texts_of(both.dictionary), KINDS), strict=True):
            columns[kind] = pa.array(products(rows[first], rows[second]), pa.float32())
        yield pa.RecordBatch.from_pydict(columns)


def texts_of(column: Any) -> list[str]:
    """Decodes a column of texts. Texts come as bytes, since Arrow refuses a string that is not valid UTF-8."""
    return [text.decode(errors="replace") for text in column.to_pylist()]


def _runs(batches: Iterable[pa.RecordBatch]) -> Iterator[tuple[tuple[int, ...], pa.RecordBatch]]:
    """Slices that each belong to one side of one cell."""
    for batch in filter(len, batches):
        keys = np.stack([batch[name].to_numpy(zero_copy_only=False) for name in ORDER[:-1]], axis=1)
        starts = [0, *(1 + np.flatnonzero((keys[1:] != keys[:-1]).any(axis=1))), len(keys)]
        for start, end in itertools.pairwise(starts):
            yield tuple(keys[start]), batch.slice(start, end - start)


def _in_even_tables(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.Table]:
    """Yields the rows in tables of equal size.

    The first is a search's sample, which must not depend on how Spark has cut the rows.
    """
    held: list[pa.RecordBatch] = []
    for batch in batches:
        table = pa.Table.from_batches([*held, batch])
        while len(table) >= _ROWS_AT_ONCE:
            yield table.slice(0, _ROWS_AT_ONCE)
            table = table.slice(_ROWS_AT_ONCE)
        held = table.to_batches() if len(table) else []
    if held:
        yield pa.Table.from_batches(held)


def _values(tables: Iterable[pa.Table], items: deque[Array]) -> Iterator[Any]:
    """Yields each table's values. It adds each table's items to `items`."""
    for table in tables:
        items.append(table["item"].to_numpy().copy())  # a view would hold on to the whole batch
        values = pa.concat_arrays(table["value"].chunks)
        is_vector = pa.types.is_list(values.type)
        yield values.flatten().to_numpy().reshape(len(values), -1) if is_vector else texts_of(values)


def _as_batch(queries: Array, hits: Hits, items: Array, accuracy: Accuracy | None) -> pa.RecordBatch:
    is_hit = hits.positions != NONE
    offsets = pa.array(np.concatenate([[0], np.cumsum(is_hit.sum(axis=1))]), pa.int32())
    shares = (accuracy.of_nearest, accuracy.of_all) if accuracy else (None, None)
    columns = [
        pa.array(queries),
        pa.ListArray.from_arrays(offsets, pa.array(items[hits.positions[is_hit]])),
        pa.ListArray.from_arrays(offsets, pa.array(hits.similarities[is_hit], pa.float32())),
        *(pa.array([share] * len(queries), pa.float64()) for share in shares),
    ]
    return pa.RecordBatch.from_arrays(columns, [column.split()[0] for column in SCHEMA.split(", ")])
