"""The request path from a row's values to its answer, over HTTP to the simulated engine, without Spark."""

import base64
import dataclasses
import json
import math
import re
import time
from decimal import Decimal

import pytest

from spark_llm import ConfigError, InferenceError
from spark_llm.limits import ROW_CHARACTERS
from spark_llm.requests import truncation
from spark_llm.requests.template import Template
from spark_llm.requests.text.label_search import LabelSearch, LabelTree
from spark_llm.serving.vllm.thinking import Thinking
from spark_llm.transport.messages import Reply
from tests.support import control, simulated_endpoint
from tests.unit.answering import answered, recipe_for

SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
PNG = b"\x89PNG\r\n\x1a\n" + bytes(20)


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    with simulated_endpoint(tmp_path_factory.mktemp("sim"), "--max-model-len", "200") as url:
        yield url


def ask(url, rows, template=None, *, model="sim", images=0, **options):
    control(url, "DELETE")
    recipe = recipe_for(template, Thinking.from_name(model), **options)
    recipe = dataclasses.replace(recipe, option_columns=(None,) * images)
    return answered(recipe, url, [[row if isinstance(row, tuple) else (row,) for row in rows]])


def kinds(answers):
    return [answer.error and answer.error["kind"] for answer in answers]


def last_request(url):
    return control(url)["recent"][-1]


def test_values_stay_text(engine):
    hostile = ('{b} {0} {a.__class__} "q" \\n %s {{', "\x00 🙂")
    assert ask(engine, [hostile], 'A={a} {{"b": {b}}} {a}')[0].value == f'A={hostile[0]} {{"b": \x00 🙂}} {hostile[0]}'


@pytest.mark.parametrize("template", ['{"label": 1} {a}', "{a[0]}", "{a!r}", "{a:.2f}", "{}", "{a", "a}", "{*}"])
def test_a_stray_brace_gets_a_message_that_says_how(template):
    with pytest.raises(ConfigError, match="Double literal braces"):
        Template.parse(template)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"temprature": 0.1}, r"Did you mean 'temperature'\?$"),
        ({"max_tokens": 0}, "max_tokens must be a whole number"),
        ({"max_tokens": True}, "max_tokens must be"),
        ({"top_p": 0, "on_error": "skip"}, "top_p must be.*on_error must be"),
        ({"temperature": math.nan}, "temperature must be"),
        ({"choices": "ab"}, "choices must be"),
        ({"choices": ["a", "b"], "schema": SCHEMA}, "not both"),
        ({"extra_body": {"stream": True}}, "cannot set 'stream'"),
        ({"extra_body": {"seed": 1}}, "Pass it as an option"),
        ({"extra_body": {"x": object()}}, "JSON values"),
    ],
)
def test_bad_options_are_refused_on_the_driver(options, message):
    with pytest.raises(ConfigError, match=message):
        recipe_for(**options)


def test_a_template_without_a_field_is_refused():
    with pytest.raises(ConfigError, match="names no column"):
        recipe_for("Say hello")


def test_options_reach_the_server(engine):
    sampling = {"top_p": 0.9, "top_k": 5, "seed": 3, "stop": ["."], "presence_penalty": 1, "max_tokens": 7}
    ask(engine, ["q"], system="S", examples=[("x", {"n": 1})], extra_body={"min_p": 0.1}, **sampling)
    body = last_request(engine)
    assert [(m["role"], m["content"]) for m in body["messages"]] == [
        *[("system", "S"), ("user", "x"), ("assistant", '{"n": 1}'), ("user", "q")]
    ]
    assert body.items() >= {**sampling, "min_p": 0.1, "temperature": 0}.items()
    assert body["chat_template_kwargs"]["enable_thinking"] is False


def test_null_fields_send_nothing_unless_null_as_is_set(engine):
    all_null, some_null = ask(engine, [(None, None), ("a", None)], "{x} {y}")
    assert all_null.is_skipped
    assert some_null.error_kind == "bad_input"
    assert re.search("field y is null.*null_as", some_null.error_message)
    assert control(engine)["requests"] == 1  # the endpoint's first contact
    assert ask(engine, [("a", None)], "{x} {y}", null_as="n/a")[0].value == "a n/a"


