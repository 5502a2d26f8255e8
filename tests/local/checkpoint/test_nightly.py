"""What a job that runs every night needs of its checkpoint: to see into it, and to know what tonight will cost."""

import json
import re
import shutil

import pytest

from spark_llm import Checkpoint, ConfigError, InferenceError
from tests.support import ROOT, numbered, of, prompts, sent, simulated, with_word


@pytest.mark.core
def test_tasks_are_listed_without_rows_or_keys_and_can_be_forgotten(spark, llm, server, tmp_path):
    path = shutil.copytree(ROOT / "tests/fixtures/checkpoint-format-2", tmp_path / "saved")
    older = {task.name for task in path.glob("spark-llm-format-2/*")}
    df = prompts(spark, ["a private row", "[sim:status=400]", None])
    options = {"examples": [("a private example", "b")], "extra_body": {"user": "a private key"}, "cache": False}
    llm.generate(df, "Q: {prompt}", checkpoint=path, max_tokens=9, system="Be brief.", **options)

    saved = Checkpoint(spark, path)
    new, *old = saved.tasks().collect()
    assert (new.verb, new.model, new.template, new.answers, new.errors) == ("generate", "sim", "Q: {prompt}", 1, 1)
    assert json.loads(new.options)["system"] == "Be brief."
    assert "private" not in str(new)
    assert {task.task for task in old} == older
    assert [task.answers + task.errors > 0 for task in old] == [True] * len(older)
    assert max(task.last_used for task in old) < new.last_used

    saved.forget(new)
    saved.forget(old[0].task)
    assert {task.task for task in saved.tasks().collect()} == older - {old[0].task}
    with pytest.raises(ConfigError, match="has no task"):
        saved.forget(new)


def test_a_new_task_beside_a_similar_one_says_what_differs_and_what_it_costs(spark, llm, server, tmp_path, caplog):
    df = numbered(spark, 21, 1)
    llm.generate(df, "Summarise this review: {prompt}", checkpoint=tmp_path)
    assert "new task" not in caplog.text
    sent(server)
    with pytest.raises(ConfigError, match="needs 21 requests, and max_requests=20"):
        llm.generate(df, "Summarise this review: {prompt}\n", checkpoint=tmp_path, max_requests=20)
    (warning,) = [message for message in caplog.messages if "new task" in message]
    assert re.search(r"has 21 requests to send.* the template: .*prompt}' there, .*prompt}\\n' here", warning)
    assert sent(server) == 0


def test_tonights_rows_are_told_from_stored_ones_and_only_they_are_priced(spark, llm, tmp_path):
    call = {"template": "Q: {prompt}", "checkpoint": tmp_path, "details": True}
    llm.generate(numbered(spark, 30, 1), **call)
    found = llm.estimate(numbered(spark, 33, 1), **call)
    assert (found.requests, found.stored_requests, found.prompt_tokens) == (3, 30, 15)
    assert re.fullmatch(r"Q: row 3\d", found.example)
    assert [one.reused for one in of(llm.generate(numbered(spark, 33, 1), **call))] == [True] * 30 + [False] * 3


def test_the_error_rate_is_of_the_rows_that_were_asked(spark, llm, tmp_path):
    stored, failing = [f"row {n}" for n in range(100)], ["word " * 400 + str(n) for n in range(3)]
    call = {"template": "{prompt}", "checkpoint": tmp_path, "max_error_rate": 0.05}
    llm.generate(prompts(spark, stored), **call)
    with pytest.raises(InferenceError, match="3 of 3 rows failed") as caught:
        llm.generate(prompts(spark, stored + failing), **call)
    assert of(caught.value.result) == [*stored, None, None, None]
    llm.generate(prompts(spark, [*stored, "another job's row"]), **call)
    with pytest.raises(InferenceError, match="3 of 3 rows failed"):
        llm.generate(prompts(spark, stored + failing), **call)
    with pytest.raises(InferenceError, match="3 of 3 rows failed"):
        llm.generate(prompts(spark, stored + failing), "{prompt}", where="id >= 100", max_error_rate=0.05)


@pytest.mark.parametrize(
    ("arguments", "requests", "shown"),
    [
        ({"template": "{prompt}", "labels": ["good", "bad"]}, 40, "- good\n- bad"),
        ({"template": "{prompt}", "verb": "filter"}, 40, "Answer Yes or No."),
        ({"template": "{prompt}", "instruction": "Sum up.", "by": "half"}, 2, "Sum up."),
        ({"verb": "batch"}, 40, "row "),
    ],
    ids=["classify", "filter", "summarize", "batch"],
)
def test_estimate_prices_any_verb(spark, llm, arguments, requests, shown):
    line = "to_json(struct(string(id) custom_id, '/v1/completions' url, struct(prompt) body))"
    df = numbered(spark, 40, 1).selectExpr("prompt", "id % 2 half", f"{line} value")
    found = llm.estimate(df, **arguments)
    assert (found.rows, found.requests) == (40, requests)
    assert found.prompt_tokens >= 80
    assert shown in found.example


def test_on_demand_a_night_with_nothing_new_starts_no_server(spark, tmp_path):
    def night():
        with simulated(spark, "nightly", on_demand=True) as llm:
            done = llm.generate(numbered(spark, 3, 1), "{prompt}", checkpoint=tmp_path)
            return of(done), len(with_word("nightly"))

    assert night() == (["row 0", "row 1", "row 2"], 1)
    assert night() == (["row 0", "row 1", "row 2"], 0)


@pytest.mark.parametrize("verb", ["generate", "summarize"])
def test_a_failure_that_a_call_has_accepted_fails_no_later_one(spark, llm, tmp_path, verb):
    """The first row's error is one that is tried again each night."""

    def night(rows, max_error_rate):
        df = prompts(spark, ["[sim:status=403]", *(f"row {n}" for n in range(rows))])
        call = {"checkpoint": tmp_path, "max_error_rate": max_error_rate}
        if verb == "generate":
            return of(llm.generate(df, "{prompt}", **call))
        return of(llm.summarize(df, "{prompt}", "Sum up.", "id", "answer", **call))

    assert night(20, 0.05).count(None) == night(22, 0.05).count(None) == 1
    if verb == "generate":
        assert night(3, 0.05).count(None) == 1
        with pytest.raises(InferenceError, match="1 of 23 rows failed"):
            night(22, 0.01)
