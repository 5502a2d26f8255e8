"""From one uniform sample that the model has labelled, the scores beyond which the classifier may decide.

Each rule bounds one binomial tail, so it holds for any classifier and any size of sample. `risk` is the chance that
the bound fails. The sample must be looked at once, and the classifier must not have been trained on it.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from scipy.stats import binom


def most_misses(draws: int, rate: float, risk: float) -> int:
    """Returns the largest count that shows a true rate to be below `rate`, or -1 if not even none would."""
    return int(np.searchsorted(binom.cdf(np.arange(draws + 1), draws, min(1.0, rate)), risk, "right")) - 1


def keep_above(wrong: Sequence[float], draws: int, error_rate: float, risk: float) -> float:
    """Returns the margin above which the classifier's guesses may stand.

    `wrong` has the confidence of each sampled row on which the classifier and the model differ.
    """
    return _after(sorted(wrong, reverse=True), most_misses(draws, error_rate, risk))


def drop_below(positives: Sequence[float], recall: float, risk: float) -> float:
    """Returns the score below which rows may be dropped, from the scores of the sample's positives."""
    negated = sorted((-score for score in positives), reverse=True)
    return -_after(negated, most_misses(len(positives), 1 - recall, risk))


def accept_above(negatives: Sequence[float], positives: int, recall: float, precision: float, risk: float) -> float:
    """Returns the score above which rows may be accepted, for a sample that was drawn until it had this many positives.

    Its highest negatives are enough.
    """
    return _after(sorted(negatives, reverse=True), most_false_positives(positives, recall, precision, risk))


def most_false_positives(positives: int, recall: float, precision: float, risk: float) -> int:
    # At this many false positives for each positive of the table, precision is just met.
    ratio = recall * (1 - precision) / precision
    counts = np.arange(math.ceil(positives * ratio) + 1)
    return int(np.searchsorted(binom.cdf(counts, positives + counts, ratio / (1 + ratio)), risk, "right")) - 1


def draws_needed(rate: float, risk: float) -> int:
    """Returns the fewest draws in which no miss at all would show a rate to be below `rate`."""
    return math.ceil(math.log(risk) / math.log(1 - min(rate, 0.99)))


def _after(falling: Sequence[float], allowed: int) -> float:
    """Returns the score that at most `allowed` of these lie strictly above."""
    if allowed < 0:
        return math.inf
    if allowed < len(falling):
        return falling[allowed]
    return -math.inf
