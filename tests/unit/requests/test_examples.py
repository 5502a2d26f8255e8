import datetime
from decimal import Decimal

import numpy as np
import pydantic
import pytest
from pyspark.sql import types as T

from spark_llm import ConfigError
from spark_llm.transport.messages import CHAT, ServerInfo
from tests.support import mock_server
from tests.unit.answering import answered, recipe_for

INVOICE = T.StructType().add("vendor", "string").add("total", T.DecimalType(9, 2)).add("due", "date")


class Invoice(pydantic.BaseModel):
    vendor: str
    lines: list[int] = []


class Folder(pydantic.BaseModel):
    invoices: list[Invoice]


@pytest.mark.parametrize(
    ("template", "given", "sent"),
    [
        ("What is the capital of {country}?", "Spain", "What is the capital of Spain?"),
        ("Subject: {x}\nIs this spam?", "Subject: you have won", "Subject: Subject: you have won\nIs this spam?"),
        ("Is this about a lost card? {text}", "I lost my card", "Is this about a lost card? I lost my card"),
        ("{text}\n\nIs it a safety risk?", "It is a safety risk.", "It is a safety risk.\n\nIs it a safety risk?"),
        ("Q: {text}", "Q: Why?", "Q: Q: Why?"),
        ("Q: {text}", "Quite {odd}", "Q: Quite {odd}"),
        ("{title}: {body}", {"title": "A", "body": 7}, "A: 7"),
        ("{title}: {body}", "A whole prompt", "A whole prompt"),
        (None, "A whole prompt", "A whole prompt"),
    ],
)
def test_a_string_fills_the_only_field_and_is_else_a_whole_prompt(template, given, sent):
    assert recipe_for(template, examples=[(given, "a")]).shots == ((sent, "a"),)


@pytest.mark.parametrize(
    ("schema", "answer", "written"),
    [
        (INVOICE, {"total": Decimal("1.50"), "vendor": "Café"}, '{"vendor": "Café", "total": 1.50, "due": null}'),
        (INVOICE, {"due": datetime.date(2026, 1, 2)}, '{"vendor": null, "total": null, "due": "2026-01-02"}'),
        (Invoice, Invoice(vendor="a", lines=[1, 2]), '{"vendor": "a", "lines": [1, 2]}'),
        (Invoice, '{\n  "vendor":"a"}', '{"vendor": "a"}'),
        (Folder, {"invoices": [Invoice(vendor="a")]}, '{"invoices": [{"vendor": "a", "lines": []}]}'),
        (Invoice, {"vendor": "a", "lines": np.arange(2)}, '{"vendor": "a", "lines": [0, 1]}'),
        (T.StringType(), "plain", '"plain"'),
    ],
)
def test_an_answer_is_written_as_the_grammar_allows(schema, answer, written):
    assert recipe_for(schema=schema, examples=[("x", answer)]).shots == (("x", written),)


@pytest.mark.parametrize(
    ("options", "answer", "message"),
    [
        ({"choices": ["a", "b"]}, "A", "example 1 is 'A', which is not one of the labels"),
        ({"schema": Invoice}, {"lines": []}, "example 1 does not fit the schema"),
        ({"schema": Invoice}, {"vendor": "a", "vendr": "b"}, "'vendr', which the schema lacks"),
        ({"schema": T.ArrayType(T.StringType())}, ["a", None], "where the model must give a value"),
        ({"schema": Invoice}, "The vendor is a.", "example 1 does not fit the schema"),
    ],
)
def test_an_answer_that_the_model_could_not_give_is_refused(options, answer, message):
    with pytest.raises(ConfigError, match=message):
        recipe_for(**options, examples=[("x", answer)])


def test_the_wording_of_examples_is_not_in_a_checkpoints_keys():
    recipe = recipe_for("Q: {text}", schema=Invoice, examples=[("x", Invoice(vendor="a"))])
    assert recipe.fingerprint("m") == "a3e1abaa0b4cdbd054890f3a6731f39173be832db838f13363ac5bf1f069e30e"


def test_a_grammar_back_end_that_cannot_bound_white_space_gets_the_plain_schema():
    def say(body, number):
        return '{"vendor": "a"}' if body["response_format"]["type"] == "json_schema" else (400, {"error": "triggers"})

    with mock_server(say) as server:
        info = ServerInfo("mock", "0.32.0", route=CHAT)
        found = answered(recipe_for(schema=Invoice), server.url, [[["x"]]], info)
    assert found[0].value == {"vendor": "a", "lines": []}
    assert server.bodies[0]["response_format"]["format"]["max_whitespace_cnt"] == 1
