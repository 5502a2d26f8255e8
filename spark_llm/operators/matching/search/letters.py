"""Texts as TF-IDF vectors of their groups of letters, and of their words.

Features are hashed, so that tasks agree on them without a vocabulary. They decide which pairs are candidates, so a
change here has a resumed call ask about some other pairs.
"""

from __future__ import annotations

import unicodedata
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import regex
from scipy import sparse

Array = np.ndarray[Any, Any]
Matrix = Any
"""SciPy's compressed rows."""

TRIGRAMS, START, WORDS, CODES = "trigrams", "start", "words", "codes"
"""The kinds of feature. A name usually stands at a text's start, and a code is a word with a digit in it."""
SEARCHED = (TRIGRAMS, START)
KINDS = (*SEARCHED, WORDS, CODES)

_BITS = 19
_START_LETTERS = 100
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_FIRST_CJK = 0x2E80
_TIE_BREAK = 0.01
_ACCENTS_AND_PUNCTUATION = regex.compile(r"[\u0300-\u036f\p{P}\p{S}\p{Cf}]+")
_DIGIT = regex.compile(r"\d")


@dataclass(frozen=True)
class Weights:
    frequencies: Array
    """Each feature's inverse document frequency, with a row for each of KINDS."""

    @classmethod
    def learnt(cls, batches: Iterable[Sequence[str]]) -> Weights:
        seen, total = np.zeros((len(KINDS), 1 << _BITS)), 0
        for batch in batches:
            texts = list(map(_plain, batch))
            total += len(texts)
            seen += [np.bincount(_counts(texts, kind).indices, minlength=1 << _BITS) for kind in KINDS]
        return cls((1 + np.log((1 + total) / (1 + seen))).astype(np.float16))

    @classmethod
    def from_bytes(cls, data: bytes) -> Weights:
        return cls(np.frombuffer(data, np.float16).reshape(len(KINDS), -1))

    def as_bytes(self) -> bytes:
        return self.frequencies.tobytes()

    def vectors(self, texts: Sequence[str], kinds: Sequence[str]) -> list[Matrix]:
        """Returns a matrix for each kind of feature, with a row of length 1 for each text that has such features."""
        plain, matrices = list(map(_plain, texts)), []
        for kind in kinds:
            rows = _counts(plain, kind)
            rows.data = (1 + np.log(rows.data)) * self.frequencies[KINDS.index(kind), rows.indices]
            row_of = np.repeat(np.arange(len(plain)), np.diff(rows.indptr))
            rows.data /= np.sqrt(np.bincount(row_of, rows.data**2))[row_of].astype(np.float32)
            matrices.append(rows)
        return matrices

    def for_search(self, texts: Sequence[str]) -> Matrix:
        """Returns a row for each text. The product of two is the mean of their cosines.

        It is a trifle more for equal texts, which would otherwise tie with those that differ only in punctuation.
        """
        letters = sparse.hstack(self.vectors(texts, SEARCHED), "csr") * np.float32(len(SEARCHED) ** -0.5)
        without_case = [" ".join(text.casefold().split()) for text in texts]
        return sparse.hstack([letters, _whole_texts(texts), _whole_texts(without_case)], "csr")


def products(first: Matrix, second: Matrix) -> Array:
    """Returns the product of each row with the other matrix's row of the same number."""
    return np.asarray(first.multiply(second).sum(axis=1)).ravel()


def _whole_texts(texts: Sequence[str]) -> Matrix:
    features = [zlib.crc32(text.encode()) >> (32 - _BITS) for text in texts]
    weights = np.full(len(texts), _TIE_BREAK, np.float32)
    return sparse.csr_matrix((weights, features, np.arange(len(texts) + 1)), (len(texts), 1 << _BITS))


def _plain(text: str) -> str:
    """Returns the text without case, accents or punctuation, unless that leaves nothing."""
    bare = _ACCENTS_AND_PUNCTUATION.sub("", unicodedata.normalize("NFKD", text).casefold())
    return " ".join(unicodedata.normalize("NFC", bare).split() or text.split())


def _counts(texts: Sequence[str], kind: str) -> Matrix:
    if kind == TRIGRAMS:
        rows, features = _groups_of_letters(texts, (3,))
    elif kind == START:
        rows, features = _groups_of_letters([text[:_START_LETTERS] for text in texts], (3, 4))
    else:
        words = [[word for word in text.split() if kind == WORDS or _DIGIT.search(word)] for text in texts]
        rows = np.repeat(np.arange(len(texts)), list(map(len, words)))
        features = np.array([zlib.crc32(word.encode()) >> (32 - _BITS) for each in words for word in each], np.int32)
    return sparse.csr_matrix((np.ones(len(rows), np.float32), (rows, features)), (len(texts), 1 << _BITS))


def _groups_of_letters(texts: Sequence[str], sizes: Sequence[int]) -> tuple[Array, Array]:
    """Returns each group's text and feature.

    A Chinese, Japanese or Korean letter says as much as a word, so those count in ones and twos as well.
    """
    letters = np.frombuffer("".join(f" {text} " for text in texts).encode("utf-32-le"), np.uint32).astype(np.uint64)
    row_of = np.repeat(np.arange(len(texts), dtype=np.int32), [len(text) + 2 for text in texts])
    hashes, is_cjk = np.zeros_like(letters), np.ones(len(letters), bool)
    rows, features = [], []
    for size in range(1, max(sizes) + 1):
        last = letters[size - 1 :]
        hashes = (hashes[: len(last)] + last) * _MULTIPLIER
        hashes ^= hashes >> np.uint64(32)
        is_cjk = is_cjk[: len(last)] & (last >= _FIRST_CJK)
        is_kept = row_of[: len(last)] == row_of[size - 1 :]
        if size not in sizes:
            is_kept &= is_cjk
        rows.append(row_of[: len(last)][is_kept])
        features.append((hashes[is_kept] >> np.uint64(64 - _BITS)).astype(np.int32))
    return np.concatenate(rows), np.concatenate(features)
