"""From counts to intervals and tests."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping

import numpy as np
from scipy.stats import beta, binom, binomtest, norm

RISK = 0.05
_MOST_FOR_AN_EXACT_TEST = 50_000


def interval(share: float, rows: int) -> tuple[float, float]:
    """Returns Clopper and Pearson's interval.

    The fields of a row tend to fail together, so a row counts once however many it has.
    """
    right, wrong = share * rows, (1 - share) * rows
    low = beta.ppf(RISK / 2, right, wrong + 1) if right > 0 else 0.0
    high = beta.ppf(1 - RISK / 2, right + 1, wrong) if wrong > 0 else 1.0
    return float(low), float(high)


def p_value(rows_by_difference: Mapping[int, int]) -> float:
    """Returns how often the rows' differences would add up to as much, if each were as likely to have the other sign.

    Where every difference is 1 or -1, that is McNemar's exact test.
    """
    sizes = Counter[int]()
    for difference, rows in rows_by_difference.items():
        sizes[abs(difference)] += rows
    total = abs(sum(difference * rows for difference, rows in rows_by_difference.items()))
    most = sum(size * rows for size, rows in sizes.items())
    if not total:
        return 1.0
    if len(sizes) == 1:
        ((size, rows),) = sizes.items()
        return float(binomtest((most + total) // 2 // size, rows).pvalue)
    if most > _MOST_FOR_AN_EXACT_TEST:
        return float(2 * norm.sf((total - 1) / math.sqrt(sum(size**2 * rows for size, rows in sizes.items()))))
    of_gains = np.ones(1)  # the distribution of the sum of the positive differences
    for size, rows in sizes.items():
        own = np.zeros(size * rows + 1)
        own[::size] = binom.pmf(np.arange(rows + 1), rows, 0.5)
        of_gains = np.convolve(of_gains, own)
    return min(1.0, 2 * float(of_gains[(most + total) // 2 :].sum()))
