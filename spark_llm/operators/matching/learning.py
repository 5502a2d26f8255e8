"""`recall=`: a classifier learns which candidates to ask about, and an audit keeps the promise.

Samples are drawn by hashes of the items, and each step follows from the answers before it. So a resumed call asks
about the same pairs.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from pyspark.sql import Column, DataFrame, Row
from pyspark.sql import functions as F
from scipy.stats import beta

from spark_llm.operators.matching.judge import Judge
from spark_llm.operators.matching.likeness import PAIR, items_of, with_cosines, with_texts
from spark_llm.operators.matching.search.letters import KINDS
from spark_llm.operators.matching.search.spark_search import Search
from spark_llm.spark.frames import union
from spark_llm.spark.workspace import Workspace

LEAST_CANDIDATES = 400
"""With fewer, the audit would ask about nearly all of them."""
_SEED_ROWS, _SEED_RANKS, _SEED_EXTREMES = 50, 3, 10
_ROUNDS = 6
_EXAMPLES_A_ROUND = 5_000
_WORTH_ASKING, _LIKELY = 0.05, 0.5
_GAIN_OF_A_ROUND = 0.005
_MEASURES = ("similarity", *KINDS)
_PLACE = "shiftrightunsigned(xxhash64('{}', left_item, right_item), 11) / 9007199254740992d"
_DIGITS = 3
# Larger inputs mean a lighter penalty, whose own parameter has another name in each range of scikit-learn's versions.
_SCALE = 3.0


class Learning:
    def __init__(self, workspace: Workspace, search: Search, judge: Judge, candidates: DataFrame) -> None:
        self._workspace, self._judge = workspace, judge
        self._pairs = _with_inputs(workspace, search, candidates)
        self._examples: list[Row] = []

    def find_matches(self, recall: float, confidence: float) -> None:
        judge = self._judge
        # A pair with a null field fails at no cost, and must not pass for one that the classifier has ruled out.
        first = "is_seed or not is_whole" if judge.refuses_nulls else "is_seed"
        found = self._learn_from(self._scored().where(first))
        for _ in range(_ROUNDS):
            place = "row_number() over (partition by query order by score desc, left_item, right_item) as place"
            likely = self._scored().where(f"score > {_WORTH_ASKING}").selectExpr("*", place)
            found += (new := self._learn_from(likely.where(f"place = 1 or score > {_LIKELY}")))
            if new <= _GAIN_OF_A_ROUND * found:
                break
        self._audit(recall, confidence)

    def _audit(self, recall: float, confidence: float) -> None:
        """Keeps the promise of `recall`, whatever the classifier has learnt.

        The unasked candidates are ranked by a frozen score, and each is asked about with the same probability. Then so
        is every one that scores at least as much as the second-lowest match that this has found. Suppose that `m` lost
        matches would break the promise. That needs the audit to see at most one of the `m + 1` lowest matches.

        It keeps the promise twice over: for pairs of rows, and for pairs of items.
        An item with a million rows would otherwise excuse the loss of every other match, or count as little as they.
        For the same reason, the matches between equal texts, which fill a self-join, excuse no loss.
        """
        judge, workspace = self._judge, self._workspace
        matches = judge.matches.where("similarity < 0.99999").select(*PAIR).join(self._pairs.hint("merge"), PAIR)
        found = workspace.totals(matches, of_items="count(*)", of_rows="coalesce(sum(weight), 0)")
        of_items, of_rows = (share_to_ask(count, recall, confidence) for count in found)
        draws = {"item_draws": _draws(of_items, F.lit(1)), "row_draws": _draws(of_rows, F.col("weight"))}
        frozen = workspace.keep(self._scored().withColumns(draws))
        drawn = judge.ask(frozen.where("item_draws + row_draws > 0").select(*PAIR, "similarity", "score", *draws))
        of_each = [
            drawn.where(f"is_yes and {name} > 0").selectExpr("score", f"{name} as times", f"'{name}' as name")
            for name in draws
        ]
        rows, lowest = workspace.collect(union([one.orderBy("score").limit(2) for one in of_each])), math.inf
        for name in draws:
            lowest = min(lowest, ask_from([row.score for row in rows if row.name == name for _ in range(row.times)]))
        if lowest < math.inf:
            judge.ask(judge.unasked(frozen.where(F.col("score") >= lowest)).select(*PAIR, "similarity"))

    def _learn_from(self, pairs: DataFrame) -> int:
        """Asks about the pairs, keeps a sample of them as examples, and returns the number of yeses."""
        answered = self._judge.ask(pairs.select(*PAIR, "similarity", "inputs")).where("answer.error is null")
        sample = answered.orderBy(F.expr(_PLACE.format("training"))).limit(_EXAMPLES_A_ROUND)
        self._examples += (examples := self._workspace.collect(sample.select("inputs", "is_yes")))
        if len(examples) < _EXAMPLES_A_ROUND:
            return sum(row.is_yes for row in examples)
        return self._workspace.count(answered.where("is_yes"))

    def _scored(self) -> DataFrame:
        """Returns the unasked pairs with their `score`.

        Whether an item has a match is an input, so one-to-one is learnt.
        """
        pairs, matched = self._judge.unasked(self._pairs), items_of(self._judge.matches).distinct()
        for key in PAIR:
            pairs = pairs.join(matched.selectExpr(f"item as {key}", f"1 as has_{key}").hint("merge"), key, "left")
        has_match = ", ".join(f"double(coalesce(has_{key}, 0))" for key in PAIR)
        pairs = pairs.withColumn("inputs", F.expr(f"concat(inputs, array({has_match}))"))
        answers = [row.is_yes for row in self._examples]
        if classifier := PairClassifier.fitted([row.inputs for row in self._examples], answers):
            terms = " + ".join(f"{weight!r}d * inputs[{at}]" for at, weight in enumerate(classifier.weights))
            score = f"1 / (1 + exp(-({classifier.bias!r}d + {terms})))"
        else:
            score = "1d" if any(answers) else f"similarity * {_WORTH_ASKING}"
        return pairs.withColumn("score", F.expr(score))


def _draws(share: float, copies: Column) -> Column:
    """Returns how many of a pair's copies the audit draws, each with the chance `share`. Two stands for two or more."""
    place = F.expr(_PLACE.format("audit"))
    none, one = F.pow(1 - share, copies), copies * share * F.pow(1 - share, copies - 1)
    return F.when(place >= 1 - none, 0).when((copies == 1) | (place >= 1 - none - one), 1).otherwise(2)


