"""The audit that keeps the promise of `recall`, whatever the classifier has learnt.

The unasked candidates are ranked by a frozen score, and each is asked about with the same probability. Then so is
every one that scores at least as much as the second-lowest match that this has found. Suppose that `m` lost matches
would break the promise. That needs the audit to see at most one of the `m + 1` lowest matches.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from scipy.stats import beta


def share_to_ask(found: int, recall: float, confidence: float) -> float:
    """The probability for each unasked candidate, where `found` matches are known."""
    fatal_losses = math.floor(found * (1 - recall) / recall + 1e-9) + 1
    # At this share, two or more of `fatal_losses + 1` are drawn with probability `confidence`.
    return float(beta.ppf(confidence, 2, fatal_losses))


def ask_from(scores: Sequence[float]) -> float:
    """The score from which on every candidate is asked about. `scores` are those of the matches that were drawn."""
    return sorted(scores)[1] if len(scores) > 1 else math.inf
