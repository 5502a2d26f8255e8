"""A lazy UDF in the queries that people write after it. test_laws.py composes such queries."""

import sqlite3

import pandas as pd
import pytest
from pyspark.sql import functions as F

from spark_llm import Endpoint
from spark_llm.operators.udf import answer_store
from spark_llm.spark.session_settings import tuned
from tests.laws import BAD
from tests.support import answers, is_alive, numbered, prompts, sent, simulated, wait_until, with_word


def answer_stores():
    return with_word(f"from {answer_store.__name__} import main; main()")


def test_a_quick_look_at_the_failed_rows_does_not_judge_a_part_of_the_table(spark, model):
    df = numbered(spark, 300, 10).withColumn("prompt", F.expr(f"if(id < 30, '{BAD}', '') || prompt"))
    with Endpoint(model.url, max_concurrency=16) as llm:
        failed = df.withColumn("a", llm.udf(details=True)("prompt")).where("a.error is not null")
        assert [row.id for row in failed.take(25)] == list(range(25))


def test_a_query_that_is_collected_twice_keeps_its_verdict(spark, model):
    df = numbered(spark, 60, 2).withColumn("prompt", F.expr(f"if(id < 30, '{BAD}', '') || prompt")).repartition(2)
    with Endpoint(model.url, max_concurrency=16) as llm:
        failed = df.withColumn("a", llm.udf()("prompt")).where("a is null")
        assert [len(failed.collect()) for _ in range(2)] == [30, 30]


def test_no_answer_reaches_the_driver_and_a_store_runs_only_where_a_query_needs_one(spark, monkeypatch):
    monkeypatch.setattr(sqlite3, "connect", lambda *_, **__: pytest.fail("the driver holds answers"))
    df, before = numbered(spark, 50, 2), set(answer_stores())
    with simulated(spark) as llm:
        (server,) = llm.servers()
        first, second = llm.udf(cache=False), llm.udf("Again: {a}", cache=False)
        done = df.withColumn("a", first("prompt"))
        for query, requests, needs_store in (
            (done.withColumn("b", second()), 100, False),
            (done.selectExpr("rank() over (partition by id % 2 order by a)"), 50, False),
            (done.orderBy("id"), 50, True),
        ):
            sent(server)
            assert len(query.collect()) == 50
            assert (sent(server), bool(set(answer_stores()) - before)) == (requests, needs_store)
        (store,) = set(answer_stores()) - before
    wait_until(lambda: not is_alive(store), 3)


def test_a_sampled_function_in_sql_is_asked_once_for_each_row_and_use(spark, llm, server):
    spark.udf.register("draw", llm.udf(temperature=1))
    spark.range(40, numPartitions=2).selectExpr("id", "'same' as prompt").createOrReplaceTempView("same")
    rows = spark.sql("select draw(prompt) a, draw(prompt) b from same order by a").collect()
    assert [row.a for row in rows] == sorted(row.a for row in rows)
    assert len({answer for row in rows for answer in row}) == sent(server) == 80
    side = "(select id, draw(prompt) a from same)"
    assert spark.sql(f"select * from {side} x join {side} y using (id) where x.a = y.a").collect() == []


@pytest.mark.core
def test_braces_in_the_system_prompt_may_stand_anywhere_in_a_query(spark, llm):
    df, udf = prompts(spark, ["b", "a", "b"]), llm.udf(system="Use {placeholder} for names.")
    assert dict(df.groupBy(udf("prompt")).count().collect()) == {"a": 1, "b": 2}
    assert [row.prompt for row in df.orderBy(udf("prompt")).collect()] == ["a", "b", "b"]
    assert df.join(spark.sql("select 'b' as wanted"), udf("prompt") == F.col("wanted")).count() == 2
    assert df.withColumn("placeholder", udf("prompt")).where("placeholder = 'a'").first().placeholder == "a"


@pytest.mark.core
def test_the_first_and_the_last_day_pass_as_arguments_and_as_answers(spark, llm):
    last, first = "9999-12-31 23:59:59", "0001-01-01 00:00:00.5"
    spark.udf.register("say", llm.udf())
    spark.udf.register("moment", llm.udf(schema="at timestamp, all array<timestamp>"))
    said = prompts(
        spark, [f'[sim:say]{{"at": "{day} 12:00:00", "all": ["{day} 12:00"]}}' for day in (last[:10], "2024-02-29")]
    )
    schema, shown = "at timestamp, all array<timestamp>", "string(answer.at) || string(answer.all)"
    with tuned(spark, {"spark.sql.session.timeZone": "America/New_York"}):
        nested = f"named_struct('at', array(timestamp'{last}', null), 'by', map('k', timestamp_ntz'{first}'))"
        assert tuple(spark.sql(f"select say(timestamp'{last}'), say({nested})").first()) == (
            last,
            f'{{"at": ["{last}", null], "by": {{"k": "{first}"}}}}',
        )
        expected = [f"{day} 12:00:00[{day} 12:00:00]" for day in (last[:10], "2024-02-29")]
        for done in (
            said.withColumn("answer", llm.udf(schema=schema)("prompt")),
            llm.generate(said, "{prompt}", schema=schema),
        ):
            assert answers(done, F.expr(shown)) == expected
        in_sql = answers(said.withColumn("answer", F.expr("moment(prompt)")), F.expr(shown))
    assert in_sql == ([None, expected[1]] if pd.__version__ < "2" else expected)
