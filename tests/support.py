"""Real Spark sessions, real servers and real processes for the tests and benchmarks."""

import json
import os
import secrets
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from textwrap import dedent

import httpx
import psutil
import pyspark
from pyspark.sql import SparkSession

from spark_llm import ServerManager, testing

ROOT = Path(__file__).parent.parent
CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUALITY_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
LARGER_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
EMBEDDING_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
_TINY = {"hidden_size": 64, "intermediate_size": 64, "head_dim": 64}
_TINY.update(num_hidden_layers=1, num_attention_heads=1, num_key_value_heads=1)
NEARLY_FREE = {"load_format": "dummy", "hf_overrides": _TINY, "max_model_len": 2048}
TWO_EXECUTORS = "local-cluster[2,2,1024]"

os.environ.update(
    SPARK_HOME=str(Path(pyspark.__file__).parent),
    SPARK_SCALA_VERSION="2.12" if pyspark.__version__.startswith("3.") else "2.13",
    SPARK_LOCAL_IP="127.0.0.1",
    PYSPARK_PYTHON=sys.executable,
)
os.environ.setdefault("SPARK_LLM_VLLM_PYTHON", str(ROOT / ".venvs/vllm/bin/python"))
# Servers are detached from whatever started them, so only their environment tells ours from another run's.
RUN = os.environ.setdefault("SPARK_LLM_TEST_RUN", secrets.token_hex(8))

BASE_CONF = {
    "spark.driver.host": "127.0.0.1",
    "spark.ui.enabled": "false",
    "spark.ui.showConsoleProgress": "false",
    "spark.sql.shuffle.partitions": "8",
    "spark.sql.session.timeZone": "UTC",
    "spark.log.level": "OFF",
}
# For the sessions that run thousands of tiny tasks. The others keep Spark's own daemon, as users do.
QUICK_WORKERS = {
    "spark.python.daemon.module": "preloaded_daemon",
    "spark.executorEnv.PYTHONPATH": str(ROOT / "tests/daemon"),
}


@contextmanager
def spark_session(master, conf=None):
    conf = {**BASE_CONF, **(conf or {})}
    builder = SparkSession.builder.master(master)
    for key, value in conf.items():
        builder = builder.config(key, value)
    spark = builder.getOrCreate()
    jvm = spark._jvm
    try:
        yield spark
    finally:
        spark.stop()
        # The first session's settings become properties of the JVM, where later sessions would find them.
        for key in conf:
            jvm.System.clearProperty(key)


def simulated(spark, model="sim", *, sim=None, **options):
    return ServerManager(spark, model, command=testing.command(**{"speed": 50, **(sim or {})}), **options)


def control(server, method="GET", **faults):
    """Asks a simulated engine for its statistics, sets its faults (POST), or resets it (DELETE)."""
    path, url = (None, server) if isinstance(server, str) else (server.socket, server.url or "http://sim")
    with httpx.Client(transport=httpx.HTTPTransport(uds=path, verify=False), base_url=url) as client:
        return client.request(method, "/sim", json=faults).json()


def total(llm, name):
    return sum(control(server)[name] for server in llm.servers())


def prompts(spark, texts, partitions=1):
    """Rows of (id, prompt), in order."""
    return spark.createDataFrame(list(enumerate(texts)), "id long, prompt string").coalesce(partitions)


def numbered(spark, rows, partitions, prefix="row "):
    return spark.range(rows, numPartitions=partitions).selectExpr("id", f"concat('{prefix}', id) as prompt")


def documents(spark, rows, partitions, kilobytes=100):
    """Distinct texts that compress no better than prose. Each is a few long words, so that it fits the context."""
    text = f"array_join(transform(sequence(1, {kilobytes * 1000 // 128}), n -> sha2(concat(id, '-', n), 512)), '')"
    return spark.range(rows, numPartitions=partitions).selectExpr("id", f"concat(id, ' ', {text}) as prompt")


def answers(df, column):
    return [row.answer for row in sorted(df.withColumn("answer", column).collect(), key=lambda row: row.id)]


def of(done):
    return answers(done, done["answer"])


