"""A value is returned only if the document supports it."""

import datetime
import json
import math
import unicodedata
from decimal import Decimal

import pydantic
import pytest
from babel.dates import format_date
from babel.numbers import format_decimal
from hypothesis import assume, given
from hypothesis import strategies as st

from spark_llm import ConfigError
from spark_llm.operators.extract.readings import value_probabilities
from spark_llm.operators.extract.support.quotes import Searchable
from tests.laws import law
from tests.unit.operators.extract.reading import (
    DATE,
    MOMENT,
    NUMBER,
    TEXT,
    TRUTH,
    WHOLE,
    array,
    extracted,
    recipe_for,
    said,
    struct,
)


def is_kept(kind, text, value, quote=None):
    return said(struct(a=kind), text, {"a": value, "a_quote": quote}).withheld == []


@pytest.mark.parametrize(
    ("text", "quote", "found"),
    [
        ("From  DELTA\r\n\u00a0Foods.", " delta foods", "DELTA\r\n\u00a0Foods"),
        ("\U0001f642 \u0130zmir \u039f\u0394\u039f\u03a3", "\u03bf\u03b4\u03bf\u03c2", "\u039f\u0394\u039f\u03a3"),
        ("\u5317\u4eac\u7684\u516c\n\u53f8", "\u516c\u53f8", "\u516c\n\u53f8"),
        ("Pat O\u2019Dell signs.", "O'Dell", "O\u2019Dell"),
        ("The o\ufb03ce of Gri\ufb03n", "Griffin", "Gri\ufb03n"),
        ("From \uff21\uff23\uff2d\uff25\uff11.", "Acme1", "\uff21\uff23\uff2d\uff25\uff11"),
        ("In Mu\u0308nchen.", "M\u00fcnchen", "Mu\u0308nchen"),
        ("Acme Corpo-\nration pays.", "Acme Corporation", "Acme Corpo-\nration"),
        ("Ann Smith-\nJones pays.", "Smith-Jones", "Smith-\nJones"),
        ("Corpo\u00adration", "Corporation", "Corpo\u00adration"),
        ("1990\u20131995", "1990-1995", "1990\u20131995"),
        ("Smith &amp; Sons", "Smith & Sons", "Smith &amp; Sons"),
        ('["Page one.\\nAcme pays."]', "Acme", "Acme"),
        ("Budapesten lakom.", "Budapest", "Budapest"),
        ("\u05d2\u05e8 \u05d1\u05d7\u05d9\u05e4\u05d4", "\u05d7\u05d9\u05e4\u05d4", "\u05d7\u05d9\u05e4\u05d4"),
        ("\u0648\u0628\u062f\u0645\u0634\u0642", "\u062f\u0645\u0634\u0642", "\u062f\u0645\u0634\u0642"),
        ("Romeo left Rome.", "Rome", "Rome"),
        ("It weighs 25kg.", "25", "25"),
        ("In 2025, for a party.", "25", None),
        ("In 2025, for a party.", "art", None),
        ("An annual comparison.", "Ann", None),
        ("An annual comparison.", "Paris", None),
        ("The marketing team", "Mark", None),
        ("The pen is blue.", "pe nis", None),
        ("Pay $1,232.25.", "25", None),
        ("Pay $1,232.25.", "232", None),
        ("a - c", " - ", None),
        ("abc", "a.c", None),
        ("At 1 Main St\nSalem, OR.", "1 Main St, Salem, OR", "1 Main St\nSalem, OR"),
        ("By **Acme** <b>Inc</b> today", "Acme Inc.", "Acme** <b>Inc"),
        ("> the late\n> delivery", "the late delivery", "the late\n> delivery"),
        ("Bob,90210,5", "90210", "90210"),
        ("Ann\u00e1nak", "Anna", "Ann\u00e1"),
        ("In Indiana, bob@example.com", "India", None),
        ("In Indiana, bob@example.com", "bob@example.co", None),
        ("A textbook, new.", "text", None),
        ("A textbook, new.", ",", None),
    ],
)
def test_a_quote_is_found_whatever_its_typography(text, quote, found):
    assert [text[start:end] for start, end in Searchable(text).find_all(quote)] == ([found] if found else [])


