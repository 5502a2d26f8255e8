"""Spark evaluates a UDF twice for a filter or a sort, and after a shuffle on another executor."""

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from pyspark.sql import functions as F

from spark_llm import Endpoint
from tests import query_law
from tests.laws import counting_model, law
from tests.query_law import Query
from tests.support import mock_server, numbered, simulated, simulated_endpoint
from tests.verbs import VERBS, table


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


@law(3)
@given(query_law.queries.filter(lambda query: not query.max_error_rate and len(query.failing) < query_law.ROWS))
@example(Query(["failed rows", "sort by id"], failing=range(24), distinct=5, partitions=3, is_shuffled=True))
def test_the_law_of_queries_holds_across_executors(spark, query):
    with counting_model() as model:
        query_law.check(spark, *(Endpoint(model.url, max_concurrency=16) for _ in range(2)), model, query)


def test_partitioning_row_order_and_the_number_of_servers_change_no_result(spark, tmp_path):
    texts = st.sampled_from(["a", "b c", "b c", "[sim:status=400]", None, (None, "half"), "word " * 400])
    with (
        simulated(spark, engine_args={"max_model_len": 300}) as two,
        simulated_endpoint(tmp_path, "--max-model-len", "300") as url,
    ):

        @law(3)
        @given(
            st.lists(texts, min_size=4, max_size=12),
            st.integers(2, 5),
            st.sampled_from(["summarize", "classify", "batch"]),
        )
        @example(["a", "a", None, "[sim:status=400]", "b c", "word " * 400], 3, "generate")
        def holds(prompts, partitions, name):
            df, call = table(spark, prompts), VERBS[name].call
            scattered = df.repartition(partitions).sortWithinPartitions(F.desc("id"))
            assert sorted(call(two, scattered).collect()) == sorted(call(Endpoint(url), df).collect())

        holds()
