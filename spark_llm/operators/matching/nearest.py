"""`nearest`: each row's most similar rows of another table. It needs no model."""

from __future__ import annotations

from contextlib import ExitStack, nullcontext
from typing import Any

from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from spark_llm.errors import ConfigError
from spark_llm.execution.task import check_frame
from spark_llm.operators.matching.compared import (
    SIDES,
    Paired,
    check_neighbours,
    check_packages,
    for_each_side,
    two_tables,
)
from spark_llm.operators.matching.search.spark_search import Search
from spark_llm.operators.matching.sides import Side, read_sides
from spark_llm.requests.frames import inputs
from spark_llm.spark import executor_copies, jobs
from spark_llm.spark.executors import read_layout
from spark_llm.spark.workspace import Workspace


def nearest(
    left: DataFrame,
    right: DataFrame,
    *,
    k: int,
    text: Paired | None = None,
    features: Paired | None = None,
    on: Paired | list[Paired] | None = None,
) -> DataFrame:
    """Runs now and returns `left`, `right`, `similarity` and `rank` for each left row's `k` most similar right rows.

    It compares the letters of the column `text`, or the embeddings in the column `features`. `on` names columns
    that must be equal. Each takes one name for both sides, or a pair. The search is exact up to 20,000 right rows.
    A left row without any neighbour stays, with a null `right`.

        spark_llm.nearest(questions, chunks, k=5, features="embedding").select("left.question", "right.chunk")
    """
    check_frame(left)
    check_frame(right)
    check_neighbours("k", k)
    if (text is None) == (features is None):
        raise ConfigError("Pass either text=, a column of text, or features=, a column of embeddings.")
    fields: list[list[Any]] = [[], []]
    if text is not None:
        named = zip(SIDES, (left, right), for_each_side("text", text), strict=True)
        fields = [[inputs.column_of(df, name, f"text ({side})")] for side, df, name in named]
    tables, spark = two_tables(left, right, fields, features, on), left.sparkSession
    check_packages(spark, features)
    with ExitStack() as held:
        held.enter_context(jobs.cancelled_on_error(spark))
        workspace = Workspace(spark, held)
        workspace.elsewhere = nullcontext  # where a platform keeps no copies, the result is lazy
        sides = read_sides(workspace, tables, k, max(1, read_layout(spark, workspace.cluster).slots))
        return _with_rows(workspace, Search(workspace, *sides).nearest(k), *sides, k)


def _with_rows(workspace: Workspace, hits: DataFrame, left: Side, right: Side, k: int) -> DataFrame:
    """Puts the two tables' rows in place of the hits' items. Equal right rows take a rank each.

    The rows and the ranks are stored apart, and joined when they are read. Each row would otherwise be stored `k`
    times, with its vector, though few readers want that column.
    """

    def stored(frame: DataFrame) -> DataFrame:
        with workspace.planning():
            copy = executor_copies.detached_if_possible(frame, workspace.paid_for)
        workspace.count(copy)
        return copy

    copy = f"row_number() over (partition by item order by {right.row_hash}) as copy"
    right_rows = right.rows.where("item is not null").selectExpr("item as found", copy, "row as right")
    right_rows = stored(right_rows.where(f"copy <= {k}"))
    left_rows = stored(left.rows.selectExpr("item as query", "row as left"))
    ranked = hits.join(right_rows.select("found", "copy").hint("merge"), "found")
    ranked = ranked.withColumn("rank", F.expr("row_number() over (partition by query order by rank, copy)"))
    ranked = stored(ranked.where(f"rank <= {k}"))
    for side in (left, right):
        side.check_unchanged()
    neighbours = ranked.join(right_rows, ["found", "copy"])
    return left_rows.join(neighbours, "query", "left").select(*SIDES, "similarity", "rank")
