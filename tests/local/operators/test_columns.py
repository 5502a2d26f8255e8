"""`with_columns`, `where=`, and requests that nobody wanted."""

from statistics import median

import pytest
from pyspark.sql import functions as F

from spark_llm import ConfigError, Endpoint, InferenceError
from tests.support import answers, control, numbered, of, prompts, sent, wait_until


def test_each_column_keeps_its_options_and_shares_its_checkpoint_with_generate(spark, llm, server, tmp_path):
    df, saving = prompts(spark, ["a b c", "d", "a b c", None]), {"checkpoint": tmp_path}
    llm.generate(df, "{prompt} one", cache=False, **saving)
    assert sent(server) == 2
    columns = {
        "one": llm.udf("{prompt} one", cache=False),
        "cut": llm.udf("{prompt} two", max_tokens=2, details=True, cache=False),
        "whole": llm.udf("{prompt} two", cache=False, where=F.col("id") < 1),
        "typed": llm.udf("{prompt}", schema="n int", cache=False),
    }
    for expected in (5, 0):
        rows = sorted(llm.with_columns(df, columns, **saving).collect())
        assert sent(server) == expected
        assert [(row.one, row.cut and row.cut.value, row.whole, row.typed and row.typed.n) for row in rows] == [
            ("a b c one", "a b", "a b c two", 1),
            ("d one", "d two", None, 1),
            ("a b c one", "a b", None, 1),
            (None, None, None, None),
        ]
    llm.generate(df, "{prompt}", schema="n int", cache=False, **saving)
    assert sent(server) == 0


def test_a_documents_questions_travel_together(spark, llm, server):
    df = numbered(spark, 30, 2).withColumn("prompt", F.repeat(F.concat("prompt", F.lit(" ")), 50))
    columns = {name: llm.udf(f"{{prompt}} {name}", max_tokens=100, temperature=1) for name in "abc"}
    assert llm.with_columns(df, columns).count() == 30
    documents = [body["messages"][0]["content"].split()[1] for body in control(server)["recent"]]
    first = {document: documents.index(document) for document in documents}
    last = {document: place for place, document in enumerate(documents)}
    # Tasks interleave, so some requests come between. One question at a time would give 60, and no order 45.
    assert len(documents) == 90
    assert median(last[document] - first[document] for document in first) < 20


def test_with_columns_names_a_mistake(spark, llm):
    df = prompts(spark, ["[sim:status=400]"])
    for columns, message in (
        ({}, "takes a dict"),
        ({"a": llm.udf("{prompt}")()}, "without calling it"),
        ({"id": llm.udf("{prompt}")}, "already has"),
        ({"a": llm.udf("{prompt}"), "A": llm.udf("{prompt}")}, "differ only in case"),
        ({"a": Endpoint("http://127.0.0.1:9", model="m").udf("{prompt}")}, "other servers"),
    ):
        with pytest.raises(ConfigError, match=message):
            llm.with_columns(df, columns)
    with pytest.raises(InferenceError, match="bad_input"):
        llm.with_columns(df, {"a": llm.udf("{id}"), "b": llm.udf("{prompt}", on_error="raise")})


@pytest.mark.core
def test_where_sends_only_the_rows_that_match(spark, llm, server):
    df, wanted = numbered(spark, 300, 2), F.when(F.col("id") < 200, F.col("id") % 100 == 0)
    lazy = answers(df, llm.udf("{prompt}", temperature=1, null_as="", where=wanted)())
    eager = of(llm.generate(df, "{prompt}", temperature=1, null_as="", where="id in (0, 100)"))
    for found in (lazy, eager):
        assert [(number, text[:5]) for number, text in enumerate(found) if text] == [(0, "row 0"), (100, "row 1")]
    assert sent(server) == 4
    with pytest.raises(Exception, match="cannot be registered"):
        spark.udf.register("gated", llm.udf(where=wanted))


@pytest.mark.core
def test_a_quick_look_does_not_pay_for_an_arrow_batch(spark, llm, server):
    control(server, "POST", speed=0.2)
    df = numbered(spark, 1_000_000, 1).withColumn("answer", llm.udf(temperature=1)("prompt"))
    # Spark moves the limit of a plain take() ahead of the UDF, but not past a filter on its answers.
    rows = df.where("answer is not null").take(5)
    assert [row.answer[:5] for row in rows] == [f"row {number}" for number in range(5)]
    wait_until(lambda: not control(server)["in_flight"])
    assert sent(server) < 5000


def test_estimate_says_what_another_order_would_save(spark, llm):
    df = spark.range(200).selectExpr("concat('q', id) as question", "repeat(concat('d', id % 10, ' '), 200) as doc")
    advice = llm.estimate(df, "{question} {doc}", max_tokens=1).advice
    assert "Put {doc} ahead" in advice
    assert int(advice.split("about ")[1].split()[0].replace(",", "")) == pytest.approx(190 * 200, rel=0.1)
    found = llm.estimate(df, "{doc} {question}", max_tokens=1, where=F.col("question") < "q2")
    assert (found.advice, found.requests) == (None, 112)
