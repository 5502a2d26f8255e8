"""Rows with short answers share requests, and nobody can tell from their answers."""

import asyncio
import json
import re
from collections import Counter

import pytest

from spark_llm.serving import endpoint_transport, request_kinds
from spark_llm.serving.batching import Batcher
from spark_llm.serving.vllm import chat_frame
from spark_llm.stats import Stats
from spark_llm.transport.http import Attempt, Connection
from spark_llm.transport.limiter import Limiter
from spark_llm.transport.messages import COMPLETIONS, TOKENIZE, Address, Request, ServerInfo
from tests.support import control, simulated_endpoint
from tests.unit.answering import answered, recipe_for

ROWS = [f"row {number}" for number in range(900)]


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    with simulated_endpoint(tmp_path_factory.mktemp("sim"), "--max-model-len", "512") as found:
        yield found


def ask(url, texts, **options):
    """The answers, and the server's counts. One request asks what kind of model it is."""
    control(url, "DELETE")
    found = answered(recipe_for(**options), url, [[[text] for text in texts]], concurrency=128)
    return found, control(url)


@pytest.mark.parametrize("options", [{}, {"system": "Be brief."}, {"chat": False}, {"choices": ["a b", "a c", "d"]}])
def test_short_answers_share_requests_and_stay_the_same(url, options):
    fast, seen = ask(url, ROWS, **options)
    assert seen["http_requests"] < seen["requests"] / 2
    plain, seen = ask(url, ROWS[-50:], **options)
    assert fast[-50:] == plain


def test_long_answers_go_one_to_a_request(url):
    _, seen = ask(url, [f"{row} [sim:tokens={3 if number % 20 else 40}]" for number, row in enumerate(ROWS)])
    # Short answers come back first, so some of the first rows can share requests until a long one is seen.
    assert seen["http_requests"] > len(ROWS) * 2 / 3


def test_a_bad_row_in_a_batch_costs_that_row(url, monkeypatch):
    monkeypatch.setattr("spark_llm.transport.retries.ATTEMPTS_WHEN_FLAKY", 5)  # twenty take half a minute
    bad = {600: "word " * 600, 700: "[sim:status=422]", 800: "[sim:status=500]"}
    found, _ = ask(url, [bad.get(number, row) for number, row in enumerate(ROWS)])
    errors = {number: one.error_kind for number, one in enumerate(found) if one.value != ROWS[number]}
    assert errors == {600: "too_long", 700: "bad_input", 800: "server_error"}


def test_a_frame_that_the_server_contradicts_is_not_used(url, monkeypatch):
    async def wrong(*arguments):
        return chat_frame.Frame("<user> ", "")

    monkeypatch.setattr("spark_llm.serving.request_kinds.find_frame", wrong)
    found, seen = ask(url, ROWS)
    assert ([one.value for one in found], seen["http_requests"]) == (ROWS, 1 + len(ROWS))


def test_a_version_that_cannot_show_its_tokens_gets_the_plain_route(tmp_path):
    with simulated_endpoint(tmp_path, version="0.8.5") as old:
        assert ask(old, ROWS)[1]["http_requests"] == 1 + len(ROWS)


def test_a_route_that_drops_the_schema_is_not_shared(url, tmp_path):
    schema = {"type": "object", "properties": {"n": {"type": "integer"}}}
    assert ask(url, ROWS, schema=schema)[1]["http_requests"] < len(ROWS) / 2
    with simulated_endpoint(tmp_path, "--reasoning-parser", "qwen3") as parsing:
        assert [one.value for one in ask(parsing, ROWS, schema=schema)[0]] == [{"n": 1}] * len(ROWS)


@pytest.mark.parametrize("failures", [1, 10**6])
def test_a_failure_of_tokenize_is_tried_again_and_else_reported(url, monkeypatch, failures):
    post, reported, left = Connection.post, Counter(), [failures]

    async def flaky(self, request):
        left[0] -= request.path == TOKENIZE
        return Attempt(503, b"{}") if request.path == TOKENIZE and left[0] >= 0 else await post(self, request)

    # On a busy machine the proof outlasts the usual holds, and the rows that wait for it then go singly.
    monkeypatch.setattr(request_kinds, "_HOLD_FOR_A_CHECK", 20.0)
    monkeypatch.setattr(request_kinds, "_LONGEST_HOLD", 20.0)
    monkeypatch.setattr(Connection, "post", flaky)
    monkeypatch.setattr(endpoint_transport, "Batcher", lambda post, info, counts: Batcher(post, info, reported))
    found, seen = ask(url, ROWS, max_tokens=8)
    assert [one.value for one in found] == ROWS
    summary = str(Stats.from_counts(reported))
    if failures == 1:
        assert seen["http_requests"] < len(ROWS) / 4
        assert "shared requests" not in summary
    else:
        assert re.search(r"shared requests.*off for 8\d\d rows, since the server did not answer on /tokenize", summary)


def test_the_window_grows_while_short_rows_are_answered_quickly(url):
    async def peak(rows):
        control(url, "DELETE")
        connection, limiter = Connection(Address(url)), Limiter(32)
        batcher = Batcher(connection.post, ServerInfo("sim", "0.32.0", window=32), Counter(), limiter)

        async def send(text):
            await limiter.enter(0)
            await batcher.post(
                Request(COMPLETIONS, json.dumps({"prompt": text, "max_tokens": 1}).encode(), may_share=True)
            )
            limiter.leave(0)

        await asyncio.gather(*(send(f"row {number}") for number in range(rows)))
        await connection.close()
        return control(url)["peak_in_flight"]

    assert asyncio.run(peak(1500)) <= 32
    assert 48 < asyncio.run(peak(6000)) <= 96
