"""`deduplicate`: one id for the rows of a table that are the same thing."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from spark_llm.errors import ConfigError
from spark_llm.execution.outcome import Result
from spark_llm.execution.runner import Runner
from spark_llm.execution.task import check_new_column, output_argument
from spark_llm.operators.matching import grouping
from spark_llm.operators.matching.compared import one_table
from spark_llm.operators.matching.judge import Judge
from spark_llm.operators.matching.likeness import items_of
from spark_llm.operators.matching.sides import Compared
from spark_llm.operators.matching.task import Matching


@dataclass(frozen=True, kw_only=True)
class Deduplicate(Matching):
    """Add a column `group`, which is equal for rows that are the same thing."""

    verb = "deduplicate"

    output: str = output_argument("group")

    @property
    def further_costs(self) -> str:
        return " Checking the groups adds up to five requests for each of their rows."

    def check(self) -> None:
        super().check()
        left, right = (
            {name.partition(".")[2] for name in super(Deduplicate, self).names(side)} for side in ("left", "right")
        )
        if lone := sorted(left ^ right):
            raise ConfigError(
                f"The question reads {lone[0]!r} of only one row. Either row of a pair may be the left one, so name "
                "the same columns for both."
            )

    def names(self, side: str) -> list[str]:
        """Returns the question's fields of one side. Both sides read one table's fields, in the left side's order."""
        return [side + name.removeprefix("left") for name in super().names("left")]

    @property
    def usual_candidates(self) -> int:
        """A pair is found from either end, so half as many will do. Under `recall` the classifier prunes them."""
        return super().usual_candidates // (2 if self.recall is None else 1)

    def tables(self, df: DataFrame) -> Sequence[Compared]:
        check_new_column(self.output, df.columns)
        return [one_table(df, self.fields(df, "left"), self.features, self.on)]

    def matched(self, runner: Runner, df: DataFrame, judge: Judge) -> tuple[DataFrame, Sequence[str]]:
        groups = grouping.with_lasting_ids(runner, judge, grouping.groups(runner.workspace, judge))
        side, failed = judge.pairing.left, items_of(judge.failures, "answer.error")
        failed = failed.groupBy("item").agg(F.expr("named_struct('error', min(error)) as answer_0"))
        rows = side.rows.where("item is not null").join(groups.hint("merge"), "item", "left")
        rows = rows.join(failed.hint("merge"), "item", "left").selectExpr(
            "row", "coalesce(group, item) as group", "answer_0"
        )
        # Nothing says that two rows without a text are the same thing, so each is a group of its own.
        copy = f"row_number() over (partition by {side.row_hash} order by 0)"
        alone = side.rows.where("item is null").selectExpr("row", f"xxhash64({side.row_hash}, {copy}) as group")
        frame = rows.unionByName(alone, allowMissingColumns=True).select("row.*", "group", "answer_0")
        own = [f"c{at}" for at in range(len(df.columns))]
        return frame.toDF(*own, "group", "answer_0"), df.columns

    def shown(self, result: Result) -> DataFrame:
        return result.table(new={self.output: F.col("group")})