def test_each_kind_of_row_error_costs_one_row(engine):
    rows = [
        "ok",
        "word " * 300,
        "x" * (ROW_CHARACTERS + 1),
        "\ud800",
        "[sim:status=422]",
        "[sim:status=500]",
        ["a"],
        "ok",
    ]
    answers = ask(engine, rows)
    assert kinds(answers) == [None, "too_long", "too_long", "bad_input", "bad_input", "server_error", "bad_input", None]
    assert [answer.value for answer in answers] == ["ok", *[None] * 6, "ok"]


def test_a_row_that_always_times_out_is_a_row_error_and_one_that_does_once_is_not(engine):
    assert kinds(ask(engine, ["[sim:delay=9]", "[sim:delay=9][sim:times=1]"], timeout=0.5)) == ["timeout", None]


def test_resets_and_passing_statuses_are_retried(engine):
    rows = [f"[sim:{fault}][sim:times=2]" for fault in ("reset", "status=408", "status=429", "status=502")]
    assert [answer.value for answer in ask(engine, rows)] == rows


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"max_tokens": 999}, "max_tokens=999 is above"),
        ({"system": "w " * 300}, "maximum context"),
        ({"adapter": "no"}, "does not exist"),
    ],
)
def test_a_job_that_cannot_succeed_fails_with_the_servers_reason(engine, options, reason):
    with pytest.raises(InferenceError, match=f"No row can succeed.*{reason}"):
        ask(engine, ["a"] * 5000, **options)
    assert control(engine)["requests"] < 100


def test_a_refusal_that_begins_in_mid_job_is_the_jobs(engine):
    def batches():
        yield [["word " * 300]]
        time.sleep(1)
        control(engine, "POST", fail_rate=1, status=402)
        yield [["fine"]]

    with pytest.raises(InferenceError, match="HTTP 402"):
        answered(recipe_for(), engine, batches())


def test_replies_are_validated_and_keep_their_text(engine):
    said = [
        '{"n": 9007199254740993}',
        "Sure!",
        '{"n": "1"}',
        '{"n": 1e30}',
        '{"n": NaN}',
        '{"n": 1, "x": "a b c d e f g',
    ]
    answers = ask(engine, [f"[sim:say]{text}" for text in said], schema=SCHEMA, max_tokens=5)
    assert answers[0].value == {"n": 9007199254740993}
    assert kinds(answers) == [None, *["invalid_output"] * 4, "cut_off"]
    assert answers[1].text == "Sure!"


def test_reasoning_is_kept_apart(engine):
    rows = [
        "[sim:think] yes",
        "[sim:say]<think>hm</think>\n\nno",
        "[sim:think][sim:tokens=99]",
        "[sim:say]<think>a b c d e f g",
    ]
    answers = ask(engine, rows, thinking=True, reasoning_effort="low", max_tokens=5, temperature=0)
    assert [(a.value, a.reasoning) for a in answers[:2]] == [("[sim:think] yes", "Thinking it over."), ("no", "hm")]
    assert kinds(answers) == [None, None, "cut_off", "cut_off"]
    assert "still thinking" in answers[2].error["message"]
    assert last_request(engine)["reasoning_effort"] == "low"
    ask(engine, ["q"], model="deepseek-ai/DeepSeek-R1-Distill-Qwen-7B")
    assert last_request(engine)["temperature"] == 0.6
    (untagged,) = ask(engine, ["[sim:say]Let me see now"], model="Qwen/QwQ-32B", max_tokens=2)
    assert (untagged.value, untagged.reasoning, untagged.error["kind"]) == (None, "Let me", "cut_off")


def test_truncation_shortens_the_longest_value_and_keeps_the_instructions(engine):
    (answer,) = ask(engine, [("short title", "word " * 5000)], "Start {a}: {b} End", truncate=True, max_tokens=20)
    sent = last_request(engine)["messages"][0]["content"]
    assert sent.startswith("Start short title: word")
    assert sent.endswith(" End")
    assert 170 <= answer.prompt_tokens <= 180
    assert truncation.shorten(["a" * 10, "b" * 8, "c"], 6) == ["a" * 6, "b" * 6, "c"]


