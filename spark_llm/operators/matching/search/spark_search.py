"""Finds each left item's nearest right items, without a cross join.

Within each scope, the right items are cut into shards that fit a task's memory, and the left items into blocks. A
*cell* is one shard with one block, and a task indexes the one and searches it for the other. The cuts follow from
the items alone, so another cluster finds the same neighbours.
"""

from __future__ import annotations

import math
from functools import cached_property, partial

from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from spark_llm.log import logger
from spark_llm.operators.matching.search import search_cells
from spark_llm.operators.matching.search.letters import Weights
from spark_llm.operators.matching.sides import Side
from spark_llm.spark import session_settings
from spark_llm.spark.frames import union
from spark_llm.spark.workspace import Workspace

EXACT_ROWS = 20_000
"""A scope with up to this many right items is searched exactly."""
SHARD_BYTES = 400_000_000
# A text has a feature for each letter, and two more for each of the first 100. Each is held twice, in 8 bytes.
_BYTES_OF_TEXT = "16 * (length(text) + 2 * least(length(text), 100))"
_BYTES_OF_VECTOR = "5 * size(vector) + 40"
_LEAST_BLOCK_ROWS = 2_000
_USUAL_MOST_BLOCKS = 32
_MOST_BLOCK_ROWS = 500_000
_MOST_TASKS = 10_000
_TEXTS_FOR_WEIGHTS = 50_000
_SCOPES_TO_BROADCAST = 10_000


class Search:
    def __init__(self, workspace: Workspace, left: Side, right: Side) -> None:
        self._workspace, self.left, self.right = workspace, left, right

    def nearest(self, k: int, queries: DataFrame | None = None) -> DataFrame:
        """Returns a kept frame of `query`, `found`, `similarity` and `rank`, for all left items or for those of
        `queries`.
        """
        workspace = self._workspace
        left = self.left.items if queries is None else self.left.items.join(queries, "item", "left_semi")
        wanted = k + 1 if self.left is self.right else k  # one of them is the item itself
        hits_of_cells = partial(search_cells.hits_of_cells, None if self.left.has_vectors else self.weights, wanted)
        cells = self._in_cells(left)
        with session_settings.tuned(workspace.spark, self.small_batches):
            hits = workspace.keep(cells.mapInArrow(hits_of_cells, search_cells.SCHEMA))
            shares = {name: f"avg(coalesce({name}, 1))" for name in ("of_nearest", "of_all")}
            found = workspace.totals(hits, approximate="count(of_nearest)", **shares)
        if queries is None and found.approximate:
            sampled = (
                f"the nearest row for {found.of_nearest:.0%} of the rows, and {found.of_all:.0%} of all neighbours"
            )
            logger.info("The search was approximate. In samples it found %s.", sampled)
        elif queries is None:
            logger.info("The search was exact.")
        merged = "sort_array(flatten(collect_list(arrays_zip(similarity, found))), false) as hits"
        best = f"posexplode(slice(filter(hits, hit -> hit.found != query), 1, {k})) as (place, hit)"
        lists = hits.groupBy("query").agg(F.expr(merged)).selectExpr("query", best)
        similarity = "greatest(-1d, least(1d, round(double(hit.similarity), 6))) as similarity"
        return workspace.keep(lists.selectExpr("query", "hit.found", similarity, "place + 1 as rank"))

    @cached_property
    def weights(self) -> Weights:
        """The weights of the letters, from a sample of both sides that is drawn by their hashes."""
        sides = dict.fromkeys((self.left, self.right))
        texts = union([side.items.selectExpr("item", "binary(text) as text") for side in sides])
        one_in = max(1, math.ceil(sum(side.distinct for side in sides) / _TEXTS_FOR_WEIGHTS))
        sample = texts.where(f"pmod(xxhash64(item), {one_in}) = 0").repartition(1)
        with session_settings.tuned(self._workspace.spark, self.small_batches):
            found = self._workspace.collect(sample.mapInArrow(search_cells.learnt_weights, "weights binary"))
        return Weights.from_bytes(found[0].weights) if found else Weights.learnt([])

    @property
    def small_batches(self) -> dict[str, str]:
        """Settings for a plan that hands items to Python."""
        return session_settings.for_requests(max(self.left.mean_bytes, self.right.mean_bytes) / 4, 1)

    def _in_cells(self, left: DataFrame) -> DataFrame:
        has_vectors, workspace = self.left.has_vectors, self._workspace
        value, size = ("vector", _BYTES_OF_VECTOR) if has_vectors else ("binary(text)", _BYTES_OF_TEXT)
        items = union(
            [
                one.selectExpr("scope", "item", f"{value} as value", f"{size} as bytes", f"{is_query} as is_query")
                for one, is_query in ((left, True), (self.right.items, False))
            ]
        )
        scopes = items.groupBy("scope").agg(
            F.expr("min(item) as scope_id"),
            F.expr("count_if(is_query) as queries"),
            F.expr("count_if(not is_query) as indexed"),
            F.expr(f"ceil(sum(if(is_query, 0, bytes)) / {SHARD_BYTES}) as shards"),
        )
        # Each block has the shard indexed again, so a block must be large enough to repay that.
        worthwhile = f"ceil(queries / greatest({_LEAST_BLOCK_ROWS}, indexed / shards / 2))"
        blocks = f"least({worthwhile}, greatest({_USUAL_MOST_BLOCKS}, ceil(queries / {_MOST_BLOCK_ROWS}))) as blocks"
        scopes = workspace.keep(scopes.where("queries > 0 and indexed > 0").selectExpr("*", blocks))
        count, cells, searches = workspace.totals(
            scopes, count="count(*)", cells="sum(blocks * shards)", searches="sum(queries * shards)"
        )
        if not count and self.left.distinct and self.right.distinct:
            logger.warning("No left row has the same values in the columns of on= as any right row.")
        of_query = "transform(sequence(0, shards - 1), shard -> pmod(xxhash64(item), blocks) * shards + shard)"
        of_indexed = "transform(sequence(0, blocks - 1), block -> block * shards + pmod(xxhash64(item), shards))"
        placed = items.join(scopes.hint("broadcast" if count <= _SCOPES_TO_BROADCAST else "merge"), "scope")
        cell, is_exact = (
            f"explode(if(is_query, {of_query}, {of_indexed})) as cell",
            f"indexed <= {EXACT_ROWS} as is_exact",
        )
        placed = placed.selectExpr("scope_id", cell, is_exact, "is_query", "item", "value")
        # Spark drops the ranges that would be empty, so twice as many give each large cell a task of its own.
        tasks = min(2 * (cells or 1) - 1, 1 + 2 * (searches or 0) // _LEAST_BLOCK_ROWS, _MOST_TASKS)
        return placed.repartitionByRange(tasks, "scope_id", "cell").sortWithinPartitions(*search_cells.ORDER)
