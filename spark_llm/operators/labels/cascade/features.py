"""What the classifier reads of a row. Counts are hashed, so each row is read once however the sample grows."""

from __future__ import annotations

import itertools
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.feature_extraction import FeatureHasher
from sklearn.feature_extraction.text import CountVectorizer, HashingVectorizer

Matrices = dict[str, Any]
"""For each kind of feature, a matrix with a row for each input."""

VECTORS, WORDS, PHRASES, CHARACTERS = "vectors", "words", "phrases", "characters"
_TOKEN = re.compile(r"\w+|[^\w\s]")
_HASHING = {"n_features": 1 << 20, "alternate_sign": False, "dtype": np.float32}
# Groups of characters help where a text has few words, and are five times as many.
_CHARACTERS_READ = 600


def read(inputs: Sequence[Any], kinds: Sequence[str]) -> Matrices:
    """PHRASES are words and pairs of words."""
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
    """No group spans two words, so each distinct word is cut up only once."""
    words = CountVectorizer(analyzer=str.split, dtype=np.float32)
    counts = words.fit_transform([text[:_CHARACTERS_READ] + " ." for text in texts])
    groups = HashingVectorizer(analyzer="char_wb", ngram_range=(2, 5), lowercase=False, norm=None, **_HASHING)
    return (counts @ groups.transform(words.get_feature_names_out())).tocsr()
