"""The promise of `recall`, against a classifier that knows nothing or is misled."""

import numpy as np
import pytest
from scipy.stats import binom

from spark_llm.operators.matching import learning

TRIALS = 2000


def misses_the_promise(rng, found, hidden, recall):
    """`hidden` matches lie at random among the unasked candidates, whose scores say nothing of them."""
    scores = rng.random(hidden)
    is_drawn = rng.random(hidden) < learning.share_to_ask(found, recall, 0.95)
    is_asked = is_drawn | (scores >= learning.ask_from(scores[is_drawn].tolist()))
    return found + is_asked.sum() < recall * (found + hidden)


@pytest.mark.parametrize(("found", "recall"), [(0, 0.95), (19, 0.95), (100, 0.9), (1000, 0.95), (1000, 0.99)])
def test_matches_planted_at_random_break_the_promise_in_at_most_one_run_of_twenty(found, recall):
    rng, fatal = np.random.default_rng(0), int(found * (1 - recall) / recall) + 1
    counts = {1, fatal, fatal + 1, fatal + 2, fatal + 5, 2 * fatal, 10 * fatal}
    misses = [sum(misses_the_promise(rng, found, hidden, recall) for _ in range(TRIALS)) for hidden in sorted(counts)]
    assert max(misses) <= binom.ppf(0.999, TRIALS, 0.05)


def test_the_audit_is_no_larger_than_the_promise_needs():
    share = learning.share_to_ask(1000, 0.95, 0.95)
    assert binom.cdf(1, 54, share) == pytest.approx(0.05)
    assert learning.share_to_ask(1_000_000, 0.95, 0.95) * 1_000_000 < 100, "its size must not grow with the table"
