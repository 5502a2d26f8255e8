import json

import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion

from spark_llm import ConfigError, Endpoint
from spark_llm.operators.batch.recipe import RequestRecipe
from tests.support import control, sent, simulated, simulated_endpoint

CHAT = "/v1/chat/completions"


def line(name, content="hello", url=CHAT, **body):
    body = {"messages": [{"role": "user", "content": content}], "temperature": 0, **body}
    return json.dumps({"custom_id": name, "method": "POST", "url": url, "body": body})


def test_bodies_pass_through_whole_and_a_bad_line_is_an_error_line(spark, llm, server, tmp_path):
    tools = [{"type": "function", "function": {"name": "f", "parameters": {"default": None}}}]
    picture = [{"type": "image_url", "image_url": {"url": "http://other.test/a.png"}}]
    good = [line("a", tools=tools), line("twin", tools=tools), line("s1", temperature=1), line("s2", temperature=1)]
    good.append(line("raw", url="/v1/completions", prompt="once"))
    bad = [
        line("route", url="/sleep"),
        line("media", picture),
        line("stream", stream=True),
        line("long", "word " * 999),
    ]
    df = spark.createDataFrame(list(enumerate([*good, *bad, "{oops", line("x") + line("y")])), "n int, value string")
    rows = sorted(llm.batch(df, tmp_path, cache=False).collect(), key=lambda row: row.n)
    assert sum(body.get("tools") == tools for body in control(server)["recent"]) == 1
    a, twin, first, second = (
        ChatCompletion.model_validate_json(row.response.body).choices[0].message.content for row in rows[:4]
    )
    assert (a, twin, first != second, rows[0].id != rows[1].id) == ("hello", "hello", True, True)
    assert Completion.model_validate_json(rows[4].response.body).choices[0].text == "once"
    assert [(row.custom_id, row.error.code, row.response and row.response.status_code) for row in rows[5:]] == [
        *((name, "bad_input", None) for name in ("route", "media", "stream")),
        ("long", "too_long", 400),
        *[(None, "bad_input", None)] * 2,
    ]
    sent(server)
    assert (sorted(llm.batch(df, tmp_path, cache=False).collect(), key=lambda row: row.n), sent(server)) == (rows, 0)


def test_columns_that_spark_has_inferred(spark, llm, tmp_path):
    (tmp_path / "in.jsonl").write_text(
        "\n".join([line("a", "one", seed=1), line("b", [{"type": "text", "text": "two"}]), "{oops"])
    )
    rows = llm.batch(spark.read.json(str(tmp_path / "in.jsonl"))).collect()
    said = {
        row.custom_id: row.response and json.loads(row.response.body)["choices"][0]["message"]["content"]
        for row in rows
    }
    assert said == {"a": "one", "b": "two", None: None}
    with pytest.raises(ConfigError, match=r"spark\.read\.text"):
        llm.batch(spark.range(1))
    for options in ({"top_logprobs": 2}, {"extra_body": {"top_logprobs": 2}}):
        with pytest.raises(ConfigError, match=r"llm\.batch"):
            llm.udf(**options)


def lines_of(spark, *lines):
    return spark.createDataFrame([(one,) for one in lines], "value string")


def test_a_server_with_adapters_answers_for_no_other_model(spark, llm, server):
    with pytest.raises(
        ConfigError, match=r"'tuned-v2', which is not served. Did you mean 'tuned'\? This server has adapters"
    ):
        llm.batch(lines_of(spark, line("a", model="tuned-v2")))
    with pytest.raises(ConfigError, match="several models that are not served: large, small"):
        llm.batch(lines_of(spark, line("a", model="small"), line("b", model="large")))
    assert sent(server) == 0
    beside = llm.batch(lines_of(spark, line("a", model="tuned"), line("b", model="tunde")))
    assert {row.custom_id: row.response.status_code for row in beside.collect()} == {"a": 200, "b": 404}


def test_an_endpoint_answers_for_another_model_only_under_model(spark, tmp_path, caplog):
    df = lines_of(spark, line("a", model="gpt-4o-mini"))
    with simulated_endpoint(tmp_path) as url:
        assert Endpoint(url).batch(df).first().response.status_code == 404
        assert Endpoint(url, model="sim").batch(df).first().response.status_code == 200
    assert "name the model 'gpt-4o-mini', which is not served. sim answers them" in caplog.text


def test_a_managed_server_without_adapters_answers_for_one_other_model(spark):
    with simulated(spark) as llm:
        rows = llm.batch(lines_of(spark, line("a", model="gpt-4o-mini"), line("b", "bye"))).collect()
    assert [row.response.status_code for row in rows] == [200, 200]


def test_every_line_has_an_id_of_its_own_and_the_order_of_keys_costs_nothing(spark, llm, server, tmp_path):
    df = lines_of(spark, line("a", seed=1, top_p=1), line("a", seed=1, top_p=1), "{oops", "{oops")
    assert len({row.id for row in llm.batch(df, tmp_path, cache=False).collect()}) == 4
    again = llm.batch(lines_of(spark, line("a", top_p=1, seed=1)), tmp_path, max_requests=0)
    assert again.first().response.status_code == 200


def test_answers_that_are_stored_under_a_body_as_it_was_written_are_found(spark, llm, server, tmp_path, monkeypatch):
    df = lines_of(spark, line("a", top_p=1, seed=1), line("b", temperature=1))
    with monkeypatch.context() as patch:
        patch.setattr(RequestRecipe, "key_fields", ())
        first = sorted(llm.batch(df, tmp_path).collect())
    assert sorted(llm.batch(df, tmp_path, max_requests=0).collect()) == first