def test_truncation_reaches_the_text_parts_of_a_message(engine):
    parts = [{"type": "text", "text": "word " * 5000}, {"type": "text", "text": "Well?"}]
    (answer,) = ask(engine, [[{"role": "user", "content": parts}]], truncate=True, max_tokens=20)
    assert (answer.truncated, last_request(engine)["messages"][0]["content"][1]["text"]) == (True, "Well?")
    assert 170 <= answer.prompt_tokens <= 180


def test_a_conversation_stays_one_under_a_bare_template(engine):
    parts = [{"type": "text", "text": "Look"}, {"type": "image_url", "image_url": {"url": "data:image/png;base64,AA"}}]
    turns = [{"role": "assistant", "content": "[1]", "weight": Decimal("0.5")}, {"role": "user", "content": parts}]
    ask(engine, [[turns[0], {"role": "user", "content": json.dumps(parts)}]], "{chat}")
    assert last_request(engine)["messages"] == turns
    assert ask(engine, [[{"role": "cook"}]], "{staff}")[0].value == '[{"role": "cook"}]'
    assert ask(engine, [turns[:1]], "Rate: {chat}")[0].value.startswith('Rate: [{"role": "assistant"')


def test_a_value_that_is_nested_very_deeply_costs_one_row(engine):
    deep = "x"
    for _ in range(2000):
        deep = [deep]
    assert kinds(ask(engine, [deep, "ok"], "Q: {value}")) == ["bad_input", None]


def test_a_field_may_have_any_script():
    assert Template.parse("{वाक्य} {ชื่อ}").fields == ("वाक्य", "ชื่อ")


def test_raw_completions_get_what_a_small_context_leaves(engine):
    assert ask(engine, ["a b [sim:tokens=999]"], chat=False)[0].completion_tokens == 197


def test_media_urls_are_fetched_only_from_allowed_domains(engine):
    urls = [
        "http://ok.test/a.png",
        "http://no.test/a.png",
        "http://ok.test@no.test/",
        "http://ok.test.no.test/",
        "file:///a",
    ]
    rows = [("q", image) for image in (*urls, b"not an image", [PNG, None, base64.b64encode(PNG).decode()], None)]
    answers = ask(engine, rows, images=1, allowed_media_domains=["ok.test"])
    assert kinds(answers) == [None, *["bad_input"] * 5, None, "bad_input"]
    assert "images is null" in answers[-1].error_message
    assert "no.test" not in json.dumps(control(engine)["recent"])
    part = {"type": "image_url", "image_url": {"url": "http://no.test/a.png"}}
    assert kinds(ask(engine, [[{"role": "user", "content": [part]}]])) == ["bad_input"]


def search(labels, edges):
    found, stems = LabelSearch(LabelTree(labels)), []
    while (stem := found.next_stem()) is not None:
        stems.append(stem)
        found.record(stem, {path[-1]: math.log(p) for path, p in edges.items() if path[:-1] == stem})
    return found.probabilities(), stems


def test_labels_are_scored_whole():
    # Token by token the first token wins, 0.5 to 0.3; but it is shared, and neither label on it reaches 0.3.
    shares, _ = search([(1, 2), (1, 3), (4,), (1,)], {(1,): 0.5, (1, 2): 0.5, (1, 3): 0.1, (4,): 0.3})
    assert shares == pytest.approx([0.25 / 0.8, 0.05 / 0.8, 0.3 / 0.8, 0.2 / 0.8])


def test_only_branches_that_can_win_are_explored():
    assert search([(1, 2), (1, 3), (4,)], {(1,): 0.2, (4,): 0.6}) == (pytest.approx([1 / 8, 1 / 8, 6 / 8]), [()])
    # A likely first token does not carry a label whose second is not.
    shares, stems = search([(1, 2, 3), (4,)], {(1,): 0.7, (1, 2): 0.01, (4,): 0.2})
    assert (shares[1] > 0.9, stems) == (True, [(), (1,)])
    # However long their common start, labels are told apart.
    start = tuple(range(20))
    shares, stems = search([(*start, 1), (*start, 2)], {(*start, 1): 0.1, (*start, 2): 0.9})
    assert (shares, stems) == (pytest.approx([0.1, 0.9]), [start])


