"""The steps of every cascade: train on a growing sample, test on another, and find the rule that keeps the promise.

Every row has a place between 0 and 1. Training takes rows from the top, and testing from the bottom.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Protocol

from spark_llm.operators.labels.cascade import sample_sizes
from spark_llm.operators.labels.cascade.targets import Array, Rule, Sample, Target


@dataclass(frozen=True)
class Trained:
    labels: Array
    """Of the training rows."""
    share_sent: float


@dataclass(frozen=True)
class Drawn:
    """Shares of the rows, from the top and from the bottom."""

    training: float = 0.0
    testing: float = 0.0


class Table(Protocol):
    @property
    def rows(self) -> int: ...

    def train(self, share: float, target: Target, meanwhile: Drawn) -> Trained:
        """Has the model label this share of the rows, from the top, and trains the classifier on them.

        While it trains, the model labels the rows in `meanwhile`.
        """

    def test(self, share: float, target: Target) -> Sample:
        """Has the model label a share of the rows from the bottom of the order, and adds the classifier's guesses."""


@dataclass(frozen=True)
class RuleSearch:
    rule: Rule
    sample: Sample | None = None
    why_none: str | None = None
    """Why there is no sample, so that the model gets every row."""


def find_rule(table: Table, target: Target) -> RuleSearch:
    rows = table.rows
    if not target.is_worth_it(rows):
        return RuleSearch(Rule(), why_none="The table is too small for a classifier to save calls")
    training = sample_sizes.first_training_rows(rows)
    share_sent: float | None = None
    while True:
        # What the model labels meanwhile must follow from answers alone, so that a resumed call draws the same.
        will_double = share_sent is not None and sample_sizes.doubling_will_pay(training, rows, share_sent)
        if will_double:
            next_share = 2 * training / rows
            testing: float = 0
        else:
            next_share = training / rows
            testing = min(target.test_rows(rows, next_share), sample_sizes.test_rows_meanwhile(training))
        meanwhile = Drawn(next_share, min(testing / rows, 1 - next_share))
        trained = table.train(training / rows, target, meanwhile)
        share_sent = trained.share_sent if target.has_examples(trained.labels) else None
        if not will_double and not sample_sizes.doubling_pays(training, rows, 1 if share_sent is None else share_sent):
            break
        training *= 2
    trained_on = training / rows
    testing = target.test_rows(rows, trained_on)
    while True:
        sample = table.test(min(testing / rows, 1 - trained_on), target)
        growth = target.growth(sample)
        if growth <= 1:
            break
        if testing / rows >= 1 - trained_on:
            return RuleSearch(Rule(), why_none="Too few rows are a yes for a classifier to be tested")
        testing *= growth
    return RuleSearch(target.rule(sample, trained_on), sample)
