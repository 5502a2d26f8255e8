"""From the matches within one table to its groups, in rounds on Spark.

The first groups are the chains of matches. In each round, tasks split the groups by the answers so far, and the model
gets some more pairs within each. A group can only shrink, so the rounds are few.
"""

from __future__ import annotations

import time

from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from spark_llm.execution.runner import Runner
from spark_llm.log import logger
from spark_llm.operators.matching import clustering
from spark_llm.operators.matching.judge import Judge
from spark_llm.operators.matching.likeness import PAIR
from spark_llm.spark.workspace import Workspace


def groups(workspace: Workspace, judge: Judge) -> DataFrame:
    """Returns the `group` of each `item` that is not alone. It is the least of the group's items."""
    # One task finds the chains. It needs about 100 bytes for each match.
    members = judge.matches.select(*PAIR).repartition(1).mapInArrow(clustering.components, "item long, group long")
    members = workspace.keep(members)
    while True:
        members = workspace.keep_across_rounds(_split(members, judge.answers))
        sizes = members.groupBy("group").agg(F.expr("count(*) as size"), F.expr("sum(size(unasked)) as unasked"))
        count, most, unasked = workspace.totals(sizes, count="count(*)", most="max(size)", unasked="sum(unasked)")
        if not unasked:
            logger.info("Groups of several distinct texts: %s. The largest has %s.", f"{count:,}", f"{most or 1:,}")
            return members.select("item", "group")
        judge.ask(members.selectExpr("item as left_item", "explode(unasked) as right_item", "-1d as similarity"))


def _split(members: DataFrame, answers: DataFrame) -> DataFrame:
    for key in PAIR:
        answers = answers.join(members.selectExpr(f"item as {key}", f"group as group_{key}").hint("merge"), key)
    inside = answers.where("group_left_item = group_right_item")
    inside = inside.selectExpr("group_left_item as group", *PAIR, "is_yes", "similarity")
    return (
        inside.repartition("group")
        .sortWithinPartitions("group")
        .mapInArrow(clustering.split_groups, clustering.MEMBERS)
    )


def with_lasting_ids(runner: Runner, judge: Judge, members: DataFrame) -> DataFrame:
    """Names each group after the item that the checkpoint has seen first, so that one which gains rows keeps its id."""
    store, workspace, side = runner.store, runner.workspace, judge.pairing.left
    if not store.keeps_notes:
        return members
    part = runner.part_of(judge.recipe)
    seen = workspace.keep(
        store.with_notes(part, side.items.selectExpr("item", "'seen ' || item as subject"), side.distinct)
    )
    latest, new = workspace.totals(seen, latest="coalesce(max(note), 0)", new="count_if(note is null)")
    today = max(time.time(), latest + 1)
    if new:
        store.add_notes(part, seen.where("note is null").select("subject", F.lit(today).alias("note")))
    first = F.expr(f"min(struct(coalesce(note, {today!r}d) as note, item)) over (partition by group)")
    return members.join(seen.hint("merge"), "item").select("item", first["item"].alias("group"))
