"""Keys are part of a checkpoint's format: each verb's unchanged call finds what an earlier release stored for it."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from spark_llm.operators.catalog import TASKS
from tests.fixtures import calls
from tests.support import ROOT, control, simulated

FIXTURE = ROOT / "tests/fixtures/checkpoint-format-3-verbs"
RESULTS = json.loads(FIXTURE.with_suffix(".json").read_text())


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
