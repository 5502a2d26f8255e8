"""Which stored answers a later call may reuse, as a table. tests/local/checkpoint runs a few on Spark."""

from dataclasses import replace

import msgspec
import pytest

from spark_llm.operators.extract.doubts import Choice
from spark_llm.operators.extract.recipes import DocumentRecipe, DoubtRecipe
from spark_llm.requests.answer import Answer
from spark_llm.requests.conditions import Conditions
from spark_llm.transport.messages import SIMULATED, ServerInfo
from tests.unit.answering import recipe_for

SERVER = ServerInfo(model="m", adapters=(("tuned", "/first"),))
ROWS = {
    "plain": (Answer("a"), ["text"]),
    "filled": (Answer("a"), [None]),
    "shortened": (Answer("a", truncated=True), ["text"]),
    "failed": (Answer(error_kind="too_long"), ["text"]),
}
ALL, NONE = set(ROWS), set()


def reused(first, then, server=SERVER):
    old, new = (recipe_for(**{"template": "{text}", **options}) for options in (first, then))
    if old.fingerprint("m") != new.fingerprint("m"):
        return NONE
    holding = set(Conditions(new, server).holding)
    return {name for name, row in ROWS.items() if holding.issuperset(Conditions(old, SERVER).of(*row))}


@pytest.mark.parametrize(
    ("first", "then", "expected"),
    [
        ({}, {}, ALL),
        ({}, {"details": True, "cache": False, "timeout": 5, "max_error_rate": 0.1, "on_error": "raise"}, ALL),
        ({}, {"temperature": 0}, ALL),
        ({}, {"template": "{text}\n"}, NONE),
        ({}, {"system": "Be brief."}, NONE),
        ({}, {"temperature": 0.5}, NONE),
        ({"seed": 1}, {"seed": 2}, NONE),
        ({}, {"stop": ["."]}, NONE),
        ({}, {"examples": [("a", "b")]}, NONE),
        ({"choices": ["a", "b"]}, {"choices": ["a", "c"]}, NONE),
        ({}, {"adapter": "tuned"}, NONE),
        ({}, {"extra_body": {"min_p": 0.1}}, NONE),
        ({}, {"truncate": True}, {"plain", "filled"}),
        ({"truncate": True}, {}, {"plain", "filled"}),
        ({}, {"null_as": ""}, {"plain", "shortened"}),
        ({"null_as": ""}, {"null_as": "unknown"}, {"plain", "shortened"}),
        ({}, {"allowed_media_domains": ["example.org"]}, ALL - {"failed"}),
    ],
)
def test_a_changed_option_costs_only_the_rows_that_it_can_change(first, then, expected):
    assert reused(first, then) == expected


@pytest.mark.parametrize(
    ("options", "changes", "expected"),
    [
        ({}, {"variant": SIMULATED}, NONE),
        ({}, {"variant": "another pooling"}, NONE),
        ({"adapter": "tuned"}, {}, ALL),
        ({"adapter": "tuned"}, {"adapters": (("tuned", "/second"),)}, NONE),
        ({}, {"adapters": (("tuned", "/second"),)}, ALL),
    ],
)
def test_other_weights_get_no_answer(options, changes, expected):
    assert reused(options, options, replace(SERVER, **changes)) == expected


def test_a_choice_between_chunks_rests_on_its_adapter_and_a_retry_passes_the_cache_at_every_level():
    document = recipe_for("{text}", adapter="tuned").as_a(DocumentRecipe, of_chunks=recipe_for("{text}"))
    doubt = DoubtRecipe.of(document)
    question = msgspec.json.encode(Choice(field="a", description="", values=["x", "y"], passages=["x y"])).decode()
    retrained = Conditions(doubt, replace(SERVER, adapters=(("tuned", "/second"),)))
    assert not set(retrained.holding).issuperset(Conditions(doubt, SERVER).of(Answer("0"), [question]))
    fresh = doubt.without_cache()
    assert [one.options["cache"] for one in (fresh, fresh.document, fresh.document.of_chunks)] == [False] * 3
