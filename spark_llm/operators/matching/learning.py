"""`recall=`: a classifier learns which candidates to ask about, and an audit keeps the promise.

Samples are drawn by hashes of the items, and each step follows from the answers before it. So a resumed call asks
about the same pairs.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from pyspark.sql import Column, DataFrame, Row
from pyspark.sql import functions as F
from scipy.stats import beta

from spark_llm.operators.matching.judge import PAIR, Judge, items_of
from spark_llm.operators.matching.search import search_cells
from spark_llm.operators.matching.search.letters import KINDS
from spark_llm.operators.matching.search.spark_search import Search
from spark_llm.requests.frames import columns
from spark_llm.spark import session_settings
from spark_llm.spark.workspace import Workspace

LEAST_CANDIDATES = 400
"""With fewer, the audit would ask about nearly all of them."""
_SEED_ROWS, _SEED_RANKS, _SEED_EXTREMES = 50, 3, 10
_ROUNDS = 6
_EXAMPLES_A_ROUND = 5_000
_WORTH_ASKING, _SURPRISING, _LIKELY = 0.05, 0.25, 0.5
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
        found = self._learn_from(self._scored().where(first), doubt="rank > 1")
        for _ in range(_ROUNDS):
            place = "row_number() over (partition by query order by score desc, left_item, right_item) as place"
            likely = self._scored().where(f"score > {_WORTH_ASKING}").selectExpr("*", place)
            found += (new := self._learn_from(likely.where(f"place = 1 or score > {_LIKELY}")))
            if new <= _GAIN_OF_A_ROUND * found:
                break
        judge.confirm()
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
        self._ask(frozen.where("item_draws + row_draws > 0"))
        judge.confirm()
        drawn, lowest = frozen.join(judge.matches.select(*PAIR).hint("merge"), PAIR), math.inf
        for name in draws:
            rows = workspace.collect(drawn.where(f"{name} > 0").orderBy("score").limit(2).select("score", name))
            lowest = min(lowest, ask_from([score for score, times in rows for _ in range(times)]))
        if lowest < math.inf:
            self._ask(judge.unasked(frozen.where(F.col("score") >= lowest)))
            judge.confirm()

    def _ask(self, pairs: DataFrame, doubt: str = f"score < {_SURPRISING}") -> DataFrame:
        return self._judge.ask(pairs.selectExpr(*PAIR, "similarity", "inputs", f"{doubt} as is_doubtful"))

    def _learn_from(self, pairs: DataFrame, doubt: str = f"score < {_SURPRISING}") -> int:
        """Gives the number of yeses."""
        answered = self._ask(pairs, doubt).where("answer.error is null")
        sample = answered.orderBy(F.expr(_PLACE.format("training"))).limit(_EXAMPLES_A_ROUND)
        self._examples += self._workspace.collect(sample.select("inputs", "is_yes"))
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
    pairs = candidates
    for key, side in zip(PAIR, (search.left, search.right), strict=True):
        own = [f"item as {key}", f"double(rows) as rows_{key}", f"is_whole as is_whole_{key}"]
        pairs = pairs.join(side.items.selectExpr(*own, f"binary(text) as text_{key}").hint("merge"), key)
    pairs = pairs.selectExpr(
        *candidates.columns,
        "rows_left_item * rows_right_item as weight",
        "is_whole_left_item and is_whole_right_item as is_whole",
        *(f"text_{key} as {name}" for key, name in zip(PAIR, search_cells.TEXTS, strict=True)),
    )
    schema = columns.ddl({**dict(pairs.drop(*search_cells.TEXTS).dtypes), **dict.fromkeys(KINDS, "float")})
    measure = partial(search_cells.cosines, search.weights)
    with session_settings.tuned(workspace.spark, search.small_batches):
        pairs = workspace.keep(pairs.mapInArrow(measure, schema))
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
