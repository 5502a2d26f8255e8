"""Searches an index with the least effort that a sample of the queries shows to be enough."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from spark_llm.operators.matching.search.indexes import Hits, Index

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
    """The hits for each batch of queries, and no accuracy where they are exact. The first batch is the sample."""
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
    """By similarities, so that ties do not count. A query's own copy is always found, and so proves nothing."""
    wanted, rows = truth.similarities - _ROUNDING, np.arange(len(truth.similarities))
    nearest = np.minimum((truth.similarities > 1 - _ROUNDING).sum(axis=1), wanted.shape[1] - 1)
    has_nearest = found.similarities[rows, nearest] >= wanted[rows, nearest]
    return Accuracy(effort, float(has_nearest.mean()), float((found.similarities >= wanted[:, -1:]).mean()))
