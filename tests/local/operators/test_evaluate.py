import itertools
from collections import Counter
from functools import cache

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyspark.sql import functions as F

from spark_llm import ConfigError, evaluate
from spark_llm.operators.evaluate import statistics
from tests.laws import law
from tests.support import prompts, sent


@pytest.mark.core
def test_labels(spark):
    rows = [("<b>", "<b>", "<b>")] * 6 + [("no", "no", "<b>")] * 8 + [("no", None, "maybe"), (None, "no", "no")]
    report = evaluate(spark.createDataFrame(rows, "truth string, a string, `b.1` string"), "truth", ["a", "b.1"])
    assert report.accuracy == {"a": 14 / 15, "b.1": 6 / 15}
    assert (report.rows, report.rows_without_truth, report.mistakes.count()) == (15, 1, 9)
    assert report.intervals["a"] == pytest.approx((0.6805, 0.9983), abs=1e-4)
    assert report.precision["b.1"] == {"<b>": 6 / 14, "no": None}
    assert report.recall["a"] == {"<b>": 1, "no": 8 / 9}
    assert report.p_values == {("a", "b.1"): 2 / 2**8}
    assert "93.3%" in str(report)
    assert "more than chance" in str(report)
    assert "<svg" in (html := report._repr_html_())
    assert ">&lt;b&gt;</text>" in html


def test_structs_go_field_by_field_and_a_failed_row_earns_nothing(spark):
    rows = [
        (("A", 0.1, (None,)), ("A", 0.1, None)),
        (("A", None, ("x",)), ("B", 2.0, ("x",))),
        (("A", None, None), None),
    ]
    kind = "struct<vendor: string, total: {}, place: struct<city: string>>".format
    report = evaluate(spark.createDataFrame(rows, f"truth {kind('double')}, found {kind('float')}"), "truth", "found")
    assert report.field_accuracy == {"found": {"vendor": 1 / 3, "total": 1 / 3, "place.city": 2 / 3}}
    assert report.accuracy == {"found": pytest.approx(4 / 9)}
    assert report.failed_rows == {"found": 1}
    assert "In found, 1 row failed" in str(report)
    assert report.mistakes.count() == 2


def test_text_is_read_as_the_other_columns_type(spark):
    rows = [(True, "Yes", 3, " 3", float("nan")), (False, "perhaps", 4, "4.5", 4.0)]
    df = spark.createDataFrame(rows, "flag boolean, word string, number int, digits string, real double")
    assert evaluate(df, "flag", "word").recall == {"word": {False: 0, True: 1}}
    assert evaluate(df, "number", ["digits", "real"]).accuracy == {"digits": 0.5, "real": 0.5}
    assert evaluate(df, "real", "number").rows_without_truth == 1
    for truth, predicted, cause in (("flag", "wrod", "Did you mean 'word'"), ("word", "list", "cannot be compared")):
        with pytest.raises(ConfigError, match=cause):
            evaluate(df.withColumn("list", F.array("number")), truth, predicted)


def test_a_lazy_column_of_details_is_answered_once(spark, llm, server):
    df = prompts(spark, ["a", "b", "[sim:status=400]"]).withColumn("said", llm.udf(details=True, cache=False)("prompt"))
    report = evaluate(df, "prompt", "said")
    assert report.accuracy == {"said": 2 / 3}
    sent(server)
    assert report.mistakes.first().said.error.kind == "bad_input"
    assert sent(server) == 0


@pytest.mark.parametrize(("rows", "share", "fields"), [(20, 0.95, 1), (200, 0.5, 1), (50, 0.8, 5)])
def test_intervals_cover_the_truth(rows, share, fields):
    """A row's fields are right together nine times in ten, which a count of fields would take for more evidence."""
    rng, covered, interval = np.random.default_rng(0), 0, cache(statistics.interval)
    for _ in range(10_000):
        together, apart = rng.random((rows, 1)) < share, rng.random((rows, fields)) < share
        low, high = interval(np.where(rng.random((rows, 1)) < 0.9, together, apart).mean(), rows)
        covered += low <= share <= high
    assert covered >= 9500


