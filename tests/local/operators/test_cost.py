"""What a call will cost, and what it has cost. benchmarks/estimates.py holds the times to their target."""

import json
import pickle

import pytest

from spark_llm import ConfigError, Endpoint, InferenceError
from tests.support import control, in_background, mock_server, numbered, prompts, sent

RUBRIC = " ".join(f"rule{number}" for number in range(200))


def test_a_sample_on_one_server_sizes_a_job_on_many(spark, llm, server):
    sample = numbered(spark, 40, 1, "[sim:tokens=40] " + "word " * 30)
    found = llm.estimate(sample, "{prompt}", rows=4_000_000, servers=8, price_per_gpu_hour=2.5)
    seen = control(server)
    assert (found.rows, found.requests, found.completion_tokens) == (4_000_000, 4_000_000, 160_000_000)
    assert 5 * 24 <= found.trial_requests == seen["requests"] == seen["distinct"] == llm.last_call.requests <= 40 * 24
    assert (seen["peak_in_flight"] >= 16, found.filled_server) == (True, True)
    assert found.cost == pytest.approx(found.seconds / 3600 * 8 * 2.5)
    assert (found.cheaper, "duplicates" in found.advice, "on 8 servers" in str(found)) == (None, True, True)


def test_labelled_rows_do_not_grow_with_the_table_and_max_requests_bounds_the_trial(spark, llm):
    labelled = numbered(spark, 10, 1, "labelled ").selectExpr("prompt", "id % 2 = 0 label")
    found = llm.estimate(numbered(spark, 20, 1), question="{prompt}?", calibrate=labelled, rows=2000, max_requests=30)
    assert (found.requests, found.trial_requests) == (2010, 40)


def test_a_rubric_after_the_review_has_a_cheaper_order_which_is_only_offered(spark):
    def say(body, earlier):
        prompt = body["messages"][0]["content"]
        return "other" if prompt.startswith("rule") and prompt.endswith("7") else "same"

    df = numbered(spark, 16, 1, "w " * 20)
    with mock_server(say) as server:
        cheaper = Endpoint(server.url).estimate(df, f"Review: {{prompt}}\n\n{RUBRIC}").cheaper
    assert (cheaper.template, cheaper.rows, cheaper.agreement) == (f"{RUBRIC}\n\nReview: {{prompt}}", 16, 15 / 16)
    assert cheaper.interval == pytest.approx((0.698, 0.998), abs=0.001)


def test_the_saving_is_what_the_prefix_cache_then_spares(spark, llm, server):
    df = spark.range(200, numPartitions=1).selectExpr("id || repeat(' word', 19) review")
    call = {"labels": ["good", "bad"], "cache": False}

    def computed(template):
        control(server, "DELETE")
        llm.classify(df, template, **call)
        return llm.last_call.prompt_tokens * (1 - llm.last_call.cache_hit_rate)

    template = f"{{review}}\n\n{RUBRIC}"
    cheaper = llm.estimate(df, template, **call).cheaper
    assert cheaper.saving == pytest.approx(1 - computed(cheaper.template) / computed(template), abs=0.05)


def test_last_call_is_the_threads_own_and_its_summary_line(spark, llm, server, caplog):
    df = prompts(spark, ["a secret", "a secret", "[sim:tokens=999]", None])
    llm.generate(df, "{prompt}", cache=False)
    call = llm.last_call
    assert (call.rows, call.reused_rows, call.requests, call.errors) == (4, 1, sent(server), {"cut_off": 1})
    assert call.gpu_seconds == call.seconds > 0
    assert [(row.id, row.error.kind) for row in call.failed.collect()] == [(2, "cut_off")]
    assert str(call) in caplog.text
    assert "cut off" not in str(call)
    assert "secret" not in json.dumps(call.to_dict())
    assert in_background(lambda: llm.last_call).result() is None
    assert pickle.loads(pickle.dumps(llm)).last_call is None
    with pytest.raises(ConfigError, match="retry_errors=True asks again about the failures in a checkpoint"):
        llm.generate(df, "{prompt}", retry_errors=True)
    assert (llm.last_call.rows, llm.last_call.failed) == (0, None)
    with pytest.raises(InferenceError, match="1 of 3 rows failed"):
        llm.generate(df, "{prompt}", max_error_rate=0)
    assert (llm.last_call.rows, llm.last_call.failed.count()) == (4, 1)


def test_a_retried_failure_gets_past_the_executors_cache_and_its_answer_is_kept(spark, llm, server, tmp_path):
    df = prompts(spark, ["fine", "[sim:status=400][sim:times=1]", "[sim:tokens=999]"])
    llm.generate(df, "{prompt}", checkpoint=tmp_path)
    assert llm.last_call.errors == {"bad_input": 1, "cut_off": 1}
    before = control(server)["requests"]
    for retry_errors in (True, False):
        llm.generate(df, "{prompt}", checkpoint=tmp_path, retry_errors=retry_errors)
        assert (llm.last_call.errors, control(server)["requests"] - before) == ({"cut_off": 1}, 2)
