"""Spark evaluates a UDF twice for a filter or a sort, and after a shuffle on another executor."""

import pytest
from pyspark.sql import functions as F

from spark_llm import Endpoint
from tests.support import mock_server, numbered


@pytest.fixture
def fickle():
    """A server that says Yes and No in turn, whatever it is asked."""
    with mock_server(lambda body, earlier: "Yes" if earlier % 2 else "No") as server:
        yield server


def test_a_filter_asks_about_each_row_once_and_keeps_only_its_matches(spark, fickle):
    udf = Endpoint(fickle.url).udf()
    fickle.bodies.clear()
    rows = numbered(spark, 200, 2).repartition(4).withColumn("answer", udf("prompt")).where("answer = 'Yes'").collect()
    assert [row.answer for row in rows] == ["Yes"] * 100
    assert len(fickle.bodies) == 200


@pytest.mark.parametrize("options", [{}, {"temperature": 1}])
def test_a_sort_asks_about_each_row_once(spark, fickle, options):
    udf, df = Endpoint(fickle.url).udf(**options), numbered(spark, 200, 4)
    if options:
        df = df.withColumn("prompt", F.lit("the same"))
    fickle.bodies.clear()
    rows = df.withColumn("answer", udf("prompt")).orderBy("answer").collect()
    assert [row.answer for row in rows] == ["No"] * 100 + ["Yes"] * 100
    assert len(fickle.bodies) == 200


def test_a_filter_on_the_input_is_still_applied_first(spark, fickle):
    udf = Endpoint(fickle.url).udf()
    fickle.bodies.clear()
    numbered(spark, 200, 2).withColumn("answer", udf("prompt")).where("id = 5").collect()
    assert len(fickle.bodies) == 1
