"""`start()` with Spark up, beside a bare server with the same command line and variables."""

import os
import tempfile
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from statistics import median

import httpx
import psutil
from huggingface_hub import constants

from benchmarks.harness import RUNS, session, show
from spark_llm import ServerManager
from tests.support import CHAT_MODEL, running, wait_until

SECONDS_TO_DOWNLOAD = 20
_PASSED_ON = ("x-repo-commit", "etag", "content-type")


class _SlowHub(BaseHTTPRequestHandler):
    """Passes requests on to the Hub, and takes its time over the weights."""

    def do_GET(self):
        plain = {"Accept-Encoding": "identity"}
        reply = httpx.request(self.command, constants.ENDPOINT + self.path, headers=plain, follow_redirects=True)
        first, body = [*reply.history, reply][0], reply.content
        self.send_response(reply.status_code)
        for name in _PASSED_ON:
            if value := first.headers.get(f"x-linked-{name}") or first.headers.get(name) or reply.headers.get(name):
                self.send_header(name, value)
        self.send_header("Content-Length", reply.headers.get("content-length", len(body)))
        self.end_headers()
        steps = 100 if self.path.endswith(".safetensors") and body else 1
        for step in range(steps):
            time.sleep(SECONDS_TO_DOWNLOAD / steps * (steps > 1))
            self.wfile.write(body[len(body) * step // steps : len(body) * (step + 1) // steps])

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


@contextmanager
def _with_a_download():
    with ThreadingHTTPServer(("127.0.0.1", 0), _SlowHub) as hub, tempfile.TemporaryDirectory() as cache:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        yield {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HUB_CACHE": cache, "HF_HUB_DISABLE_XET": "1"}
        hub.shutdown()


@contextmanager
def _cached():
    yield {}


def _ours(spark, env):
    """The seconds, and the engine's command line and variables."""
    began = time.perf_counter()
    with ServerManager(spark, CHAT_MODEL, env=env) as llm:
        seconds, engine = time.perf_counter() - began, psutil.Process(llm.servers()[0].pid)
        return seconds, engine.cmdline(), engine.environ()


def _bare(command, env):
    """Until its first answer, as for ours."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        socket = f"{folder}/engine.sock"
        command = [socket if word.endswith(".sock") else word for word in command]
        body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}

        def answers():
            with suppress(httpx.HTTPError):
                return client.post("http://engine/v1/chat/completions", json=body).is_success

        with httpx.Client(transport=httpx.HTTPTransport(uds=socket), timeout=60) as client:
            began = time.perf_counter()
            with running(command, Path(folder, "log"), env={**env, "VLLM_RPC_BASE_PATH": folder}, cwd=os.sep):
                wait_until(answers, 300)
                return time.perf_counter() - began


def start_up():
    with session("local[2]") as spark:
        spark.sparkContext.parallelize([1, 2], 2).map(str).collect()
        for name, hub, runs, target in (("a cached model", _cached, RUNS, 1.1), ("a download", _with_a_download, 1, 1)):
            ours, bare = [], []
            for _ in range(runs):
                with hub() as env:
                    seconds, command, variables = _ours(spark, env)
                with hub() as env:
                    bare.append(_bare(command, {**variables, **env}))
                ours.append(seconds)
            note = f"{median(ours):.1f} s, {median(bare):.1f} s"
            show(f"{name}: start() / a bare server", median(ours) / median(bare), at_most=target, note=note)
