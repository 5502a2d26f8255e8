import math

import numpy as np
import pytest

from spark_llm.operators.labels.calibration import from_labelled_rows
from spark_llm.requests.text.correction import Correction
from spark_llm.requests.text.label_search import LabelSearch, LabelTree

OTHER, ARRIVAL, LINKING = LABELS = [(1,), (2, 3), (2, 4)]
EDGES = {OTHER: 0.6, (2,): 0.4, ARRIVAL: 0.01, LINKING: 0.99}


def searched(correction):
    search = LabelSearch(LabelTree(LABELS), correction)
    while (stem := search.next_stem()) is not None:
        search.record(stem, {path[-1]: math.log(share) for path, share in EDGES.items() if path[:-1] == stem})
    return dict(zip(("other", "card_arrival", "card_linking"), search.probabilities(), strict=True))


def test_labels_that_begin_alike_are_told_apart_where_a_correction_could_make_one_win():
    against_other, for_other = Correction(1, [-2, 0, 0]), Correction(1, [2, 0, 0])
    stored = searched(None)
    assert list(stored.values()) == pytest.approx([0.6, 0.2, 0.2])
    assert for_other.can_use({"probabilities": stored})
    assert not against_other.can_use({"probabilities": stored})
    assert list(searched(against_other).values()) == pytest.approx([0.6, 0.004, 0.396])
    assert against_other.applied(searched(against_other))[0] == "card_linking"


def scores(rng, truths, leaning):
    return 2 * np.eye(3)[truths] + leaning + rng.normal(size=(len(truths), 3))


@pytest.mark.parametrize("shares", [(1 / 3, 1 / 3, 1 / 3), (0.1, 0.8, 0.1)])
def test_thirty_labelled_rows_take_out_a_leaning_whether_or_not_the_labels_are_balanced(shares):
    rng, gains = np.random.default_rng(0), []
    for _ in range(10):
        labelled, truths = rng.choice(3, 30, p=shares), rng.choice(3, 1000, p=shares)
        trial, logs = from_labelled_rows(scores(rng, labelled, [4, 0, 0]), labelled), scores(rng, truths, [4, 0, 0])
        assert trial.helps
        gains.append((trial.calibration.labels(logs) == truths).mean() - (logs.argmax(axis=1) == truths).mean())
    assert np.mean(gains) > 0.35
