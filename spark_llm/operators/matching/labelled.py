"""`calibrate=` with labelled pairs: they decide whether the model, the letters or both are believed."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from spark_llm.execution.runner import Runner, Stage
from spark_llm.log import logger
from spark_llm.operators.labels import calibrating
from spark_llm.operators.matching.judge import Pairing, Rule, log_odds_of_yes, probability_of
from spark_llm.operators.matching.likeness import PAIR, with_cosines, with_texts
from spark_llm.operators.matching.search.letters import KINDS, SEARCHED, Array
from spark_llm.operators.matching.search.search_cells import TEXTS
from spark_llm.operators.matching.search.spark_search import Search
from spark_llm.operators.matching.sides import text_of
from spark_llm.requests.frames import inputs
from spark_llm.requests.text.recipe import TextRecipe
from spark_llm.spark.workspace import Workspace

MODEL, CORRECTED, BOTH, LETTERS = "the model", "the corrected model", "the model and the letters", "the letters"
"""Who may be believed. Among those that do equally well, the earlier one is."""
_LEAST_PAIRS = 3
"""Of a kind, from which on the labels say something about that kind."""
_FOLDS, _REPEATS = 5, 3
_MOST_LOG_ODDS = 12.0
_LEAST_SPREAD = 0.05
_LIKENESS = f"({' + '.join(SEARCHED)}) / {len(SEARCHED)}"


class Score(NamedTuple):
    precision: float
    recall: float

    @property
    def f1(self) -> float:
        return 2 * self.precision * self.recall / (self.precision + self.recall or 1)


@dataclass(frozen=True)
class Fit:
    """A pair's log-odds are `bias` plus its weighted inputs: the model's log-odds, and then the letters' measures."""

    believed: str
    weights: Sequence[float]
    bias: float
    needs_a_yes: bool
    """Whether the model's No stands, since the labels hardly cover the pairs that it refuses."""
    scores: Mapping[str, Score]
    """Each pair was decided by a fit to the others."""


def fitted(rows: Array, truth: Array, *, may_believe_letters: bool) -> Fit:
    """Returns the fit with the best cross-validated F1. `rows` has a pair's inputs in each row."""
    from sklearn.model_selection import RepeatedStratifiedKFold  # it takes a second to load

    accepted, letters = rows[:, 0] >= 0, list(range(1, rows.shape[1]))
    needs_a_yes = bool((~accepted).sum() < _LEAST_PAIRS)
    scores, columns = {MODEL: _score(accepted, truth)}, {CORRECTED: [0], BOTH: [0, *letters], LETTERS: letters}
    if (folds := min(_FOLDS, truth.sum(), (~truth).sum())) > 1:
        splits = list(RepeatedStratifiedKFold(n_splits=folds, n_repeats=_REPEATS, random_state=0).split(rows, truth))
        tested = np.concatenate([test for _, test in splits])
        for name, own in columns.items():
            said = []
            for train, test in splits:
                weights, bias = _regression(rows[train], truth[train], own)
                said.append(rows[test] @ weights + bias >= 0)
            scores[name] = _score(np.concatenate(said) & (accepted[tested] | (not needs_a_yes)), truth[tested])
    allowed = [name for name in scores if may_believe_letters or name in (MODEL, CORRECTED)]
    # The fit to both has the most weights, so it must win by more than one labelled pair changes.
    handicaps = {BOTH: 1 / (2 * max(1, truth.sum()))}
    believed = max(allowed, key=lambda name: round(scores[name].f1 - handicaps.get(name, 0), 6))
    if believed == MODEL:
        return Fit(MODEL, [1.0, *[0.0] * len(letters)], 0.0, needs_a_yes, scores)
    weights, bias = _regression(rows, truth, columns[believed])
    return Fit(believed, weights.tolist(), bias, needs_a_yes, scores)


def _regression(rows: Array, truth: Array, columns: list[int]) -> tuple[Array, float]:
    """Fits some columns. It rounds, so that a call which is resumed on another machine decides alike."""
    from sklearn.linear_model import LogisticRegression

    centre, spread = rows[:, columns].mean(axis=0), np.maximum(rows[:, columns].std(axis=0), _LEAST_SPREAD)
    model = LogisticRegression(max_iter=1000).fit((rows[:, columns] - centre) / spread, truth)
    weights = np.zeros(rows.shape[1])
    weights[columns] = (model.coef_[0] / spread).round(3)
    return weights, round(float(model.intercept_[0] - weights[columns] @ centre), 3)


def _score(said: Array, truth: Array) -> Score:
    right = int((said & truth).sum())
    return Score(right / max(1, int(said.sum())), right / max(1, int(truth.sum())))