@law(200)
@given(st.lists(st.text(st.characters(categories="LN"), min_size=1), min_size=1, max_size=6), st.data())
def test_any_word_of_a_text_is_found_in_it_in_any_normal_form(words, data):
    word = data.draw(st.sampled_from(words))
    assume(any(map(str.isalnum, unicodedata.normalize("NFKD", word).replace("\u0640", "").replace("\u02bc", ""))))
    form = data.draw(st.sampled_from(["NFC", "NFD"]))
    assert Searchable(" \n".join(words)).find_all(unicodedata.normalize(form, word))


@pytest.mark.parametrize(
    ("text", "quote", "right", "wrong"),
    [
        ("Total: $232.25, ref. 999.", "$232.25", [232.25], [999, 232, 25, -232.25]),
        ("Summe: 1.232,25 EUR", "1.232,25 EUR", [1232.25], [1.232, 123225]),
        ("1\u202f232,25 \u20ac", None, [1232.25], [1232]),
        ("CHF 1\u2019232.50", None, [1232.5], [232.5]),
        ("nut,10,250.00", None, [10, 250], [25]),
        ("A rate of 0.125", None, [0.125], [125]),
        ("One table for two", None, [2], [1]),
        ("Rs 12,34,567", None, [1234567], [34]),
        ("Balance -250", "250", [-250], [250]),
        ("Balance ($250)", "($250)", [-250, 250], []),
        ("Pages 10-25", None, [10, 25], [-25]),
        ("Revenue of $2.5 million, up 15%.", None, [2.5, 2500000, 15, 0.15], [25, 2]),
        ("Twenty-five guests", "Twenty-five", [25], [20, 5, 26]),
        ("vier G\u00e4ste", "vier", [4], [5]),
        ("Add 1\u00bd cups", None, [1.5], [2]),
        ("pen,2,3.50", None, [2, 3.5], [50]),
        ("Total: 77", "Total", [77], [78]),
        ("Total: 77", "The total is 78", [77], [78]),
        ("\u0662\u0665", None, [25], [52]),
    ],
)
def test_a_number_must_agree_with_its_quote(text, quote, right, wrong):
    assert [value for value in (*right, *wrong) if is_kept(NUMBER, text, value, quote)] == right


@law(150)
@given(
    st.decimals(-(10**9), 10**9, places=2),
    st.sampled_from(["en", "de", "fr", "en_IN", "sv"]),
    st.booleans(),
)
def test_a_number_in_any_countrys_form_supports_itself_and_no_neighbour(number, locale, has_quote):
    words = format_decimal(number, locale=locale)
    text, quote = f"The sum is {words} in all.", words if has_quote else None
    assert is_kept(NUMBER, text, float(number), quote)
    assert not is_kept(NUMBER, text, float(number + Decimal("0.07")), quote) or abs(number) >= 1000


@law(200)
@given(
    st.dates(datetime.date(1990, 1, 1), datetime.date(2040, 1, 1)),
    st.sampled_from(["en", "en_GB", "de", "fr", "es", "pl", "ru", "hu", "ja", "tr"]),
    st.sampled_from(["short", "medium", "long"]),
    st.booleans(),
)
def test_a_date_in_any_countrys_form_supports_itself_and_no_other_month(date, locale, form, has_quote):
    words = format_date(date, form, locale)
    text, quote = f"Please pay by {words}, thanks.", words if has_quote else None
    assert is_kept(DATE, text, date.isoformat(), quote)
    other = date + datetime.timedelta(days=45)
    assume(date.year % 100 not in (other.day, other.month) and (other.day, other.month) != (date.month, date.day))
    assert not is_kept(DATE, text, other.isoformat(), quote)


