"""Asks the model about pairs, and holds what it has said."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from spark_llm.execution.outcome import Outcome
from spark_llm.execution.runner import Runner, Stage
from spark_llm.log import logger
from spark_llm.operators.matching.sides import Side
from spark_llm.requests.frames import columns
from spark_llm.requests.template import Template
from spark_llm.requests.text.recipe import TextRecipe
from spark_llm.spark.frames import union

PAIR = ["left_item", "right_item"]
# These follow the question, so the prefix cache holds the rest. A small model leans towards yes under each, which is
# the safe side: its first answer then stands. They are in checkpoints' keys.
_REWORDINGS = ("\n\nAnswer Yes or No.", "\n\nYes or no?", "\n\nReply with Yes or No.")
_CLEAREST = 8


def items_of(pairs: DataFrame, *others: str) -> DataFrame:
    """Returns a row for each end of each pair."""
    return pairs.selectExpr("explode(array(left_item, right_item)) as item", *others)


@dataclass(frozen=True)
class Pairing:
    """The two sides, with the names by which the question calls each one's fields."""

    left: Side
    right: Side
    left_names: Sequence[str]
    right_names: Sequence[str]

    def with_fields(self, pairs: DataFrame) -> DataFrame:
        for key, side, names in zip(PAIR, (self.left, self.right), (self.left_names, self.right_names), strict=True):
            fields = [F.col(f"fields.f{at}").alias(name) for at, name in enumerate(names)]
            pairs = pairs.join(side.items.select(F.col("item").alias(key), *fields).hint("merge"), key)
        return pairs


