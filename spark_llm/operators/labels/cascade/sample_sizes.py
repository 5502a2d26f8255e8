"""How many rows the model labels to train the classifier, and how many to test it."""

from __future__ import annotations

from spark_llm.operators.labels.cascade.thresholds import draws_needed

# These reach the driver.
MOST_TRAINING_ROWS = 16_000
_MOST_TEST_ROWS = 100_000
# On banking77, twice the training rows leave about this much less to the model.
_GAIN_OF_DOUBLING = 0.4


def first_training_rows(rows: int) -> int:
    return min(500, max(60, rows // 25))


def doubling_pays(training: int, rows: int, share_sent: float) -> bool:
    """Returns whether twice the training rows would spare more requests than they cost.

    Of the new training rows, the model would have got `share_sent` anyway.
    """
    saved = _GAIN_OF_DOUBLING * share_sent * (rows - 2 * training)
    return 2 * training <= MOST_TRAINING_ROWS and saved > training * (1 - share_sent)


def doubling_will_pay(training: int, rows: int, share_sent_at_half: float) -> bool:
    """Returns whether doubling will pay even if these rows, not yet trained on, gain half as much again as usual."""
    return doubling_pays(training, rows, share_sent_at_half * (1 - 1.5 * _GAIN_OF_DOUBLING))


def test_rows_meanwhile(training: int) -> int:
    """Returns enough test rows to occupy the model during a fit. The others are left for a later and longer one."""
    return max(250, training // 2)


def test_rows(rows: int, error_rate: float, risk: float) -> int:
    """Returns the size of the test sample. More rows allow a lower threshold, by less and less."""
    enough = max(50 / error_rate, min(5000, rows / 200))
    return min(_MOST_TEST_ROWS, max(3 * draws_needed(error_rate, risk), int(min(rows / 12, enough))))
