"""From the matches within one table to its groups, in rounds on Spark.

A *link* joins two groups that have a match between them. They merge only if most of the answers across them are a
yes, so one false yes cannot chain them together. Two lone items have no other pair to ask about. They merge only
while each is the other's closest match, so that a weaker match meets a group, and is checked.
"""

from __future__ import annotations

from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from spark_llm.log import logger
from spark_llm.operators.matching.judge import PAIR, Judge, items_of
from spark_llm.spark.workspace import Workspace

_VOTES = 4
_IS_APPROVED = "yeses > noes + lacking"
_IS_OPEN = f"not ({_IS_APPROVED}) and yeses + lacking > noes"


def groups(workspace: Workspace, judge: Judge) -> DataFrame:
    """Returns the `group` of each `item` that has a match. It is the id of one of the group's items."""
    judge.confirm(_with_little_support(judge.matches))
    members = workspace.keep(items_of(judge.matches).distinct().selectExpr("item", "item as group", "1L as size"))
    while True:
        links = workspace.keep(_links(members, judge.answers))
        if workspace.count(links.where(_IS_OPEN)):
            judge.ask(_other_pairs(links.where(_IS_OPEN), members, judge))
            links = workspace.keep(_links(members, judge.answers))
        if not workspace.count(approved := links.where(_IS_APPROVED)):
            found = workspace.totals(
                members, groups="count_if(item = group and size > 1)", most="coalesce(max(size), 1)"
            )
            logger.info(
                "Groups of several distinct texts: %s. The largest has %s.", f"{found.groups:,}", f"{found.most:,}"
            )
            return members.select("item", "group")
        moved = members.join(_moves(approved).hint("merge"), "group", "left")
        moved = moved.selectExpr("item", "coalesce(target, group) as group")
        members = workspace.keep_without_lineage(moved.selectExpr("*", "count(*) over (partition by group) as size"))


def _with_little_support(matches: DataFrame) -> DataFrame:
    """Returns the matches of an item that has too few others to outvote a false one."""
    ends = items_of(matches, *PAIR).selectExpr("*", "count(*) over (partition by item) as matches")
    return ends.where(f"matches < {_VOTES}").select(*PAIR)


def _links(members: DataFrame, answers: DataFrame) -> DataFrame:
    """Returns each link's two groups as `low` and `high`, its `yeses` and `noes`, and the votes that are `lacking`.

    Here a group is a struct of its `size` and its `group`, so that the larger one compares as the higher.
    """
    for key in PAIR:
        answers = answers.join(
            members.selectExpr(f"item as {key}", f"struct(size, group) as of_{key}").hint("merge"), key
        )
    ends = "of_left_item, of_right_item"
    across = answers.where("of_left_item != of_right_item").groupBy(
        F.expr(f"least({ends}) as low"), F.expr(f"greatest({ends}) as high")
    )
    links = across.agg(
        F.expr("count_if(is_yes) as yeses"),
        F.expr("count_if(not is_yes) as noes"),
        F.expr("max(if(is_yes, similarity, null)) as similarity"),
    )
    lacking = f"greatest(0, least({_VOTES}, low.size * high.size) - yeses - noes) as lacking"
    return links.where("yeses > 0").selectExpr("*", lacking)


def _other_pairs(links: DataFrame, members: DataFrame, judge: Judge) -> DataFrame:
    """Returns the pairs whose votes the links lack. They take turns among a few members of each group."""
    numbered = members.selectExpr("group", "item", "row_number() over (partition by group order by item) as number")
    for end in ("low", "high"):
        few = numbered.where(f"number <= {_VOTES}").toDF(f"{end}_group", f"{end}_item", f"{end}_number")
        links = links.join(few.hint("merge"), F.expr(f"{end}.group = {end}_group"))
    pair = ("least(low_item, high_item) as left_item", "greatest(low_item, high_item) as right_item")
    turn = (
        "row_number() over (partition by low, high order by low_number != high_number, left_item, right_item) as turn"
    )
    pairs = judge.unasked(links.selectExpr("*", *pair)).selectExpr("*", turn).where("turn <= lacking")
    return pairs.selectExpr(*PAIR, "-1d as similarity", "false as is_doubtful")


def _moves(approved: DataFrame) -> DataFrame:
    """Returns the `target` of each `group` that joins another in this round. A target stays where it is.

    A group of several items that is larger than all of its neighbours takes them in, so the rounds are few.
    """
    closeness = "struct(similarity, low, high) as closeness"
    directed = approved.selectExpr("low as own", "high as other", closeness).unionByName(
        approved.selectExpr("high as own", "low as other", closeness)
    )
    each = directed.groupBy("own").agg(F.expr("max(other) as largest"), F.expr("max_by(other, closeness) as closest"))
    stays = each.where("own.size > 1 and own > largest").selectExpr("own as other")
    to_stayers = directed.join(stays.hint("merge"), "other")
    taken_in = to_stayers.groupBy("own").agg(F.expr("max_by(other, closeness) as target"))
    lone = each.where("own.size = 1 and closest.size = 1").join(taken_in.hint("merge"), "own", "left_anti")
    mutual = lone.groupBy(F.expr("greatest(own, closest) as own"), F.expr("least(own, closest) as target")).count()
    moves = taken_in.unionByName(mutual.where("count = 2").drop("count"))
    return moves.selectExpr("own.group as group", "target.group as target")
