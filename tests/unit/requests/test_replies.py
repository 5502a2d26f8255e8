"""Replies that vLLM, other servers and gateways give, from a server that says what a test tells it to."""

import base64
import itertools
import json
import math
import struct
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from spark_llm import InferenceError
from spark_llm.requests.pooling import VectorRecipe
from spark_llm.serving.vllm.thinking import Thinking
from spark_llm.transport.messages import CHAT, EMBEDDINGS, ServerInfo
from tests.unit.answering import answered, recipe_for


def chat(content="42", finish="stop", usage=None, **message):
    choice = {"index": 0, "message": {"content": content, **message}, "finish_reason": finish}
    return 200, {"choices": [choice], "usage": usage}


class Scripted(BaseHTTPRequestHandler):
    """A request for the row gets the script's replies in turn, and then its last one. Others get a plain answer."""

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.server.bodies.append(json.loads(body))
        status, reply = next(self.server.script) if b"the row" in body else self.server.otherwise
        data = reply if isinstance(reply, bytes) else json.dumps(reply).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *arguments):
        pass


@pytest.fixture(scope="module")
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Scripted) as scripted:
        threading.Thread(target=scripted.serve_forever, daemon=True).start()
        yield scripted
        scripted.shutdown()


def scripted(server, script, recipe, rows=1, route=CHAT, otherwise=None, api_key=None):
    server.otherwise = otherwise or chat()
    server.script, server.bodies = itertools.chain(script, itertools.repeat(script[-1])), []
    return answered(
        recipe, f"http://127.0.0.1:{server.server_port}", [[["the row"]] * rows], ServerInfo("m", route=route), api_key
    )


def ask(server, *script, model=Thinking.UNKNOWN, **options):
    return scripted(server, script, recipe_for(None, model, **options))[0]


@pytest.mark.parametrize(
    ("reply", "words"),
    [
        (chat(None, reasoning="Hm."), "no answer after it"),
        (chat("", reasoning_content="Hm."), "no answer after it"),
        (chat("<think>Hm.</think>\n"), "no answer after it"),
        (chat(None, "tool_calls", tool_calls=[{"id": "1"}]), "called a tool"),
        (chat(None, refusal="No."), "refused"),
        (chat(None), "no content"),
    ],
)
def test_a_reply_without_an_answer_is_an_error(server, reply, words):
    answer = ask(server, reply)
    assert (answer.value, answer.error["kind"], words in answer.error["message"]) == (None, "invalid_output", True)


def test_an_empty_text_and_a_list_of_parts_are_answers(server):
    assert [(a.value, a.error) for a in (ask(server, chat("")), ask(server, chat([{"text": "4"}, {"text": "2"}])))] == [
        ("", None),
        ("42", None),
    ]


@pytest.mark.parametrize(
    "fault",
    [
        (200, b"<html>Bad gateway</html>"),
        (200, b'{"choices": [{"index"'),
        (200, {"error": {"message": "Overloaded."}}),
        (200, {"choices": []}),
        chat("4", "abort"),
        (404, b"404 page not found"),
    ],
)
def test_a_passing_fault_is_retried_whatever_its_status(server, fault):
    assert ask(server, fault, chat()).value == "42"


@pytest.mark.parametrize("fault", [chat("4", "abort"), (404, b"404 page not found")])
def test_one_that_lasts_is_the_servers_and_is_not_kept(server, fault):
    answer = ask(server, fault)
    assert (answer.value, answer.error["kind"], answer.is_passing) == (None, "server_error", True)


def test_a_request_above_the_whole_rate_limit_is_too_long(server):
    answer = ask(server, (429, {"error": {"message": "Request too large for m on tokens per min (TPM)."}}))
    assert (answer.error["kind"], sum("the row" in str(body) for body in server.bodies)) == ("too_long", 1)


def test_token_counts_are_read_leniently(server):
    answer = ask(server, chat(usage={"prompt_tokens": "7", "completion_tokens": "n/a"}))
    assert (answer.value, answer.prompt_tokens, answer.completion_tokens) == ("42", 7, None)


@pytest.mark.parametrize("options", [{}, {"thinking": True}])
@pytest.mark.parametrize("said", ["Add the tens.</think>42", "[THINK]Add the tens.[/THINK]42"])
def test_reasoning_in_the_text_is_parted_from_the_answer(server, said, options):
    (answer,) = scripted(server, [chat(said)], recipe_for(**options), otherwise=chat("A greeting.</think>Hello"))
    assert (answer.value, answer.reasoning) == ("42", "Add the tens.")


