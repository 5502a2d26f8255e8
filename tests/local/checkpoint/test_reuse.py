"""What a checkpoint asks again, and what it does not. tests/unit/requests/test_reuse.py has the table of options."""

import json

import pytest

from spark_llm import ConfigError, Endpoint
from tests.support import mock_server, numbered, of, prompts, sent, simulated, simulated_endpoint


def test_a_rehearsal_on_the_simulator_never_stands_for_the_model(spark, tmp_path):
    df, saving = prompts(spark, ["Hi"]), {"checkpoint": tmp_path / "saved"}
    with simulated_endpoint(tmp_path) as url:
        assert of(Endpoint(url, weights="v1").generate(df, "{prompt}", **saving)) == ["Hi"]
    with mock_server(lambda *_: "Real.", id="sim") as real:
        assert of(Endpoint(real.url, weights="v1").generate(df, "{prompt}", **saving)) == ["Real."]
    assert len(list(tmp_path.glob("saved/*format*/*"))) == 1, "else the keys alone kept them apart"


def test_two_servers_of_one_name_that_report_no_weights_must_be_named(spark, tmp_path):
    def run(server, **named):
        return of(Endpoint(server.url, **named).generate(prompts(spark, ["Hi"]), "{prompt}", checkpoint=tmp_path))

    with mock_server(lambda *_: "One", id="default") as one, mock_server(lambda *_: "Two", id="default") as two:
        assert run(one) == ["One"]
        with pytest.raises(ConfigError, match="weights='any name'"):
            run(two)
        assert run(two, weights="another") == ["Two"]
        assert run(two, weights="default") == ["One"]


def test_what_a_small_context_cut_is_done_again_in_a_larger_one(spark, tmp_path):
    df = prompts(spark, ["word " * 60, "short"])
    body = {"messages": [{"role": "user", "content": "word " * 30}], "temperature": 0}
    line = json.dumps({"custom_id": "a", "url": "/v1/chat/completions", "body": body})
    lines, found = spark.createDataFrame([(line,)], "value string"), []
    for context in ("50", "500"):
        with simulated_endpoint(tmp_path, "--max-model-len", context, kind="embedding") as url:
            done = Endpoint(url).embed(df, "{prompt}", "answer", tmp_path / "saved", truncate=True, details=True)
        with simulated_endpoint(tmp_path, "--max-model-len", context) as url:
            reply = json.loads(Endpoint(url).batch(lines, tmp_path / "saved").first().response.body)
        found.append(([(one.truncated, one.reused) for one in of(done)], reply["choices"][0]["finish_reason"]))
    assert found[0] == ([(True, False), (False, False)], "length")
    assert found[1] == ([(False, False), (False, True)], "stop")


def test_truncate_and_null_as_cost_only_the_rows_that_need_them(spark, llm, server, tmp_path):
    df = prompts(spark, [*map(str, range(20)), "word " * 400, None]).selectExpr("*", "'Q:' as lead")

    def run(**options):
        sent(server)
        done = llm.generate(df, "{lead} {prompt}", checkpoint=tmp_path, cache=False, max_tokens=2, **options)
        return of(done)[-2:], sent(server)

    assert run()[0] == [None, None]
    assert run(truncate=True) == (["Q: word", None], 1)
    assert run(truncate=True, null_as="none") == (["Q: word", "Q: none"], 1)


def test_two_equal_sampled_columns_resume_with_their_own_draws(spark, llm, tmp_path):
    columns = {name: llm.udf("{prompt}", temperature=1) for name in "ab"}
    first, again = (sorted(llm.with_columns(numbered(spark, 3, 1), columns, tmp_path).collect()) for _ in range(2))
    assert [row.a == row.b for row in first] == [False] * 3
    assert again == first


def test_a_sampled_reply_that_breaks_the_schema_is_asked_again(spark, tmp_path):
    def run():
        return of(llm.generate(prompts(spark, ["Hi"]), "{prompt}", schema="n int", temperature=1, checkpoint=tmp_path))

    said = ['{"n": "many"}']
    with mock_server(lambda *_: said[0]) as server:
        llm = Endpoint(server.url)
        assert run() == [None]
        said[0] = '{"n": 3}'
        assert run() == [(3,)]


def test_a_row_that_crashes_the_server_is_remembered(spark, tmp_path):
    with simulated(spark, "fragile") as llm:
        restarts = []
        for _ in range(2):
            done = llm.generate(prompts(spark, ["[sim:crash]", "fine"]), "{prompt}", checkpoint=tmp_path)
            assert of(done) == [None, "fine"]
            restarts.append(llm.stats().restarts)
    assert restarts[1] == restarts[0] > 0
