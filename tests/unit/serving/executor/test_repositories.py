"""Pinning, against a hub of the test's own whose branch moves on."""

import json
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from spark_llm.serving.executor.host import repositories
from spark_llm.serving.executor.host.environment import inherited_environment
from spark_llm.serving.executor.host.executor import Executor
from spark_llm.serving.executor.host.facts import Probes, leave_probes, probe_model, take_probes
from spark_llm.serving.spec import Lease, ServerSpec
from spark_llm.serving.vllm.identity import profile
from tests.unit.facts import host


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        body = json.dumps({"id": "org/model", "sha": self.server.commit, "siblings": self.server.files}).encode()
        self.send_response(self.server.status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub():
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.commit, server.status, server.files = "a" * 40, 200, []
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        yield server
        server.shutdown()


def test_a_commit_is_found_once_and_neither_a_new_one_nor_a_429_changes_the_model(hub, tmp_path):
    env = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HUB_CACHE": str(tmp_path)}
    spec = ServerSpec("org/model", {"tokenizer": "org/words", "lora_modules": ["a=org/tuned", f"b={tmp_path}"]}, env)
    pinned = replace(spec, commits=repositories.resolve(spec))
    assert pinned.commits == dict.fromkeys(("org/model", "org/words", "org/tuned"), "a" * 40)
    assert pinned.key == spec.key
    assert repositories.pinned_arguments(pinned, {"org/tuned": "/snapshot"}) == {
        "revision": "a" * 40,
        "tokenizer_revision": "a" * 40,
        "lora_modules": [{"name": "a", "path": "/snapshot"}, {"name": "b", "path": str(tmp_path)}],
    }

    hub.commit = "b" * 40
    later = replace(spec, commits=repositories.resolve(spec))
    assert profile(later, None).variant != profile(pinned, None).variant, "a new tokenizer must not get old answers"
    assert profile(later, None).adapters[0] == ("a", "b" * 40)
    hub.status = 429
    assert repositories.resolve(spec) is None
    facts = probe_model(pinned, inherited_environment(pinned), 60)
    assert (facts.problem, facts.identity) == ("rate_limited", f"org/model@{'a' * 40}")


def test_cached_weights_need_no_disk_after_a_commit_that_leaves_them_alone(hub, tmp_path):
    cache = tmp_path / "models--org--model"
    for file in (f"snapshots/{hub.commit}/config.json", f"blobs/{'1' * 64}"):
        (cache / file).parent.mkdir(parents=True)
        (cache / file).write_text("{}")
    hub.files = [
        {"rfilename": f"{n}.safetensors", "size": size, "lfs": {"sha256": n * 64, "size": size, "pointerSize": 1}}
        for n, size in (("1", 1000), ("2", 7))
    ]
    env = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HUB_CACHE": str(tmp_path)}
    spec = ServerSpec("org/model", env=env, commits={"org/model": hub.commit})
    facts = probe_model(spec, inherited_environment(spec), 60)
    assert (facts.weight_bytes, facts.download_bytes, facts.missing_weights) == (1007, 7, ["2.safetensors"])


def test_a_launch_takes_its_surveys_probes_once_and_only_while_the_files_are_the_same(tmp_path):
    executor, lease = Executor("1", "node", 1, 0, str(tmp_path)), Lease("first", ServerSpec("org/model"))
    found = host()
    for taker, stamps, expected in (
        (lease, 1, Probes(found.engine, found.model)),
        (lease, 2, None),
        (replace(lease, id="next"), 1, None),
    ):
        leave_probes(lease, executor, found, 1)
        assert take_probes(taker, executor, stamps) == expected
        assert take_probes(lease, executor, 1) is None