def sent(server):
    """The requests since the last call."""
    requests = control(server)["requests"]
    control(server, "DELETE")
    return requests


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still false after {seconds} s"
        time.sleep(0.1)
    return result


def is_alive(process):
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def family(server):
    """A server's reaper, supervisor, engine and the engine's children."""
    reaper = psutil.Process(server.pid).parent().parent()
    assert "spark_llm.serving.executor.supervisor.reaper" in reaper.cmdline()
    return [reaper, *reaper.children(recursive=True)]


def families(llm):
    return [process for server in llm.servers() for process in family(server)]


def with_word(word):
    """This run's processes that have this word, a test's own model name, on their command line."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if word in process.cmdline() and process.environ().get("SPARK_LLM_TEST_RUN") == RUN and is_alive(process):
                found.append(process)
    return found


def executors():
    """This process's executors' JVMs, by id."""
    found = {}
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            words = process.cmdline()
            if "--executor-id" in words and process.name() == "java":
                found[words[words.index("--executor-id") + 1]] = process
    return found


def free_port():
    with socket.socket() as trial:
        trial.bind(("127.0.0.1", 0))
        return trial.getsockname()[1]


@contextmanager
def running(command, log, **options):
    """A background process whose whole group is ended afterwards."""
    with open(log, "w") as output:
        process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, start_new_session=True, **options
        )
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, 9)
        process.wait()


def is_listening(port):
    with socket.socket() as trial:
        return trial.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def simulated_endpoint(folder, *flags, **sim):
    port = free_port()
    command = [*testing.command(**{"speed": 50, **sim}), "sim", "--port", str(port), *flags]
    with running(command, Path(folder) / f"sim-{port}.log"):
        wait_until(lambda: is_listening(port))
        yield f"http://127.0.0.1:{port}"


class JsonHandler(BaseHTTPRequestHandler):
    def reply(self, status, body):
        data = json.dumps(body).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *arguments):
        pass


class _Mock(JsonHandler):
    def do_GET(self):
        self.reply(*(200, {"data": [self.server.model]}) if self.path == "/v1/models" else (404, {}))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with self.server.lock:
            earlier = len(self.server.bodies)
            self.server.bodies.append(body)
            self.server.keys.append(self.headers["Authorization"])
        said = self.server.say(body, earlier)
        if isinstance(said, str):
            said = {"message": {"content": said}, "finish_reason": "stop"}
        self.reply(*said if isinstance(said, tuple) else (200, {"choices": [said]}))


class _MockServer(ThreadingHTTPServer):
    request_queue_size = 1024


@contextmanager
def mock_server(say, **model):
    """A server that is not vLLM. `say(body, number of earlier requests)` gives a text, a choice, or (status, body)."""
    with _MockServer(("127.0.0.1", 0), _Mock) as server:
        server.say, server.bodies, server.keys, server.lock = say, [], [], threading.Lock()
        server.model = {"id": "mock", "owned_by": "someone", **model}
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def pretend_gpus(folder, each=2):
    """Settings that give each worker of a local cluster GPUs of its own, numbered on from the last."""
    script = Path(folder) / "discover.sh"
    script.write_text(
        f'#!/bin/sh\nn=0\nwhile ! mkdir "{folder}/taken-$n" 2>/dev/null; do n=$((n + {each})); done\n'
        f"""echo "{{\\"name\\": \\"gpu\\", \\"addresses\\": [$(seq -s, -f '"%g"' $n $((n + {each - 1})))]}}"\n"""
    )
    script.chmod(0o755)
    return {
        "spark.worker.resource.gpu.amount": str(each),
        "spark.worker.resource.gpu.discoveryScript": str(script),
        "spark.executor.resource.gpu.amount": str(each),
        "spark.task.resource.gpu.amount": "0.5",
    }


def in_background(action):
    pool = ThreadPoolExecutor(1)
    future = pool.submit(action)
    pool.shutdown(wait=False)
    return future


def program(text):
    """The command line of a driver of its own, with this module's names at hand."""
    return [
        sys.executable,
        "-c",
        f"import sys; sys.path.insert(0, {str(ROOT)!r})\nfrom tests.support import *\n{dedent(text)}",
    ]
