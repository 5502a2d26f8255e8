"""A linear classifier on the words of a row, or on a vector."""

from __future__ import annotations

import itertools
import math
import re
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.feature_extraction import FeatureHasher
from sklearn.feature_extraction.text import CountVectorizer, HashingVectorizer, TfidfTransformer
from sklearn.preprocessing import normalize
from sklearn.svm import LinearSVC

from spark_llm.operators.labels.cascade.targets import Array

Judge = Callable[[Array, Array, Array], float]
"""From guesses, their margins and the model's labels, the share of rows that the model would still get."""

_FOLDS = 4
_MOST_FEATURES = 30_000
# Below this share, phrases and groups of characters cannot repay their time.
_WORDS_WILL_DO = 0.02
_ROWS_AT_ONCE = 1000
Matrices = dict[str, Any]
"""For each kind of feature, a matrix with a row for each input."""

VECTORS, WORDS, PHRASES, CHARACTERS = "vectors", "words", "phrases", "characters"
_TOKEN = re.compile(r"\w+|[^\w\s]")
_HASHING = {"n_features": 1 << 20, "alternate_sign": False, "dtype": np.float32}
# Groups of characters help where a text has few words, and are five times as many.
_CHARACTERS_READ = 600


class _Weighting:
    """Keeps the commonest features of each kind, and weighs them by TF-IDF. It never sees a label."""

    def __init__(self, rows: Matrices, kinds: Sequence[str]) -> None:
        self.kinds = kinds
        self._fitted = {}
        if VECTORS in kinds:
            return
        for kind in kinds:
            totals = np.asarray(rows[kind].sum(0)).ravel()
            seen = np.flatnonzero(totals)
            kept = np.sort(seen[np.argsort(-totals[seen], kind="stable")[:_MOST_FEATURES]])
            self._fitted[kind] = kept, TfidfTransformer(sublinear_tf=True).fit(rows[kind][:, kept])

    def of(self, rows: Matrices) -> Any:
        if VECTORS in self.kinds:
            return normalize(rows[VECTORS])
        weighted = [weights.transform(rows[kind][:, kept]) for kind, (kept, weights) in self._fitted.items()]
        return sparse.hstack(weighted, "csr")


class _Svm:
    def __init__(self, rows: Any, labels: Array, is_balanced: bool) -> None:
        self._commonest = int(np.bincount(labels).argmax()) if len(labels) else 0
        self._model: Any = None
        if len(set(labels)) > 1:
            svm = LinearSVC(dual=True, class_weight="balanced" if is_balanced else None, random_state=0)
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # a poor fit costs calls, and never the promise
                self._model = svm.fit(rows, labels)
            svm.coef_ = svm.coef_.astype(np.float32)

    def guess(self, rows: Any) -> tuple[Array, Array]:
        if self._model is None or not rows.shape[0]:
            return np.full(rows.shape[0], self._commonest), np.zeros(rows.shape[0])
        scores = self._model.decision_function(rows)
        if scores.ndim == 1:
            scores = np.stack([-scores, scores], 1)
        second, best = np.sort(scores, 1)[:, -2:].T
        return self._model.classes_[scores.argmax(1)], best - second


class Classifier:
    def __init__(self, weighting: _Weighting | None, svm: _Svm, width: int | None) -> None:
        """Holds a trained classifier.

        There is no weighting where there was nothing to learn from. `width` is that of the vectors.
        """
        self._weighting = weighting
        self._svm = svm
        self._width = width

    def guess(self, inputs: Sequence[Any]) -> tuple[Array, Array]:
        """Returns each row's likeliest label, and its lead over the next. That is NaN for a row that cannot be read."""
        readable = np.flatnonzero([_can_read(one, self._width) for one in inputs])
        labels = np.zeros(len(inputs), int)
        margins = np.full(len(inputs), math.nan)
        for start in range(0, len(readable), _ROWS_AT_ONCE):
            some = readable[start : start + _ROWS_AT_ONCE]
            rows = np.empty((len(some), 0))
            if self._weighting:
                rows = self._weighting.of(read_features([inputs[at] for at in some.tolist()], self._weighting.kinds))
            labels[some], margins[some] = self._svm.guess(rows)
        return labels, margins


