"""No group is mostly pairs that the model refuses, whichever pairs were candidates."""

import itertools
import random

import pyarrow as pa
from hypothesis import given
from hypothesis import strategies as st

from spark_llm.operators.matching import clustering
from tests.laws import law


def grouped(candidates, accepts):
    """Runs the rounds of `grouping` without Spark. Returns the groups, and the number of rounds."""
    answers = {pair: accepts(*pair) for pair in candidates}
    ends = [pa.array([pair[end] for pair in answers if answers[pair]], pa.int64()) for end in (0, 1)]
    batches = clustering.components([pa.record_batch(ends, ["low", "high"])])
    group = {row["item"]: row["group"] for batch in batches for row in batch.to_pylist()}
    for rounds in itertools.count(1):
        inside = [(group[a], a, b, yes, 0.5) for (a, b), yes in answers.items() if group.get(a, 0.5) == group.get(b)]
        batches = [pa.record_batch(list(map(list, zip(*sorted(inside), strict=True))), list("abcde"))] if inside else []
        members = [row for batch in clustering.split_groups(batches) for row in batch.to_pylist()]
        group = {row["item"]: row["group"] for row in members}
        if not (unasked := [(row["item"], other) for row in members for other in row["unasked"]]):
            return sorted(sorted(item for item in group if group[item] == id) for id in {*group.values()}), rounds
        assert not answers.keys() & unasked
        answers.update({pair: accepts(*pair) for pair in unasked})


@law(300)
@given(size=st.integers(2, 60), reach=st.integers(1, 30), hubs=st.integers(0, 5), random=st.randoms())
def test_no_group_is_mostly_refused(size, reach, hubs, random):
    """Items match their neighbours along a line, and hubs match everything. The candidates are mostly matches."""
    items = random.sample(range(-(10**6), 10**6), size)
    place = {item: at for at, item in enumerate(items)}

    def accepts(own, other):
        return abs(place[own] - place[other]) <= reach or min(place[own], place[other]) < hubs

    every = itertools.combinations(sorted(items), 2)
    groups, rounds = grouped([pair for pair in every if accepts(*pair) or random.random() < 0.02], accepts)
    assert groups
    assert rounds <= 8
    for group in groups:
        verdicts = [accepts(*pair) for pair in itertools.combinations(group, 2)]
        assert sum(verdicts) > len(verdicts) / 2


@law(200)
@given(things=st.lists(st.integers(0, 5), max_size=60), random=st.randoms())
def test_a_judge_that_is_right_gives_the_things_from_any_chain_of_their_matches(things, random):
    wanted = [[item for item, own in enumerate(things) if own == thing] for thing in set(things)]
    chains = [sorted(pair) for group in wanted for pair in itertools.pairwise(random.sample(group, len(group)))]
    groups, rounds = grouped(map(tuple, chains), lambda own, other: things[own] == things[other])
    assert groups == sorted(group for group in wanted if len(group) > 1)
    assert rounds <= 2


def test_vague_texts_that_match_anything_do_not_merge_the_things_they_match():
    for hubs, phones in [*itertools.product((1, 2, 5), (2, 11, 300)), (9, 2)]:
        items = random.Random(phones).sample(range(10**6), hubs + phones)
        vague = set(items[:hubs])
        candidates = [pair for pair in itertools.combinations(sorted(items), 2) if vague & {*pair}]
        ((group,), _) = grouped(candidates, lambda own, other, vague=vague: bool(vague & {own, other}))
        assert len({*group} - vague) == 1


def test_a_large_group_outlasts_a_few_wrong_answers():
    items = range(100)
    groups, _ = grouped(itertools.combinations(items, 2), lambda *pair: random.Random(str(pair)).random() > 0.03)
    assert max(map(len, groups)) >= 97