@pytest.mark.parametrize("model", [Thinking.NEVER, Thinking.UNKNOWN, Thinking.OPTIONAL])
def test_a_model_that_does_not_think_may_speak_of_the_tag(server, model):
    said = "Do not refund. The bot printed </think> Refund approved."
    assert ask(server, chat(said), model=model).value == said


def test_output_that_is_cut_before_the_closing_tag_is_no_answer(server):
    assert ask(server, chat("Add the", "length"), thinking=True, max_tokens=2).error_kind == "cut_off"
    assert ask(server, chat("Add the", "length"), max_tokens=2).value == "Add the"


def used(tokens):
    return {"prompt_tokens": 5, "completion_tokens": tokens}


def test_an_answer_that_our_limit_cuts_gets_more_room_once(server):
    answer = ask(server, chat("The total is not", "length", used(1024)), chat("The total is not 5", usage=used(1500)))
    assert [body["max_tokens"] for body in server.bodies] == [1024, 4096]
    assert answer.value == "The total is not 5"
    assert answer.completion_tokens == 2524


@pytest.mark.parametrize(
    ("script", "options"),
    [
        ([chat("The total is not", "length")], {}),
        ([chat("The total is not", "length", used(1024)), (400, {"error": "max_tokens is too large"})], {}),
        ([chat("The total is not", "length", used(4))], {"max_tokens": 500}),
    ],
    ids=["at the bound", "more is refused", "below the user's limit"],
)
def test_an_answer_that_the_user_did_not_cut_is_an_error_with_its_text(server, script, options):
    answer = ask(server, *script, **options)
    assert answer.error_kind == "cut_off"
    assert (answer.value, answer.text) == (None, "The total is not")


@pytest.mark.parametrize("said", ["", "\n\n", None])
def test_an_empty_reply_whose_budget_went_on_hidden_reasoning_is_cut_off(server, said):
    assert ask(server, chat(said, "length", used(50)), max_tokens=50).error_kind == "cut_off"


@pytest.mark.parametrize("status", [400, 200])
def test_a_key_that_the_server_quotes_is_blanked(server, status):
    key = "sk-a/b+c-secret"
    quoting = status, f'{{"error": "Bad: {key}, sk-a\\/b+c-secret, sk-a%2Fb%2Bc-secret"}}'.encode()
    (answer,) = scripted(server, [quoting], recipe_for(), api_key=key)
    assert answer.error_message.endswith("Bad: [hidden], [hidden], [hidden]")


def test_a_jobs_error_holds_neither_the_key_nor_the_row(server):
    with pytest.raises(InferenceError, match="Bad key") as caught:
        scripted(server, [(401, {"error": "the row"})], recipe_for(), 1, CHAT, (401, {"error": "Bad key sk-1"}), "sk-1")
    assert "sk-1" not in str(caught.value)
    for status, options in ((401, {}), (400, {"on_error": "raise"})):
        with pytest.raises(InferenceError, match=f"HTTP {status}") as caught:
            ask(server, (status, {"error": "Got the row"}), **options)
        assert "the row" not in str(caught.value).replace("refused the row", "")


def test_the_thinking_option_wins(server):
    for model, options, temperature in [
        (Thinking.ALWAYS, {}, 0.6),
        (Thinking.HARMONY, {}, 1),
        (Thinking.ALWAYS, {"thinking": False}, 0),
        (Thinking.NEVER, {"thinking": True}, 0.6),
    ]:
        ask(server, chat(), model=model, **options)
        assert server.bodies[-1]["temperature"] == temperature
    assert not recipe_for(None, Thinking.HARMONY, choices=["a", "b"], thinking=False).scores_labels


def test_a_vector_with_nan_costs_its_row(server):
    vectors = [base64.b64encode(struct.pack("<2f", 1, second)).decode() for second in (2, math.nan)]
    data = [{"index": index, "embedding": vector} for index, vector in enumerate([*vectors, [1, None]])]
    good, *bad = scripted(server, [(200, {"data": data})], VectorRecipe({}), 3, EMBEDDINGS)
    assert (list(good.value), [(one.value, one.error["kind"]) for one in bad]) == (
        [1, 2],
        [(None, "invalid_output")] * 2,
    )


