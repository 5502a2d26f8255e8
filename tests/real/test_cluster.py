"""Two executors with a real vLLM each. The README's snippet comes last, since it adopts the servers and stops them."""

import os
import re
import subprocess
import sys

import psutil
import pytest

from spark_llm import ServerManager
from spark_llm.serving.vllm import server_probe
from spark_llm.transport.messages import Address
from tests.support import (
    CHAT_MODEL,
    ROOT,
    TWO_EXECUTORS,
    answers,
    families,
    family,
    in_background,
    is_alive,
    numbered,
    prompts,
    spark_session,
    wait_until,
)

README = (ROOT / "README.md").read_text()


def metrics(server):
    with server_probe.connect(Address("http://engine", server.socket)) as client:
        return server_probe.read_metrics(client)


@pytest.fixture(scope="module")
def spark():
    with spark_session(TWO_EXECUTORS) as session:
        yield session


@pytest.fixture(scope="module")
def llm(spark):
    with ServerManager(spark, CHAT_MODEL) as manager:
        yield manager


@pytest.mark.slow
def test_one_server_over_two_executors_answers_as_on_one_and_outlives_its_follower(spark):
    df = prompts(spark, [f"What is the capital of {land}?" for land in ("France", "Italy", "Japan", "Peru")], 2)
    settings = {"engine_args": {"max_model_len": 512, "dtype": "float32"}}
    with ServerManager(spark, CHAT_MODEL, executors_per_server=2, **settings) as group:
        together = answers(df, group.udf(max_tokens=12)("prompt"))
        head, follower = sorted(group.servers(), key=lambda server: server.rank)
        many = numbered(spark, 24, 4, "What is the capital of France? Question ")
        job = in_background(lambda: answers(many, group.udf(max_tokens=32)("prompt")))
        wait_until(lambda: metrics(head).get("num_requests_running"), 90)
        processes = families(group)
        psutil.Process(follower.pid).kill()
        assert sum("Paris" in text for text in job.result()) >= 20
        assert group.stats().restarts == 1
        processes += families(group)
    assert not [process for process in processes if is_alive(process)]
    with ServerManager(spark, CHAT_MODEL, **settings) as alone:
        assert answers(df, alone.udf(max_tokens=12)("prompt")) == together


def test_two_executors_two_servers_both_used_and_one_killed(spark, llm):
    first, second = llm.servers()
    df = numbered(spark, 24, 4, "What is the capital of France? Question ")
    job = in_background(lambda: answers(df, llm.udf(max_tokens=32)("prompt")))
    wait_until(lambda: metrics(first).get("num_requests_running"), 90)
    engine = family(first)[2:]
    psutil.Process(first.pid).kill()

    said = job.result()
    assert None not in said
    assert sum("Paris" in text for text in said) >= 20
    assert len(engine) > 1
    assert not [process for process in engine if is_alive(process)]
    assert llm.stats().restarts == 1
    assert all(metrics(server)["request_success"] > 1 for server in (first, second))


def test_the_readmes_snippets_run_and_leave_no_process(llm, tmp_path, capsys):
    code = "\n".join(re.findall(r"```python\n(.*?)```", README, re.S))
    processes = families(llm)
    exec(code, {})
    assert f"```text\n{capsys.readouterr().out.rstrip()}\n```" in README
    assert not [process for process in processes if is_alive(process)]

    (command,) = re.findall(r"```sh\n(spark-llm run .*?)\n```", README, re.S)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    environment = {**os.environ, "PATH": f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"}
    shown = subprocess.check_output(["sh", "-c", f"{command} --dry-run"], cwd=tmp_path, env=environment, text=True)
    assert "20 rows" in shown
