"""Matching under models of every quality: the law against the cross join, the trial, picks, and labelled pairs."""

import itertools
import json
import re
import zlib
from contextlib import contextmanager

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from spark_llm import ConfigError, Endpoint
from tests.laws import law
from tests.local.operators.matching.test_matching import NAMES, SAME, frame, groups, pairs
from tests.support import mock_server, simulated_endpoint

PHONES = ["Apple iPhone", "apple iphone", *(f"Apple iPhone {number}" for number in range(6, 17))]
COUNTRIES = {"Deutschland": "Germany", "Suomi": "Finland", "\u65e5\u672c": "Japan", "Hellas": "Greece"}
NEW, SALE = ([f"{name} {shop}" for name in NAMES[:40]] for shop in ("new", "sale"))


@contextmanager
def judging(accepts, picks=None):
    """Yields a model that gives no probabilities, and what it has been asked. `picks` gets a text and its options."""
    asked = []

    def say(body, earlier):
        prompt = body["messages"][-1]["content"]
        if not (pair := re.match(r"A: (.*)\nB: (.*)\n", prompt)):
            return "Hello."
        asked.append(prompt)
        if options := re.findall(r"^Option \d: (.*)", prompt, re.M):
            return json.dumps({"label": str(picks(pair[1], options))})
        return json.dumps({"label": "Yes" if accepts(*pair.groups()) else "No"})

    with mock_server(say) as server:
        yield Endpoint(server.url, weights="judge"), asked


def is_one_phone(own, other):
    return own == other or "apple iphone" in (own.lower(), other.lower())


@law(2)
@given(
    texts=st.lists(st.sampled_from([None, "", "a", "A", "b c", "1.5", "15", "\u5317"]), min_size=5, max_size=10),
    verdicts=st.lists(st.booleans(), min_size=15, max_size=15),
)
@example(texts=PHONES, verdicts=None)
def test_join_gives_the_accepted_pairs_and_no_group_has_a_refused_one(spark, texts, verdicts):
    distinct = sorted({text for text in texts if text})
    accepted = {
        pair for pair, is_yes in zip(itertools.combinations(distinct, 2), verdicts or (), strict=False) if is_yes
    }

    def accepts(own, other):
        if not (own and other):
            return False
        return own == other or tuple(sorted((own, other))) in accepted if verdicts else is_one_phone(own, other)

    df, ids = frame(spark, texts), range(len(texts))
    with judging(accepts) as (llm, _):
        joined, found = pairs(llm.join(df, df, SAME)), groups(llm.deduplicate(df, SAME))
    assert sorted(joined) == [(own, other) for own in ids for other in ids if accepts(texts[own], texts[other])]
    assert sorted(itertools.chain(*found)) == list(ids)

    def is_accepted(group):
        return all(accepts(texts[own], texts[other]) for own, other in itertools.combinations(group, 2))

    assert all(map(is_accepted, found))
    assert not any(is_accepted(own + other) for own, other in itertools.combinations(found, 2))


def test_a_small_cross_join_is_asked_whole_and_a_large_one_warns_where_letters_find_nothing(spark, caplog):
    left, right = frame(spark, COUNTRIES), frame(spark, [*COUNTRIES.values(), *NAMES[:66]])
    with judging(lambda own, other: other in (own, COUNTRIES.get(own))) as (llm, _):
        assert pairs(llm.join(left, right, SAME)) == [(number, number) for number in range(4)]
        assert "next to no letters" not in caplog.text
        llm.join(left.where("id = 2"), frame(spark, NAMES), SAME, candidates=2)
    assert "1 left row got no match, and next to no letters" in caplog.text


@pytest.mark.parametrize("answer", [True, False])
def test_a_model_that_cannot_tell_pairs_apart_stops_the_call_on_every_try(spark, tmp_path, answer):
    left, right, yeses = frame(spark, NEW), frame(spark, SALE), 12 * answer
    with judging(lambda own, other: answer) as (llm, asked):
        for _ in range(1 + answer):
            with pytest.raises(ConfigError, match=f"yes to {yeses} of 12 pairs of equal texts, and to {yeses} of 12"):
                llm.join(left, right, SAME, checkpoint=tmp_path)
        assert len(asked) == (24 if answer else 124)
        if answer:
            assert llm.join(left, right, SAME, candidates=1, trial=False).count() == 40


