"""The pairs that a search proposes, and a further search for the rows whose matches may lie beyond them."""

from __future__ import annotations

import math

from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from spark_llm import limits
from spark_llm.display import counted
from spark_llm.errors import OverMaxRequests
from spark_llm.log import logger
from spark_llm.operators.matching.judge import PAIR, Judge
from spark_llm.operators.matching.search.spark_search import Search
from spark_llm.spark.workspace import Workspace

_LEAST_ROOM = 2_000
# Of a list's last quarter. In a long list, a model's mistakes alone would give one match there.
_SHARE_AT_THE_END = 0.2
_LATE_SHARE = 0.03
_LEAST_LATE_ROWS = 3
_WORTH_A_CHECK = 400
_UNRELATED_PAIRS = 20


class Candidates:
    """`pairs` has each PAIR once, with its `similarity`, and its best `rank` in the list of a `query`."""

    def __init__(self, workspace: Workspace, search: Search, k: int) -> None:
        self._workspace, self._search = workspace, search
        self._depth = k
        self._lists = self._listed(k)
        self.pairs = workspace.keep(self._pairs_of(self._lists, k))
        self.count = workspace.count(self.pairs)

    def look_further(self, judge: Judge, *, confirms: bool) -> None:
        """Doubles the lists of the rows in doubt, and asks about all that this adds: at most what was asked before."""
        room = max(self._workspace.count(judge.answers), _LEAST_ROOM)
        while self._depth > 1 and (rows := self._workspace.count(in_doubt := self._in_doubt(judge))):
            depth, cost = 2 * self._depth, rows * self._depth
            try:
                if cost >= _WORTH_A_CHECK and (share := judge.share_of_yes(self._unrelated(in_doubt))) > 0.5:
                    return self._report_doubt(
                        rows,
                        f"They were not looked for, since the model says yes to {share:.0%} of random pairs. If that "
                        "is wrong, pass 30 labelled pairs as calibrate=, give examples=, or use a larger model.",
                    )
                if cost > room or depth > limits.NEIGHBOURS:
                    return self._report_doubt(rows, "Raise candidates=, or pass features= a column of embeddings.")
                logger.info("Looking at %d candidates for %s.", depth, counted(rows, "row"))
                lists = self._listed(depth, in_doubt)
                added = judge.unasked(self._pairs_of(lists, depth).join(self.pairs, PAIR, "left_anti"))
                self.count += self._workspace.count(judge.ask(added.withColumn("is_doubtful", F.lit(True))))
                self._lists, self._depth, room = lists, depth, room - cost
                if confirms:
                    judge.confirm()
            except OverMaxRequests:
                return self._report_doubt(rows, "max_requests left no room to look. Raise it.")

    def _report_doubt(self, rows: int, fix: str) -> None:
        logger.warning("%s may have matches beyond the nearest %d. %s", counted(rows, "row"), self._depth, fix)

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

    def _in_doubt(self, judge: Judge) -> DataFrame:
        """Returns the items with matches near their list's end.

        Where many first matches come late, also those without one.
        """
        depth, matches = self._depth, judge.matches.selectExpr(*PAIR, "true as is_match")
        quarter = math.ceil(depth / 4)
        lists = self._lists.join(matches.hint("merge"), PAIR, "left")
        ranks = lists.groupBy("query").agg(
            F.expr(f"max(rank) > {depth} as has_more"),
            F.expr("min(if(is_match, rank, null)) as first"),
            F.expr(f"count_if(is_match and rank > {depth - quarter}) as at_the_end"),
        )
        ranks = self._workspace.keep(ranks)
        matched, late = self._workspace.totals(ranks, matched="count(first)", late=f"count_if(first > {depth / 2})")
        condition = f"at_the_end >= {_SHARE_AT_THE_END * quarter}"
        if late >= max(_LEAST_LATE_ROWS, _LATE_SHARE * matched):
            condition += " or first is null"
        return ranks.where(f"has_more and ({condition})").selectExpr("query as item")

    def _unrelated(self, queries: DataFrame) -> DataFrame:
        """Returns random pairs of a few of the items with others of their scope, as many for one item as for a
        thousand.
        """
        few = self._search.left.items.join(queries, "item").orderBy("item").limit(_UNRELATED_PAIRS)
        others = self._search.right.items.selectExpr("scope", "item as right_item")
        pairs = others.join(few.selectExpr("scope", "item as left_item").hint("broadcast"), "scope")
        return pairs.select(*PAIR).orderBy(F.xxhash64(*PAIR)).limit(_UNRELATED_PAIRS)
