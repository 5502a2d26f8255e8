"""Tries the model on pairs of equal texts and on random pairs, before the candidates are paid for."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import mean, median
from typing import Any, NamedTuple

from pyspark.sql import DataFrame, Row
from pyspark.sql import functions as F

from spark_llm.errors import ConfigError
from spark_llm.execution.runner import Runner
from spark_llm.operators.matching.judge import Judge, log_odds_of_yes
from spark_llm.operators.matching.likeness import PAIR
from spark_llm.operators.matching.search.letters import Weights
from spark_llm.requests.text.recipe import TextRecipe

LEAST_CANDIDATES = 100
"""With fewer, a trial would cost a good part of what it can save."""
PAIRS = 12
"""Of each of the two kinds."""
_LEAST_ANSWERS = 3
_LEAST_DIFFERENCE = 0.4
_CHARACTERS_A_FIELD = 1_000
_ALIKE = 0.35
_SAMPLED_CANDIDATES = 100
_LEAST_ACCEPTED = 2
_FOREIGN_TEXTS = ("A walk on the beach", "Tomato soup", "The history of Peru", "Ticket 90417", "Oak bookshelf")


class TrialRecipe(TextRecipe):
    """Its answers are stored apart, so that a checkpoint shows whether its model has had a trial."""

    def in_older_formats(self) -> None:
        """Returns None, since those formats are older than the trial."""

    def _own_part_of_the_key(self) -> dict[str, Any]:
        return {**super()._own_part_of_the_key(), "recipe": "trial"}


class Said(NamedTuple):
    is_yes: bool
    log_odds: float | None


@dataclass(frozen=True)
class Answers:
    """What the model has said about the pairs that got an answer."""

    equal: Sequence[Said]
    random: Sequence[Said]

    @property
    def tells_apart(self) -> bool:
        """A question may ask whether two rows differ, so either direction counts. Too few answers prove nothing."""
        if min(len(self.equal), len(self.random)) < _LEAST_ANSWERS:
            return True
        return abs(_share_of_yes(self.equal) - _share_of_yes(self.random)) >= _LEAST_DIFFERENCE

    @property
    def are_noes(self) -> bool:
        """Whether both kinds are refused. One random pair may match by chance."""
        return not any(said.is_yes for said in self.equal) and sum(said.is_yes for said in self.random) <= 1

    @property
    def bias(self) -> float | None:
        """What puts even odds halfway between the two kinds, or None if that would not tell them apart."""
        equal, random = (
            [said.log_odds for said in kind if said.log_odds is not None] for kind in (self.equal, self.random)
        )
        if not (equal and random):
            return None
        bias = -round((median(equal) + median(random)) / 2, 3)
        above = [mean(odds + bias > 0 for odds in kind) for kind in (equal, random)]
        return bias if above[0] - above[1] >= 2 * _LEAST_DIFFERENCE else None

    def refusal(self, *, is_calibrated: bool) -> ConfigError:
        equal, random = (f"{sum(said.is_yes for said in kind)} of {len(kind)}" for kind in (self.equal, self.random))
        leaning = ""
        if self.bias is not None and not is_calibrated:
            leaning = " Its probabilities do tell them apart, so calibrate=True should help."
        return ConfigError(
            f"The model cannot tell a match from another pair: it said yes to {equal} pairs of equal texts, and to "
            f"{random} random pairs. The candidates were not sent.{leaning} Use a larger model, give examples=, or "
            "pass labelled pairs as calibrate=. If your question is not meant to tell such pairs apart, pass "
            "trial=False."
        )


def _share_of_yes(answers: Sequence[Said]) -> float:
    return mean(said.is_yes for said in answers)


class Trial:
    def __init__(self, runner: Runner, judge: Judge, candidates: DataFrame) -> None:
        self._runner, self._workspace = runner, runner.workspace
        self._judge, self._pairing = judge, judge.pairing
        self._candidates = candidates
        self._recipe = judge.recipe.as_a(TrialRecipe, stage_of=judge.recipe)

    @property
    def is_too_late(self) -> bool:
        """Whether the checkpoint has answers from a call that had no trial."""
        store, part_of = self._runner.store, self._runner.part_of
        return store.has_answers(part_of(self._judge.recipe)) and not store.has_answers(part_of(self._recipe))

    def run(self, *, may_correct: bool, may_stop: bool) -> float:
        """Returns what to add to the model's log-odds. Raises ConfigError if the model is of no use."""
        recipe = self._recipe if may_stop else self._judge.recipe  # else a second call would take this for its trial
        lefts, rights = self._sample()
        random = random_pairs([row.text for row in lefts], [row.text for row in rights])
        answers = self._ask(
            recipe,
            equal=[self._equal_pair(row) for row in lefts],
            random=[[*lefts[own].fields, *rights[other].fields] for own, other, _ in random],
        )
        if answers.tells_apart:
            return 0.0
        are_alike = median(likeness for _, _, likeness in random) >= _ALIKE
        if answers.are_noes:
            if self._accepts_candidates():  # the question is not about sameness
                return 0.0
        elif _share_of_yes(answers.random) > 0.5 and are_alike:  # the rows may really be all one thing
            foreign = [[*row.fields, *self._as_right(text)] for row, text in zip(lefts, _FOREIGN_TEXTS, strict=False)]
            if Answers(answers.equal, self._ask(recipe, equal=[], random=foreign).random).tells_apart:
                return 0.0
        if may_correct and (bias := answers.bias) is not None:
            return bias
        if may_stop:
            raise answers.refusal(is_calibrated=may_correct)
        return 0.0

    def _sample(self) -> tuple[list[Row], list[Row]]:
        """Returns the `text` and the `fields` of some items of each side, drawn by their hashes."""
        pairing, frames = self._pairing, []
        for is_left, side, names in (
            (True, pairing.left, pairing.left_names),
            (False, pairing.right, pairing.right_names),
        ):
            fields = ", ".join(f"left(string(fields.f{at}), {_CHARACTERS_A_FIELD})" for at in range(len(names)))
            items = side.items.where("is_whole") if self._judge.refuses_nulls else side.items
            items = items.orderBy(F.asc("item") if is_left else F.desc("item")).limit(PAIRS)
            text = f"left(text, {_CHARACTERS_A_FIELD}) as text"
            frames.append(items.selectExpr("item", text, f"array({fields}) as fields", f"{is_left} as is_left"))
        rows = sorted(self._workspace.collect(frames[0].union(frames[1])), key=lambda row: row.item)
        return [row for row in rows if row.is_left], [row for row in rows if not row.is_left]

    def _equal_pair(self, left: Row) -> list[str]:
        if len(left.fields) == len(self._pairing.right_names):
            return [*left.fields, *left.fields]
        return [*left.fields, *self._as_right(left.text)]

    def _as_right(self, text: str) -> list[str]:
        return [text, *[""] * (len(self._pairing.right_names) - 1)]

    def _ask(self, recipe: TextRecipe, equal: Sequence[Sequence[str]], random: Sequence[Sequence[str]]) -> Answers:
        """Asks about pairs, each given as the values of the left fields and then of the right ones."""
        pairs = [{"is_equal": at < len(equal), "fields": fields} for at, fields in enumerate([*equal, *random])]
        listed = F.from_json(F.lit(json.dumps(pairs)), "array<struct<is_equal: boolean, fields: array<string>>>")
        names = [*self._pairing.left_names, *self._pairing.right_names]
        rows = self._workspace.spark.range(1, numPartitions=1).select(F.inline(listed))
        rows = rows.select("is_equal", *(F.col("fields")[at].alias(name) for at, name in enumerate(names)))
        answered = self._judge.ask_beside(rows, ["is_equal"], recipe).where("answer.value is not null")
        found = self._workspace.collect(
            self._judge.rule.applied(answered).select("is_equal", "is_yes", log_odds_of_yes())
        )
        return Answers(*([Said(*row[1:]) for row in found if row.is_equal == kind] for kind in (True, False)))

    def _accepts_candidates(self) -> bool:
        """Returns whether some of the candidates get a yes. The call reuses those answers."""
        some = self._candidates.orderBy("rank", F.xxhash64(*PAIR)).limit(_SAMPLED_CANDIDATES).select(*PAIR)
        answered = self._judge.ask_beside(self._pairing.with_fields(some), [], self._judge.recipe)
        return self._workspace.count(self._judge.rule.applied(answered).where("is_yes")) >= _LEAST_ACCEPTED


def random_pairs(lefts: Sequence[str], rights: Sequence[str]) -> list[tuple[int, int, float]]:
    """Returns a left and a right text's numbers and their likeness, for each left text. Unlike ones come first."""
    if not (lefts and rights):
        return []
    unweighted = Weights.learnt([])
    likeness = (unweighted.for_search(lefts) @ unweighted.for_search(rights).T).toarray()
    pairs = []
    for own, row in enumerate(likeness):
        in_turn = [(own + step) % len(rights) for step in range(len(rights))]
        other = next((one for one in in_turn if row[one] < _ALIKE), int(row.argmin()))
        pairs.append((own, other, float(row[other])))
    return pairs
