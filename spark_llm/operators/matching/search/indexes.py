"""An index of texts and an index of vectors. Each searches exactly, or roughly with an effort that can be raised."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from spark_llm.operators.matching.search.letters import Array, Matrix, Weights

NONE = -1
_LEAST_SHORTLIST = 100
_LEAST_POSTINGS = 32_000
_TRAINING_ROWS_A_LIST = 40


@dataclass(frozen=True)
class Hits:
    """A row for each query, with the most similar first. A row that is not full ends in NONE."""

    positions: Array
    similarities: Array


class Index(ABC):
    size: int

    @abstractmethod
    def encoded(self, values: Any) -> Any:
        """Queries as the two searches take them."""

    @abstractmethod
    def exact(self, queries: Any, k: int) -> Hits: ...

    @abstractmethod
    def approximate(self, queries: Any, k: int, effort: int) -> Hits:
        """Searches approximately.

        It ranks a shortlist exactly. The least effort is 0, and each step doubles the work.
        """


class TextIndex(Index):
    """The shortlist comes from a query's rarest features, which have the fewest postings and the most weight."""

    def __init__(self, batches: Iterable[list[str]], weights: Weights) -> None:
        self._weights = weights
        self._rows = sparse.vstack(list(map(self.encoded, batches)), "csr")
        self._postings = self._rows.T.tocsr()
        self.size = self._rows.shape[0]

    def encoded(self, values: list[str]) -> Matrix:
        return self._weights.for_search(values)

    def exact(self, queries: Matrix, k: int) -> Hits:
        return self._best(self._best_products(queries, k), k)

    def approximate(self, queries: Matrix, k: int, effort: int) -> Hits:
        rarest = self._rarest(queries, _LEAST_POSTINGS << effort)
        shortlists = self._best_products(rarest, _shortlist(k, effort))
        query = np.zeros(queries.shape[1], np.float32)
        for row in range(queries.shape[0]):
            own, listed = (slice(*matrix.indptr[row : row + 2]) for matrix in (queries, shortlists))
            query[queries.indices[own]] = queries.data[own]
            shortlists.data[listed] = self._rows[shortlists.indices[listed]] @ query
            query[queries.indices[own]] = 0
        return self._best(shortlists, k)

    def _best_products(self, queries: Matrix, count: int) -> Matrix:
        from sparse_dot_topn import sp_matmul_topn

        return sp_matmul_topn(queries, self._postings, count)

    def _rarest(self, queries: Matrix, postings: int) -> Matrix:
        """Returns each query's features, from the rarest on, until they have this many postings."""
        row_of = np.repeat(np.arange(queries.shape[0]), np.diff(queries.indptr))
        costs = self._postings.indptr[queries.indices + 1] - self._postings.indptr[queries.indices]
        order = np.lexsort((costs, row_of))
        spent = np.concatenate([[0], np.cumsum(costs[order])])
        rarest = queries.copy()
        rarest.data[order[spent[:-1] - spent[queries.indptr[row_of]] >= postings]] = 0
        rarest.eliminate_zeros()
        return rarest

    def _best(self, found: Matrix, k: int) -> Hits:
        """Returns the `k` best hits of each query. Rows that have nothing in common with a query fill its list up."""
        positions, similarities = np.empty((found.shape[0], k), int), np.zeros((found.shape[0], k), np.float32)
        for row in range(found.shape[0]):
            listed = slice(*found.indptr[row : row + 2])
            order = np.lexsort((found.indices[listed], -found.data[listed]))[:k]
            best, count = found.indices[listed][order], len(order)
            positions[row, :count], similarities[row, :count] = best, found.data[listed][order]
            if count < k:
                positions[row, count:] = np.setdiff1d(np.arange(k), best)[: k - count]
        return Hits(positions, similarities)


class VectorIndex(Index):
    """By the cosine. The shortlist comes from the nearest clusters, in which each vector has a short code."""

    def __init__(self, batches: Iterable[Array]) -> None:
        self._vectors = np.concatenate(list(map(self.encoded, batches)))
        self.size = len(self._vectors)

    def encoded(self, values: Array) -> Array:
        """Returns vectors of length 1, padded so that they can be cut into equal pieces."""
        vectors = values / np.linalg.norm(values.astype(float), axis=1, keepdims=True)
        return np.pad(vectors.astype(np.float32), ((0, 0), (0, -values.shape[1] % 8)))

    def exact(self, queries: Array, k: int) -> Hits:
        import faiss

        similarities, positions = faiss.knn(queries, self._vectors, k, faiss.METRIC_INNER_PRODUCT)
        return Hits(positions, similarities)

    def approximate(self, queries: Array, k: int, effort: int) -> Hits:
        self._clusters.nprobe = math.ceil((self._clusters.nlist << effort) / 8)
        _, shortlists = self._clusters.search(queries, _shortlist(k, effort))
        scores = np.array([self._vectors[listed] @ query for listed, query in zip(shortlists, queries, strict=True)])
        scores[shortlists == NONE] = -math.inf
        order = np.argsort(-scores, axis=1, kind="stable")[:, :k]
        return Hits(np.take_along_axis(shortlists, order, 1), np.take_along_axis(scores, order, 1))

    @cached_property
    def _clusters(self) -> Any:
        import faiss

        width, lists = self._vectors.shape[1], math.isqrt(self.size)
        pieces = width // (2 if width <= 512 else 4 if width <= 2048 else 8)
        index = faiss.index_factory(width, f"IVF{lists},PQ{pieces}x4fs", faiss.METRIC_INNER_PRODUCT)
        index.train(self._vectors[:: max(1, self.size // (lists * _TRAINING_ROWS_A_LIST))])
        index.add(self._vectors)
        return index


def _shortlist(k: int, effort: int) -> int:
    return max(_LEAST_SHORTLIST, 3 * k) * (1 + effort)