@pytest.mark.core
def test_a_truth_as_people_type_it_is_read_or_named(spark):
    rows = [
        ("Lima\n", " Lima", "1.25E7", 12_500_000),
        ("Oslo", "Oslo\u00a0", "1,234,000", 1_234_000),
        ("a", "a", " ", 1),
    ]
    df = spark.createDataFrame(rows, "city string, said string, number string, found long")
    assert evaluate(df, "city", "said").recall == {"said": {"Lima": 1, "Oslo": 1, "a": 1}}
    report = evaluate(df, "number", "found")
    assert (report.accuracy, report.rows_without_truth) == ({"found": 1}, 1)
    assert evaluate(spark.sql("select array('1,234.50') a, array(1234.5d) b"), "a", "b").accuracy == {"b": 1}
    for truth, predicted in (
        ("'31/01/2026'", "date'2026-01-31'"),
        ("array(struct('1,234' n))", "array(struct(1234 n))"),
    ):
        with pytest.raises(ConfigError, match=r"has the value '(31/01/2026|1,234)', which cannot be read as"):
            evaluate(spark.sql(f"select {truth} a, {predicted} b"), "a", "b")


def test_columns_with_the_same_accuracy_do_not_differ(spark):
    """The first is a little better in many rows, and the second much better in a few."""
    truth, near, far = (1, 1, 1, 1), (1, 1, 1, 0), (0, 0, 0, 0)
    rows = [(truth, truth, near)] * 40 + [(truth, far, truth)] * 10
    report = evaluate(spark.createDataFrame(rows, ["truth", "a", "b"]), "truth", ["a", "b"])
    assert (report.accuracy, report.p_values) == ({"a": 0.8, "b": 0.8}, {("a", "b"): 1})


@law(50)
@given(st.lists(st.integers(-4, 4).filter(bool), max_size=10))
def test_the_p_value_is_the_share_of_signs_that_give_as_large_a_difference(differences):
    sums = [abs(sum(each)) for each in itertools.product(*((one, -one) for one in differences))]
    expected = sum(one >= abs(sum(differences)) for one in sums) / len(sums)
    assert statistics.p_value(Counter(differences)) == pytest.approx(expected)


_text = st.none() | st.sampled_from(["a", "b"])
_line = st.fixed_dictionaries({"name": _text, "unit": _text, "price": st.none() | st.sampled_from([0.1, 2.0])})
_record = st.fixed_dictionaries(
    {
        "vendor": _text,
        "lines": st.none() | st.lists(_line, max_size=2),
        "by_day": st.none() | st.dictionaries(st.sampled_from("xy"), _line, max_size=2),
    }
)
_LINE = ["name: string", "unit: string", "price: {real}"]


def _typed(fields, order, real):
    line = f"struct<{', '.join(fields)}>".format(real=real)
    own = ["vendor: string", f"lines: array<{line}>", f"by_day: map<string, {line}>"]
    return f"struct<{', '.join(own[at] for at in order)}>"


@law(4)
@given(
    st.lists(st.tuples(_record, st.none() | _record, st.booleans()), min_size=5, max_size=25),
    st.permutations(_LINE),
    st.permutations(range(3)),
    st.randoms(use_true_random=False),
)
def test_a_score_depends_on_the_order_of_neither_fields_nor_rows(spark, drawn, fields, order, random):
    rows = [(truth, truth if is_copy else predicted, truth) for truth, predicted, is_copy in drawn]
    right = [bool(predicted) and predicted[name] == truth[name] for truth, predicted, _ in rows for name in truth]
    random.shuffle(rows)
    of_truth, other = _typed(_LINE[::-1], range(3), "double"), _typed(fields, order, "float")
    report = evaluate(
        spark.createDataFrame(rows, f"truth {of_truth}, found {other}, same {other}"), "truth", ["found", "same"]
    )
    assert report.accuracy == {"found": pytest.approx(sum(right) / len(right)), "same": 1}