class _Letters:
    """Measures pairs: their cosines, and how far they fall short of the likest pair of each of their two texts."""

    def __init__(self, workspace: Workspace, search: Search, candidates: DataFrame, labelled: DataFrame) -> None:
        self._workspace, self._search = workspace, search
        of_candidates, labelled = map(self._with_cosines, (with_texts(search, candidates.select(*PAIR)), labelled))
        known = of_candidates.unionByName(labelled, allowMissingColumns=True)
        ends = known.selectExpr("explode(ends) as end", f"{_LIKENESS} as likeness")
        self._likest = workspace.keep(ends.groupBy("end").agg(F.max("likeness").alias("likest")))
        self.labelled = self._with_letters(labelled)
        self.usual = workspace.totals(of_candidates, median=f"percentile(round({_LIKENESS}, 2), 0.5)").median or 0.0
        """The likeness of an ordinary candidate."""

    def measured(self, pairs: DataFrame) -> DataFrame:
        """Adds the array `letters`."""
        measured = self._with_cosines(with_texts(self._search, pairs))
        return self._with_letters(measured).select(*pairs.columns, "letters")

    def _with_cosines(self, pairs: DataFrame) -> DataFrame:
        tables = (0, int(self._search.left is not self._search.right))
        ends = F.array(*(F.xxhash64(F.lit(table), text) for table, text in zip(tables, TEXTS, strict=True)))
        return with_cosines(self._workspace, self._search, pairs.withColumn("ends", ends))

    def _with_letters(self, pairs: DataFrame) -> DataFrame:
        for at in (0, 1):
            likest = self._likest.toDF(f"end_{at}", f"likest_{at}").hint("merge")
            pairs = pairs.join(likest, F.expr(f"ends[{at}] = end_{at}"), "left")
        gaps = ", ".join(f"greatest(0, likest_{at} - {_LIKENESS})" for at in (0, 1))
        letters = f"cast(array({', '.join(KINDS)}, least({gaps}), greatest({gaps})) as array<double>) as letters"
        return pairs.selectExpr("*", letters, f"{_LIKENESS} as likeness")


def rule_from_labels(
    runner: Runner,
    labelled: DataFrame,
    recipe: TextRecipe,
    synonyms: Mapping[str, str],
    pairing: Pairing,
    search: Search,
    candidates: DataFrame,
    threshold: float,
) -> Rule:
    """Asks the model about the labelled pairs, and returns the rule that decides them best."""
    workspace = runner.workspace
    rows, asking = calibrating.rows_to_ask(workspace.spark, labelled, recipe)
    answered = runner.ask(Stage(rows, asking, counts_as_rows=False)).frame
    answer = F.col(answered.columns[-1])
    texts = [
        text_of([inputs.column_of(answered, name, "The question") for name in names]).cast("binary").alias(text)
        for text, names in zip(TEXTS, (pairing.left_names, pairing.right_names), strict=True)
    ]
    is_match = calibrating.truth(answered, recipe, synonyms) == "Yes"
    pairs = answered.select(*texts, is_match.alias("is_match"), answer.alias("answer"))
    pairs = pairs.select(*TEXTS, "is_match", _models_input().alias("odds"), "answer.error")
    letters = _Letters(workspace, search, candidates, pairs)
    found = workspace.collect(letters.labelled.select("odds", "letters", "is_match", "likeness", "error"))
    if failed := [row.error for row in found if row.odds is None]:
        raise calibrating.unanswered(failed[0])
    found.sort()
    # Letters that tell matches from unrelated pairs may still accept every candidate.
    are_letters_tested = sum(not row.is_match and row.likeness >= letters.usual for row in found) >= _LEAST_PAIRS
    measures, truth = np.array([[row.odds, *row.letters] for row in found]), np.array([row.is_match for row in found])
    fit = fitted(measures, truth, may_believe_letters=are_letters_tested)
    _report(fit, len(found), are_letters_tested)
    return _as_rule(fit, letters, threshold)


def _models_input() -> Column:
    odds = log_odds_of_yes()
    return F.when(odds.isNotNull(), F.greatest(F.lit(-_MOST_LOG_ODDS), F.least(F.lit(_MOST_LOG_ODDS), odds)))


def _as_rule(fit: Fit, letters: _Letters, threshold: float) -> Rule:
    if fit.believed == MODEL:
        return Rule(threshold)
    log_odds, asks_the_model = F.lit(fit.bias), fit.believed != LETTERS or fit.needs_a_yes
    if asks_the_model:
        log_odds += fit.weights[0] * _models_input()
    if reads_letters := fit.believed != CORRECTED:
        for at, weight in enumerate(fit.weights[1:]):
            log_odds += weight * F.col("letters")[at]
    if fit.needs_a_yes:
        log_odds = F.when(_models_input() < 0, F.least(log_odds, _models_input())).otherwise(log_odds)
    return Rule(threshold, probability_of(log_odds), letters.measured if reads_letters else None, asks_the_model)


def _report(fit: Fit, pairs: int, are_letters_tested: bool) -> None:
    scores = "; ".join(f"{name} {one.precision:.2f} and {one.recall:.2f}" for name, one in fit.scores.items())
    report = f"Cross-validated precision and recall on {pairs:,} labelled pairs: {scores}. Believed: {fit.believed}."
    if not are_letters_tested:
        report += " The letters cannot be, until the labels have non-matches that are as alike as the candidates."
    if fit.needs_a_yes and fit.believed != MODEL:
        report += " The model's No stands, since hardly any labelled pair is one that it refuses."
    logger.info("%s", report)
