"""Asks the model about pairs, and holds what has been decided."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from spark_llm.execution.outcome import Outcome
from spark_llm.execution.runner import BYTES_A_ROW, Runner, Stage, Tally
from spark_llm.operators.labels import yes_or_no
from spark_llm.operators.matching.likeness import PAIR
from spark_llm.operators.matching.sides import Side
from spark_llm.requests.frames import columns
from spark_llm.requests.text.correction import LEAST_PROBABILITY
from spark_llm.requests.text.recipe import TextRecipe
from spark_llm.spark.frames import union

_NO_VECTOR = "The row has a text, but its vector in features= is null or zero, or has a null or a NaN in it."


def log_odds_of_yes() -> Column:
    """Returns the model's log-odds, from a column `answer`."""
    no, yes = (F.log(F.greatest(F.lit(LEAST_PROBABILITY), F.col("answer.probabilities")[one])) for one in ("No", "Yes"))
    return F.when(F.col("answer.probabilities").isNotNull(), yes - no)


def probability_of(log_odds: Column) -> Column:
    return 1 / (1 + F.exp(-log_odds))


@dataclass(frozen=True)
class Pairing:
    """The two sides, with the names by which the question calls each one's fields."""

    left: Side
    right: Side
    left_names: Sequence[str]
    right_names: Sequence[str]

    def with_fields(self, pairs: DataFrame, keys: Sequence[str] = PAIR) -> DataFrame:
        for key, side, names in zip(keys, (self.left, self.right), (self.left_names, self.right_names), strict=False):
            fields = [F.col(f"fields.f{at}").alias(name) for at, name in enumerate(names)]
            pairs = pairs.join(side.items.select(F.col("item").alias(key), *fields).hint("merge"), key)
        return pairs


@dataclass(frozen=True)
class Rule:
    """How a pair is decided. By default the model's answer stands."""

    threshold: float
    probability: Column | None = None
    """In place of the model's own. It reads the column `answer`, and those that `measured` adds."""
    measured: Callable[[DataFrame], DataFrame] | None = None
    asks_the_model: bool = True

    def applied(self, answered: DataFrame) -> DataFrame:
        """Adds `probability` and `is_yes`."""
        if self.probability is None:
            probability, is_yes = yes_or_no.probability_of_yes("answer"), yes_or_no.is_yes("answer", self.threshold)
        else:
            probability, is_yes = self.probability, self.probability >= self.threshold
        return answered.withColumns({"probability": probability, "is_yes": F.coalesce(is_yes, F.lit(False))})


class Totals(NamedTuple):
    outcome: Outcome
    """Of the pairs' own answers."""
    tally: Tally
    """Of all requests."""
    pairs: int
    matches: int


class Judge:
    """`answers` has a row for each pair so far: its PAIR, `similarity`, `answer`, `probability` and `is_yes`."""

    def __init__(self, runner: Runner, pairing: Pairing, recipe: TextRecipe, rule: Rule, candidates: int) -> None:
        self._runner, self._workspace = runner, runner.workspace
        self.pairing, self.recipe, self.rule = pairing, recipe, rule
        self._most_bytes = round(candidates * (pairing.left.mean_bytes + pairing.right.mean_bytes + BYTES_A_ROW))
        self._beside: list[DataFrame] = []
        nothing = columns.empty_details(recipe)
        self._no_answer = runner.failure(recipe, nothing["error"], nothing["text"])
        """The `answer` of a pair that this call has decided without the model. It has no error."""
        pairs = runner.workspace.spark.range(0).selectExpr("id as left_item", "id as right_item", "0d as similarity")
        self.answers = Rule(rule.threshold).applied(pairs.withColumn("answer", self._no_answer))
        self._has_answers = False

    @property
    def refuses_nulls(self) -> bool:
        return "null_as" not in self.recipe.options

    @property
    def matches(self) -> DataFrame:
        return self.answers.where("is_yes")

    @property
    def failures(self) -> DataFrame:
        """The PAIR and the `answer` of each pair that failed, and of each item that lacks a vector and so a pair."""
        return union([self.answers.where("answer.error is not null").select(*PAIR, "answer"), *self._unsearched()])

    def unasked(self, pairs: DataFrame) -> DataFrame:
        return pairs.join(self.answers.select(*PAIR).hint("merge"), PAIR, "left_anti") if self._has_answers else pairs

    def ask(self, pairs: DataFrame) -> DataFrame:
        """Returns the pairs with `answer` and `is_yes`. They are new, and each has a `similarity`."""
        if self.rule.measured:
            pairs = self.rule.measured(pairs)
        if self.rule.asks_the_model:
            answered = self._answered(self.pairing.with_fields(pairs), pairs.columns, self.recipe)
        else:
            answered = pairs.withColumn("answer", self._no_answer)
        judged = self._workspace.keep(self.rule.applied(answered))
        self.answers = self._workspace.keep_across_rounds(
            self.answers.unionByName(judged.select(*self.answers.columns))
        )
        self._has_answers = True
        return judged

    def ask_beside(self, rows: DataFrame, kept: Sequence[str], recipe: TextRecipe) -> DataFrame:
        """Returns the `kept` columns and the `answer` of rows that have a recipe's fields. They decide no pair."""
        self._beside.append(answered := self._workspace.keep_across_rounds(self._answered(rows, kept, recipe)))
        return answered

    def totals(self) -> Totals:
        workspace, options = self._workspace, self.recipe.options
        unsearched = self._unsearched()
        own = union(
            [
                self.answers.select("answer", "is_yes"),
                *(one.selectExpr("answer", "boolean(null) as is_yes") for one in unsearched),
            ]
        )
        found = workspace.totals(
            own,
            answer=Outcome.aggregates("answer", {}),
            matches="count_if(is_yes)",
            unsearched="count_if(is_yes is null)",
        )
        outcome = Outcome.of(found.answer, options)
        pairs, counts = found.answer.rows - found.unsearched, outcome.counts.copy()
        outcome = self._runner.verdicts.without_accepted(
            outcome, own, "answer", self._runner.part_of(self.recipe), options
        )
        if not self.rule.asks_the_model:
            counts["rows"] -= pairs
        if self._beside:
            beside = union([frame.select("answer") for frame in self._beside])
            counts += Outcome.of(workspace.totals(beside, answer=Outcome.aggregates("answer", {})).answer, {}).counts
        return Totals(outcome, Tally(counts, found.unsearched), pairs, found.matches)

    def _unsearched(self) -> list[DataFrame]:
        error = F.struct(F.lit("bad_input").alias("kind"), F.lit(_NO_VECTOR).alias("message"))
        answer = self._runner.failure(self.recipe, error, F.col("item").cast("string")).alias("answer")
        frames = []
        for key, side in zip(PAIR, dict.fromkeys((self.pairing.left, self.pairing.right)), strict=False):
            if side.lacks_vectors:
                ends = [F.when(F.lit(one == key), F.col("item")).alias(one) for one in PAIR]
                frames.append(side.without_vector().select(*ends, answer))
        return frames

    def _answered(self, rows: DataFrame, kept: Sequence[str], recipe: TextRecipe) -> DataFrame:
        answered = self._runner.ask(Stage(self._workspace.planned(rows), recipe, most_bytes=self._most_bytes)).frame
        return answered.select(*kept, F.col(answered.columns[-1]).alias("answer"))
