"""`classify` and `filter`, against a simulated model that knows the right labels."""

import random

import pytest
from pyspark.sql import functions as F

from spark_llm import ConfigError, InferenceError
from tests.support import control, sent

TOPICS = {"food": "bread soup rice", "sport": "ball goal race", "money": "bank loan coin"}
rng = random.Random(0)


def text(number, topic):
    """One word of its topic, and mostly another."""
    other = topic if rng.random() < 0.6 else rng.choice([*TOPICS])
    return f"{number} {rng.choice(TOPICS[topic].split())} and {rng.choice(TOPICS[other].split())}"


TRUTH = {text(number, topic := rng.choice([*TOPICS])): topic for number in range(2000)}
FAINT = {f"{number} faint": "odd" if rng.random() < 0.06 else "food" for number in range(1500)}


def risk(number):
    """A quarter of the yeses lack the word that gives the others away, and a few noes have it."""
    is_yes = number % 50 == 0
    word = "fire" if (number % 200 != 50 if is_yes else number % 150 == 7) else rng.choice(["fine", "warm"][is_yes:])
    return f"{number} {word}", "Yes" if is_yes else "No"


RISKS = dict(map(risk, range(8000)))
KNOWN = {**TRUTH, **FAINT, **RISKS}


def frame(spark, truth, more=()):
    return spark.createDataFrame([*truth.items(), *more], "text string, truth string").coalesce(2)


def test_alone_it_asks_about_every_row_and_tells_the_labels_first(spark, llm, url):
    df, labels = (
        frame(spark, dict(list(TRUTH.items())[:20]), [(None, None)]),
        {**dict.fromkeys(TOPICS), "food": "{to eat}"},
    )
    for agreement in (None, 0.95):  # too few rows for a classifier
        assert [
            row.label == row.truth for row in llm.classify(df, "{text}", labels, agreement=agreement).collect()
        ] == [True] * 21
        prompt = control(url)["recent"][-1]["messages"][0]["content"]
        assert ("- food: {to eat}\n- sport\n" in prompt.split("\n\n")[0], sent(url)) == (True, 20)


@pytest.mark.core
def test_the_promise_holds_with_fewer_calls_and_a_resume_pays_for_nothing(spark, llm, url, tmp_path, caplog):
    df = frame(spark, TRUTH, [*list(TRUTH.items())[:300], (None, None), ("[sim:status=400]", None)])
    results = []
    for _ in range(2):
        done = llm.classify(df, "{text}", list(TOPICS), agreement=0.9, details=True, checkpoint=tmp_path)
        results.append(
            (sorted(done.select("text", "truth", "label.value", "label.decided_by").collect(), key=str), sent(url))
        )
    (rows, calls), (again, more) = results
    assert len(rows) == 2302
    assert again == rows
    assert more == 0, "a resume must send nothing"
    assert calls < 1500
    assert sum(row.value == row.truth for row in rows) >= 0.9 * len(rows)
    asked = {row.text for row in rows if row.decided_by == "model"}
    assert len(asked) <= calls <= len(asked) + 70  # the batch that had the bad row is sent again
    assert llm.stats().classifier_rows == 2 * sum(row.decided_by == "classifier" for row in rows)
    assert llm.stats().rows == 2 * 2302
    assert "lowest first" in caplog.text


@pytest.mark.slow
def test_a_rare_label_that_is_lost_is_named_and_embeddings_can_find_it(spark, llm, caplog):
    df = frame(spark, FAINT)
    llm.classify(df, "{text}", ["food", "odd", "spare"], agreement=0.85)
    assert "the model calls 'odd'" in caplog.text
    assert ", spare 0." in caplog.text
    assert "With confidence 0.95, at least 85% of the rows" in caplog.text
    df = df.withColumn(
        "vector", F.when(F.col("text") != "7 faint", F.array((F.col("truth") == "odd").cast("int"), F.lit(1)))
    )
    done = llm.classify(df, "{text}", ["food", "odd"], agreement=0.97, features="vector", details=True)
    assert done.where("label.value = truth").count() >= 0.97 * len(FAINT)
    assert done.where("label.decided_by = 'classifier'").count() > 500
    assert done.where("vector is null").first().label.decided_by == "model"


def test_filter_keeps_its_promise_for_one_row_in_50_that_no_word_gives_away(spark, llm, url):
    kept = llm.filter(frame(spark, RISKS), "{text}", recall=0.85, precision=0.85).collect()
    found = sum(row.truth == "Yes" for row in kept)
    assert found >= 0.85 * 160
    assert found >= 0.85 * len(kept)
    assert sent(url) < 0.9 * len(RISKS)


def test_filter_never_takes_a_failed_row_for_a_no(spark, llm):
    df = frame(spark, dict(list(RISKS.items())[:5]), [("[sim:status=400]", "")]).withColumn("title", F.lit(""))
    df = df.union(spark.createDataFrame([("It caught fire.", "", None), (None, "", None)], df.schema.simpleString()))
    with pytest.raises(InferenceError, match="2 rows got no answer") as caught:
        llm.filter(df, "{title}{text}")
    assert caught.value.result.collect() == [("0 fire", "Yes", "")]
    failed = {row.text: row.error.kind for row in caught.value.failed.collect()}
    assert failed == {"[sim:status=400]": "bad_input", "It caught fire.": "bad_input"}
    for told in ({"on_error": "null"}, {"max_error_rate": 0.5}):
        assert llm.filter(df, "{title}{text}", **told).count() == 1


def test_a_mistake_is_named_before_any_request(spark, llm, url):
    df = frame(spark, {"a": "b"})
    for labels, options, message in (
        ("ab", {}, "labels must be a list"),
        (["a"], {}, "two or more"),
        (["a", "b"], {"agreement": 95}, "between 0 and 1"),
        (["a", "b"], {"agreement": 0.9, "features": "text"}, "array of numbers"),
        (["a", "b"], {"schema": "a int"}, "does not take schema"),
    ):
        with pytest.raises(ConfigError, match=message):
            llm.classify(df, "{text}", labels, **options)
    assert sent(url) == 0


def test_when_the_table_grows_a_stored_row_keeps_its_label_and_is_reused(spark, llm, tmp_path):
    def labels(rows):
        df = frame(spark, dict(list(TRUTH.items())[:rows]))
        done = llm.classify(df, "{text}", list(TOPICS), agreement=0.8, details=True, checkpoint=tmp_path)
        return dict(done.select("text", "label").collect())

    def asked(found):
        return {text for text, label in found.items() if label.decided_by == "model"}

    first, before = labels(1000), llm.stats().reused_rows
    second = labels(2000)
    assert asked(first) < asked(second)
    assert {text: second[text].value for text in first} == {text: label.value for text, label in first.items()}
    assert {text for text, label in second.items() if label.reused} == set(first)
    assert llm.stats().reused_rows - before == 1000
    assert max(len(asked(first)), len(asked(second) - asked(first))) < 700
    assert sum(label.value == TRUTH[text] for text, label in second.items()) >= 0.8 * 2000
