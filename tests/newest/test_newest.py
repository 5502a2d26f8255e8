"""Our command lines and request bodies, against the parser and the request models of vLLM's newest CUDA release."""

import asyncio
import json
import os
import re
import subprocess
import zipfile
from dataclasses import replace
from pathlib import Path

import pytest

from spark_llm.requests.pooling import ScoreRecipe, VectorRecipe
from spark_llm.serving.connectors import EndpointConnector
from spark_llm.serving.driver.checks import host_checks
from spark_llm.serving.executor.host.facts import probe_engine
from spark_llm.serving.spec import ServerSpec
from spark_llm.serving.vllm.launch import Place, plan_launch
from spark_llm.serving.vllm.versions import NEWEST
from spark_llm.spark.settings import ClusterSettings
from spark_llm.transport.http import Connection
from spark_llm.transport.messages import Address
from tests.support import ROOT, simulated_endpoint
from tests.unit.answering import recipe_for
from tests.unit.facts import A100, GIB, T4, gpus, host
from tests.unit.serving.vllm.test_launch import GPT_OSS, H100, QWEN_3, R1

PYTHON = os.environ["SPARK_LLM_VLLM_PYTHON"]
MISSPELT = ["m", "--max-model-length", "9"], {"prompt": "a", "temprature": 0}


@pytest.fixture(scope="module")
def environment():
    """The wheel's Python files run on the CPU build's dependencies."""
    folder = ROOT / f".venvs/vllm-{NEWEST}-source"
    if not (folder / "vllm").exists():
        download = ["download", "--quiet", "--no-deps", "--only-binary", ":all:", "--dest", folder, f"vllm=={NEWEST}"]
        subprocess.run([ROOT / ".venvs/tools/bin/pip", *download], check=True)
        (wheel,) = folder.glob("*.whl")
        with zipfile.ZipFile(wheel) as files:
            files.extractall(
                folder, [name for name in files.namelist() if name.endswith((".py", ".jinja", "METADATA"))]
            )
        wheel.unlink()
    return {**os.environ, "PYTHONPATH": str(folder)}


def command(engine, facts, **args):
    launch = plan_launch(
        ServerSpec("m", args), replace(facts, engine=engine), {}, Place("/run/e.sock", 21000, 21010, 0)
    )
    return launch.command[launch.command.index("serve") + 1 :]


def commands(engine):
    hosts = [host(cores=32), host(gpus=(H100,)), host(gpus=(T4,)), host(gpus=gpus(4)), host(vendor="amd")]
    hosts += [
        host(vendor="hygon"),
        host(**GPT_OSS),
        host(**QWEN_3),
        host(**R1),
        host(model={"is_sentence_model": True}),
    ]
    hosts += [host(gpus=(replace(A100, free_bytes=40 * GIB),))]
    own = {"enforce_eager": False, "hf_overrides": {"a": 1}, "hf_overrides.b": 2, "lora_modules": ["a=/a"], "port": 9}
    return [
        *(command(engine, facts) for facts in hosts),
        command(engine, host(gpus=gpus(2)), data_parallel_size=2, **own),
        command(engine, host(), performance_mode="throughput"),
    ]


def requests(folder, monkeypatch):
    sent, post = [], Connection.post
    monkeypatch.setattr(Connection, "post", lambda self, one: sent.append((one.path, one.body)) or post(self, one))
    sampling = {"temperature": 1, "top_p": 0.9, "top_k": 5, "seed": 1, "stop": ["."], "repetition_penalty": 1.1}
    image = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:image/png;base64,AA=="}}]}]
    labels = {"choices": ["a b", "a c", "d"]}
    texts = [{}, sampling, {"schema": {"type": "object", "properties": {"a": {"type": "string"}}}}, labels]
    chat = [recipe_for(**options, max_tokens=4, chat=is_chat) for options in texts for is_chat in (True, False)]
    chat += [recipe_for(**labels, thinking=True), recipe_for(reasoning_effort="low", system="s", examples=[("a", "b")])]
    pooling = [VectorRecipe({"truncate": True, "dimensions": 8}), ScoreRecipe({"truncate": True})]

    async def run(url, recipes, more=()):
        async with EndpointConnector((Address(url),), None, 64).open() as transport:
            for recipe in recipes:
                answerer = recipe.answerer(transport)
                rows = [*([f"row {number}"] * len(recipe.fields) for number in range(100)), *more]
                await asyncio.gather(*(answerer.answer([row]) for row in rows))

    with simulated_endpoint(folder) as url, simulated_endpoint(folder, kind="embedding") as pooler:
        asyncio.run(run(url, chat, [[image]]))
        asyncio.run(run(pooler, pooling))
    # One of each shape.
    bodies = [(path, json.loads(body)) for path, body in sent]
    return list({(path, *((key, type(body[key])) for key in body)): (path, body) for path, body in bodies}.values())


def test_the_newest_release_takes_all_that_we_generate(environment, tmp_path, monkeypatch):
    engine = probe_engine(PYTHON, environment, 60)
    assert (engine.version, engine.distribution) == (NEWEST, "vllm")
    cases = {"commands": [*commands(engine), MISSPELT[0]], "requests": requests(tmp_path, monkeypatch)}
    assert len({path for path, _ in cases["requests"]}) == 6
    cases["requests"].append(("/v1/completions", MISSPELT[1]))
    judge = [PYTHON, Path(__file__).with_name("judge.py")]
    done = subprocess.run(judge, input=json.dumps(cases), env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    verdict = json.loads(done.stdout.splitlines()[-1])
    assert verdict["source"].startswith(environment["PYTHONPATH"])
    assert [case for case, _ in verdict["refused"]] == [MISSPELT[1], MISSPELT[0]], verdict["refused"]

    # And our check takes every switch that the release does.
    switches = {flag[2:].replace("-", "_"): True for flag in verdict["switches"] if flag.startswith(("--en", "--dis"))}
    assert len(switches) > 60
    assert (
        list(host_checks.engine_args(ClusterSettings({}), ServerSpec("m", switches), replace(host(), engine=engine)))
        == []
    )


def test_the_newest_release_reads_the_variables_that_we_set(environment):
    facts = replace(
        host(gpus=gpus(2)), engine=replace(probe_engine(PYTHON, environment, 60), has_flashinfer_kernels=False)
    )
    launch = plan_launch(ServerSpec("m"), facts, {}, Place("/run/e.sock", 21000, 21010, 0))
    ours = {name for name in launch.environment if name.startswith("VLLM_")}
    declared = set(re.findall(r'"(VLLM_\w+)":', Path(environment["PYTHONPATH"], "vllm/envs.py").read_text()))
    assert {"VLLM_ENGINE_READY_TIMEOUT_S", "VLLM_USE_FLASHINFER_SAMPLER"} <= ours <= declared
    assert sum(word.endswith("-timeout-seconds") for word in launch.command) == 3
