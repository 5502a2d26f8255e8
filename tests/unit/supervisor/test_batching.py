"""Rows with short answers share requests, and nobody can tell from their answers."""

import pytest

from spark_llm.engine import chat_frame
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

    monkeypatch.setattr("spark_llm.supervisor.batching.find_frame", wrong)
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
