"""What a cascade promises, as statistics: how many rows to test on, and from those, what the classifier may decide."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from spark_llm.operators.labels.cascade import sample_sizes, thresholds

Array = np.ndarray[Any, Any]
UNDECIDED = FAILED = -1
NO, YES = 0, 1
# If the two samples would be more of the table than this, there is too little left to gain.
_MOST_SAMPLED = 0.6
_EXAMPLES_OF_EACH = 20


@dataclass(frozen=True)
class Sample:
    """Rows that the model has labelled and the classifier has not seen, in the order in which they were drawn."""

    truths: Array
    """The number of the model's label, or FAILED."""
    guesses: Array
    margins: Array
    """A guess's lead over the next label. NaN for a row that the classifier cannot read."""
    highest_left_out: float = -math.inf
    """A sample for yes or no may leave out rows without a yes that score at most this."""


@dataclass(frozen=True)
class Rule:
    """Without arguments, it leaves every row to the model."""

    keep_above: float = math.inf
    """The margin above which a guess stands."""
    no_below: float = -math.inf
    yes_above: float = math.inf

    def decide(self, guesses: Array, margins: Array) -> Array:
        """Returns each row's label, or UNDECIDED. No comparison holds for a row that cannot be read."""
        score = scores(guesses, margins)
        conditions = [margins > self.keep_above, score < self.no_below, score > self.yes_above]
        return np.select(conditions, [guesses, NO, YES], UNDECIDED)


def scores(guesses: Array, margins: Array) -> Array:
    return np.where(guesses == YES, margins, -margins)


class Target(ABC):
    has_rare_labels: ClassVar[bool] = False
    """Whether training must weigh the labels alike, and go on until it has seen enough of each."""

    @abstractmethod
    def is_worth_it(self, rows: int) -> bool:
        """Returns whether a table of this size leaves enough rows to gain, after the samples."""

    @abstractmethod
    def share_sent(self, guesses: Array, margins: Array, labels: Array) -> float:
        """Returns a forecast, from cross-validation, of the share of rows that the model would still get."""

    def has_examples(self, labels: Array) -> bool:
        return True

    @abstractmethod
    def test_rows(self, rows: int, trained_on: float) -> float:
        """Returns the size of the first test sample. `trained_on` is a share of the rows."""

    def growth(self, sample: Sample) -> float:
        """Returns by how much the test sample must grow. It depends only on the model's labels, so no risk is spent."""
        return 1.0

    @abstractmethod
    def rule(self, sample: Sample, trained_on: float) -> Rule: ...


@dataclass(frozen=True)
class Agreement(Target):
    share: float
    confidence: float

    def is_worth_it(self, rows: int) -> bool:
        return self.test_rows(rows, 0) + sample_sizes.first_training_rows(rows) <= _MOST_SAMPLED * rows

    def share_sent(self, guesses: Array, margins: Array, labels: Array) -> float:
        wrong = np.sort(margins[guesses != labels])[::-1]
        allowed = int(0.75 * (1 - self.share) * len(labels))
        return float(np.mean(margins <= wrong[allowed])) if allowed < len(wrong) else 0.0

    def test_rows(self, rows: int, trained_on: float) -> float:
        return sample_sizes.test_rows(rows, 1 - self.share, 1 - self.confidence)

    def rule(self, sample: Sample, trained_on: float) -> Rule:
        wrong = sample.margins[(sample.truths != sample.guesses) & ~np.isnan(sample.margins)].tolist()
        # The training rows have the model's own labels, so the others may use their share of the errors.
        error_rate = (1 - self.share) / (1 - trained_on)
        return Rule(keep_above=thresholds.keep_above(wrong, len(sample.truths), error_rate, 1 - self.confidence))


@dataclass(frozen=True)
class RecallAndPrecision(Target):
    recall: float
    precision: float
    confidence: float

    has_rare_labels = True

    @property
    def risk(self) -> float:
        """The risk that each of the two targets may take, of those that are below 1."""
        return (1 - self.confidence) / len(self._misses_allowed)

    @property
    def positives(self) -> int:
        """The positives to draw for the test. Twice the least, so that one odd row does not set a threshold."""
        return 2 * thresholds.draws_needed(min(self._misses_allowed), self.risk)

    @property
    def _misses_allowed(self) -> list[float]:
        return [1 - target for target in (self.recall, self.precision) if target < 1]

    def is_worth_it(self, rows: int) -> bool:
        return rows >= 2 * (self.positives + sample_sizes.first_training_rows(rows))

    def share_sent(self, guesses: Array, margins: Array, labels: Array) -> float:
        score = scores(guesses, margins)
        found = int(labels.sum())
        if not 0 < found < len(labels):
            return 1.0
        low = np.quantile(score[labels == YES], (1 - self.recall) / 3) if self.recall < 1 else -math.inf
        false_share = min(1, found * (1 - self.precision) / 3 / (len(labels) - found))
        high = np.quantile(score[labels == NO], 1 - false_share) if self.precision < 1 else math.inf
        return float(np.mean((score >= low) & (score <= high)))

    def has_examples(self, labels: Array) -> bool:
        return bool(np.bincount(labels, minlength=2).min() >= _EXAMPLES_OF_EACH)

    def test_rows(self, rows: int, trained_on: float) -> float:
        return max(2.0 * self.positives, trained_on * rows / 2)

    def growth(self, sample: Sample) -> float:
        found = int(np.sum(sample.truths == YES))
        return 1.0 if found >= self.positives else min(8, 1.15 * self.positives / max(1, found))

    def rule(self, sample: Sample, trained_on: float) -> Rule:
        """Returns the rule that keeps the promise.

        The sample counts up to its last wanted positive. A row without a score is neither dropped nor accepted.
        """
        end = np.flatnonzero(sample.truths == YES)[self.positives - 1] + 1
        is_yes = sample.truths[:end] == YES
        score = scores(sample.guesses, sample.margins)[:end]
        low, high = -math.inf, math.inf
        if self.recall < 1:
            of_positives = np.where(np.isnan(score), math.inf, score)[is_yes]
            low = thresholds.drop_below(of_positives.tolist(), self.recall, self.risk)
        if self.precision < 1:
            of_negatives = score[~is_yes & ~np.isnan(score)].tolist()
            high = thresholds.accept_above(of_negatives, self.positives, self.recall, self.precision, self.risk)
        return Rule(no_below=low, yes_above=max(high, sample.highest_left_out))
