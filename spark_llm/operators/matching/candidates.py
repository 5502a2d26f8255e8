"""The pairs that a search proposes, and a further search for the rows whose matches may lie beyond them."""

from __future__ import annotations

import math
from typing import NamedTuple

from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from spark_llm import limits
from spark_llm.display import counted
from spark_llm.errors import OverMaxRequests
from spark_llm.log import logger
from spark_llm.operators.matching.judge import Judge
from spark_llm.operators.matching.likeness import PAIR
from spark_llm.operators.matching.search.spark_search import Search
from spark_llm.spark.workspace import Workspace

CHEAP_PAIRS = 2_000
"""So many are asked about without a second thought."""
# Of a list's last quarter. In a long list, a model's mistakes alone would give one match there.
_SHARE_AT_THE_END = 0.2
# Rows whose first match comes in their list's later half: as a share of those with a match, and of those without.
_LATE_AMONG_MATCHED, _LATE_BESIDE_UNMATCHED = 0.01, 0.1
_LEAST_LATE_ROWS = 3
_NEXT_TO_NOTHING = 0.05


class _Doubt(NamedTuple):
    items: DataFrame
    rows: int
    unsearchable: int
    """The rows without a match that share next to no letters with any candidate."""


def whole_depth(search: Search) -> int | None:
    """Returns the number of candidates that gives every pair, if those are few."""
    left, right = search.left.distinct, search.right.distinct
    pairs = left * (left - 1) // 2 if search.left is search.right else left * right
    return max(1, right) if pairs <= CHEAP_PAIRS else None


class Candidates:
    """`pairs` has each PAIR once, with its `similarity`, and its best `rank` in the list of a `query`."""

    def __init__(self, workspace: Workspace, search: Search, k: int) -> None:
        self._workspace, self._search = workspace, search
        self._depth = k
        self._lists = self._listed(k)
        self.pairs = workspace.keep(self._pairs_of(self._lists, k))
        self.count = workspace.count(self.pairs)

    def look_further(self, judge: Judge, *, wants_one: bool) -> None:
        """Doubles the lists of the rows in doubt, and asks about all that this adds: at most what was asked before.

        With `wants_one`, a row that has a match is in no doubt.
        """
        if self._depth == 1 or self._depth >= self._search.right.distinct or not judge.rule.threshold:
            return
        doubt = self._in_doubt(judge, wants_one)
        if doubt.unsearchable and not self._search.left.has_vectors and self._search.left is not self._search.right:
            logger.warning(
                "%s got no match, and next to no letters are shared with any right row, so the candidates were "
                "arbitrary. To search by meaning, pass features= a column of embeddings.",
                counted(doubt.unsearchable, "left row"),
            )
        room = max(self._workspace.count(judge.answers), CHEAP_PAIRS) if doubt.rows else 0
        while doubt.rows:
            depth, cost = 2 * self._depth, doubt.rows * self._depth
            if cost > room or depth > limits.NEIGHBOURS:
                return self._report(doubt, "Raise candidates=, or pass features= a column of embeddings.")
            logger.info("Looking at %d candidates for %s.", depth, counted(doubt.rows, "row"))
            lists = self._listed(depth, doubt.items)
            added = judge.unasked(self._pairs_of(lists, depth).join(self.pairs.hint("merge"), PAIR, "left_anti"))
            try:
                self.count += self._workspace.count(judge.ask(added))
            except OverMaxRequests:
                return self._report(doubt, "max_requests left no room to look. Raise it.")
            self._lists, self._depth, room = lists, depth, room - cost
            doubt = self._in_doubt(judge, wants_one)

    def _report(self, doubt: _Doubt, fix: str) -> None:
        logger.warning("%s may have matches beyond the nearest %d. %s", counted(doubt.rows, "row"), self._depth, fix)

    def _listed(self, depth: int, queries: DataFrame | None = None) -> DataFrame:
        """Returns each query's hits down to a depth, and one more, which shows that there are others."""
        ends = ("query", "found")
        if self._search.left is self._search.right:
            ends = ("least(query, found)", "greatest(query, found)")
        named = [f"{end} as {name}" for end, name in zip(ends, PAIR, strict=True)]
        return self._search.nearest(depth + 1, queries).selectExpr(*named, "query", "similarity", "rank")

    def _pairs_of(self, lists: DataFrame, depth: int) -> DataFrame:
        pairs = lists.where(f"rank <= {depth}")
        if self._search.left is not self._search.right:
            return pairs
        best = pairs.groupBy(*PAIR).agg(F.expr("min(struct(rank, query, similarity)) as best"))
        return best.select(*PAIR, "best.*")

    def _in_doubt(self, judge: Judge, wants_one: bool) -> _Doubt:
        """Returns the items with matches near their list's end.

        Those without a match are in doubt too, if the later half of the lists has given many rows their first.
        """
        depth, matches = self._depth, judge.matches.selectExpr(*PAIR, "true as is_match")
        quarter = math.ceil(depth / 4)
        lists = self._lists.join(matches.hint("merge"), PAIR, "left")
        ranks = lists.groupBy("query").agg(
            F.expr(f"max(rank) > {depth} as has_more"),
            F.expr("min(if(is_match, rank, null)) as first"),
            F.expr(f"count_if(is_match and rank > {depth - quarter}) as at_the_end"),
            F.expr("max(similarity) as likest"),
        )
        ranks = self._workspace.keep(ranks.where("has_more"))
        is_crowded = "false" if wants_one else f"at_the_end >= {_SHARE_AT_THE_END * quarter}"
        matched, late, unmatched, crowded, unsearchable = self._workspace.totals(
            ranks,
            matched="count(first)",
            late=f"count_if(first > {depth / 2})",
            unmatched="count_if(first is null)",
            crowded=f"count_if({is_crowded})",
            unsearchable=f"count_if(first is null and likest < {_NEXT_TO_NOTHING})",
        )
        if late >= max(_LEAST_LATE_ROWS, _LATE_AMONG_MATCHED * matched, _LATE_BESIDE_UNMATCHED * unmatched):
            condition, rows = f"{is_crowded} or first is null", crowded + unmatched
        else:
            condition, rows = is_crowded, crowded
        return _Doubt(ranks.where(condition).selectExpr("query as item"), rows, unsearchable)
