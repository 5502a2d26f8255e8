"""Keys are part of a checkpoint's format: each verb's unchanged call finds what an earlier release stored for it."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from spark_llm import Checkpoint, Endpoint
from spark_llm.operators.catalog import TASKS
from spark_llm.operators.extract import wording
from spark_llm.operators.labels import classify, yes_or_no
from spark_llm.requests.text.examples import Wording
from tests.fixtures import calls
from tests.support import ROOT, control, mock_server, prompts, sent, simulated

FIXTURE = ROOT / "tests/fixtures/checkpoint-format-3-verbs"
RESULTS = json.loads(FIXTURE.with_suffix(".json").read_text())
# That release returned a count which is not in the text. It is now withheld, and the evidence has it.
RESULTS["extract"] = [
    line.replace('{"count":1}', "{}").replace('it."}]', 'it.","value":"1","kept":false}]')
    for line in RESULTS["extract"]
]


def test_no_verb_is_left_out():
    assert {*TASKS, "with_columns"} <= set(RESULTS)


@pytest.mark.parametrize("names", [[name for name in RESULTS if name != "embed"], ["embed"]], ids=["chat", "embedding"])
def test_a_resume_sends_nothing_and_gives_the_stored_result(spark, tmp_path, names):
    path, every_call = shutil.copytree(FIXTURE, tmp_path / "saved"), calls.of_every_verb(spark)
    with simulated(spark, **calls.servers_for(names[0])) as llm, ThreadPoolExecutor(2) as pool:
        (server,) = llm.servers()
        control(server, "DELETE")
        found = pool.map(lambda name: calls.as_lines(every_call[name](llm, checkpoint=path, max_requests=0)), names)
        assert dict(zip(names, found, strict=True)) == {name: RESULTS[name] for name in names}
        assert control(server)["requests"] == 0


@pytest.mark.parametrize("release", ["0.1.0", "0.2.0"])
def test_extract_finds_its_readings_and_choices_and_checks_them(spark, tmp_path, release):
    path = shutil.copytree(ROOT / f"tests/fixtures/checkpoint-format-3-extract-{release}", tmp_path / "saved")
    with mock_server(calls.reading, max_model_len=700) as server:
        llm = Endpoint(server.url, weights="reader")
        for name, call in calls.of_extract(spark).items():
            short, long = sorted(call(llm, checkpoint=path, max_requests=0).select("id", "fields").collect())
            has_quote = release != "0.1.0" or name == "with evidence"
            assert tuple(short.fields) == (None, 3, has_quote or None, [])
            assert tuple(long.fields) == (None, 77, True, [f"bolt {number}" for number in range(150)])
    assert Checkpoint(spark, path).tasks().count() == 2


def test_better_wording_is_sent_for_new_rows_and_bills_no_stored_one(spark, tmp_path, monkeypatch):
    better = Wording(after=" BETTER")
    monkeypatch.setattr(wording, "for_the_model", lambda schema, instruction: better)
    monkeypatch.setattr(classify, "wording_for_the_model", lambda labels: better)
    monkeypatch.setattr(yes_or_no, "AFTER_A_QUESTION", better)
    path, every_call = shutil.copytree(FIXTURE, tmp_path / "saved"), calls.of_every_verb(spark)
    with simulated(spark, **calls.servers_for("chat")) as llm:
        (server,) = llm.servers()
        for name in ("extract", "long document", "classify", "join"):
            assert calls.as_lines(every_call[name](llm, checkpoint=path, max_requests=0)) == RESULTS[name]
        names = [task.template for task in Checkpoint(spark, path).tasks().where("verb = 'extract'").collect()]
        assert names == ["{text}"] * 2, "the long document's chunks and merges are now listed with it"
        control(server, "DELETE")
        every_call["extract"](llm)
        assert all(one["messages"][-1]["content"].endswith(" BETTER") for one in control(server)["recent"])
        assert control(server)["requests"] == 3


def test_a_calls_stages_are_one_task_and_are_forgotten_together(spark, llm, server, tmp_path, caplog):
    df = prompts(spark, ["short", " ".join(f"w{number}" for number in range(200))])
    common = {"checkpoint": tmp_path, "cache": False, "chunk_tokens": 60}

    def extract(**more):
        sent(server)
        llm.extract(df, "{prompt}", "counts array<int>", **{**common, **more})
        return sent(server)

    saved, requests = Checkpoint(spark, tmp_path), extract()
    llm.summarize(df, "{prompt}", "Sum up. [sim:tokens=9]", **common)
    assert "differs" not in caplog.text
    extract(chunk_tokens=61)  # it shares the first call's chunks
    assert caplog.text.count("differs from") == 1
    tasks = saved.tasks().collect()
    assert [task.verb for task in tasks] == ["extract", "summarize", "extract"]
    saved.forget(tasks[2])
    assert extract() == requests > 3
    for task in saved.tasks().collect():
        saved.forget(task)
    assert not list(tmp_path.glob("spark-llm-format-3/*"))


def test_forgetting_a_summary_leaves_the_answers_of_a_call_that_shares_its_parts_task(spark, llm, server, tmp_path):
    df, saved = prompts(spark, [f"w{number} " * 20 for number in range(6)]), Checkpoint(spark, tmp_path)
    common = {"checkpoint": tmp_path, "cache": False}
    llm.generate(df, "{prompt}", **common)
    llm.summarize(df, "{prompt}", "Sum up. [sim:tokens=9]", choices=["a", "b"], chunk_tokens=60, **common)
    summary, generated = saved.tasks().collect()
    assert (summary.verb, generated.verb) == ("summarize", "generate")
    saved.forget(summary)
    assert [task.verb for task in saved.tasks().collect()] == ["generate"]
    llm.generate(df, "{prompt}", max_requests=0, **common)
