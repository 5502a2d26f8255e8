"""The options `n`, `tools`, `logprobs`, and `temperature` as a column."""

import json

import pytest
from pyspark.sql import functions as F

from spark_llm import ConfigError, Endpoint, InferenceError
from spark_llm.errors import unwrapping
from tests.support import answers, control, mock_server, of, prompts, sent, simulated_endpoint

WEATHER = {"name": "weather", "parameters": {"type": "object", "properties": {"city": {"type": "string"}}}}


@pytest.mark.parametrize("seed", [None, 7])
def test_raising_n_pays_only_for_the_new_samples_and_keeps_the_old_in_place(spark, llm, server, tmp_path, seed):
    def drafts(n, **options):
        control(server, "DELETE")
        df = prompts(spark, ["a", "b", None])
        return of(
            llm.generate(df, "{prompt}", n=n, temperature=0.8, seed=seed, checkpoint=tmp_path, cache=False, **options)
        )

    *four, nothing = drafts(4)
    assert (control(server)["requests"], control(server)["sequences"]) == (2, 8)
    assert nothing is None
    *six, _ = drafts(6)
    assert control(server)["sequences"] == 4
    assert [row[:4] for row in six] == four
    assert [len(set(row)) for row in six] == [6, 6]
    assert drafts(5, max_requests=0)[:2] == [row[:5] for row in six]


def test_typed_samples_in_a_udf_that_spark_evaluates_twice(spark, llm, server):
    udf = llm.udf(n=2, temperature=1, schema="day date", details=True)
    (row,) = (
        prompts(spark, ["a"])
        .withColumn("answer", udf("prompt"))
        .where("size(answer.value) = 2")
        .orderBy("answer.text")
        .collect()
    )
    assert [str(one.day) for one in row.answer.value] == ["2024-02-29"] * 2
    assert [one.finish_reason for one in row.answer.samples] == ["stop"] * 2
    assert sent(server) == 1


def test_a_server_that_gives_one_sample_is_asked_again_and_a_failed_one_is_a_null(spark):
    with mock_server(lambda body, earlier: "oops" if body.get("n") == 2 else '{"a": 1}') as server:
        (answer,) = of(
            Endpoint(server.url).generate(
                prompts(spark, ["x"]), "{prompt}", n=3, temperature=1, schema="a int", details=True
            )
        )
    assert [one and one.a for one in answer.value] == [1, None, 1]
    assert [one.error and one.error.kind for one in answer.samples] == [None, "invalid_output", None]


def test_what_would_pay_for_one_answer_many_times_is_refused(llm):
    for options in ({"n": 8}, {"n": 8, "temperature": 0}, {"seed": F.col("id")}):
        with pytest.raises(ConfigError, match=r"At temperature 0.*temperature=0\.8"):
            llm.udf(**options)
    with pytest.raises(ConfigError, match="needs details=True"):
        llm.udf(logprobs=True)
    with pytest.raises(ConfigError, match="Pass it as an option: logprobs="):
        llm.udf(extra_body={"logprobs": True})


def test_each_row_has_its_own_temperature_and_only_greedy_duplicates_are_merged(spark, llm, server):
    df = spark.createDataFrame(
        [(at, "a", heat) for at, heat in enumerate([0.0, 0.0, None, 0.7, 0.7, -1.0])],
        "id int, prompt string, heat double",
    )
    found = of(llm.generate(df, "{prompt}", temperature=F.col("heat"), details=True, cache=False))
    assert [one.value for one in found[:3]] == ["a"] * 3
    assert len({one.value for one in found[2:5]}) == 3
    assert found[5].error.kind == "bad_input"
    assert sorted(body["temperature"] for body in control(server)["recent"]) == [0, 0, 0.7, 0.7]


@pytest.mark.parametrize("chat", [True, False])
def test_logprobs(spark, llm, tmp_path, chat):
    df, options = prompts(spark, ["one two"]), {"logprobs": True, "details": True, "chat": chat}
    (eager,), (lazy,) = of(llm.generate(df, "{prompt}", **options)), answers(df, llm.udf(**options)("prompt"))
    assert [one.token for one in eager.logprobs] == ["one", " two"]
    assert all(one.logprob < 0 for one in eager.logprobs)
    assert lazy.logprobs == eager.logprobs
    for n in (1, 2):
        (sampled,) = of(llm.generate(df, "{prompt}", n=n, temperature=1, checkpoint=tmp_path, **options))
    assert [one.logprobs[:2] for one in sampled.samples] == [eager.logprobs] * 2


def test_tool_calls_stand_beside_the_text(spark, tmp_path):
    df, tools = (
        prompts(spark, ["Oslo", "[sim:say]No need.", "[sim:tokens=99]"]),
        [{"name": "other"}, {"type": "function", "function": WEATHER}],
    )
    with simulated_endpoint(tmp_path, "--tool-call-parser", "hermes") as url:
        called, said, cut = of(
            Endpoint(url).generate(df, "{prompt}", tools=tools, tool_choice="weather", max_tokens=9, details=True)
        )
        _, unforced, _ = of(Endpoint(url).generate(df, "{prompt}", tools=tools, max_tokens=9, details=True))
    ((name, arguments),) = called.value.tool_calls
    assert (name, json.loads(arguments), called.value.text) == ("weather", {"city": "Oslo"}, None)
    assert (said.value, said.text, said.error.kind) == (None, "No need.", "invalid_output")
    assert tuple(unforced.value) == ("No need.", [])
    assert cut.error.kind == "cut_off"


def test_a_server_without_a_tool_parser_is_found_before_any_row_is_sent(spark, llm, server):
    with pytest.raises(InferenceError, match=r"no tool parser.*tool_call_parser"):
        llm.generate(prompts(spark, ["the row"] * 3), "{prompt}", tools=[WEATHER])
    assert "the row" not in str(control(server)["recent"])


def test_failed_samples_are_counted_and_drawn_again(spark, tmp_path):
    def say(body, earlier):
        texts = ['{"a": 9}' if is_mended or place == 3 else "oops" for place in range(body.get("n", 1))]
        return 200, {"choices": [{"index": at, "message": {"content": text}} for at, text in enumerate(texts)]}

    def draw(n, **options):
        done = llm.generate(df, "{prompt}", n=n, temperature=1, schema="a int", checkpoint=tmp_path, **options)
        return [sample and sample.a for sample in of(done)[0] or ()]

    df, is_mended = prompts(spark, ["x"]), False
    with mock_server(say) as server:
        llm = Endpoint(server.url)
        assert (draw(4), draw(4, seed=1)) == ([None, None, None, 9], [None, None, None, 9])
        assert llm.stats().errors == {"invalid_output": 6}
        with pytest.raises(InferenceError, match="3 of 4 samples failed"), unwrapping():
            answers(df, llm.udf(n=4, temperature=1, schema="a int", max_error_rate=0.5)("prompt"))
        for seeded in ({}, {"seed": 1, "max_requests": 0}):
            with pytest.raises(InferenceError, match="A row failed with invalid_output"):
                draw(2, on_error="raise", **seeded)
        is_mended = True
        assert (draw(2, on_error="raise"), server.bodies[-1]["n"]) == ([9, 9], 2)
        assert (draw(4), server.bodies[-1]["n"]) == ([9] * 4, 1)
