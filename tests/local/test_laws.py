"""The laws on queries, nights and counts. tests/cluster has that on partitioning, test_evaluate.py that on scores."""

import tempfile

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from pyspark.sql import functions as F

from spark_llm import Endpoint, InferenceError
from tests import query_law
from tests.laws import BAD, law, said_to
from tests.query_law import Query
from tests.support import of, prompts


@pytest.fixture(scope="module")
def endpoints(spark, model):
    return Endpoint(model.url, max_concurrency=16), Endpoint(model.url, max_concurrency=16)


@law(12)
@given(query_law.queries)
@example(Query(["failed rows"], failing=range(24)))
@example(Query(["null or one answer"], failing=range(1), max_error_rate=0.05, is_in_sql=True))
@example(Query(["failed rows", "sort by id"], failing=range(24), distinct=5, is_shuffled=True))
@example(Query(["good rows"], failing=range(24), max_error_rate=0.05))
@example(Query(["failed rows", "coalesce"], failing=range(24), max_error_rate=None))
@example(Query(["coalesce"], failing=range(40, 48), partitions=3, max_error_rate=0.05))
def test_a_udf_in_any_query_gives_what_the_query_gives_over_stored_answers(spark, endpoints, model, query):
    query_law.check(spark, *endpoints, model, query)


@pytest.mark.core
def test_that_law_on_each_stack(spark, endpoints, model):
    for query in (
        Query(["failed rows", "sort by answer"], failing=range(24), is_shuffled=True),
        Query(["second UDF", "sort by id"], failing=range(1), max_error_rate=0.05, is_in_sql=True),
    ):
        query_law.check(spark, *endpoints, model, query)


_night = st.tuples(st.sampled_from([0, 4, 20]), st.sampled_from([0, 1, 4]), st.sampled_from([None, 2]))


@law(2)
@given(st.lists(_night, min_size=2, max_size=3))
@example([(40, 0, None), (2, 2, 1), (0, 0, None), (20, 0, None)])
def test_a_night_ends_alike_however_it_is_interrupted_or_retried(spark, model, nights):
    """A night has new good rows, new bad rows, and perhaps a number of answers after which a first try breaks off.

    The naive method judges the rows that have come since the last night that succeeded.
    """
    llm, table, returned = Endpoint(model.url, max_concurrency=2), [], 0
    llm.udf()
    model.asked.clear()
    with tempfile.TemporaryDirectory() as folder:

        def call():
            return llm.generate(prompts(spark, table), "{prompt}", checkpoint=folder, max_error_rate=0.1)

        for good, bad, breaks_after in nights:
            table += [f"p{len(table) + n}{BAD * (n < bad)}" for n in range(good + bad)]
            if breaks_after and good > breaks_after:
                model.refuses_after = breaks_after
                with pytest.raises(InferenceError, match="api_key"):
                    call()
                model.refuses_after = None
            failed = sum(BAD in prompt for prompt in table[returned:])
            if failed > 0.1 * len(table[returned:]):
                with pytest.raises(InferenceError, match=f"{failed} of {len(table[returned:])} rows") as caught:
                    call()
                done = caught.value.result
            else:
                done, returned = call(), len(table)
            assert of(done) == list(map(said_to, table))
    # Only the requests that were in flight when a call broke off may be sent again.
    again = sum(times - 1 for times in model.asked.values() if times)
    assert again <= 2 * sum(bool(breaks_after) for _, _, breaks_after in nights)


def _lazy(llm, df, **options):
    return df.withColumn("answer", llm.udf(details=True)("prompt")).where("answer.value is not null").orderBy("id")


_COUNTED = {
    "udf": _lazy,
    "generate": lambda llm, df, **call: llm.generate(df, "{prompt}", details=True, **call),
    "summarize": lambda llm, df, **call: llm.summarize(
        df, "{prompt}", "Sum up.", F.col("id") % 3, "answer", chunk_tokens=30, details=True, **call
    ),
    "extract": lambda llm, df, **call: llm.extract(
        df, "{prompt}", "words array<int>", output="answer", chunk_tokens=30, details=True, **call
    ),
}
_texts = st.builds(lambda word, count: " ".join([f"p{word}"] * count), st.integers(0, 4), st.sampled_from([1, 3, 70]))


@pytest.mark.parametrize("verb", _COUNTED)
@law(1)
@given(st.lists(_texts, min_size=6, max_size=20), st.integers(0, 5))
@example(["p0", "p0", "p1 " * 70, "p1 " * 70, "p1 " * 99, "p2 p2", "p0"], 3)
def test_the_tokens_of_the_rows_that_are_not_reused_are_those_that_were_paid(
    spark, endpoints, model, verb, texts, stored
):
    llm = endpoints[0]
    with tempfile.TemporaryDirectory() as folder:
        if stored:
            _COUNTED[verb](llm, prompts(spark, texts[:stored]), checkpoint=folder)
        before = llm.stats()
        model.tokens.clear()
        df = prompts(spark, texts, 8).repartition(2)
        found = [row.answer for row in _COUNTED[verb](llm, df, checkpoint=folder).collect()]
    after = llm.stats()
    for name in ("prompt_tokens", "completion_tokens"):
        in_details = sum(one[name] for one in found if not one.reused)
        assert in_details == getattr(after, name) - getattr(before, name) == model.tokens[name]
    if verb != "summarize":  # whose rows are its requests
        assert sum(one.reused for one in found) == after.reused_rows - before.reused_rows