@pytest.mark.parametrize(
    ("kind", "text", "quote", "right", "wrong"),
    [
        (DATE, "Issued 2026-02-03, due 2026-03-02.", "2026-02-03", "2026-02-03", "2026-03-02"),
        (DATE, "March 15, 2024, due April 14, 2024", "March 15, 2024, due April 14", "2024-03-15", "2024-04-15"),
        (DATE, "15 March 2023; order 2024", "15 March", "2023-03-15", "2024-03-15"),
        (DATE, "On 15MAR2024. You may pay in 30 days.", None, "2024-03-15", "2024-05-30"),
        (DATE, "1. 03/15/2024 Rent", None, "2024-03-15", "2015-03-01"),
        (DATE, "3-5 March 2026", "3-5 March 2026", "2026-03-03", "2026-03-04"),
        ({"enum": [1, 2, 5]}, "I give 2 stars of 5.", "2 stars", 2, 5),
        (DATE, "In 2026: pay by 13 Feb.", "13 Feb", "2026-02-13", "2027-02-13"),
        (DATE, "this thirteenth day of May, 2026", "thirteenth day of May, 2026", "2026-05-13", "2026-05-30"),
        (MOMENT, "On 3 May 2026 at 2:30 p.m.", "3 May 2026 at 2:30 p.m.", "2026-05-03T14:30", "2026-05-03T02:30"),
        (MOMENT, "At 2026-05-03T09:15:07Z", None, "2026-05-03T09:15:07Z", "2026-05-03T09:15:08Z"),
        (MOMENT, "On 3 May 2026.", "3 May 2026", "2026-05-03T00:00", "2026-05-03T12:00"),
        ({**TEXT, "format": "time"}, "Doors open at 7pm.", "7pm", "19:00", "07:00"),
        ({**TEXT, "pattern": "^[0-9]{7}$"}, "Call 555-0199.", "555-0199", "5550199", "5550198"),
    ],
)
def test_a_moment_or_a_formatted_text_must_agree_with_its_quote(kind, text, quote, right, wrong):
    assert (is_kept(kind, text, right, quote), is_kept(kind, text, wrong, quote)) == (True, False)


def test_a_truth_or_a_label_needs_a_quote_that_is_there():
    state = {"enum": ["paid", "past_due"]}
    assert [is_kept(TRUTH, "It is settled.", True, quote) for quote in ("Settled", "paid", None)] == [
        True,
        False,
        False,
    ]
    assert [is_kept(state, "It is settled.", "paid", quote) for quote in ("settled", "paid")] == [True, False]
    assert is_kept(state, "It is past due.", "past_due")
    reply = {"a": ["paid", "past_due"], "a_quote": ["settled", "late"]}
    assert said(struct(a=array(state)), "It is settled.", reply).value == {"a": ["paid"]}
    assert said(TRUTH, "It is settled.", {"answer": True, "answer_quote": "settled"}).value is True


LINES = struct(vendor=TEXT, note=TEXT, lines=array(struct(item=TEXT, price=NUMBER, category=TEXT)))
REPLY = {
    "vendor": "Invented Ltd",
    "note": " ",
    "lines": [
        {"item": "desk", "price": 3, "category": "furniture"},
        {"item": "pen", "price": 9, "price_quote": "$2", "category": "stationery"},
    ],
}


def test_a_withheld_value_is_null_and_the_evidence_keeps_it():
    found = said(LINES, "One pen, $2.", REPLY, composed=["lines.category"])
    assert found.value == {
        "vendor": None,
        "note": None,
        "lines": [{"item": "pen", "price": None, "category": "stationery"}],
    }
    assert [(one.field, one.value, one.kept, one.start) for one in found.evidence] == [
        ("vendor", "Invented Ltd", False, None),
        ("lines[].item", "desk", False, None),
        ("lines[].price", "3", False, None),
        ("lines[].category", "furniture", False, None),
        ("lines[0].item", "pen", True, 4),
        ("lines[0].price", "9", False, None),
        ("lines[0].category", "stationery", True, None),
    ]
    assert (len(found.withheld), found.lost_fields) == (5, ["lines.price", "vendor"])
    assert said(LINES, "One pen.", {"vendor": "N/A"}).lost_fields == []
    assert said(LINES, "One pen.", REPLY, composed="lines").value["lines"][0]["item"] == "desk"
    with pytest.raises(ConfigError, match=r"composed names 'lines\.categry'.*Did you mean 'lines\.category'"):
        recipe_for(LINES, composed=["lines.categry"])


