"""An answer that loops is stopped early, and any other is whole, however long and regular."""

import asyncio
import json
import random
import re
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from spark_llm.requests.text.instalments import Instalments
from spark_llm.requests.text.loops import is_loop
from spark_llm.transport.messages import CHAT, TOKENIZE, ServerInfo
from tests.support import control, mock_server, simulated_endpoint
from tests.unit.answering import answered, recipe_for

STEPS = ["Check the card for damage.", "Call the bank and give your name.", "Wait for their reply."]
LOOPS = {
    "a sentence": "Thank you for your patience. " * 900,
    "a paragraph": "Dear customer,\n\n" + (" ".join(STEPS) + "\n\n") * 300,
    "a numbered list": "".join(f"{n + 1}. {STEPS[n % 3]}\n" for n in range(900)),
    "bold steps": "".join(f"**Step {n + 1}:** {STEPS[n % 3]}\n\n" for n in range(900)),
    "after a long start": " ".join(f"fact{n}" for n in range(700)) + " And so it goes on." * 900,
}
_rng = random.Random(0)
REGULAR = {
    "a table": "| id | state | note |\n|---|---|---|\n" + "".join(f"| {n} | open | none |\n" for n in range(400)),
    "near-equal items": "".join(f"{n}. Item {n} is in stock and ships within two days.\n" for n in range(300)),
    "a heading's number": "".join(f"Store {n}: open from Monday to Friday, nine to five.\n" for n in range(300)),
    "labels": "".join(f"{n}. {_rng.choice(['positive', 'negative'])}\n" for n in range(1500)),
    "JSON": json.dumps([{"id": n, "active": True, "tags": ["a", "b"], "owner": None} for n in range(250)], indent=2),
    "code": "".join(f"def get_{n}(self):\n    if self.ready:\n        return self.value\n\n" for n in range(400)),
    "a matrix": "matrix = [\n" + "    [0, 0, 0, 0, 0, 0, 0, 0],\n" * 300,
    "reasoning": "".join(f"Wait, let me check {n}. It leaves {n % 7}, so that is not it.\n" for n in range(200)),
    "a text and its copy": 2 * " ".join(f"clause{n}" for n in range(1500)),
}


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    with simulated_endpoint(tmp_path_factory.mktemp("sim"), "--max-model-len", "20000", speed=2000) as address:
        yield address


def saying(url, text, **options):
    """The simulated model repeats its prompt."""
    control(url, "DELETE")
    return answered(recipe_for(**options), url, [[[text]]])[0]


def stopped_after(text, prompt="Write."):
    """The words after which a check finds a loop, or None. A word stands for a token."""
    ends = [at for at in range(1, len(text)) if text[at].isspace() and not text[at - 1].isspace()]
    return next((n for n in range(1024, min(4096, len(ends)), 512) if is_loop(text[: ends[n - 1]], n, prompt)), None)


@pytest.mark.parametrize("name", LOOPS)
def test_a_loop_is_found_within_two_checks(name):
    assert stopped_after(LOOPS[name]) in (1024, 1536)


def test_a_number_in_the_rows_own_text_explains_no_loop():
    assert stopped_after(LOOPS["a sentence"], "In 2019 Times Square sold 2,500 copies. Write a reply.") == 1024


def test_a_loop_is_found_in_a_script_without_spaces():
    assert is_loop("\u8bf7\u7a0d\u7b49\uff0c\u6211\u4eec\u6b63\u5728\u5904\u7406\u3002" * 150, 1024, "")


@pytest.mark.parametrize("name", REGULAR)
def test_what_repeats_with_good_reason_is_no_loop_and_comes_whole(url, name):
    assert stopped_after(REGULAR[name]) is None
    answer = saying(url, REGULAR[name])
    assert (answer.value, answer.error) == (REGULAR[name], None)


@pytest.mark.parametrize(
    ("prompt", "answer"),
    [
        ("Translate:\n" + "Keine Angabe vorhanden.\n" * 900, "There is no entry.\n" * 900),
        (
            "Label:\n" + "".join(f"{n}. text {n}\n" for n in range(900)),
            "".join(f"{n}. It is fine\n" for n in range(900)),
        ),
        ("Write 'I must not talk' 900 times.", "I must not talk.\n" * 900),
        ("Repeat this 1,000 times.", "I must not talk in class any more.\n" * 900),
        ("Tag each word: " + "walks " * 3000, '"O", ' * 3000),
    ],
    ids=["repeated lines", "numbered items", "a count", "a count with a comma", "a label for each word"],
)
def test_repetition_that_the_prompt_explains_is_no_loop(prompt, answer):
    assert stopped_after(answer) == 1024
    assert stopped_after(answer, prompt) is None


