"""What servers other than vLLM say and demand. tests/release has a real llama.cpp."""

import datetime
import itertools
import json
import pickle
from decimal import Decimal
from typing import Literal

import pydantic
import pytest

from spark_llm import ConfigError, Endpoint
from spark_llm.execution.partition import answer_batches
from spark_llm.operators.batch.lines import read_line
from spark_llm.requests.answerer import Refused
from spark_llm.requests.answering import Answering
from spark_llm.requests.pooling import VectorRecipe
from spark_llm.transport.messages import CHAT, EMBEDDINGS, Reply, ServerInfo
from tests import support
from tests.support import mock_server
from tests.unit.answering import answered, recipe_for

OTHER = ServerInfo("mock", route=CHAT)


def ask(server, rows, **options):
    return answered(recipe_for(**options), server.url, [[[row] for row in rows]], OTHER)


@pytest.mark.parametrize(
    ("error", "kind"),
    [
        ({"message": "request (1531 tokens) exceeds the available context size (512 tokens)"}, "too_long"),
        ({"message": "Please reduce it.", "code": "context_length_exceeded"}, "too_long"),
        ({"message": "Your input exceeds the context window of this model."}, "too_long"),
        ({"message": "The input token count (9) exceeds the maximum number of tokens allowed (8)."}, "too_long"),
        ({"message": "Bad role.", "input": '{"code": "context_length_exceeded"}'}, "bad_input"),
    ],
)
def test_the_ways_of_saying_too_long(error, kind):
    for body in ({"error": error}, [{"error": error}]):
        assert Refused(Reply(400, json.dumps(body).encode())).kind == kind


def test_embeddings_are_shortened_until_they_fit_and_an_index_of_0_may_be_left_out():
    def say(body, earlier):
        if max(map(len, body["input"])) > 100:
            return 400, {"error": {"message": "No.", "code": "context_length_exceeded"}}
        return 200, {
            "data": [
                {"embedding": [len(text)], **({"index": at} if at else {})} for at, text in enumerate(body["input"])
            ]
        }

    with mock_server(say) as server:
        info = ServerInfo("mock", route=EMBEDDINGS)
        assert [one.value[0] for one in answered(VectorRecipe({}), server.url, [[["a"], ["bc"]]], info)] == [1, 2]
        short, long = answered(VectorRecipe({"truncate": True}), server.url, [[["a"], ["b" * 999]]], info)
    assert (short.truncated, long.truncated) == (False, True)
    assert 75 <= long.value[0] <= 100


def test_a_label_is_known_whatever_its_case_and_its_full_stop():
    said = {"yes": "Yes", "Yes.": "Yes", " **NO**\n": "No", '{"label": "no"}': "No", "Yes and no": None, "Y": None}
    with mock_server(lambda body, earlier: body["messages"][-1]["content"]) as server:
        assert [one.value for one in ask(server, said, choices=["No", "Yes"])] == list(said.values())
        assert [one.value for one in ask(server, ["US", "us", "Us"], choices=["US", "us"])] == ["US", "us", None]


def test_a_schema_is_strict_with_an_object_at_its_root():
    item = {"type": "object", "properties": {"a": {"type": "integer"}, "b": {"type": "string", "default": "none"}}}
    schema = {"type": "array", "items": {**item, "required": ["a"]}}
    with mock_server(lambda body, earlier: '{"value": [{"a": 1, "b": null}]}') as server:
        (answer,) = ask(server, ["x"], schema=schema)
        ask(server, ["x"], schema={"type": "object", "additionalProperties": {"type": "integer"}})
    assert answer.value == [{"a": 1, "b": "none"}]
    assert json.loads(answer.text) == [{"a": 1}]
    sent, of_a_map = (body["response_format"]["json_schema"] for body in server.bodies)
    assert (sent["strict"], of_a_map["strict"]) == (True, False)
    for node in (sent["schema"], sent["schema"]["properties"]["value"]["items"]):
        assert (node["required"], node["additionalProperties"]) == (list(node["properties"]), False)


def test_a_sharegpt_conversation_is_sent_as_one_and_payments_are_not():
    turns = [
        {"from": "system", "value": "Be kind."},
        {"from": "human", "value": "Hi"},
        {"from": "gpt", "value": "Yes?"},
    ]
    with mock_server(lambda body, earlier: "fine") as server:
        ask(server, [turns], template="{conversations}")
        ask(server, [[{"from": "Acme", "value": 5}]], template="{payments}")
    chat, payments = (body["messages"] for body in server.bodies)
    assert [tuple(turn.values()) for turn in chat] == [("system", "Be kind."), ("user", "Hi"), ("assistant", "Yes?")]
    assert payments == [{"role": "user", "content": '[{"from": "Acme", "value": 5}]'}]