def _with_inputs(workspace: Workspace, search: Search, candidates: DataFrame) -> DataFrame:
    """Adds the classifier's `inputs`: the rank, each measure of likeness, and its gap to each item's best."""
    pairs = with_cosines(workspace, search, with_texts(search, candidates))
    best = items_of(pairs, *_MEASURES).groupBy("item").agg(F.array(*map(F.max, _MEASURES)).alias("best"))
    for key in PAIR:
        pairs = pairs.join(best.selectExpr(f"item as {key}", f"best as best_{key}").hint("merge"), key)
    gaps = [f"best_{key}[{at}] - {name}" for key in PAIR for at, name in enumerate(_MEASURES)]
    inputs = f"array(ln(rank), {', '.join([*_MEASURES, *gaps])}) as inputs"
    pairs = pairs.selectExpr(*candidates.columns, "weight", "is_whole", inputs)
    seeds = _seeds(candidates).selectExpr(*PAIR, "true as is_seed")
    return workspace.keep(pairs.join(seeds.hint("broadcast"), PAIR, "left"))


def _seeds(candidates: DataFrame) -> DataFrame:
    """Returns the best candidates of some random items.

    The extremes bring a yes and a no even where one of them is rare.
    """
    queries = candidates.select("query").distinct().orderBy("query").limit(_SEED_ROWS)
    seeds = candidates.where(f"rank <= {_SEED_RANKS}").join(queries.hint("broadcast"), "query").select(*PAIR)
    for order in (F.desc, F.asc):
        seeds = seeds.union(candidates.orderBy(order("similarity"), *PAIR).limit(_SEED_EXTREMES).select(*PAIR))
    return seeds.distinct()


def share_to_ask(found: int, recall: float, confidence: float) -> float:
    """Returns the probability for each unasked candidate, where `found` matches are known."""
    fatal_losses = math.floor(found * (1 - recall) / recall + 1e-9) + 1
    # At this share, two or more of `fatal_losses + 1` are drawn with probability `confidence`.
    return float(beta.ppf(confidence, 2, fatal_losses))


def ask_from(scores: Sequence[float]) -> float:
    """Returns the score from which on every candidate is asked about.

    `scores` are those of the matches that were drawn.
    """
    return sorted(scores)[1] if len(scores) > 1 else math.inf


@dataclass(frozen=True)
class PairClassifier:
    weights: Sequence[float]
    bias: float

    @classmethod
    def fitted(cls, inputs: Sequence[Sequence[float]], answers: Sequence[bool]) -> PairClassifier | None:
        """Fits a classifier, or returns None unless there is both a yes and a no to learn from."""
        if len(set(answers)) < 2:
            return None
        from sklearn.linear_model import LogisticRegression  # it takes a second to load

        model = LogisticRegression(max_iter=1000).fit(_SCALE * np.array(inputs), np.array(answers))
        # Rounded, so that a call which is resumed on another machine asks about the same pairs.
        return cls((_SCALE * model.coef_[0]).round(_DIGITS).tolist(), round(float(model.intercept_[0]), _DIGITS))
