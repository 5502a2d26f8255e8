"""A correction of the labels' probabilities, and whether a search has told the labels far enough apart for it."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

LEAST_PROBABILITY = 1e-30


@dataclass(frozen=True)
class Correction:
    """A label's score is `scale` times its log-probability, plus its bias."""

    scale: float = 1.0
    biases: Sequence[float] | None = None
    """None while they are still to be fitted. Any label may then turn out to win."""
    threshold: float | None = None
    """For two labels, the probability from which on the second wins."""

    def contenders(self, bounds: Sequence[float]) -> list[int]:
        """Returns the labels that must be told from those that begin alike, given upper bounds of their
        log-probabilities.
        """
        if self.biases is None or self.threshold is not None:
            return list(range(len(bounds)))
        scores = self._scores(bounds)
        return [scores.index(max(scores))]

    def can_use(self, extras: Mapping[str, Any]) -> bool:
        """Returns whether a stored answer says enough for this correction.

        Labels that a search did not tell apart have equal shares of their sum, and any of them may have it all.
        """
        if not (shares := extras.get("probabilities")):
            return False
        if (sizes := extras.get("group_sizes")) is None:  # formats 1 and 2 do not say
            alike = Counter((label[0], share) for label, share in shares.items())
            sizes = [alike[label[0], share] for label, share in shares.items()]
        if not sizes:
            return True
        bounds = [_log(share * size) for share, size in zip(shares.values(), sizes, strict=True)]
        return all(sizes[label] == 1 for label in self.contenders(bounds))

    def applied(self, probabilities: Mapping[str, float]) -> tuple[str, dict[str, float]]:
        """Returns the label that wins, and the corrected probabilities."""
        scores = self._scores([_log(share) for share in probabilities.values()])
        top, labels = max(scores), list(probabilities)
        total = sum(weights := [math.exp(score - top) for score in scores])
        shares = [weight / total for weight in weights]
        winner = scores.index(top) if self.threshold is None else int(shares[1] >= self.threshold)
        return labels[winner], dict(zip(labels, shares, strict=True))

    def _scores(self, logs: Sequence[float]) -> list[float]:
        return [self.scale * log + bias for log, bias in zip(logs, self.biases or [0] * len(logs), strict=True)]


def _log(share: float) -> float:
    return math.log(max(share, LEAST_PROBABILITY))