@pytest.mark.parametrize(
    ("given", "path"),
    [
        ("/v1beta/openai/", "/v1beta/openai"),
        ("/api/paas/v4", "/api/paas/v4"),
        ("/v1/account/gateway/openai", "/v1/account/gateway/openai"),
        ("", "/v1"),
        ("/v1/", "/v1"),
        ("/vllm", "/vllm/v1"),
        ("/v2/team/v1", "/v2/team/v1"),
    ],
)
def test_v1_is_added_only_to_a_path_without_a_version(given, path):
    (address,) = Endpoint(f"https://host.test{given}")._backend.connector.addresses
    assert address.url_for(CHAT) == f"https://host.test{path}/chat/completions"


def test_a_key_that_expires_is_asked_for_again():
    numbers, valid = itertools.count(1), ["token-number-1"]

    def say(body, earlier):
        if earlier == 20:
            valid[0] = "token-number-2"
        return "fine" if server.keys[earlier] == f"Bearer {valid[0]}" else (401, {"error": "Expired."})

    with mock_server(say) as server:
        connector = Endpoint(
            server.url, api_key=lambda: f"token-number-{next(numbers)}", max_concurrency=8
        )._backend.connector
        rows = [[[f"row {number}"] for number in range(60)]]
        found = answer_batches(
            lambda transport: Answering(recipe_for(), transport, list), connector, "", rows, rows_per_request=1
        )
        assert [one.value for batch in found for one in batch] == ["fine"] * 60
    assert next(numbers) == 3, "one call for each key"


def test_a_key_function_that_fails_is_named_and_no_key_is_pickled():
    (address,) = Endpoint("https://host.test", api_key=str)._backend.connector.addresses
    address.source.recent.append("a-secret-token")
    assert b"a-secret-token" not in pickle.dumps(address)
    assert address.without_key(b"Bad key a-secret-token.") == b"Bad key [hidden]."
    with pytest.raises(ConfigError, match=r"api_key raised KeyError.*executor"):
        Endpoint("https://host.test", api_key=lambda: {}["TOKEN"])._backend.connector.addresses[0].key()


@pytest.mark.parametrize(
    ("url", "body", "route"),
    [
        ("/chat/completions", {"messages": []}, CHAT),
        (None, {"messages": []}, CHAT),
        (None, {"input": "a"}, EMBEDDINGS),
        ("/score", {}, "/v1/score"),
        *((route, {}, route) for route in ("/v1/responses", "/v1/moderations", "/v1/images/generations", "/v2/rerank")),
        ("/tokenize", {}, None),
        ("/v1/../sleep", {}, None),
    ],
)
def test_the_route_of_a_batch_line(url, body, route):
    assert read_line(json.dumps({"custom_id": 1, "url": url, "body": body})).url == route


def test_the_order_of_a_bodys_keys_counts_only_inside_a_schema():
    def key(**body):
        return read_line(json.dumps({"custom_id": 1, "url": CHAT, "body": body})).sorted_body

    assert key(a=1, messages=[{"role": "user", "content": "x"}]) == key(
        messages=[{"content": "x", "role": "user"}], a=1
    )
    first, second = ({"json_schema": {"schema": {"properties": dict.fromkeys(order, True)}}} for order in ("ab", "ba"))
    assert key(response_format=first) != key(response_format=second)


class Order(pydantic.BaseModel):
    at: datetime.datetime | None
    kind: Literal["a", "b"] | None
    total: Decimal | None
    lines: list[int] | None = None
    note: str = ""


@pytest.mark.parametrize("refuses_patterns", [False, True])
def test_a_schema_has_no_any_of_and_patterns_only_where_the_server_takes_them(refuses_patterns):
    def say(body, earlier):
        if '"anyOf"' in json.dumps(body) or (refuses_patterns and '"pattern"' in json.dumps(body)):
            return 400, {"error": "Invalid JSON schema."}
        return '{"at": null, "kind": null, "total": 1.5, "lines": null, "note": null}'

    with mock_server(say) as server:
        (answer,) = ask(server, ["x"], schema=Order)
    assert answer.value == {"at": None, "kind": None, "total": Decimal("1.5"), "lines": None, "note": ""}
    fields = server.bodies[-1]["response_format"]["json_schema"]["schema"]["properties"]
    assert (fields["at"]["type"], "pattern" in fields["at"]) == (["string", "null"], not refuses_patterns)
    assert (fields["kind"]["enum"], fields["note"]["type"]) == (["a", "b", None], ["string", "null"])
    assert (fields["lines"]["type"], fields["lines"]["items"]) == (["array", "null"], {"type": "integer"})


def test_a_key_that_may_not_list_models_serves_a_model_that_is_named(monkeypatch):
    monkeypatch.setattr(support._Mock, "do_GET", lambda handler: handler.reply(403, {"error": "Missing scope."}))

    def say(body, earlier):
        return "fine" if server.keys[earlier] == "Bearer right" else (401, {"error": "Wrong key."})

    with mock_server(say) as server:
        assert Endpoint(server.url, model="m", api_key="right")._backend.connector.described().info.route == CHAT
        for settings, message in (
            ({"model": "m", "api_key": "wrong"}, "refused the key"),
            ({"api_key": "right"}, "model="),
        ):
            with pytest.raises(ConfigError, match=message):
                Endpoint(server.url, **settings)._backend.connector.described()
