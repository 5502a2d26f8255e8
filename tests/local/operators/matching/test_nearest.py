import numpy as np
import pytest

from spark_llm import ConfigError, nearest
from spark_llm.operators.matching.search import spark_search


def ids(found):
    return [tuple(row) for row in found.select("left.id", "rank", "right.id").orderBy("left.id", "rank").collect()]


@pytest.mark.core
def test_by_text_with_equal_rows_nulls_and_columns_that_must_be_equal(spark, caplog):
    left = [
        (1, "Acme kettle", 1),
        (2, "Acme kettle", 1),
        (3, "北京大学", 2),
        (4, None, 1),
        (5, " ", 1),
        (6, "Acme", None),
    ]
    right = [(10, "ACME-Kettle 2", 1), (11, "toaster", 1), (12, "Acme kettle", 2), (13, "北大", 2), (14, "Acme", None)]
    right += [(15, "toaster", 1), (16, "toaster", 1), (17, None, 1)]
    left = spark.createDataFrame(left, "id int, title string, shop int")
    right = spark.createDataFrame(right, "id int, `the.name` string, store long")
    found = nearest(left, right, k=3, text=("title", "the.name"), on=("shop", "store"))
    assert found.dtypes[2:] == [("similarity", "double"), ("rank", "int")]
    assert ids(found.where("rank = 1")) == [(1, 1, 10), (2, 1, 10), (3, 1, 13)]
    assert [row[:2] for row in ids(found.where("right.`the.name` = 'toaster'"))] == [(1, 2), (1, 3), (2, 2), (2, 3)]
    assert found.count() == 11
    assert ids(found.where("right is null and similarity is null")) == [(id, None, None) for id in (4, 5, 6)]
    assert "The left table has 3 rows with no text" in caplog.text
    assert "The search was exact" in caplog.text


def test_by_vectors_in_several_shards_and_blocks_it_finds_what_a_cross_join_would(spark, monkeypatch):
    monkeypatch.setattr(spark_search, "SHARD_BYTES", 10_000)
    monkeypatch.setattr(spark_search, "_LEAST_BLOCK_ROWS", 50)
    vectors = np.random.default_rng(0).standard_normal((400, 6))
    unusable = [None, [], [0.0] * 6, [float("nan")] * 6, [None, *[1.0] * 5], [float("inf")] * 6]
    df = spark.createDataFrame(enumerate([*vectors.tolist(), *unusable]), "id int, v array<double>")
    unit = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
    order = np.argsort(-unit @ unit.T)
    found = nearest(df, df, k=3, features="v")
    assert ids(found.where("rank > 0")) == [
        (row, rank + 1, order[row, rank]) for row in range(400) for rank in range(3)
    ]
    row = found.where("left.id = 7 and rank = 2").first()
    assert row.similarity == pytest.approx(unit[7] @ unit[row.right.id], abs=1e-5)


def test_a_large_table_is_searched_roughly_and_the_log_says_how_well(spark, monkeypatch, caplog):
    monkeypatch.setattr(spark_search, "EXACT_ROWS", 100)
    df = spark.range(900).selectExpr("id", "md5(string(id)) as text")
    assert (
        nearest(df.withColumn("text", df.text.substr(3, 20)), df, k=1, text="text").where("left.id = right.id").count()
        == 900
    )
    assert "The search was approximate. In samples it found the nearest row for 100%" in caplog.text


def test_a_text_that_is_no_number_equals_none(spark, caplog):
    df = spark.createDataFrame([(1, "N/A"), (2, "3")], "id int, text string")
    assert ids(nearest(df, df, k=1, text="text", on=[("id", "text")])) == [(1, None, None), (2, None, None)]
    assert "No left row has the same values" in caplog.text


def test_a_number_equals_a_text_or_another_type_that_has_its_value(spark):
    left = spark.sql("select 1 id, 'a' text, 2020 year, 2134 zip, 2020d as since, date'2026-01-05' day")
    right = spark.sql("select 2 id, 'a' text, '2020.0' year, '02134' zip, 2020 as since, '2026-1-5' day")
    assert ids(nearest(left, right, k=1, text="text", on=["year", "zip", "since", "day"])) == [(1, 1, 2)]


def test_an_equal_text_comes_before_one_that_differs_in_punctuation(spark):
    texts = ["Warfarin 1.5 mg", "Warfarin 15 mg", "Balance -250", "Balance 250", "C++", "C#", "C", "c"]
    df = spark.createDataFrame(enumerate(texts), "id int, text string")
    found = nearest(df, df, k=1, text="text")
    assert ids(found.where("similarity = 1")) == [(id, 1, id) for id in range(8)]


@pytest.mark.core
def test_a_mistake_is_named(spark):
    df = spark.createDataFrame(
        [("a", [1.0], [1.0, 2.0]), ("b", None, None)], "text string, v array<double>, w array<double>"
    )
    for arguments, message in (
        ({"k": 0, "text": "text"}, "k must be a whole number from 1 to 1,000"),
        ({"k": 1}, "either text="),
        ({"k": 1, "text": "text", "features": "v"}, "either text="),
        ({"k": 1, "text": ("text", "txet")}, r"text \(right\) reads 'txet'.*Did you mean 'text'"),
        ({"k": 1, "features": "text"}, "array of numbers"),
        ({"k": 1, "features": ("v", "w")}, "vectors of 1 numbers and of 2"),
        ({"k": 1, "text": "text", "on": ("text", "v")}, "ambiguous"),
        ({"k": 1, "text": "text", "on": [("text", "v")]}, "on cannot compare"),
        ({"k": 1, "text": "text", "on": "v"}, "since they are lists"),
    ):
        with pytest.raises(ConfigError, match=message):
            nearest(df, df, **arguments)
