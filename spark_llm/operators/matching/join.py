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
from spark_llm.operators.labels.yes_or_no import probability_argument, probability_of_yes, scoring
from spark_llm.operators.matching.compared import SIDES, two_tables
from spark_llm.operators.matching.judge import Judge, Pairing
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
        if self.probability is not None:
            check_new_column(self.probability, SIDES, "probability")

    def tables(self, df: DataFrame) -> Sequence[Compared]:
        check_frame(self.right)
        fields = [self.fields(df, "left"), self.fields(self.right, "right")]
        return two_tables(df, self.right, fields, self.features, self.on)

    def matched(self, runner: Runner, df: DataFrame, pairing: Pairing, judge: Judge) -> tuple[DataFrame, Sequence[str]]:
        left = pairing.left.rows.selectExpr("item as left_item", "row as c0")
        right = pairing.right.rows.selectExpr("item as right_item", "row as c1")

        def as_rows(pairs: DataFrame, how: str) -> DataFrame:
            pairs = pairs.join(right.hint("merge"), "right_item")
            return left.join(pairs.hint("merge"), "left_item", how).selectExpr("c0", "c1", "answer as answer_0")

        failed = judge.answers.where("answer.error is not null")
        return as_rows(judge.matches, self.how).unionByName(as_rows(failed, "inner")), SIDES

    def shown(self, result: Result) -> DataFrame:
        new = {self.probability: probability_of_yes("answer_0")} if self.probability else {}
        return result.table(F.col("answer_0.error").isNull(), new)