def test_a_field_that_cannot_be_null_fails_its_row_and_a_default_fills_in():
    class Buyer(pydantic.BaseModel):
        name: str

    class Order(pydantic.BaseModel):
        vendor: str
        currency: str = "EUR"
        buyer: Buyer | None = None

    reply = {"vendor": "Acme", "currency": "USD", "buyer": {"name": "Bob"}}
    assert said(Order, "From Acme.", reply).value == {"vendor": "Acme", "currency": "EUR", "buyer": None}
    found = said(Order, "From Beta.", reply)
    assert (found.value, found.evidence[0].value) == (None, "Acme")
    assert "vendor has no support" in found.error and "composed=['vendor']" in found.error and "Acme" not in found.error


def test_a_blank_text_stays_where_it_cannot_be_null_and_a_composed_value_outlasts_its_neighbour():
    schema = struct(
        "note", note=TEXT, tags={"type": "object", "additionalProperties": TEXT}, r=struct(n=WHOLE, gist=TEXT)
    )
    reply = {"note": "", "tags": {"a": "", "b": "Acme"}, "r": {"n": 4, "gist": "Fine"}}
    found = said(schema, "From Acme.", reply, composed=["r.gist"])
    assert found.value == {"note": "", "tags": {"b": "Acme"}, "r": {"n": None, "gist": "Fine"}}


def test_a_value_may_stand_in_any_column_or_run_over_two():
    recipe = recipe_for(struct(name=TEXT, age=WHOLE), "{first} {last}: {about}")
    found = extracted(recipe, ["Ann", "Lee", "She is 41."], lambda text: {"name": "Ann Lee", "age": 41})
    assert [(one.column, one.start, one.end, one.kept) for one in found.evidence] == [
        ("first", 0, 3, True),
        ("about", 7, 9, True),
    ]


def test_a_value_below_min_probability_is_withheld():
    schema, reply = struct(a=WHOLE, b=TEXT, c=TEXT), {"a": 1, "a_quote": "1", "b": "x", "c": "own"}
    found = said(schema, "1 x", reply, probabilities=[0.4, 0.1, 0.6, 0.1], min_probability=0.5, composed=["c"])
    assert found.value == {"a": None, "b": "x", "c": "own"}
    assert [one.probability for one in found.evidence] == [0.4, 0.6, 0.1]


@law(100)
@given(
    st.dictionaries(st.text(max_size=4), st.none() | st.booleans() | st.integers() | st.text(max_size=6), max_size=5),
    st.sampled_from(["", "```json\n", '<think>Is it "5</think>']),
)
def test_a_values_probability_is_the_product_of_those_of_its_tokens(value, before):
    reply = json.dumps(value)
    tokens = [{"token": character, "logprob": -0.01} for character in before + reply]
    lengths = [len(json.dumps(one)) for one in value.values() if one is not None and one != ""]
    assert value_probabilities(tokens, reply) == pytest.approx([math.exp(-0.01 * one) for one in lengths], rel=1e-3)


def test_the_model_is_asked_for_quotes_and_examples_show_them():
    schema = struct("vendor", vendor={**TEXT, "description": "who issued it"}, total=NUMBER, is_paid=TRUTH)
    examples = [("Acme: $1,200, settled.", {"vendor": "Acme", "total": 1200, "is_paid": True})]
    recipe = recipe_for(schema, options={"examples": examples})
    assert recipe.schema.constraint["required"] == ["vendor", "total", "total_quote", "is_paid", "is_paid_quote"]
    ((prompt, answer),) = recipe.shots
    assert "who issued it" in prompt
    assert json.loads(answer) == {**examples[0][1], "total_quote": "1,200", "is_paid_quote": examples[0][0]}


@pytest.mark.parametrize(
    ("text", "value"), [("A table for Five.", "Five"), ("Five, or 5 at most.", "5"), ("A table for fifty.", None)]
)
def test_a_text_that_the_model_has_put_into_digits_gets_the_documents_word(text, value):
    assert said(struct(a=TEXT), text, {"a": "5"}).value == {"a": value}


@pytest.mark.parametrize(
    ("given", "value"), [(".0", "0"), ("-6", "6"), ("Rate it,", "Rate it"), ("Acme Inc.", "Acme Inc.")]
)
def test_a_mark_that_the_model_has_added_at_an_end_is_left_out(given, value):
    assert said(struct(a=TEXT), "Rate it 0 of 6 for ACME INC.", {"a": given}).value == {"a": value}
