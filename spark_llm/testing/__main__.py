"""Starts the simulated engine as `vllm serve` would start: a model, then flags."""

from __future__ import annotations

import argparse
import asyncio
import gc
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import uvloop

from spark_llm.serving.vllm.versions import NEWEST
from spark_llm.testing import group
from spark_llm.testing.server import Server


def parse(words: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m spark_llm.testing", allow_abbrev=False, description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--uds")
    parser.add_argument("--api-key")
    parser.add_argument("--ssl-keyfile")
    parser.add_argument("--ssl-certfile")
    parser.add_argument("--served-model-name", nargs="+")
    parser.add_argument("--lora-modules", nargs="+", default=[])
    parser.add_argument("--reasoning-parser")
    parser.add_argument("--tool-call-parser")
    parser.add_argument("--logprobs-mode", default="raw_logprobs")
    parser.add_argument("--max-num-seqs", type=int, default=256)
    parser.add_argument("--api-server-count", type=int, default=1)
    parser.add_argument("--max-model-len", type=int, default=8192)
    parser.add_argument("--nnodes", type=int, default=1)
    parser.add_argument("--node-rank", type=int, default=0)
    parser.add_argument("--master-addr")
    parser.add_argument("--master-port", type=int)
    parser.add_argument("--sim-kv-tokens", type=int, help="the KV cache's size; requests that outgrow it are set back")
    parser.add_argument("--sim-speed", type=float, default=1.0, help="how much faster than a GPU the clock runs")
    parser.add_argument("--sim-kind", choices=("chat", "base", "embedding"), default="chat")
    parser.add_argument("--sim-version", default=NEWEST, help="what /version says")
    parser.add_argument("--sim-start-delay", type=float, default=0, help="seconds of loading, with progress lines")
    parser.add_argument("--sim-fail-with", help="if this file exists, print it and exit; {gpus} is filled in")
    parser.add_argument(
        "--sim-labels", type=Path, help="a JSON object: for a paragraph of a prompt, its one-word label"
    )
    parser.add_argument("--sim-things", type=Path, help="a JSON object: for a text, the things that it describes")
    parser.add_argument("--sim-wrong-share", type=float, default=0, help="of the answers about two things")
    parser.add_argument("--sim-log-rate", type=int, default=0, help="lines of log a second")
    options, others = parser.parse_known_args(words)
    if misspelt := [word for word in others if word.startswith("--sim-")]:
        parser.error(f"unrecognized arguments: {' '.join(misspelt)}")
    return options


def _chatter(lines_a_second: int) -> None:
    while True:
        print(f"INFO {'chatter ' * 12}\n" * max(1, lines_a_second // 20), end="", flush=True)
        time.sleep(0.05)


def main() -> None:
    options = parse(sys.argv[1:])
    # Like vLLM's EngineCore, this child survives a SIGKILL of its parent.
    core = subprocess.Popen([sys.executable, "-ISc", "import signal; signal.pause()", "simulated-EngineCore"])
    try:
        gpus = os.environ.get("CUDA_VISIBLE_DEVICES", "")
        print(f"INFO Simulating {options.model} on GPUs [{gpus}]", flush=True)
        if options.sim_fail_with and (fault := Path(options.sim_fail_with.replace("{gpus}", gpus))).exists():
            sys.exit(fault.read_text())
        for percent in range(0, 100 if options.sim_start_delay else 0, 10):
            print(f"Loading safetensors checkpoint shards: {percent}% Completed", flush=True)
            time.sleep(options.sim_start_delay / 10)
        if options.sim_log_rate:
            threading.Thread(target=_chatter, args=(options.sim_log_rate,), daemon=True).start()
        # The engine shares the host with the client under test, and should take little of it.
        gc.set_threshold(100_000, 10, 100)
        uvloop.run(_serve(options))
    finally:
        core.kill()


async def _serve(options: argparse.Namespace) -> None:
    serving = asyncio.create_task(group.follow(options) if options.node_rank else Server(options).serve())
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, serving.cancel)
    await asyncio.wait([serving])
    if not serving.cancelled():
        serving.result()


if __name__ == "__main__":
    main()
