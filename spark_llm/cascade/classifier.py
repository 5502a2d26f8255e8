"""A linear classifier on the words of a row, or on a vector."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.pipeline import make_pipeline, make_union
from sklearn.preprocessing import Normalizer
from sklearn.svm import LinearSVC

from spark_llm.cascade.targets import Array

Judge = Callable[[Array, Array, Array], float]
"""From guesses, their margins and the model's labels, the share of rows that the model would still get."""

_FOLDS = 4
# Below this share, groups of characters cannot repay their time: they are five times as slow as words.
_WORDS_WILL_DO = 0.02


class Classifier:
    def __init__(self, kind: str, inputs: Sequence[Any], labels: Array, is_balanced: bool) -> None:
        """`kind` is vectors, words or characters."""
        self._width = len(inputs[0]) if kind == "vectors" and len(inputs) else None
        self._commonest = int(np.bincount(labels).argmax()) if len(labels) else 0
        self._model: Any = None
        if len(set(labels)) > 1:
            svm = LinearSVC(dual=True, class_weight="balanced" if is_balanced else None, random_state=0)
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # a poor fit costs calls, and never the promise
                self._model = make_pipeline(_features(kind), svm).fit(list(inputs), labels)
            svm.coef_ = svm.coef_.astype(np.float32)

    def can_read(self, one: Any) -> bool:
        return one is not None and (self._width is None or (len(one) == self._width and bool(np.isfinite(one).all())))

    def guess(self, inputs: Sequence[Any]) -> tuple[Array, Array]:
        """Each row's likeliest label, and its lead over the next. That is NaN for a row that cannot be read."""
        readable = np.array([self.can_read(one) for one in inputs], bool)
        labels, margins = np.full(len(inputs), self._commonest), np.where(readable, 0.0, math.nan)
        if self._model is not None and readable.any():
            scores = self._model.decision_function([one for one, ok in zip(inputs, readable, strict=True) if ok])
            scores = np.stack([-scores, scores], 1) if scores.ndim == 1 else scores
            second, best = np.sort(scores, 1)[:, -2:].T
            labels[readable], margins[readable] = self._model.classes_[scores.argmax(1)], best - second
        return labels, margins


def trained(inputs: Sequence[Any], labels: Array, judge: Judge, is_balanced: bool) -> tuple[Classifier, float]:
    """And the share of rows that it would leave to the model, by cross-validation."""
    shares: dict[str, float] = {}
    for kind in ("words", "characters") if not len(inputs) or isinstance(inputs[0], str) else ("vectors",):
        guesses, margins, folds = np.zeros(len(labels), int), np.zeros(len(labels)), np.arange(len(labels)) % _FOLDS
        for fold in range(_FOLDS):
            seen, unseen = (
                [inputs[at] for at in np.flatnonzero(part).tolist()] for part in (folds != fold, folds == fold)
            )
            guess = Classifier(kind, seen, labels[folds != fold], is_balanced).guess(unseen)
            guesses[folds == fold], margins[folds == fold] = guess
        shares[kind] = judge(guesses, margins, labels) if len(labels) else 1.0
        if shares[kind] < _WORDS_WILL_DO:
            break
    best = min(shares, key=shares.__getitem__)
    return Classifier(best, inputs, labels, is_balanced), shares[best]


def _features(kind: str) -> Any:
    if kind == "vectors":
        return Normalizer()
    shared = {"sublinear_tf": True, "max_features": 30_000, "dtype": np.float32}
    # The pattern also matches at the start of any text, so that there is a vocabulary even without words.
    words = TfidfVectorizer(token_pattern=r"\w+|[^\w\s]|^", ngram_range=(1, 1 if kind == "words" else 2), **shared)
    if kind == "words":
        return words
    return make_union(words, TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 5), preprocessor=_padded, **shared))


def _padded(text: str) -> str:
    return text.lower() + " ."
