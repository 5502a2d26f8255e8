"""The steps of every cascade: train on a growing sample, test on another, and find the rule that keeps the promise.

Every row has a place between 0 and 1. Training takes rows from the top, and testing from the bottom.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Protocol

from spark_llm.cascade import sample_sizes
from spark_llm.cascade.targets import Array, Rule, Sample, Target


@dataclass(frozen=True)
class Trained:
    labels: Array
    """Of the training rows."""
    share_sent: float


class Table(Protocol):
    @property
    def rows(self) -> int: ...

    def train(self, share: float, target: Target) -> Trained:
        """Has the model label this share of the rows, from the top, and trains the classifier on them."""

    def test(self, share: float, target: Target) -> Sample:
        """The same from the bottom, with the classifier's guesses."""


@dataclass(frozen=True)
class Finding:
    rule: Rule
    sample: Sample | None = None
    why_none: str | None = None
    """Why there is no sample, so that the model gets every row."""


def find_rule(table: Table, target: Target) -> Finding:
    rows = table.rows
    if not target.is_worth_it(rows):
        return Finding(Rule(), why_none="The table is too small for a classifier to save calls")
    training = sample_sizes.first_training_rows(rows)
    while True:
        trained = table.train(training / rows, target)
        share_sent = trained.share_sent if target.has_examples(trained.labels) else 1
        if not sample_sizes.doubling_pays(training, rows, share_sent):
            break
        training *= 2
    trained_on = training / rows
    testing = target.test_rows(rows, trained_on)
    while (growth := target.growth(sample := table.test(min(testing / rows, 1 - trained_on), target))) > 1:
        if testing / rows >= 1 - trained_on:
            return Finding(Rule(), why_none="Too few rows are a yes for a classifier to be tested")
        testing *= growth
    return Finding(target.rule(sample, trained_on), sample)
