"""The simulated model repeats its prompt, so an answer shows what a request held."""

import re

import pytest
from pyspark.sql import functions as F

from spark_llm import ConfigError, Endpoint
from spark_llm.spark.session_settings import tuned
from tests.local.requests.test_other_servers import serving
from tests.support import mock_server, sent

SHORTLY = "Sum {up}. [sim:tokens=9]"


def test_a_group_that_fits_takes_one_request_and_a_large_one_a_tree(spark, llm, server, tmp_path):
    rows = [("small", n, f"s{n}") for n in (2, 0, 1)] + [("large", n, f"l{n} and some more") for n in range(300)]
    rows += [("failing", n, "[sim:status=400]" if n == 99 else f"f{n} x y z") for n in range(100)]
    rows += [(None, 0, "no group"), ("empty", 0, None), ("long", 0, "A sentence ends here. " * 150)]
    df = spark.createDataFrame(rows, "product string, n int, text string")
    for is_resume in (False, True):
        done = llm.summarize(
            df, "{text}", SHORTLY, "product", order_by="n", details=True, cache=False, checkpoint=tmp_path
        )
        found = dict(done.collect())
        assert (sent(server) == 0) == is_resume
        assert (found["small"].value, found[None].value, found["empty"]) == (
            f"s0\n\ns1\n\ns2\n\n{SHORTLY}",
            f"no group\n\n{SHORTLY}",
            None,
        )
        assert (found["large"].value[:20], found["long"].value[:15]) == ("l0 and some more\n\nl1", "A sentence ends")
        assert (found["failing"].value, found["failing"].error.kind) == (None, "bad_input")


@pytest.mark.core
def test_every_rows_text_reaches_the_model_once_and_in_order(spark):
    df = spark.range(400).select("id", F.format_string("<%d> some words", "id").alias("text"))
    with serving() as (url, bodies):
        done = Endpoint(url, api_key="k").summarize(df, "{text}", "Sum up.", order_by=-F.col("id"), chunk_tokens=30)
        assert done.collect() == [("hello",)]
    held = [[int(n) for n in re.findall(r"<(\d+)>", body["messages"][-1]["content"])] for body in bodies]
    assert [n for chunk in sorted(held, reverse=True) for n in chunk] == list(range(399, -1, -1))


def test_a_schema_shapes_only_the_final_answer(spark, llm):
    df = spark.range(200).selectExpr("concat('row ', id) as text")
    (row,) = llm.summarize(df, "{text}", SHORTLY, schema="n int", output="result").collect()
    assert row.result.n == 1
    for options, message in (
        ({"by": "absent"}, "by reads 'absent'.*Its columns: text"),
        ({"max_tokens": 290}, "no room"),
        ({"by": "text", "output": "text"}, "already has"),
    ):
        with pytest.raises(ConfigError, match=message):
            llm.summarize(df, "{text}", "Sum up.", **options)


@pytest.mark.parametrize(
    ("bad", "kind"),
    [({"message": {"content": "The total is not"}, "finish_reason": "length"}, "cut_off"), (" ", "invalid_output")],
)
def test_a_cut_or_empty_part_is_never_combined(spark, bad, kind):
    def say(body, earlier):
        prompt = body["messages"][-1]["content"]
        return bad if "never" in prompt or ("once" in prompt and "Use at most" not in prompt) else "whole"

    rows = [(group, group if n == 7 else f"row {n} of many") for group in ("never", "once") for n in range(40)]
    with mock_server(say) as server:
        df = spark.createDataFrame(rows, "name string, text string")
        done = Endpoint(server.url).summarize(
            df, "{text}", "Sum up.", "name", chunk_tokens=60, max_tokens=5, details=True
        )
    found = dict(done.collect())
    assert (found["never"].value, found["never"].error.kind) == (None, kind)
    assert found["once"].value == "whole"
    combined = [body["messages"][-1]["content"].split("\n\nThe passages") for body in server.bodies]
    assert {part for texts, *wording in combined if wording for part in texts.split("\n\n")} == {"whole"}


def test_a_row_with_a_null_field_is_counted_and_its_group_has_no_summary(spark, llm):
    rows = [("a", None, "It caught fire."), ("a", "Fine", "Good."), ("b", None, None), ("b", "Fine", "Good.")]
    df, before = spark.createDataFrame(rows, "name string, title string, body string"), llm.stats().errors
    found = dict(llm.summarize(df, "{title}: {body}", "Sum up.", "name", details=True).collect())
    assert re.search("title is null.*null_as", found["a"].error.message)
    assert found["b"].value == "Fine: Good.\n\nSum up."
    assert llm.stats().errors["bad_input"] - before.get("bad_input", 0) == 1


def test_the_groups_are_those_of_group_by(spark, llm):
    hours = spark.sql("select timestamp'2024-11-03 05:00:00Z' + make_dt_interval(0, id) hour, 'a' text from range(2)")
    with tuned(spark, {"spark.sql.session.timeZone": "America/New_York"}):  # where both are 01:00
        assert llm.summarize(hours, "{text}", "Sum up.", by="hour").count() == 2
    names = spark.sql("select collate(col1, 'UTF8_LCASE') name, col2 text from values ('Acme', 'a'), ('ACME', 'b')")
    assert [row.summary for row in llm.summarize(names, "{text}", "Sum up.", "name").collect()] == ["a\n\nb\n\nSum up."]


def test_a_group_whose_partial_answers_do_not_shrink_fails_alone_at_that_level(spark):
    def say(body, earlier):
        return "wordy " * 40 if "wordy" in body["messages"][-1]["content"] else "short"

    df = spark.range(100).selectExpr("if(id < 50, 'wordy', 'terse') as name", "concat(name, id, ' of many') as text")
    with mock_server(say) as server:
        found = dict(
            Endpoint(server.url).summarize(df, "{text}", "Sum up.", "name", chunk_tokens=60, details=True).collect()
        )
    assert (found["terse"].value, found["wordy"].value, found["wordy"].error.kind) == ("short", None, "invalid_output")
    chunks = int(re.search(r"do not get shorter: those for (\d+) chunks", found["wordy"].error.message)[1])
    assert sum("wordy" in str(body) for body in server.bodies) == chunks
