"""`join`: the pairs of rows from two tables for which the answer is yes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from spark_llm.errors import ConfigError
from spark_llm.execution.outcome import Result
from spark_llm.execution.runner import Runner
from spark_llm.execution.task import argument, check_frame, check_new_column
from spark_llm.operators.labels.scoring import Scoring
from spark_llm.operators.labels.yes_or_no import probability_argument, scoring
from spark_llm.operators.matching.compared import SIDES, check_spellings_of_numbers, two_tables
from spark_llm.operators.matching.judge import Judge
from spark_llm.operators.matching.likeness import PAIR
from spark_llm.operators.matching.picking import best_matches
from spark_llm.operators.matching.sides import Compared
from spark_llm.operators.matching.task import Matching
from spark_llm.requests.options import Flag, shown


@dataclass(frozen=True, kw_only=True)
class Join(Matching):
    """Pair the rows of INPUT with those of --right for which --prompt gets a yes."""

    verb = "join"
    input_structs = SIDES

    right: DataFrame = argument(Flag(str, "The other table, as a path or a name like INPUT.", "PATH"))
    how: str = argument(Flag(str, "left keeps the rows without a match. Default: inner.", "inner|left"), "inner")
    probability: str | None = probability_argument()
    best: bool = argument(Flag(bool, "Give each row of INPUT at most one match."), False)

    @property
    def wants_one(self) -> bool:
        return self.best

    @property
    def further_costs(self) -> str:
        return " best= adds two requests for each left row with several matches." if self.best else ""

    @property
    def scoring(self) -> Scoring:
        return scoring(self.calibrate, self.threshold, self.probability)

    def inputs(self) -> dict[str, tuple[str, ...] | None]:
        return {**super().inputs(), "right": self.paths("right")}

    def check(self) -> None:
        super().check()
        if self.how not in ("inner", "left"):
            raise ConfigError(
                f"how must be 'inner' or 'left', not {shown(self.how)}. To keep right rows, swap the tables."
            )
        if not isinstance(self.best, bool):
            raise ConfigError(f"best must be True or False, not {shown(self.best)}.")
        if self.probability is not None:
            check_new_column(self.probability, SIDES, "probability")

    def tables(self, df: DataFrame) -> Sequence[Compared]:
        check_frame(self.right)
        fields = [self.fields(df, "left"), self.fields(self.right, "right")]
        return two_tables(df, self.right, fields, self.features, self.on)

    def check_untyped_input(self, rows: DataFrame) -> None:
        """Raises ConfigError for a number that two files spell differently."""
        check_spellings_of_numbers(*self.tables(rows))

    def matched(self, runner: Runner, df: DataFrame, judge: Judge) -> tuple[DataFrame, Sequence[str]]:
        sides, matches = judge.pairing, judge.matches
        left = sides.left.rows.selectExpr("item as left_item", "row as c0")
        right = partners = sides.right.rows.selectExpr("item as right_item", "row as c1")
        if self.best:
            # A model that labelled pairs have had to correct is not trusted to pick.
            is_trusted = isinstance(self.calibrate, bool) or judge.rule.probability is None
            matches = best_matches(runner.workspace, judge, asks_the_model=is_trusted)
            first = F.expr(f"min_by(row, {sides.right.row_hash}) as c1")
            partners = sides.right.rows.groupBy(F.col("item").alias("right_item")).agg(first)
        pairs = matches.select(*PAIR, "probability").join(partners.hint("merge"), "right_item")
        pairs = left.join(pairs.hint("merge"), "left_item", self.how).select("c0", "c1", "probability")
        failed = judge.failures.join(left.hint("merge"), "left_item", "left").join(
            right.hint("merge"), "right_item", "left"
        )
        failed = failed.selectExpr("c0", "c1", "struct(answer.error) as answer_0")
        return pairs.unionByName(failed, allowMissingColumns=True), SIDES

    def shown(self, result: Result) -> DataFrame:
        new = {self.probability: F.col("probability")} if self.probability else {}
        return result.table(F.col("answer_0.error").isNull(), new)