@settings(max_examples=25, derandomize=True)
@given(
    st.one_of(st.integers(1, 3500), st.sampled_from([1023, 1024, 1025, 1536, 1537])), st.randoms(use_true_random=False)
)
def test_an_answer_in_instalments_is_the_whole_answer_and_no_token_is_written_twice(url, words, rng):
    spaces = random.Random(rng.random()).choices([" ", "\n", "\n\n  "], k=words)
    text = "".join(f"{space}w{number}" for number, space in enumerate(spaces)).lstrip()
    answer = saying(url, text)
    assert (answer.value, answer.finish_reason, answer.completion_tokens) == (text, "stop", words)
    assert sum(body.get("max_tokens", 0) > 1 for body in control(url)["recent"]) == 1 + max(
        0, -(-(words - 1024) // 512)
    )


class Scripted:
    """A server that says one text, and goes on only from the tokens in which it would have said that."""

    info = ServerInfo("mock")
    markers = SimpleNamespace(is_in=lambda text: False)

    def __init__(self, pattern, text):
        self.tokenize = re.compile(pattern).findall
        self.tokens = self.tokenize(text)

    async def post(self, route, body, kind, reusable=True):
        if route == TOKENIZE:
            return SimpleNamespace(tokens=self.tokenize(body["prompt"])), False
        begin, end = len(body["prompt"]), len(body["prompt"]) + body["max_tokens"]
        assert body["prompt"] == self.tokens[:begin]
        choice = SimpleNamespace(
            text="".join(self.tokens[begin:end]), finish_reason="length" if self.tokens[end:] else "stop"
        )
        return SimpleNamespace(choices=[choice], usage=None), False


@settings(max_examples=50, derandomize=True)
@given(
    st.sampled_from([r" ?\w+| ?[^\s\w]+|\s+(?!\S)|\s+", r" ?\w+| ?[^\s\w]+\n*|\s*\n+|\s+(?!\S)|\s+"]),
    st.text("a1.: \n", min_size=20, max_size=60),
)
def test_an_instalment_goes_on_from_the_models_own_tokens(pattern, rest):
    """The patterns split words as the tokenizers of GPT-2 and of Qwen do."""
    server = Scripted(pattern, f"Go{rest}")
    for first in range(1, len(server.tokens)):
        answer = Instalments("".join(server.tokens[:first]), first, is_cached=False)
        assert asyncio.run(answer.go_on(server, {"prompt": ""}, 4096, lambda *_: False, reusable=True))
        assert answer.text == f"Go{rest}"


def test_a_stop_text_across_two_instalments_ends_the_answer(url):
    words = [f"w{number}" for number in range(1200)]
    answer = saying(url, " ".join(words), stop="w1023 w1024")
    assert (answer.value, answer.finish_reason) == (" ".join(words[:1023]) + " ", "stop")


@pytest.mark.parametrize("options", [{"frequency_penalty": 0.5}, {"temperature": 1, "seed": 1}, {"thinking": True}])
def test_what_instalments_would_change_is_asked_for_in_one_piece(url, options):
    assert saying(url, "[sim:tokens=3000]", **options).completion_tokens == 3000
    assert sum(body.get("max_tokens", 0) > 1 for body in control(url)["recent"]) == 1


def test_a_loop_is_an_error_with_its_text_unless_the_user_has_set_a_limit():
    def say(body, earlier):
        return {"message": {"content": "Thank you. " * (body["max_tokens"] // 3)}, "finish_reason": "length"}

    with mock_server(say) as server:
        (stopped,), (kept,) = (
            answered(recipe_for(**options), server.url, [[["Hi"]]], ServerInfo("mock", route=CHAT))
            for options in ({}, {"max_tokens": 2000})
        )
        assert [body["max_tokens"] for body in server.bodies] == [1024, 2000]
    assert (stopped.value, stopped.error_kind, stopped.text[:10]) == (None, "cut_off", "Thank you.")
    assert "loop, and was stopped after 1,024 tokens" in stopped.error_message
    assert kept.error is None


def test_on_vllm_a_late_loop_is_stopped_at_the_next_instalment(url, monkeypatch):
    monkeypatch.setattr(
        "spark_llm.requests.text.loops._repeats_explained", lambda *_, **__: 0
    )  # the prompt is the loop
    answer = saying(url, LOOPS["after a long start"])
    assert (answer.error_kind, answer.completion_tokens) == ("cut_off", 1536)
    assert LOOPS["after a long start"].startswith(answer.text)
    assert answer.prompt_tokens == 2 * (len(LOOPS["after a long start"].split()) + 2) + 1024
    assert answer.tokens == len(LOOPS["after a long start"].split()) + 2 + 1536, "what the context held"
