"""Beside Ray Data LLM, Daft, NVIDIA's pattern and vLLM's own `LLM.generate`, on real vLLM.

Each contender runs in a new process. As a program, this file runs one of those on Spark: peers.py NAME JOBS RESULTS
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict
from pathlib import Path

import psutil

from benchmarks import banking77, workloads
from benchmarks import contenders as run
from benchmarks.harness import session, show, tokens_at
from benchmarks.peer_engines import PEERS
from spark_llm import ServerManager
from tests.support import CHAT_MODEL, ROOT, running

OURS, NVIDIA = "spark_llm", "NVIDIA's pattern"
# The cache holds 2,560 tokens, which is half of the documents.
ENGINE_ARGS = {"dtype": "float32", "max_model_len": 1024, "max_num_seqs": 32, "max_num_batched_tokens": 1024}
ENGINE_ARGS.update(enforce_eager=True, enable_chunked_prefill=False, block_size=32, num_gpu_blocks_override=80)
_NO_TELEMETRY = {"RAY_USAGE_STATS_ENABLED": "0", "DAFT_ANALYTICS_ENABLED": "0", "SCARF_NO_ANALYTICS": "true"}
_NO_TELEMETRY.update(AWS_EC2_METADATA_DISABLED="true", DO_NOT_TRACK="1", DAFT_PROGRESS_BAR="0", VLLM_NO_USAGE_STATS="1")
# Left to itself, the CPU build takes most of the host's memory, and one core.
_OF_THIS_MACHINE = ("VLLM_CPU_", "OMP_NUM_THREADS")
_OF_THE_PRESET = (*_OF_THIS_MACHINE, "VLLM_ENABLE_", "OMP_")


def _jobs(at_defaults):
    """A warm-up, and then each job in turn. No two share a prompt."""
    jobs = [
        workloads.uneven(32, 0),
        workloads.short(128, 1),
        workloads.uneven(64, 1),
        workloads.relational(12, 400, 4, 1),
    ]
    jobs.append(workloads.labels(*banking77.questions(128, intents=10)))
    # The equal settings leave no room for a loop.
    return [*jobs, workloads.open_ended(banking77.questions(12)[0])] if at_defaults else jobs


def _ignores_eos(workload):
    return workload.name in ("short", "relational")


def _ours(llm, df, workload, is_warm_up):
    extra = {"ignore_eos": _ignores_eos(workload)}
    if workload.name in ("loops", "labels"):
        options = {"choices": workload.choices} if workload.choices else {}
        df.select(llm.udf(**options)("prompt")).collect()
        return
    if workload.name == "relational" or is_warm_up:
        run.our_generate(llm, df, workload, extra)
    if workload.name != "relational":
        run.our_udf(llm, df, workload, extra)


def _on_spark(name, given):
    """The results, the chat markup, and the engine's command and variables."""
    began, found = time.perf_counter(), []
    with session("local[2]") as spark, ServerManager(spark, CHAT_MODEL, **given["settings"]) as llm:
        (server,) = llm.servers()
        for workload in (workloads.Workload(**one) for one in given["workloads"]):
            df, before = run.frame(spark, workload, 2), tokens_at(server)
            began = time.perf_counter() if found else began
            if name == OURS:
                _ours(llm, df, workload, is_warm_up=not found)
            else:  # a batch holds all of a task's rows, which is its best here
                run.blocking_batches(server, df, workload, {"ignore_eos": _ignores_eos(workload)}, batch_size=1024)
            found.append([time.perf_counter() - began, *(tokens_at(server) - before)])
        engine = psutil.Process(server.pid)
        command = engine.cmdline()[: engine.cmdline().index(CHAT_MODEL)]
        return {"found": found, "markup": run.chat_markup(server), "command": command, "env": engine.environ()}


def _in_a_new_process(command, given, env=None):
    with tempfile.TemporaryDirectory() as folder:
        jobs, results, log = (Path(folder, one) for one in ("jobs.json", "results.json", "log"))
        jobs.write_text(json.dumps(given))
        with running([*command, jobs, results], log, env={**os.environ, **(env or {}), **_NO_TELEMETRY}) as process:
            assert process.wait() == 0, log.read_text()[-5000:]
        return json.loads(results.read_text())


def _results(jobs, at_defaults):
    """Yields each contender's name, and its seconds, prompt tokens and answer tokens for each job."""

    def on_spark(name, **settings):
        given = {"settings": settings, "workloads": list(map(asdict, jobs))}
        return _in_a_new_process([sys.executable, "-m", "benchmarks.peers", name], given)

    engine_args = {} if at_defaults else ENGINE_ARGS
    ours = on_spark(OURS, engine_args=engine_args)
    yield OURS, ours["found"]
    names = _OF_THIS_MACHINE if at_defaults else _OF_THE_PRESET
    env = {name: value for name, value in ours["env"].items() if name.startswith(names)}
    # A server that is started by `command` gets none of our presets.
    yield NVIDIA, on_spark(NVIDIA, engine_args=engine_args, command=ours["command"], env=env)["found"]
    before, after = ours["markup"]
    described = [
        {
            "prompts": [before + prompt + after for prompt in workload.prompts],
            "max_tokens": workload.max_tokens,
            "ignore_eos": _ignores_eos(workload),
        }
        for workload in jobs
    ]
    for name in PEERS:
        command = [ROOT / ".venvs/peers/bin/python", ROOT / "benchmarks/peer_engines.py", name]
        yield (
            name,
            _in_a_new_process(command, {"model": CHAT_MODEL, "engine_args": engine_args, "jobs": described}, env),
        )


def _compare(at_defaults):
    subprocess.run([ROOT / "scripts/setup", "peers"], check=True)
    jobs, found = _jobs(at_defaults), {}
    for name, results in _results(jobs, at_defaults):
        found[name] = results
        show(f"{name}: seconds to start and warm up", results[0][0])
        for workload, (seconds, read, written) in zip(jobs[1:], results[1:], strict=True):
            show(f"{name}: seconds for {workload.name}", seconds, note=f"{read:.0f} + {written:.0f} tokens")
    for number, workload in enumerate(jobs[1:], 1):
        seconds = {name: results[number][0] for name, results in found.items()}
        read = {results[number][1] for name, results in found.items() if name != OURS}
        assert len(read) == 1, "the peers must have had the same prompts"
        best = min(seconds[name] for name in (NVIDIA, "Ray Data LLM", "Daft"))
        target = 1.5 if at_defaults and workload.name in ("loops", "labels") else 1
        show(f"{workload.name}: our speed / the best peer's", best / seconds[OURS], at_least=target)


def peers():
    """With the same engine settings for all."""
    _compare(at_defaults=False)


def peers_at_defaults():
    _compare(at_defaults=True)


if __name__ == "__main__":
    contender, jobs_file, results_file = sys.argv[1:]
    Path(results_file).write_text(json.dumps(_on_spark(contender, json.loads(Path(jobs_file).read_text()))))