class Examples:
    """The rows that the model has labelled for training."""

    def __init__(self) -> None:
        self.labels: Array = np.zeros(0, int)
        self._rows: Matrices = {}
        self._width: int | None = None

    def add(self, inputs: Sequence[Any], labels: Sequence[int]) -> None:
        kinds: tuple[str, ...] = (WORDS, PHRASES, CHARACTERS)
        if inputs and not isinstance(inputs[0], str):
            kinds = (VECTORS,)
            inputs = [np.array(one, np.float32) for one in inputs]
            widths = Counter(len(one) for one in inputs if len(one)).most_common(1)
            self._width = self._width or (widths[0][0] if widths else 0)
        kept = [at for at, one in enumerate(inputs) if _can_read(one, self._width)]
        for start in range(0, len(kept), _ROWS_AT_ONCE):
            some = [inputs[at] for at in kept[start : start + _ROWS_AT_ONCE]]
            self._rows = stacked(self._rows, read_features(some, kinds))
        self.labels = np.concatenate([self.labels, np.array([labels[at] for at in kept], int)])

    def trained(self, judge: Judge, is_balanced: bool) -> tuple[Classifier, float]:
        """Returns the classifier, and the share of rows that it would leave to the model, by cross-validation."""
        labels = self.labels
        folds = np.arange(len(labels)) % _FOLDS
        if not len(labels):
            return Classifier(None, _Svm(None, labels, is_balanced), self._width), 1.0
        tried = []
        candidates: list[tuple[str, ...]] = [(VECTORS,)] if VECTORS in self._rows else [(WORDS,), (PHRASES, CHARACTERS)]
        for kinds in candidates:
            weighting = _Weighting(self._rows, kinds)
            rows = weighting.of(self._rows)
            guesses = np.zeros(len(labels), int)
            margins = np.zeros(len(labels))
            for fold in range(_FOLDS):
                is_unseen = folds == fold
                svm = _Svm(rows[~is_unseen], labels[~is_unseen], is_balanced)
                guesses[is_unseen], margins[is_unseen] = svm.guess(rows[is_unseen])
            share = judge(guesses, margins, labels)
            tried.append((share, weighting, rows))
            if share < _WORDS_WILL_DO:
                break
        share, weighting, rows = min(tried, key=lambda one: one[0])
        return Classifier(weighting, _Svm(rows, labels, is_balanced), self._width), share


def _can_read(one: Any, width: int | None) -> bool:
    """Returns whether an input is a text, or a finite vector of this width. `width` is None for texts."""
    if one is None:
        return False
    if width is None:
        return True
    return len(one) == width and width > 0 and bool(np.isfinite(one).all())


def read_features(inputs: Sequence[Any], kinds: Sequence[str]) -> Matrices:
    """Returns a matrix for each kind of feature. PHRASES are words and pairs of words."""
    if VECTORS in kinds:
        return {VECTORS: np.array(inputs, np.float32)}
    texts = [text.lower() for text in inputs]
    # The empty token gives every text a feature.
    tokens = [["", *_TOKEN.findall(text)] for text in texts]
    hashed = FeatureHasher(input_type="string", **_HASHING).transform
    found = {WORDS: hashed(tokens)}
    if PHRASES in kinds:
        found[PHRASES] = found[WORDS] + hashed(map(" ".join, itertools.pairwise(each)) for each in tokens)
    if CHARACTERS in kinds:
        found[CHARACTERS] = _groups_of_characters(texts)
    return found


def stacked(upper: Matrices, lower: Matrices) -> Matrices:
    if not upper or not lower:
        return upper or lower
    if VECTORS in upper:
        return {VECTORS: np.vstack([upper[VECTORS], lower[VECTORS]])}
    return {kind: sparse.vstack([upper[kind], lower[kind]], "csr") for kind in upper}


def _groups_of_characters(texts: Sequence[str]) -> Any:
    """Counts each text's groups of characters. No group spans two words, so each distinct word is cut up only once."""
    words = CountVectorizer(analyzer=str.split, dtype=np.float32)
    counts = words.fit_transform([text[:_CHARACTERS_READ] + " ." for text in texts])
    groups = HashingVectorizer(analyzer="char_wb", ngram_range=(2, 5), lowercase=False, norm=None, **_HASHING)
    return (counts @ groups.transform(words.get_feature_names_out())).tocsr()