def test_a_label_costs_what_its_details_say(engine):
    for choices, most in ((["yes", "no"], 1), ([f"{a} {b} c" for a in "pqrs" for b in "tuvw"], 21)):
        control(engine, "DELETE")
        (answer,) = ask(engine, ["a question"], choices=choices)
        assert answer.completion_tokens == control(engine)["sequences"] - 1 <= most  # one finds the route
        assert answer.prompt_tokens >= 4 * answer.completion_tokens
        assert (list(answer.extras["probabilities"]), sum(answer.extras["probabilities"].values())) == (
            choices,
            pytest.approx(1),
        )


def test_older_versions_get_their_own_fields_and_the_same_scores(engine, tmp_path):
    choices = ["very good", "very bad", "fine"]
    (new,) = ask(engine, ["q"], choices=choices)
    with simulated_endpoint(tmp_path, version="0.8.5") as old:
        assert ask(old, ["q"], choices=choices)[0].extras["probabilities"] == pytest.approx(new.extras["probabilities"])
        assert "logprob_token_ids" not in last_request(old)
        ask(old, ["q"], schema=SCHEMA, chat=False)
        assert "guided_json" in last_request(old)
    with simulated_endpoint(tmp_path, version="0.5.0") as oldest:
        ask(oldest, ["q"], choices=choices)
        assert last_request(oldest)["guided_choice"] == choices
        assert "chat_template_kwargs" not in last_request(oldest)


def test_a_base_model_gets_raw_completions_unless_chat_is_needed(tmp_path):
    with simulated_endpoint(tmp_path, kind="base") as base:
        assert ask(base, ["once upon"])[0].value == last_request(base)["prompt"]
        with pytest.raises(InferenceError, match="chat=False"):
            ask(base, ["once upon"], chat=True)


@pytest.mark.parametrize(
    "body",
    [
        b'{"object": "error", "message": "why"}',
        b'{"error": {"message": "why"}}',
        b'{"error": "why"}',
        b'{"detail": "why"}',
        b"why",
    ],
)
def test_every_shape_of_error_gives_its_reason(body):
    assert Reply(400, body).reason == "why"


def test_a_binary_value_that_is_not_utf_8_is_refused(engine):
    assert kinds(ask(engine, ["£50".encode("cp1252"), "£50".encode()], "Q: {price}")) == ["bad_input", None]


@pytest.mark.parametrize(
    "text",
    [
        '[{"type":"file","name":"a.txt","size":3}]',
        '[{"type":"text"}]',
        '[{"type":"text","text":"a","size":3}]',
        '[{"type":"image","width":3}]',
        '[{"type":"image_url","image_url":{"href":"a"}}]',
    ],
)
def test_a_message_that_only_looks_like_parts_stays_text(engine, text):
    ask(engine, [[{"role": "user", "content": text}]])
    assert last_request(engine)["messages"][0]["content"] == text


def test_the_limit_counts_all_the_text_of_a_prompt(engine):
    assert kinds(ask(engine, ["x" * 10_000], "{a}" * 5000)) == ["too_long"]
    assert control(engine)["requests"] == 1  # the endpoint's first contact
    (shortened,) = ask(engine, ["x" * 10_000], "{a}" * 5000, truncate=True, max_tokens=1)
    assert shortened.truncated
    assert len(shortened.value) <= ROW_CHARACTERS


def test_logits_are_not_taken_for_log_probabilities(tmp_path):
    with simulated_endpoint(tmp_path, "--logprobs-mode", "raw_logits") as url:
        (answer,) = ask(url, ["q"], choices=["a b c", "d"])
        (first_tokens,) = ask(url, ["q"], choices=["a", "d"])
    # Added as they are, three logits of about 15 would bury the shorter label.
    assert answer.extras["probabilities"]["d"] == pytest.approx(first_tokens.extras["probabilities"]["d"])


def test_raw_completions_that_would_ignore_the_schema_stop_the_job(tmp_path):
    with simulated_endpoint(tmp_path, "--reasoning-parser", "qwen3") as url:
        with pytest.raises(InferenceError, match=r"ignores a schema.*reasoning_parser"):
            ask(url, ["q"] * 100, schema=SCHEMA, chat=False)
        assert control(url)["requests"] < 5
        assert ask(url, ["<think></think>"], schema=SCHEMA, chat=False)[0].value == {"n": 1}
