"""Whatever the classifier is like, a target is missed no more often than the risk allows."""

import numpy as np
import pytest

from spark_llm.operators.labels.cascade import classifier, thresholds
from spark_llm.operators.labels.cascade.classifier import Examples
from spark_llm.operators.labels.cascade.loop import Trained, find_rule
from spark_llm.operators.labels.cascade.targets import UNDECIDED, YES, Agreement, RecallAndPrecision, Sample

TRIALS, RISK = 600, 0.05
ALLOWED = TRIALS * RISK + 3 * (TRIALS * RISK * (1 - RISK)) ** 0.5
KINDS = ["good", "useless", "overconfident", "ties", "sorted"]


def scores(kind, is_high, rng):
    """Higher where `is_high`, as far as this kind of classifier can tell."""
    values = rng.normal(size=len(is_high)) + (0 if kind == "useless" else 2.5) * is_high
    if kind == "overconfident":
        values = np.where(rng.random(len(values)) < 0.1, 20 - 40.0 * is_high + values, values)
    return np.round(values / 2) if kind == "ties" else values


def table(kind, rate, rows, rng):
    is_high = rng.random(rows) < rate
    is_high = np.sort(is_high) if kind == "sorted" else is_high
    return is_high, scores(kind, is_high, rng)


def test_the_published_counts():
    assert [thresholds.most_misses(1000, rate, RISK) for rate in (0.1, 0.05, 0.01)] == [84, 38, 4]
    assert [thresholds.draws_needed(rate, RISK / 2) for rate in (0.1, 0.05)] == [36, 72]
    assert thresholds.keep_above([], 10, 0.05, RISK) == np.inf


class DrawnTable:
    """A table whose guesses are given, with its rows at new places in each trial."""

    def __init__(self, truths, guesses, margins, rng):
        self.rows, self._columns = len(truths), (truths, guesses, margins)
        self._places = rng.random(self.rows)
        self._is_asked = np.zeros(self.rows, bool)

    def train(self, share, target, meanwhile):
        self._is_asked |= (self._places >= 1 - meanwhile.training) | (self._places < meanwhile.testing)
        truths, guesses, margins = self._draw(self._places >= 1 - share)
        return Trained(truths, target.share_sent(guesses, margins, truths))

    def test(self, share, target):
        return Sample(*self._draw(self._places < share))

    def _draw(self, is_drawn):
        self._is_asked |= is_drawn
        drawn = np.flatnonzero(is_drawn)
        return [column[drawn[np.argsort(self._places[drawn])]] for column in self._columns]

    def labels(self, target):
        """Each row's label after the whole loop, and the share of them that the classifier gave."""
        truths, guesses, margins = self._columns
        decided = find_rule(self, target).rule.decide(guesses, margins)
        is_guessed = (decided != UNDECIDED) & ~self._is_asked
        return np.where(is_guessed, decided, truths), is_guessed.mean()


@pytest.mark.parametrize("kind", KINDS)
def test_agreement(kind):
    rng = np.random.default_rng(1)
    is_right, margins = table(kind, 0.75, 5000, rng)
    truths = rng.integers(3, size=len(margins))
    guesses = np.where(is_right, truths, (truths + 1) % 3)
    trials = [DrawnTable(truths, guesses, margins, rng).labels(Agreement(0.95, 1 - RISK)) for _ in range(TRIALS)]
    assert sum(np.mean(labels == truths) < 0.95 for labels, _ in trials) <= ALLOWED
    assert kind != "good" or np.mean([guessed for _, guessed in trials]) > 0.5


@pytest.mark.parametrize("nights", [(5000, 2500), (2500,) * 4])
def test_the_promise_for_each_nights_rows_is_one_for_the_table(nights):
    rng, target = np.random.default_rng(3), Agreement(0.95, 1 - RISK)
    tables = [table(kind, 0.75, rows, rng) for kind, rows in zip(KINDS, nights, strict=False)]
    misses = 0
    for _ in range(TRIALS):
        drawn = [DrawnTable(np.ones(len(margins), int), is_right * 1, margins, rng) for is_right, margins in tables]
        misses += np.mean(np.concatenate([one.labels(target)[0] for one in drawn])) < 0.95
    assert misses <= ALLOWED


@pytest.mark.parametrize("rate", [0.3, 0.01])
@pytest.mark.parametrize("kind", KINDS)
def test_recall_and_precision(kind, rate):
    rng, target = np.random.default_rng(2), RecallAndPrecision(0.9, 0.8, 1 - RISK)
    is_yes, values = table(kind, rate, 25_000 if rate < 0.1 else 5000, rng)
    misses = spared = 0
    for _ in range(TRIALS):
        labels, guessed = DrawnTable(is_yes.astype(int), (values > 1).astype(int), abs(values - 1), rng).labels(target)
        found = np.sum(is_yes & (labels == YES))
        misses += found < 0.9 * is_yes.sum() or found < 0.8 * np.sum(labels == YES)
        spared += guessed / TRIALS
    assert misses <= ALLOWED
    assert kind != "good" or spared > 0.2


@pytest.mark.parametrize(
    ("inputs", "labels"),
    [([], []), (["a"], [1]), (["", " "] * 4, [0, 1] * 4), ([np.ones(2), np.zeros(2)] * 4, [0, 1] * 4)],
)
def test_any_sample_gives_a_classifier(inputs, labels):
    (examples := Examples()).add(inputs, labels)
    model, _ = examples.trained(lambda *_: 1.0, False)
    assert np.isnan(model.guess([*inputs, None])[1]).tolist() == [False] * len(inputs) + [True]


def test_each_text_is_read_once_however_often_the_sample_doubles(monkeypatch):
    read, reader = [], classifier.read_features
    monkeypatch.setattr(classifier, "read_features", lambda inputs, kinds: read.extend(inputs) or reader(inputs, kinds))
    texts, examples = [f"{'late' if number % 2 else 'broken'} parcel {number}" for number in range(80)], Examples()
    for start, end in ((0, 20), (20, 40), (40, 80)):
        examples.add(texts[start:end], [number % 2 for number in range(start, end)])
        model, _ = examples.trained(lambda *_: 1.0, False)
    assert read == texts
    assert model.guess(["it was broken", "it was late"])[0].tolist() == [0, 1]


def test_the_model_labels_the_next_rows_while_the_classifier_trains():
    rounds, rng = [], np.random.default_rng(0)

    class Watched(DrawnTable):
        def train(self, share, target, meanwhile):
            rounds.append((round(share * self.rows), round(meanwhile.training * self.rows), meanwhile.testing > 0))
            return super().train(share, target, meanwhile)

    Watched(*rng.integers(3, size=(2, 200_000)), rng.random(200_000), rng).labels(Agreement(0.95, 0.95))
    assert rounds[0] == (500, 500, True)
    assert [one[:2] for one in rounds[1:]] == [
        *((size, 2 * size) for size in (1000, 2000, 4000, 8000)),
        (16_000, 16_000),
    ]
