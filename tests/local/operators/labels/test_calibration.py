"""`calibrate`, `probability` and `threshold`, against a simulated model that leans towards one answer."""

import pytest

from spark_llm import ConfigError, Endpoint
from tests.support import mock_server, sent

# It says a and Yes to everything, though less surely where they are wrong.
LEANING = {
    "N/A": {"a": 0.8, "b": 0.1, "c": 0.1, "Yes": 0.8, "No": 0.2},
    "apple": {"a": 0.9, "b": 0.05, "c": 0.05, "Yes": 0.9, "No": 0.1},
    "bread": {"a": 0.6, "b": 0.3, "c": 0.1, "Yes": 0.6, "No": 0.4},
    "cheese": {"a": 0.6, "b": 0.1, "c": 0.3, "Yes": 0.7, "No": 0.3},
}
TEXTS = {f"{word} {number}": word for word in ("apple", "bread", "cheese") for number in range(400)}
ALIKE = {"N/A": {"x": 0.9, "card": 0.1}, "here": {"x": 0.6, "card": 0.4}, "elsewhere": {"x": 0.99, "card": 1e-12}}
KNOWN = {**{text: LEANING[word] for text, word in TEXTS.items()}, **ALIKE, "N/A": {**LEANING["N/A"], **ALIKE["N/A"]}}


def foods(spark, each, label=lambda word: word[0]):
    rows = [(text, label(word)) for text, word in TEXTS.items() if int(text.split()[1]) < each]
    return spark.createDataFrame(rows, ["text", "label"]).coalesce(1)


def right(done):
    return sum(row.found == row.label for row in done.collect())


@pytest.mark.core
def test_a_leaning_is_named_and_taken_out_of_stored_probabilities(spark, llm, url, tmp_path, caplog):
    call = {
        "df": foods(spark, 10),
        "template": "{text}",
        "labels": list("abc"),
        "output": "found",
        "checkpoint": tmp_path,
    }
    assert right(llm.classify(**call)) == 10
    assert "Rows for each label: a 30, b 0, c 0." in caplog.text
    assert "pass them as calibrate=" in caplog.text
    sent(url), caplog.clear()

    assert right(llm.classify(**call, calibrate=True)) == 30
    assert sent(url) == 1, "only the text without content is new"
    assert "rows: 30; reused: 30" in caplog.text
    assert "pass them as calibrate=" not in caplog.text
    assert right(llm.classify(**call, calibrate=foods(spark, 4))) == 30
    assert right(llm.classify(**call)) == 10, "the stored answers are the model's own"
    assert sent(url) == 0


def test_a_correction_that_does_not_help_on_held_out_rows_is_left_out(spark, llm, url, caplog):
    labelled = foods(spark, 6, lambda word: "a").union(foods(spark, 1, lambda word: "b"))
    done = llm.classify(foods(spark, 1), "{text}", ["a", "b"], output="found", calibrate=labelled, details=True)
    assert "does not help" in caplog.text
    assert sent(url) == 18, "a labelled row that is also in the table is paid for once"
    assert done.where("text = 'bread 0'").first().found.probabilities["a"] == pytest.approx(2 / 3)


def test_stored_labels_that_begin_alike_are_told_apart_only_where_the_correction_needs_it(spark, llm, tmp_path):
    df = spark.createDataFrame([("here",), ("elsewhere",)], "text string")

    def run(**options):
        done = llm.classify(
            df, "{text}", ["x", "card arrival", "card linking"], details=True, checkpoint=tmp_path, **options
        )
        return {row.text: row.label for row in done.collect()}

    stored = run()
    assert stored["here"].probabilities["card arrival"] == stored["here"].probabilities["card linking"]
    calibrated = run(calibrate=True)
    assert (calibrated["here"].reused, calibrated["elsewhere"].reused) == (False, True)
    assert run(calibrate=True, max_requests=0)["here"].value == calibrated["here"].value


def test_a_cascades_promise_is_about_the_corrected_label(spark, llm):
    done = llm.classify(
        foods(spark, 400), "{text}", list("abc"), agreement=0.9, calibrate=True, output="found", details=True
    )
    assert done.where("found.value = label").count() >= 0.9 * 1200
    assert done.where("found.decided_by = 'classifier'").count() > 500


def test_filter_gives_the_probability_of_yes_and_keeps_rows_from_the_threshold_on(spark, llm):
    df = foods(spark, 1).drop("label")
    ranked = dict(llm.filter(df, "{text}", probability="p", threshold=0).collect())
    assert ranked == pytest.approx({"apple 0": 0.9, "bread 0": 0.6, "cheese 0": 0.7})
    assert sorted(llm.filter(df, "{text}", threshold=ranked["cheese 0"]).collect()) == [("apple 0",), ("cheese 0",)]
    labelled = foods(spark, 4, lambda word: word == "apple")
    assert llm.filter(df, "{text}", calibrate=labelled).collect() == [("apple 0",)]


def test_a_row_that_the_classifier_decided_has_no_probability(spark, llm):
    kept = llm.filter(foods(spark, 400), "{text}", recall=0.8, precision=0.8, probability="p", threshold=0.8).collect()
    assert sum(row.text.startswith("apple") for row in kept) >= 0.8 * max(400, len(kept))
    assert {row.p and round(row.p, 3) for row in kept} == {None, 0.9}


def test_a_mistake_is_named_before_anything_is_paid_for(spark, llm, url):
    df = foods(spark, 4)
    for options, message in (
        ({"calibrate": "yes"}, "True, False or a Spark DataFrame"),
        ({"calibrate": df.drop("label")}, "needs the template's columns and `label`"),
        ({"calibrate": df}, "has the label 'a', which is not one of: No, Yes"),
        ({"calibrate": df.limit(3)}, "from 10 to 5,000"),
        ({"calibrate": foods(spark, 4, bool)}, "No row of calibrate= has the label 'No'"),
        ({"threshold": 50}, "from 0 to 1"),
        ({"probability": "text"}, "another name as probability="),
    ):
        with pytest.raises(ConfigError, match=message):
            llm.filter(df, "{text}", **options)
    assert sent(url) == 0
    with mock_server(lambda body, number: "Yes") as server:
        for name, value in {"calibrate": True, "probability": "p", "threshold": 0.9}.items():
            with pytest.raises(ConfigError, match=f"{name}= needs the labels' probabilities"):
                Endpoint(server.url).filter(df, "{text}", **{name: value})
        assert "apple" not in str(server.bodies)
