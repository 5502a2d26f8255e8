import heapq
import itertools
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from spark_llm import ConfigError
from spark_llm.operators.catalog import TASKS
from spark_llm.operators.estimate import choosing, speed
from spark_llm.operators.estimate.estimate import Job
from spark_llm.operators.estimate.reordering import reordered

PLACES, WINDOW = 64, 96


def ends_of(lengths):
    """When the answers come from a server of PLACES sequences, whose step takes one second however full it is."""
    free, ends = [0.0] * PLACES, []
    for length in lengths:
        ends.append(heapq.heappop(free) + length)
        heapq.heappush(free, ends[-1])
    return sorted(ends)


@settings(derandomize=True)
@given(st.floats(0, 0.9), st.integers(0, 1000))
def test_a_trial_finds_the_speed_of_a_long_job_however_uneven_its_answers(spread, seed):
    rng = random.Random(seed)
    sample = [round(rng.lognormvariate(4, spread)) for _ in range(200)]
    trial, job = (
        list(itertools.islice(itertools.cycle(sample), rows)) for rows in (speed.USUAL_WINDOWS * WINDOW, 20_000)
    )
    each, once, is_full = speed.fitted(ends_of(trial), WINDOW)
    assert is_full
    assert each * len(job) + once == pytest.approx(ends_of(job)[-1], rel=0.15)


def test_a_few_requests_do_not_pass_for_a_full_server():
    assert not speed.fitted(ends_of([9] * 16), WINDOW)[2]


def verb_for(**given):
    tasks = choosing.fitting(TASKS.values(), given, lambda kind: choosing.task_of(kind, given))
    return choosing.the_one(tasks, lambda task: None, lambda: False).verb


@pytest.mark.parametrize(
    ("arguments", "verb"),
    [
        ({"template": "{a}"}, "generate"),
        ({"template": "{a}", "schema": "x int"}, "generate"),
        ({"template": "{a}", "dimensions": 8}, "embed"),
        ({"template": "{a}", "schema": "x int", "evidence": True}, "extract"),
        ({"template": "{a}", "schema": "x int", "chunk_tokens": 99}, "extract"),
        ({"template": "{a}", "schema": "x int", "instruction": "Do.", "by": "b"}, "summarize"),
        ({"template": "{a}", "instruction": "Do."}, "summarize"),
        ({"template": "{a}", "labels": ["x", "y"], "calibrate": True}, "classify"),
        ({"question": "{a}?"}, "filter"),
        ({"template": "{a}?", "recall": 0.9}, "filter"),
        ({"question": "{left.a} {right.a}?", "candidates": 3}, "deduplicate"),
        ({"question": "{left.a} {right.a}?", "right": object(), "best": True}, "join"),
        ({}, "batch"),
    ],
)
def test_the_verb_follows_from_its_arguments(arguments, verb):
    assert verb_for(**arguments) == verb


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"template": "{a}", "schema": "x int", "instruction": "Do."}, "fit extract and summarize.*verb='extract'"),
        ({"template": "{a}", "max_token": 5}, "Did you mean 'max_tokens'"),
        ({"template": "{a}", "labels": ["x"]}, "labels must be"),
        ({"template": "{a}", "by": "b"}, "summarize needs instruction="),
    ],
)
def test_arguments_that_fit_two_verbs_or_none_are_refused(arguments, message):
    with pytest.raises(ConfigError, match=message):
        verb_for(**arguments)


@pytest.mark.parametrize(
    "wrong", [{"rows": 0}, {"rows": "9"}, {"servers": 1.5}, {"servers": True}, {"price_per_gpu_hour": -1}]
)
def test_a_job_of_no_size_or_price_is_refused(wrong):
    with pytest.raises(ConfigError, match=f"{next(iter(wrong))} must be"):
        Job(**wrong)


class Repeats:
    def gain_at_the_front(self, fields):
        return min({"doc": 900, "shop": 20}.get(name, 0) for name in fields)


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("{review}\n\nRules {{a}}.\nMore.", "Rules {{a}}.\nMore.\n\n{review}"),
        ("Review: {review}\nRules.", "Rules.\nReview: {review}"),
        ("Review:\n\n{review}\n\nRules.\n\nAnswer:", "Rules.\n\nReview:\n\n{review}\n\nAnswer:"),
        ("{review}\r\n\r\n{shop}\r\n\r\n{doc}\r\n", "{doc}\n\n{shop}\n\n{review}"),
        ("Rules.\n\n{doc}\n\n{review}", None),
        ("{review} Rules.", None),
        ("{review}\n\n```\na\n\n{shop}\n```", "```\na\n\n{shop}\n```\n\n{review}"),
        (
            "<text>\n{review}\n</text>\nRules.\nYour one word answer:",
            "Rules.\n<text>\n{review}\n</text>\nYour one word answer:",
        ),
        ("## Review\n\n{review}\n\n## Rules\n\nBe fair.", "## Rules\n\nBe fair.\n\n## Review\n\n{review}"),
    ],
)
def test_fixed_paragraphs_come_first_and_then_those_that_repeat(template, expected):
    assert reordered(template, Repeats()) == expected


@settings(derandomize=True)
@given(st.lists(st.sampled_from(["{review}", "A {doc}.", "{shop}, {review}", "Rule.", "Two\nlines."]), min_size=2))
def test_another_order_has_the_same_paragraphs_and_cannot_be_improved(paragraphs):
    if other := reordered("\n\n".join(paragraphs), Repeats()):
        assert sorted(other.split("\n\n")) == sorted(paragraphs)
        assert reordered(other, Repeats()) is None
