"""Splits a set of items into groups by the answers about their pairs. It needs no Spark.

A wrong merge loses a row, and a wrong split only keeps a duplicate. So one No outweighs many a yes.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from scipy import sparse
from scipy.sparse.csgraph import connected_components

YESES_FOR_A_NO = 9
"""Two groups merge only if the answers across them have this many yeses for each No."""
CHECKED_NEIGHBOURS = 5
"""Each member of a group is compared with so many others, and with all of them in a group of up to eleven."""
_MOST_REFUSED_CHECKS = 0.25
MEMBERS = "item long, group long, unasked array<long>"


class Verdict(NamedTuple):
    low: int
    high: int
    is_yes: bool
    similarity: float


def groups_of(verdicts: Sequence[Verdict]) -> list[list[int]]:
    """Returns the groups of several items, each in order. One that fails its checks is split at every No."""
    refused = {(one.low, one.high) for one in verdicts if not one.is_yes}
    groups, failed = [], {}
    for group in _merged(verdicts, YESES_FOR_A_NO):
        # The candidates are the likest pairs, so their yeses may outvote the noes among a fair sample.
        checks = pairs_to_check(group)
        is_small = len(group) <= 2 * CHECKED_NEIGHBOURS + 1
        if len(checks & refused) <= (0 if is_small else _MOST_REFUSED_CHECKS * len(checks)):
            groups.append(group)
        else:
            failed.update(dict.fromkeys(group, group[0]))
    inside = [one for one in verdicts if one.low in failed and failed[one.low] == failed.get(one.high)]
    return sorted(groups + _merged(inside, len(inside)))


def pairs_to_check(group: Sequence[int]) -> set[tuple[int, int]]:
    """Returns each member's pairs with those that follow it, round the end. Items are hashes, so this is a sample."""
    steps = range(1, min(CHECKED_NEIGHBOURS, len(group) // 2) + 1)
    pairs = ((item, group[(at + step) % len(group)]) for at, item in enumerate(group) for step in steps)
    return {(min(pair), max(pair)) for pair in pairs}


def _merged(verdicts: Sequence[Verdict], yeses_for_a_no: float) -> list[list[int]]:
    # For each group and each of its neighbours, one shared list of their noes and their yeses.
    votes: defaultdict[int, dict[int, list[int]]] = defaultdict(dict)
    for low, high, is_yes, _ in verdicts:
        votes[low][high] = votes[high][low] = [int(not is_yes), int(is_yes)]
    members, group_of = {item: [item] for item in votes}, {item: item for item in votes}
    matches, before = _surest_first(verdicts), 0
    while len(members) != before:  # a merge may give another link the yeses that it lacked
        before = len(members)
        for match in matches:
            small, large = sorted((group_of[match.low], group_of[match.high]), key=lambda group: len(members[group]))
            if small == large or votes[small][large][1] < yeses_for_a_no * votes[small][large][0]:
                continue
            for other, (noes, yeses) in votes.pop(small).items():
                del votes[other][small]
                if other != large:
                    shared = votes[large][other] = votes[other][large] = votes[large].get(other, [0, 0])
                    shared[0] += noes
                    shared[1] += yeses
            group_of.update(dict.fromkeys(members[small], large))
            members[large] += members.pop(small)
    return sorted(sorted(group) for group in members.values() if len(group) > 1)


def _surest_first(verdicts: Sequence[Verdict]) -> list[Verdict]:
    """Returns the matches. Those whose two items match the same others come first, and then the most similar."""
    matches = [one for one in verdicts if one.is_yes]
    matched: defaultdict[int, set[int]] = defaultdict(set)
    for low, high, _, _ in matches:
        matched[low] |= {low, high}
        matched[high] |= {low, high}

    def order(match: Verdict) -> tuple[float, float, int, int]:
        own, other = matched[match.low], matched[match.high]
        shared = len(own & other)
        return -shared / (len(own) + len(other) - shared), -match.similarity, match.low, match.high

    return sorted(matches, key=order)


def components(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """Yields each `item` of some pairs, with the least item of its connected component as its `group`."""
    pairs = [np.stack([column.to_numpy() for column in batch.columns]) for batch in batches if len(batch)]
    if not pairs:
        return
    items, ends = np.unique(np.concatenate(pairs, axis=1), return_inverse=True)
    low, high = ends.reshape(2, -1)
    links = sparse.coo_matrix((np.ones(len(low), bool), (low, high)), (len(items), len(items)))
    labels = connected_components(links, directed=False)[1]
    least = items[np.unique(labels, return_index=True)[1]]
    yield from pa.table({"item": items, "group": least[labels]}).to_batches(100_000)


def split_groups(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """Yields MEMBERS, from rows of a `group` and a Verdict's fields that are sorted by the group.

    `unasked` are the higher items with which a member is still to be compared.
    """
    rows = (row for batch in batches for row in zip(*(column.to_pylist() for column in batch.columns), strict=True))
    items: list[int] = []
    ids: list[int] = []
    unasked: list[list[int]] = []
    for _, own in itertools.groupby(rows, lambda row: row[0]):
        verdicts = [Verdict(*row[1:]) for row in own]
        asked = {(one.low, one.high) for one in verdicts}
        for group in groups_of(verdicts):
            others = defaultdict(list)
            for low, high in pairs_to_check(group) - asked:
                others[low].append(high)
            items += group
            ids += [group[0]] * len(group)
            unasked += [others[item] for item in group]
    schema = pa.schema({"item": pa.int64(), "group": pa.int64(), "unasked": pa.list_(pa.int64())})
    yield from pa.table([items, ids, unasked], schema=schema).to_batches(100_000)
