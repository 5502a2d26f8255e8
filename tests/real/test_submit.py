"""A real standalone master and two workers, from the files in conf/, and jobs through spark-submit."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from spark_llm import testing
from tests.support import CHAT_MODEL, ROOT, free_port, is_listening, running, wait_until, with_word

SPARK = Path(os.environ["SPARK_HOME"]) / "bin"


@pytest.fixture(scope="module")
def submit(tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("standalone"), free_port()
    conf = shutil.copytree(ROOT / "conf/standalone", folder / "conf")
    shutil.copy(ROOT / "conf/get-gpus.sh", conf)
    environment, master = {**os.environ, "SPARK_CONF_DIR": str(conf)}, f"spark://127.0.0.1:{port}"

    def daemon(name, kind, *flags, **variables):
        command = [
            SPARK / "spark-class",
            f"org.apache.spark.deploy.{kind}",
            "--host",
            "127.0.0.1",
            "--webui-port",
            "0",
            *flags,
        ]
        return running(command, folder / f"{name}.log", env={**environment, **variables})

    def run(*words, status=0):
        command = [SPARK / "spark-submit", "--master", master, "--conf", "spark.driver.host=127.0.0.1", *words]
        done = subprocess.run(command, env=environment, cwd=folder, capture_output=True, text=True)
        assert done.returncode == status, done.stdout[-3000:] + done.stderr[-3000:]
        return done.stdout + done.stderr

    with ExitStack() as stack:
        stack.enter_context(
            daemon(
                "master", "master.Master", "--port", str(port), SPARK_MASTER_OPTS="-Dspark.master.rest.enabled=false"
            )
        )
        wait_until(lambda: is_listening(port), 60)
        for gpu in "01":
            flags = "--cores", "2", "--memory", "2g", "--work-dir", folder / gpu, master
            stack.enter_context(daemon(gpu, "worker.Worker", *flags, CUDA_VISIBLE_DEVICES=gpu))
        wait_until(lambda: all("Successfully registered" in (folder / f"{gpu}.log").read_text() for gpu in "01"), 60)
        yield run


@pytest.mark.slow
def test_the_example_on_real_vllm(submit):
    printed = submit(ROOT / "examples/answer_questions.py")
    assert ("2 servers ready" in printed, "Paris" in printed) == (True, True)
    assert not with_word(CHAT_MODEL)


@pytest.mark.slow
def test_the_first_run_passes_and_reports(tmp_path):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    command = [ROOT / "scripts/first-run", CHAT_MODEL, "--checkpoint", tmp_path, "--master", "local-cluster[2,1,1024]"]
    done = subprocess.run(command, env={**os.environ, "PATH": path}, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    assert (done.stdout.count(": passed"), "vLLM 0." in done.stdout, "Servers:  2" in done.stdout) == (3, True, True)
    assert (list(tmp_path.iterdir()), with_word(CHAT_MODEL)) == ([], [])


def test_the_command_line(submit, tmp_path):
    script = subprocess.check_output(
        [Path(sys.executable).with_name("spark-llm"), "--submit-script"], text=True
    ).strip()
    flags = "--model", "sim", "--command", shlex.join(testing.command(speed=50)), "--prompt", "{id}"
    assert "catalog is in memory" in submit(script, "run", ROOT / "examples/reviews.jsonl", "answers", *flags, status=1)
    assert "Wrote 20 rows" in submit(script, "run", ROOT / "examples/reviews.jsonl", tmp_path / "out.jsonl", *flags)
    assert [json.loads(line)["answer"] for line in (tmp_path / "out.jsonl").read_text().splitlines()] == [
        str(n) for n in range(1, 21)
    ]
