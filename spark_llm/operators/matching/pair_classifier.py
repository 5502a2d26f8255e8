"""A logistic regression that says which pairs are worth asking about. Spark applies its weights."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

_DIGITS = 3
# Larger inputs mean a lighter penalty, whose own parameter has another name in each range of scikit-learn's versions.
_SCALE = 3.0


@dataclass(frozen=True)
class PairClassifier:
    weights: Sequence[float]
    bias: float

    @classmethod
    def fitted(cls, inputs: Sequence[Sequence[float]], answers: Sequence[bool]) -> PairClassifier | None:
        """None unless there is both a yes and a no to learn from."""
        if len(set(answers)) < 2:
            return None
        from sklearn.linear_model import LogisticRegression  # it takes a second to load

        model = LogisticRegression(max_iter=1000).fit(_SCALE * np.array(inputs), np.array(answers))
        # Rounded, so that a call which is resumed on another machine asks about the same pairs.
        return cls((_SCALE * model.coef_[0]).round(_DIGITS).tolist(), round(float(model.intercept_[0]), _DIGITS))
