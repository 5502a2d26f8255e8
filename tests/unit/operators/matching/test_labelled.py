import numpy as np
import pytest

from spark_llm.operators.matching.labelled import BOTH, LETTERS, MODEL, fitted


def sample(count, model, letters, seed):
    """Pairs whose two kinds of input show the truth with these strengths."""
    rng = np.random.default_rng(seed)
    truth = rng.random(count) < 0.3
    rows = rng.standard_normal((count, 4)) + np.outer(truth - 0.5, [model, letters, letters, 0])
    return rows * [1, 0.1, 0.1, 0.1], truth


def f1(said, truth):
    return 2 * (said & truth).sum() / (said.sum() + truth.sum())


@pytest.mark.parametrize(("model", "letters"), [(0, 3), (4, 0), (2, 1.5), (12, 3)])
def test_on_new_pairs_the_fit_is_no_worse_than_the_model_or_the_letters(model, letters):
    rows, truth = sample(5000, model, letters, seed=0)
    best = max(f1(rows[:, 0] >= 0, truth), f1(rows[:, 1] + rows[:, 2] >= 0, truth))
    fits = [fitted(*sample(100, model, letters, seed), may_believe_letters=True) for seed in range(1, 6)]
    assert np.mean([f1(rows @ fit.weights + fit.bias >= 0, truth) for fit in fits]) >= best - 0.02


def test_a_model_that_is_right_is_believed_as_it_is():
    assert fitted(*sample(100, 30, 30, seed=1), may_believe_letters=True).believed == MODEL


def test_letters_that_the_labels_have_not_tested_are_not_believed():
    rows, truth = sample(100, 0, 8, seed=1)
    assert fitted(rows, truth, may_believe_letters=True).believed in (BOTH, LETTERS)
    assert not any(fitted(rows, truth, may_believe_letters=False).weights[1:])


def test_labels_on_a_joins_own_result_say_nothing_of_the_pairs_that_the_model_refuses():
    rows, truth = sample(200, 1, 3, seed=1)
    assert not fitted(rows, truth, may_believe_letters=True).needs_a_yes
    assert fitted(rows[rows[:, 0] > 0], truth[rows[:, 0] > 0], may_believe_letters=True).needs_a_yes


def test_a_model_that_adds_less_than_one_pair_to_the_letters_is_not_paid_for():
    samples = [sample(100, 0, 3, seed) for seed in range(12)]
    fits = [(fitted(rows, truth, may_believe_letters=True), truth.sum()) for rows, truth in samples]
    narrow = [fit for fit, matches in fits if 0 <= fit.scores[BOTH].f1 - fit.scores[LETTERS].f1 < 0.5 / matches]
    assert {fit.believed for fit in narrow} == {LETTERS}
