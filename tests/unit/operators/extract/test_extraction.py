"""The parts of `extract` that need no Spark."""

import asyncio
import json
from decimal import Decimal
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from spark_llm.operators.extract import evidence, wording
from spark_llm.operators.extract.fields import FieldSchema
from spark_llm.operators.extract.merging import Piece, merged
from spark_llm.operators.extract.quotes import Searchable
from spark_llm.operators.extract.task import Extract
from spark_llm.operators.extract.wording import for_the_model
from spark_llm.requests.text.examples import Wording
from spark_llm.schema.conversion import output_schema
from spark_llm.serving.connectors import EndpointConnector
from spark_llm.serving.driver.backends import Defaults
from spark_llm.transport.messages import Address
from tests.support import simulated_endpoint

LINE = {"type": "object", "properties": {"item": {"type": "string"}, "price": {"type": "number"}}}
INVOICE = {
    "type": "object",
    "properties": {
        "vendor": {"type": "string", "description": "who issued it"},
        "state": {"enum": ["paid", "open"], "default": "open"},
        "lines": {"type": "array", "items": LINE, "minItems": 1},
    },
    "required": ["vendor", "lines"],
}


def test_the_model_is_told_each_field_and_its_quotes_are_no_part_of_the_value():
    schema = FieldSchema.of(output_schema(INVOICE, None), has_quotes=True)
    assert (
        'with vendor (text: who issued it), state (one of "paid", "open"), '
        "lines (list of object with item (text), price (number)). "
    ) in for_the_model(schema, None).after
    assert schema.constraint["required"] == ["vendor", "state", "state_quote", "lines"]
    reply = json.dumps(
        {"vendor": "A", "state": None, "state_quote": None, "lines": [{"item": "x", "price": 2, "price_quote": "two"}]}
    )
    assert schema.parse(reply) == {"vendor": "A", "state": "open", "lines": [{"item": "x", "price": 2.0}]}
    assert schema.split(reply)[1] == {("lines", 0, "price"): "two"}
    assert schema.as_a_whole({"vendor": "A", "state": None, "lines": None})["lines"] == []
    assert schema.for_chunks().parse('{"vendor": null, "state": null, "lines": []}')["vendor"] is None


@pytest.mark.parametrize(
    ("text", "quote", "found"),
    [
        ("From  DELTA\r\n\u00a0Foods.", " delta foods", "DELTA\r\n\u00a0Foods"),
        ("\U0001f642 \u0130zmir \u039f\u0394\u039f\u03a3", "\u03bf\u03b4\u03bf\u03c2", "\u039f\u0394\u039f\u03a3"),
        ("\u5317\u4eac\u7684\u516c\u53f8", "\u4eac\u7684", "\u4eac\u7684"),
        ("It weighs 25kg.", "25", "25"),
        ("In 2025, for a party.", "25", None),
        ("In 2025, for a party.", "art", None),
        ("Pay $1,232.25.", "25", None),
        ("Pay $1,232.25.", "232", None),
        ("a.c", " ", None),
        ("abc", "a.c", None),
    ],
)
def test_a_quote_is_found_whatever_its_case_and_spaces(text, quote, found):
    span = Searchable(text).find(quote)
    assert (span and text[slice(*span)]) == found


@given(st.lists(st.text(min_size=1).filter(str.strip), min_size=1, max_size=6), st.data())
def test_any_words_of_a_text_are_found_in_it(words, data):
    text, quote = " \n".join(words), data.draw(st.sampled_from(words))
    start, end = Searchable(text).find(quote)
    assert len(text[start:end].split()) == len(quote.split())


def piece(value, text, offset=0, repeats_until=0, quotes=None):
    return Piece(value, evidence.traced(value, quotes or {}, ["doc"], [text], [offset]), repeats_until)


def test_numbers_and_repeated_items_are_traced_to_their_own_places():
    value = {"total": Decimal("1232.5"), "is_paid": True, "items": ["pen", "pen"], "po": "PO-1"}
    found = piece(value, "pen, pen: $1,232.50, settled", 100, quotes={("is_paid",): "Settled"}).traces
    assert [tuple(trace.as_evidence().values()) for trace in found] == [
        ("total", "1,232.50", "doc", 111, 119),
        ("is_paid", "settled", "doc", 121, 128),
        ("items[0]", "pen", "doc", 100, 103),
        ("items[1]", "pen", "doc", 105, 108),
        ("po", "PO-1", None, None, None),
    ]


def merge(*pieces):
    asked = []

    async def decide(path, rivals):
        asked.append((path, [one.value for one in rivals]))
        return rivals[-1]

    return asyncio.run(merged(pieces, decide)), asked


def test_lists_lose_the_repeats_of_the_overlap_and_keep_true_ones():
    whole, _ = merge(piece(["pen", "ink"], "pen ink"), piece(["ink", "pad", "pen"], "ink pad pen", 4, repeats_until=7))
    assert whole.value == ["pen", "ink", "pad", "pen"]
    assert [(trace.path, trace.start) for trace in whole.traces] == [((0,), 0), ((1,), 4), ((2,), 8), ((3,), 12)]


def test_only_values_that_differ_and_are_in_the_text_go_to_the_model():
    whole, asked = merge(
        piece({"vendor": "Acme", "total": 5, "po": None}, "Acme 5"),
        piece({"vendor": "ACME", "total": 9, "po": "made up"}, "ACME 9"),
        piece({"vendor": "made up", "total": None, "po": "P1"}, "P1"),
    )
    assert whole.value == {"vendor": "Acme", "total": 9, "po": "P1"}
    assert asked == [(("total",), [5, 9])]


def test_another_wording_cuts_the_same_chunks(tmp_path, monkeypatch):
    async def chunks(url):
        (recipe,) = (
            Extract(template="{text}", options={"schema": INVOICE})
            .recipes(SimpleNamespace(columns=[]), Defaults())
            .values()
        )
        async with EndpointConnector((Address(url),), None, 4).open() as transport:
            return await recipe.answerer(transport).chunks([" ".join(f"w{number}" for number in range(2000))])

    with simulated_endpoint(tmp_path, "--max-model-len", "400") as url:
        before = asyncio.run(chunks(url))
        monkeypatch.setattr(wording, "for_the_model", lambda schema, instruction: Wording(after=" longer" * 120))
        assert asyncio.run(chunks(url)) == before
    assert len(before) > 5