def test_a_model_that_guesses_stops_the_call(spark):
    with judging(lambda *pair: zlib.crc32(repr(pair).encode()) % 3 == 0) as (llm, asked):
        with pytest.raises(ConfigError, match="cannot tell a match"):
            llm.join(frame(spark, NEW), frame(spark, SALE), SAME)
        assert len(asked) == 24


def test_the_trial_lets_another_relation_through_and_a_table_that_is_all_one_thing(spark):
    with judging(lambda own, other: other == own.replace(" new", " sale") != own) as (llm, asked):
        found = pairs(llm.join(frame(spark, NEW), frame(spark, SALE), SAME, candidates=3))
        assert sorted(found) == [(number, number) for number in range(40)]
        assert len([prompt for prompt in asked if re.match(r"A: (.*) new\nB: \1 sale", prompt)]) <= 40 + 2
    with judging(lambda own, other: own[:4] == other[:4]) as (llm, _):
        lamps = frame(spark, [f"lamp of brass {number}" for number in range(16)])
        assert groups(llm.deduplicate(lamps, SAME)) == [list(range(16))]


def test_best_takes_the_models_pick_unless_it_goes_by_position(spark):
    def picks(own, options):
        wanted = {"kettle": "kettle, the very one", "lamp": None}.get(own, options[1])
        return options.index(wanted) + 1 if wanted else 0

    left = frame(spark, ["kettle", "lamp", "rug", "sofa", "chair"])
    texts = ["kettle 1", "kettle 2", "kettle, the very one", "lamp 1", "lamp 2", "rug", "rug 2", "rug two"]
    right = frame(spark, [*texts, "sofa", "sofa"])
    with judging(lambda own, other: own in other, picks) as (llm, asked):
        *found, sofa, chair = pairs(llm.join(left, right, SAME, best=True, how="left"))
    assert (found, sofa[1] in (8, 9), chair) == ([(0, 2), (1, None), (2, 5)], True, (4, None))
    assert len(asked) == llm.stats().rows == 5 * 9 + 3 * 2


def test_labelled_pairs_have_the_letters_replace_a_model_that_guesses(spark, tmp_path, caplog):
    def likest(number):
        return max(
            NAMES[:number] + NAMES[number + 1 : 40], key=lambda one: len({*one.split()} & {*NAMES[number].split()})
        )

    rows = [
        (NEW[at], f"{name} sale", label) for at in range(15) for name, label in ((NAMES[at], "yes"), (likest(at), "no"))
    ]
    labelled = spark.createDataFrame(rows, ["left.text", "right.text", "label"])
    with simulated_endpoint(tmp_path) as url:
        joined = Endpoint(url).join(
            frame(spark, NEW), frame(spark, SALE), SAME, calibrate=labelled, best=True, probability="p"
        )
        assert sorted(pairs(joined.where("p > 0.5"))) == [(number, number) for number in range(40)]
    assert re.search(r"on 30 labelled pairs: the model 0\.\d\d and .*; the letters 1.00 and 1.00", caplog.text)


def test_calibrate_takes_out_a_leaning_and_leaves_a_good_model_alone(spark, tmp_path, caplog):
    texts = NEW[:6]
    every = {f"A: {own}\nB: {other}\nAre A and B the same?": own == other for own in texts for other in texts}
    for yes, no in ((0.999, 0.001), (0.99, 0.8)):
        labels = {
            prompt: {"Yes": (share := yes if is_same else no), "No": 1 - share} for prompt, is_same in every.items()
        }
        (path := tmp_path / "labels.json").write_text(json.dumps(labels))
        with simulated_endpoint(tmp_path, labels=path) as url:
            df = frame(spark, texts)
            assert pairs(Endpoint(url).join(df, df, SAME, calibrate=True)) == [(at, at) for at in range(6)]
        assert ("leans towards Yes" in caplog.text) == (no > 0.5)
