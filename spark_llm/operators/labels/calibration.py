"""Finds a scale and a bias for each label, which take a model's leaning towards some labels out of its scores."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy.optimize import minimize
from scipy.special import log_softmax, softmax

from spark_llm.operators.labels.cascade.targets import Array

_FOLDS = 10
_PENALTY = 0.03
_SCALES = (0.05, 50.0)


@dataclass(frozen=True)
class Calibration:
    scale: float
    biases: Array

    def labels(self, logs: Array) -> Array:
        return np.asarray((self.scale * logs + self.biases).argmax(axis=1))


@dataclass(frozen=True)
class Trial:
    """How many of the labelled rows were right, each while it was held out."""

    calibration: Calibration
    right_without: int
    right_with: int

    @property
    def helps(self) -> bool:
        return self.right_with > self.right_without


def from_empty_texts(logs: Array) -> Calibration:
    """Returns a calibration that takes out the model's leaning.

    What the model says of a text without content is its leaning (Zhao and others, "Calibrate Before Use", 2021).
    """
    return Calibration(1.0, -logs.mean(axis=0))


def from_labelled_rows(logs: Array, truths: Array) -> Trial:
    """Fits a calibration, and tries it by cross-validation.

    `logs` has a row of log-probabilities for each of `truths`.
    """
    folds = np.empty(len(truths), int)
    folds[np.argsort(truths, kind="stable")] = np.arange(len(truths)) % _FOLDS
    right = 0
    for is_held_out in (folds == fold for fold in np.unique(folds)):
        found = _fitted(logs[~is_held_out], truths[~is_held_out]).labels(logs[is_held_out])
        right += int((found == truths[is_held_out]).sum())
    return Trial(_fitted(logs, truths), int((logs.argmax(axis=1) == truths).sum()), right)


def _fitted(logs: Array, truths: Array) -> Calibration:
    """Fits a logistic regression on centred scores.

    A light penalty keeps it finite where the rows can be told apart.
    """
    centre = logs.mean(axis=0)
    centred, wanted = logs - centre, np.eye(logs.shape[1])[truths]

    def loss(weights: Array) -> tuple[float, Array]:
        scores = weights[0] * centred + weights[1:]
        errors = softmax(scores, axis=1) - wanted
        slopes = np.array([(errors * centred).sum(), *errors.sum(axis=0)])
        return -(
            wanted * log_softmax(scores, axis=1)
        ).sum() + _PENALTY * weights @ weights, slopes + 2 * _PENALTY * weights

    start, bounds = np.array([1.0, *np.zeros(len(centre))]), [_SCALES, *[(None, None)] * len(centre)]
    scale, *biases = minimize(loss, start, jac=True, method="L-BFGS-B", bounds=bounds).x
    return Calibration(float(scale), np.array(biases) - scale * centre)