class Judge:
    """`answers` has a row for each pair so far: its PAIR, `similarity` and `answer`, `is_yes` and `is_doubtful`."""

    def __init__(self, runner: Runner, pairing: Pairing, recipe: TextRecipe, is_yes: Column) -> None:
        """Begins with no answers. `is_yes` reads a column `answer`."""
        self._runner, self._workspace = runner, runner.workspace
        self._pairing, self._recipe = pairing, recipe
        self._is_yes = F.coalesce(is_yes, F.lit(False))
        self._trusts_rewordings: bool | None = None
        self._beside: list[DataFrame] = []
        self.taken_back = 0
        pairs = runner.workspace.spark.range(0).selectExpr("id as left_item", "id as right_item", "0d as similarity")
        nothing = {"answer": columns.empty_details(recipe), "is_yes": F.lit(False), "is_doubtful": F.lit(False)}
        self.answers = pairs.withColumns(nothing)

    @property
    def refuses_nulls(self) -> bool:
        return "null_as" not in self._recipe.options

    @property
    def matches(self) -> DataFrame:
        return self.answers.where("is_yes")

    def unasked(self, pairs: DataFrame) -> DataFrame:
        return pairs.join(self.answers.select(*PAIR).hint("merge"), PAIR, "left_anti")

    def ask(self, pairs: DataFrame) -> DataFrame:
        """Gives the pairs with `is_yes`. They are new, and each has a `similarity` and says if a yes `is_doubtful`."""
        answered = self._workspace.keep(self._answered(pairs, self._recipe))
        self.answers = self._workspace.keep_without_lineage(
            self.answers.unionByName(answered.select(*self.answers.columns))
        )
        return answered

    def share_of_yes(self, pairs: DataFrame) -> float:
        """Asks about pairs that stay out of the result, and returns the share that get a yes."""
        self._beside.append(answered := self._workspace.keep_without_lineage(self._answered(pairs, self._recipe)))
        return self._workspace.totals(answered, share="avg(int(is_yes))").share or 0.0

    def confirm(self, some: DataFrame | None = None) -> None:
        """Asks about each doubtful yes, or those of `some` pairs, in other words. It stands on two votes of three.

        False answers are rare, but so are matches among the unlikely pairs, so many a yes there is false.
        """
        doubtful = self.matches.where("is_doubtful").select(*PAIR)
        if some is not None:
            doubtful = doubtful.join(some.hint("merge"), PAIR, "left_semi")
        doubtful = self._workspace.keep(doubtful)
        if not self._workspace.count(doubtful) or not self._rewordings_work():
            return
        verdicts = self._verdicts(doubtful)
        self.taken_back += self._workspace.count(verdicts.where("not stands"))
        checked = self.answers.join(verdicts.hint("merge"), PAIR, "left")
        changes = {"is_yes": F.coalesce("stands", "is_yes"), "is_doubtful": F.expr("is_doubtful and stands is null")}
        self.answers = self._workspace.keep_without_lineage(checked.withColumns(changes).drop("stands"))

    def outcome(self) -> tuple[Outcome, Counter[str]]:
        """Returns the outcome of the pairs' own answers, and the counts of all requests."""
        aggregates = Outcome.aggregates("answer", {})
        everything = union([frame.select("answer") for frame in (self.answers, *self._beside)])
        own, of_all = (self._workspace.totals(frame, answer=aggregates).answer for frame in (self.answers, everything))
        options, part = self._recipe.options, self._runner.part_of(self._recipe)
        outcome = self._runner.verdicts.without_accepted(
            Outcome.of(own, options), self.answers, "answer", part, options
        )
        return outcome, Outcome.of(of_all, {}).counts

    def _rewordings_work(self) -> bool:
        """Returns whether the rewordings can be trusted.

        A wording can turn a small model against every pair, which shows on the most similar ones.
        """
        if self._trusts_rewordings is None:
            clearest = self.answers.orderBy(F.desc("similarity"), *PAIR).limit(_CLEAREST).where("is_yes").select(*PAIR)
            verdicts = self._verdicts(clearest)
            stand, fall = self._workspace.totals(verdicts, stand="count_if(stands)", fall="count_if(not stands)")
            self._trusts_rewordings = fall <= max(1, stand)
            if not self._trusts_rewordings:
                logger.info("Asked in other words, the model takes back its clearest matches. So its first yes counts.")
        return self._trusts_rewordings

    def _verdicts(self, pairs: DataFrame) -> DataFrame:
        """Returns whether each pair's yes `stands`. The third wording only breaks a tie."""
        first = self._votes(pairs, _REWORDINGS[:2]).groupBy(*PAIR).agg(F.expr("count_if(vote) as votes"))
        first = self._workspace.keep(first)
        verdicts = first.where("votes != 1").selectExpr(*PAIR, "votes = 2 as stands")
        if self._workspace.count(tied := first.where("votes = 1")):
            verdicts = verdicts.unionByName(self._votes(tied, _REWORDINGS[2:]).withColumnRenamed("vote", "stands"))
        return verdicts

    def _votes(self, pairs: DataFrame, wordings: Sequence[str]) -> DataFrame:
        """Returns a `vote` for each pair and wording. A request that fails takes nothing back."""
        own = self._recipe
        templates = {"template": _with_wording(own.template), "template_in_keys": _with_wording(own.template_in_keys)}
        pairs = pairs.select(*PAIR, F.explode(F.array(*map(F.lit, wordings))).alias("wording"))
        recipe = own.as_a(TextRecipe, **templates, earlier_template=None, stage_of=own)
        self._beside.append(answered := self._workspace.keep_without_lineage(self._answered(pairs, recipe)))
        return answered.selectExpr(*PAIR, "is_yes or answer.error is not null as vote")

    def _answered(self, pairs: DataFrame, recipe: TextRecipe) -> DataFrame:
        asked = self._workspace.planned(self._pairing.with_fields(pairs))
        answered = self._runner.ask(Stage(asked, recipe)).frame
        answer = F.col(answered.columns[-1]).alias("answer")
        return answered.select(*pairs.columns, answer).withColumn("is_yes", self._is_yes)


def _with_wording(template: Template | None) -> Template | None:
    """Adds a last field, `wording`."""
    return template and Template((*template.parts, len(template.fields), ""), (*template.fields, "wording"))
