"""Servers that are not vLLM. The imitation refuses any field that the `openai` package's types do not have."""

import json
import re
import threading
from contextlib import contextmanager
from http.server import ThreadingHTTPServer

import pytest
from openai.types.chat.completion_create_params import CompletionCreateParamsNonStreaming

from spark_llm import ConfigError, Endpoint
from tests.support import JsonHandler, answers, mock_server, of, prompts


class Strict(JsonHandler):
    def do_GET(self):
        listed = self.server.owner and self.path == "/v1/models"
        self.reply(*(200, {"data": [{"id": "listed", "owned_by": self.server.owner}]}) if listed else (404, {}))

    def do_POST(self):
        server, body = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        unknown = body.keys() - CompletionCreateParamsNonStreaming.__annotations__.keys()
        if self.path != server.route or body["model"] == "absent":
            self.reply(404, {"error": {"message": "That model does not exist."}})
        elif self.headers[server.key[0]] != server.key[1]:
            self.reply(401, {})
        elif unknown and server.owner != "sglang":
            self.reply(400, {"error": {"message": f"Unrecognized request argument supplied: {unknown.pop()}"}})
        elif server.thinks and "max_tokens" in body:
            self.reply(400, {"error": {"message": "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens'."}})
        elif server.thinks and "temperature" in body:
            self.reply(400, {"error": {"message": "Unsupported value: 'temperature' does not support 0."}})
        else:
            server.bodies.append(body)
            schema = body.get("response_format", {}).get("json_schema", {}).get("schema")
            text = json.dumps({"label": schema["properties"]["label"]["enum"][-1]}) if schema else "hello"
            self.reply(200, {"choices": [{"message": {"content": text}, "finish_reason": "stop"}]})


@contextmanager
def serving(route="/v1/chat/completions", owner="system", thinks=False, key=("Authorization", "Bearer k")):
    with ThreadingHTTPServer(("127.0.0.1", 0), Strict) as server:
        vars(server).update(route=route, owner=owner, thinks=thinks, key=key, bodies=[])
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", server.bodies
        server.shutdown()


def test_labels_use_standard_fields_and_sampled_duplicates_stay_apart(spark):
    with serving() as (url, bodies):
        llm, df = Endpoint(url, model="unlisted", api_key="k"), prompts(spark, ["a"] * 3)
        assert of(llm.generate(df, "{prompt}", choices=["x", "y"], temperature=0.8, thinking=False)) == ["y"] * 3
        assert [body["temperature"] for body in bodies[1:]] == [0.8] * 3
        with pytest.raises(ConfigError, match="does not serve 'absent'"):
            Endpoint(url, model="absent", api_key="k").udf()


def test_a_model_that_wants_other_fields_gets_them(spark):
    with serving(thinks=True) as (url, bodies):
        udf = Endpoint(url, api_key="k").udf(max_tokens=9)
        assert (answers(prompts(spark, ["a"]), udf("prompt")), udf.deterministic) == (["hello"], False)
        assert bodies[-1]["max_completion_tokens"] == 9


def test_the_thinking_switch_reaches_sglang(spark):
    with serving(owner="sglang") as (url, bodies):
        answers(prompts(spark, ["a"]), Endpoint(url, api_key="k").udf(thinking=False)("prompt"))
        assert bodies[-1]["chat_template_kwargs"]["enable_thinking"] is False


AZURE = "/openai/deployments/d/chat/completions?api-version=2024-10-21"


@pytest.mark.parametrize(
    ("given", "model", "settings"),
    [
        (AZURE, None, {"route": AZURE, "key": ("api-key", "k")}),
        ("/openai/v1/", "d", {"route": "/openai/v1/chat/completions"}),
        ("/serving-endpoints", "d", {"route": "/serving-endpoints/chat/completions"}),
        ("/serving-endpoints/d/invocations", None, {"route": "/serving-endpoints/chat/completions"}),
    ],
)
def test_the_urls_of_azure_and_databricks(spark, given, model, settings):
    with serving(owner=None, **settings) as (url, bodies):
        llm = Endpoint(url + given, model=model, api_key="k")
        assert answers(prompts(spark, ["a"]), llm.udf()("prompt")) == ["hello"]
        with llm.openai_client() as client:
            client.chat.completions.create(model="d", messages=[])
        assert [body["model"] for body in bodies] == ["d"] * 3


@pytest.mark.parametrize("model", [{}, {"meta": {"n_ctx": 1000}}])
def test_a_summary_is_split_again_where_the_guess_at_tokens_is_wrong(spark, model):
    def say(body, earlier):
        text = body["messages"][-1]["content"]
        if len(text) > 1000:  # a character is a token
            return 400, {"error": {"message": "request exceeds the available context size"}}
        taken.append(text)
        return "short"

    taken, text = [], "".join(chr(0x4E00 + number) + "\u3002" * (number % 20 == 0) for number in range(8000))
    with mock_server(say, **model) as server:
        assert Endpoint(server.url).summarize(prompts(spark, [text]), "{prompt}", "Sum up.").first().summary == "short"
    assert sorted(re.findall("[\u4e00-\u9fff]", "".join(taken))) == list(text.replace("\u3002", ""))