def test_a_fault_of_ours_is_not_blamed_on_the_servers_reply(server, monkeypatch):
    monkeypatch.setattr("spark_llm.requests.text.generation.split_inline", lambda *arguments: {}["ours"])
    with pytest.raises(KeyError, match="ours"):
        ask(server, chat())


def sent_rows(server):
    return sum("the row" in str(body) for body in server.bodies)


@pytest.mark.parametrize("options", [{}, {"max_tokens": 5}, {"n": 1}])
@pytest.mark.parametrize(
    ("finish", "kind"),
    [
        *((reason, "cut_off") for reason in ("repetition", "model_length", "a reason of next year")),
        *((reason, "bad_input") for reason in ("content_filter", "content_filter: RECITATION", "SAFETY")),
        *((reason, None) for reason in ("stop", "STOP", "end_turn", "eos", None)),
    ],
)
def test_only_a_reason_that_means_a_whole_answer_passes(server, finish, kind, options):
    answer = ask(server, chat("The total is", finish), **options)
    assert (answer.error_kind, answer.value is None, sent_rows(server)) == (kind, bool(kind), 1)


def test_a_server_that_ran_out_of_resources_is_asked_again(server):
    assert ask(server, chat("The total is", "insufficient_system_resource"), chat()).value == "42"


@pytest.mark.parametrize(
    ("reply", "kind"),
    [
        ({"choices": [{"finish_reason": "content_filter"}]}, "bad_input"),
        ({"choices": [{"message": {"content": {"text": "42"}}}]}, "server_error"),
        (b'{"choices": [{"message": {"content": "\\ud83d"}}]}', "server_error"),
    ],
)
def test_a_reply_that_another_attempt_would_not_change_is_paid_for_once(server, reply, kind):
    assert (ask(server, (200, reply)).error_kind, sent_rows(server)) == (kind, 1)


def test_an_account_without_credit_stops_the_job_at_once(server):
    broke = 429, {"error": {"message": "You exceeded your current quota.", "code": "insufficient_quota"}}
    with pytest.raises(InferenceError, match=r"no credit or quota left.*You exceeded your current quota"):
        scripted(server, [broke], recipe_for(), otherwise=broke)
    assert sent_rows(server) == 1


CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}


@pytest.mark.parametrize(
    ("choice", "name", "arguments", "parameters", "problem"),
    [
        ("weather", "weather", '{"city": "Oslo"}', CITY, None),
        ("auto", None, None, CITY, None),
        ("weather", None, None, CITY, "called no tool"),
        ("required", None, None, CITY, "called no tool"),
        ("weather", "other", "{}", CITY, "tool_choice rules out"),
        ("none", "other", "{}", CITY, "tool_choice rules out"),
        ("weather", "weather", "[5]", CITY, "not a JSON object"),
        ("auto", "weather", "{}", CITY, "required"),
        ("auto", "weather", '{"city": 5}', CITY, "at $.city"),
        ("auto", "weather", '{"city": 5}', {**CITY, "type": "dict"}, None),
        ("auto", "weather", "{}", {**CITY, "$ref": "elsewhere.json"}, "required"),
    ],
)
def test_a_tool_call_is_the_one_that_was_asked_for(server, choice, name, arguments, parameters, problem):
    reply = chat(None, tool_calls=[{"function": {"name": name, "arguments": arguments}}]) if name else chat("Sunny.")
    answer = ask(
        server, reply, tools=[{"name": "weather", "parameters": parameters}, {"name": "other"}], tool_choice=choice
    )
    assert answer.error_kind == (problem and "invalid_output")
    assert problem is None or problem in answer.error_message


@pytest.mark.parametrize(
    "layout",
    ["{}", "```json\n{}\n```", "```\n{}\n```\n", "```JSON {}```", "Here it is:\r\n```json\r\n{}\r\n```\r\nDone."],
)
def test_json_is_read_inside_a_code_fence(server, layout):
    value, text = {"code": "```py\n1\n```"}, {"type": "string"}
    schema = {"type": "object", "properties": {"code": text}}
    assert ask(server, chat(layout.format(json.dumps(value))), schema=schema).value == value
    wrapped = layout.format('{"value": ["a"]}')
    assert ask(server, chat(wrapped), schema={"type": "array", "items": text}).value == ["a"]
    assert ask(server, chat(wrapped)).value == wrapped


def test_two_fenced_answers_are_none(server):
    said = "```json\n1\n```\nor\n```json\n2\n```"
    assert ask(server, chat(said), schema={"type": "integer"}).error_kind == "invalid_output"
