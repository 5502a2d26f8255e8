"""`join` and `deduplicate`, against a simulated model that knows which texts describe one thing."""

import itertools
import json
import random
from collections import defaultdict

import pytest

from spark_llm import ConfigError, Endpoint, InferenceError
from spark_llm.execution import plan
from spark_llm.operators.matching import trial
from tests.support import control, sent, simulated_endpoint

SAME = "A: {left.text}\nB: {right.text}\nAre A and B the same?"
rng = random.Random(0)
WORDS = ["".join(rng.choices("abcdefghiklmnoprstu", k=5)) for _ in range(60)]
NAMES = [" ".join(rng.sample(WORDS, 4)) for _ in range(300)]
THINGS = {f"{name} {shop}": [name] for name in NAMES for shop in ("new", "sale", "used")}
THINGS.update({f"lamp of brass {number}": ["lamp"] for number in range(30)})
THINGS.update({text: ["university"] for text in ("北京大学", "北大")})
# One text that is taken for two things.
THINGS.update({f"{kind} {number}": [kind] for kind in ("red kettle", "red kennel") for number in range(3)})
THINGS["red kettle 0"] = ["red kettle", "mistake"]
THINGS["red kennel 0"] = ["red kennel", "mistake"]


@pytest.fixture(scope="module")
def urls(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sim")
    (things := folder / "things.json").write_text(json.dumps(THINGS))
    with (
        simulated_endpoint(folder, things=things) as right,
        simulated_endpoint(folder, things=things, wrong_share=0.03) as fallible,
    ):
        yield right, fallible


def endpoint(url):
    llm = Endpoint(url)
    llm.udf()
    control(url, "DELETE")
    return llm


def frame(spark, texts):
    return spark.createDataFrame(list(enumerate(texts)), "id int, text string").coalesce(2)


def pairs(joined):
    return sorted(map(tuple, joined.select("left.id", "right.id").collect()), key=str)


def groups(done):
    found = defaultdict(list)
    for row in done.collect():
        found[row.group].append(row.id)
    return sorted(map(sorted, found.values()))


def test_a_left_join_judges_equal_texts_once_and_keeps_every_left_row(spark, urls):
    llm, new, sale, used = endpoint(urls[0]), *(f"{NAMES[0]} {shop}" for shop in ("new", "sale", "used"))
    left, right = (
        frame(spark, [new, new, "北京大学", "unknown", None, ""]),
        frame(spark, [sale, used, used, "北大", None]),
    )
    joined = llm.join(left, right, SAME, how="left", probability="p")
    assert joined.columns == ["left", "right", "p"]
    matched = [(0, 0), (0, 1), (0, 2), (1, 0), (1, 1), (1, 2), (2, 3)]
    assert pairs(joined) == [*matched, (3, None), (4, None), (5, None)]
    assert pairs(joined.where("p > 0.5")) == matched
    assert sent(urls[0]) == llm.stats().rows == 3 * 3


def test_a_left_rows_pairs_are_sent_together_however_short_its_text(spark):
    request = "to_json(named_struct('v0', string(id % 5), 'v1', string(id))) as request"
    requests = spark.range(100).selectExpr("string(id) as key", "0 as draw", "0 as max_tokens", "0 as part", request)
    lefts = [json.loads(row.request)["v0"] for row in plan.in_prefix_order(plan.with_blocks(requests), 2).collect()]
    assert len(list(itertools.groupby(lefts))) == 5


def test_an_empty_side(spark, urls):
    llm, df = endpoint(urls[0]), frame(spark, ["a"])
    assert pairs(llm.join(df, df.limit(0), SAME, how="left", recall=0.9)) == [(0, None)]
    assert llm.deduplicate(df.limit(0), SAME).dtypes == [("id", "int"), ("text", "string"), ("group", "bigint")]
    assert sent(urls[0]) == 0


def test_recall_spares_calls_and_resumes_with_the_same_samples(spark, urls, tmp_path, caplog):
    llm, left = endpoint(urls[0]), frame(spark, [f"{name} new" for name in NAMES])
    left, question = left.selectExpr("*", "string(null) as note"), SAME + "{left.note}"
    right = frame(spark, [f"{name} sale" for name in NAMES[:250]])
    options = {"recall": 0.9, "candidates": 10, "null_as": "", "checkpoint": tmp_path}
    found = pairs(llm.join(left, right, question, **options))
    assert sum(own == other for own, other in found) >= max(0.9 * 250, 0.98 * len(found))
    assert sent(urls[0]) == llm.stats().rows - llm.stats().reused_rows < 0.5 * 10 * len(NAMES)
    assert "at least 90% of the candidates" in caplog.text
    assert pairs(llm.join(left.repartition(3), right, question, max_requests=0, **options)) == found


def test_the_audit_finds_matches_that_the_classifier_cannot_see(spark, tmp_path):
    """Each left row matches its twin, and one in four also a row that is nothing like it."""
    names, things = NAMES[:200], {}
    for number, name in enumerate(names):
        things[f"{name} new"] = [number, *([f"hidden {number // 5} {(number + 1) % 5}"] * (number % 4 == 0))]
        things[f"{name} sale"] = [number, f"hidden {number // 5} {number % 5}"]
    (path := tmp_path / "things.json").write_text(json.dumps(things))
    left, right = (
        frame(spark, [f"{name} {shop}" for name in names]).selectExpr("*", "id div 5 as box")
        for shop in ("new", "sale")
    )
    with simulated_endpoint(tmp_path, things=path) as url:
        assert len(pairs(Endpoint(url).join(left, right, SAME, on="box", recall=0.95))) >= 0.95 * 250


def test_a_row_with_more_matches_than_candidates_is_searched_further(spark, urls, caplog):
    llm, lamps = endpoint(urls[0]), [f"lamp of brass {number}" for number in range(30)]
    left, right = frame(spark, lamps[:1]), frame(spark, [*lamps[1:], *NAMES[:60]])
    assert len(pairs(llm.join(left, right, SAME, candidates=20))) == 29
    assert sent(urls[0]) == 40
    assert "may have matches beyond" not in caplog.text
    assert len(pairs(llm.join(left, right, SAME, candidates=20, max_requests=20))) == 20
    assert "1 row may have matches beyond the nearest 20. max_requests left no room" in caplog.text


def test_a_threshold_of_0_gives_the_candidates_with_no_trial_and_no_further_search(spark, urls, caplog):
    df = frame(spark, NAMES[:100])
    assert endpoint(urls[0]).join(df, df, SAME, candidates=4, threshold=0).count() == 400
    assert sent(urls[0]) == 400
    assert "Accepted: 400 of them (100%)" in caplog.text


def test_a_row_without_a_vector_fails_and_does_not_pass_for_a_no(spark, urls):
    rows = [(0, f"{NAMES[0]} new", [1.0]), (1, f"{NAMES[0]} sale", None), (2, None, None)]
    llm, df = endpoint(urls[0]), spark.createDataFrame(rows, "id int, text string, v array<double>")
    with pytest.raises(InferenceError, match=r"2 rows got no answer.*vector") as raised:
        llm.join(df, df, SAME, features="v")
    assert (pairs(raised.value.result), pairs(raised.value.failed)) == ([(0, 0)], [(1, None), (None, 1)])
    with pytest.raises(InferenceError, match="vector") as raised:
        llm.deduplicate(df, SAME, features="v")
    assert [row.id for row in raised.value.failed.collect()] == [1]


def test_rows_that_hold_nothing_and_texts_with_one_hash_stay_apart(spark, urls):
    twins = ("red kettle 1.7 l", "ijmjcpjxFqJsm4aN")
    rows = [(0, (None, None)), (1, (None, None)), (2, (" ", [])), (3, (" ", [])), (4, ("a", [])), (5, ("a", []))]
    llm, nested = endpoint(urls[0]), spark.createDataFrame(rows, "id int, text struct<name string, tags array<int>>")
    assert groups(llm.deduplicate(nested, SAME)) == [[0], [1], [2], [3], [4, 5]]
    df = frame(spark, [*twins, twins[0]])
    assert df.selectExpr("xxhash64(binary(text))").distinct().count() == 1
    assert groups(llm.deduplicate(df, SAME)) == [[0, 2], [1]]


def test_groups_that_gain_rows_keep_their_ids(spark, urls, tmp_path):
    def ids(*shops):
        df = frame(spark, [f"{name} {shop}" for shop in shops for name in NAMES[:12]])
        done = endpoint(urls[0]).deduplicate(df, SAME, checkpoint=tmp_path)
        return [row.group for row in sorted(done.collect())]

    first = ids("new")
    assert len(set(first)) == 12
    assert ids("new", "sale", "used") == first * 3


def test_deduplicate_asks_about_ten_pairs_a_row_and_no_more_without_evidence(spark, urls, caplog):
    texts = [f"{name} new" for name in NAMES] + [f"{name} sale" for name in NAMES[:30]]
    found = groups(endpoint(urls[0]).deduplicate(frame(spark, texts), SAME))
    assert [group for group in found if len(group) > 1] == [[number, 300 + number] for number in range(30)]
    assert sent(urls[0]) <= 10 * len(texts) + 2 * trial.PAIRS
    assert "may have matches beyond" not in caplog.text


@pytest.mark.core
def test_a_false_yes_does_not_chain_groups_and_rows_without_text_stay_apart(spark, urls):
    llm, kinds = endpoint(urls[0]), [f"red {kind} {number}" for kind in ("kettle", "kennel") for number in range(3)]
    texts = [*kinds, kinds[0], "北京大学", "北大", "alone", None, None, "", ""]
    found = groups(llm.deduplicate(frame(spark, texts), SAME))
    assert found == [[0, 1, 2, 6], [3, 4, 5], [7, 8], [9], [10], [11], [12], [13]]


def test_identical_texts_cost_no_call(spark, urls):
    done = endpoint(urls[0]).deduplicate(frame(spark, ["same"] * 500), SAME, output="thing")
    assert done.groupBy("thing").count().first()["count"] == 500
    assert sent(urls[0]) == 0


@pytest.mark.slow
def test_groups_hold_when_some_answers_are_wrong(spark, urls):
    texts = [f"{name} {shop}" for name in NAMES[:60] for shop in ("new", "sale", "used")]
    texts += [f"{name} new" for name in NAMES[60:150]] + [f"lamp of brass {number}" for number in range(30)]
    found = groups(endpoint(urls[1]).deduplicate(frame(spark, texts), SAME, candidates=5))
    # A false yes between two lone rows stands, since nothing can outvote it.
    assert [group for group in found if len(group) > 2 and len({THINGS[texts[id]][0] for id in group}) > 1] == []
    assert sum(len(group) == 3 for group in found) >= 50
    assert max(map(len, found)) >= 28


def test_an_estimate_prices_the_candidates(spark, urls):
    llm, df = endpoint(urls[0]), frame(spark, NAMES[:10])
    estimate = llm.estimate(df, SAME, right=df, candidates=3, recall=0.9)
    assert estimate.requests == 30
    assert estimate.example.startswith("A: ")
    assert llm.estimate(df.limit(3), question=SAME, recall=0.9).requests == 3, "the question is about two rows"


def test_a_mistake_is_named_before_any_request(spark, urls):
    llm, df = endpoint(urls[0]), frame(spark, ["a"])
    for question, options, message in (
        ("{text} {right.text}?", {}, r"whose 'text' it means: \{left.text\}"),
        ("{left.text}?", {}, "no column of the right row"),
        ("{left.text} {right.txet}?", {}, "Did you mean 'text'"),
        (SAME, {"how": "outer"}, "'inner' or 'left'"),
        (SAME, {"best": "yes"}, "best must be True or False"),
        (SAME, {"recall": 95}, "between 0 and 1"),
        (SAME, {"candidates": 5000}, "from 1 to 1,000"),
        (SAME, {"system": df.text}, "cannot be a Column"),
        (SAME, {"where": "id > 0"}, "does not take where"),
        (SAME, {"calibrate": df}, "calibrate= needs the template's columns"),
    ):
        with pytest.raises(ConfigError, match=message):
            llm.join(df, df, question, **options)
    with pytest.raises(ConfigError, match="name the same columns for both"):
        llm.deduplicate(df, "{left.text} {right.id}?")
    with pytest.raises(ConfigError, match="already has a column 'id'"):
        llm.deduplicate(df, SAME, output="id")
    assert sent(urls[0]) == 0
