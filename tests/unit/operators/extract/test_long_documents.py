"""A long document gives what it would give if it fitted, with a reader that is always right."""

import asyncio
import json
import random
import re

from hypothesis import example, given
from hypothesis import strategies as st

from spark_llm.operators.extract import chunking, wording
from spark_llm.requests.text.examples import Wording
from spark_llm.serving.connectors import EndpointConnector
from spark_llm.transport.messages import Address
from tests.laws import law
from tests.support import simulated_endpoint
from tests.unit.operators.extract.reading import TEXT, WHOLE, array, count_words, extracted, recipe_for, struct

FILLER = "Nothing of any note is said in this line.\n"
KINDS = {"Item": TEXT, "Price": WHOLE, "Count": WHOLE, "Colour": TEXT}
sizes = st.integers(24, 200)
seeds = st.integers(0, 10**6).map(random.Random)


def holds(schema, text, read, words, choose=None):
    """The naive method is the reader on the whole text."""
    recipe = recipe_for(schema)
    long, short = extracted(recipe, text, read, words=words, choose=choose), extracted(recipe, text, read)
    assert long.value == recipe.schema.parse(json.dumps(read(text)))
    assert (long.withheld, short.withheld) == ([], [])
    return long


def drawn(rng, name, number):
    if name == "Item":
        return f"widget {rng.choice([number, rng.randrange(4)])}"
    return rng.choice(["red", "blue"]) if name == "Colour" else rng.randrange(1, 5)


@law(150)
@given(
    st.permutations(list(KINDS)),
    st.integers(2, 4),
    st.integers(1, 80),
    sizes,
    st.sampled_from(["", "\n"]),
    st.booleans(),
    seeds,
)
@example(["Item", "Price"], 2, 200, 200, "", False, random.Random(0))
def test_items_of_several_lines(order, width, count, words, gap, has_quotes, rng):
    names = [name for name in order if name == "Item" or name in [one for one in order if one != "Item"][: width - 1]]
    text = "Page 1 of 2\n" + "".join(
        "".join(f"{name}: {drawn(rng, name, number)}\n" for name in names) + gap for number in range(count)
    )

    def read(text):
        items = []
        for line in re.finditer(rf"^({'|'.join(names)}): (.+)$", text, re.M):
            if not items or names.index(line[1]) <= max(names.index(one) for one in items[-1] if one in names):
                items.append({})
            items[-1][line[1]] = int(line[2]) if KINDS[line[1]] is WHOLE else line[2]
            if has_quotes and KINDS[line[1]] is WHOLE:
                items[-1][f"{line[1]}_quote"] = line[0]
        return {"lines": items}

    found = holds(struct(lines=array(struct(*names, **{name: KINDS[name] for name in names}))), text, read, words)
    lines = [text.count("\n", 0, one.start) for one in found.evidence]
    assert lines == [at for at, line in enumerate(text.split("\n")) if ": " in line]


@law(100)
@given(st.integers(1, 200), st.integers(1, 9), sizes, st.sampled_from(["\n", ". "]), seeds)
def test_numbers_among_other_numbers(count, most, words, end, rng):
    text = "".join(f"Table {rng.randint(1, 9)} ordered {rng.randint(1, most)} cups{end}" for _ in range(count))

    def read(text):
        return {"cups": [int(cups) for cups in re.findall(r"Table \d ordered (\d) cups", text)]}

    holds(struct(cups=array(WHOLE)), text, read, words)


@law(60)
@given(st.integers(1, 120), st.integers(40, 300), st.integers(0, 9), seeds)
@example(120, 300, 0, random.Random(0))
def test_a_table_has_its_heading_in_each_chunk(rows, words, lines_before, rng):
    heading = "| part | count | price in EUR |\n|---|--:|---|\n"
    body = "".join(f"| bolt {rng.randrange(9)} | {rng.randint(1, 3)} | {rng.randint(1, 3)} |\n" for _ in range(rows))

    def read(text):
        cells = re.findall(r"^\| (bolt \d) \| (\d) \| (\d) \|$", text.partition(heading)[2], re.M)
        return {
            "rows": [
                {"part": part, "count": int(count), "price": int(price), "unit": "EUR"} for part, count, price in cells
            ]
        }

    schema = struct(rows=array(struct(part=TEXT, count=WHOLE, price=WHOLE, unit=TEXT)))
    holds(schema, FILLER * lines_before + heading + body + FILLER * 3, read, words)


@law(60)
@given(st.lists(st.integers(0, 40), min_size=7, max_size=7), sizes, st.booleans(), seeds)
def test_one_buyer_one_total_and_two_parties_among_other_mentions(gaps, words, is_unique, rng):
    parties = "Acme and Beta agree on this.\n"
    lines = [
        "Buyer: Alice Meyer\n",
        "An earlier buyer, Bob Stone of Paris, left.\n",
        "Total: 77\n",
        "A total of 5 left.\n",
    ]
    lines += [parties] * 3
    rng.shuffle(lines)
    text = "".join(FILLER * gap + line for gap, line in zip(gaps, lines, strict=True))

    def read(text):
        other = {"name": "Bob Stone", "city": "Paris"} if "Bob Stone of Paris" in text else None
        return {
            "buyer": {"name": "Alice Meyer", "city": None} if "Buyer: Alice Meyer" in text else other,
            "total": 77 if "Total: 77" in text else 5 if "total of 5" in text else None,
            "parties": ["Acme", "Beta"] if "Acme and Beta" in text else [],
        }

    def choose(choice):
        return str(read("\n".join(choice.passages))["total"]) if choice.field == "total" else "Alice Meyer"

    schema = struct(buyer=struct(name=TEXT, city=TEXT), total=WHOLE, parties=array(TEXT, uniqueItems=is_unique))
    assert len(holds(schema, text, read, words, choose).asked) <= 4, "two choices, and one question for each party"


@law(60)
@given(st.lists(st.integers(1, 30), min_size=1, max_size=6), sizes, seeds)
def test_an_item_with_a_list_that_runs_over_several_chunks(lengths, words, rng):
    text = "".join(
        f"Order A{number}\n"
        + "".join(f"- one {rng.choice(['pen', 'ink'])} at {rng.randrange(99)}\n" for _ in range(length))
        for number, length in enumerate(lengths)
    )

    def read(text):
        orders = [
            (re.match(r"Order (\w+)", part), re.findall(r"- one (\w+ at \d+)$", part, re.M))
            for part in re.split("(?=Order)", text)
        ]
        return {"orders": [{"id": name and name[1], "lines": lines} for name, lines in orders if name or lines]}

    holds(struct(orders=array(struct("id", id=TEXT, lines=array(TEXT)))), text, read, words)


def test_an_item_that_is_bought_again_far_away_stays():
    text = f"Bought: pen\n{FILLER * 30}Bought: pen\n"
    found = holds(struct(items=array(TEXT)), text, lambda text: {"items": re.findall(r"Bought: (\w+)", text)}, 50)
    assert len(found.asked) == 1


def test_a_chunk_that_loses_a_choice_keeps_its_list_and_its_other_values():
    lines = [f"Line: part {number}\n" for number in range(45)]
    text = "".join(["From: Acme\n", *lines[:12], "Subtotal: 100\n", *lines[12:], "Total: 900\n"])

    def read(text):
        totals, vendor = re.findall(r"otal: (\d+)", text), "Acme" if "Acme" in text else None
        found = {"vendor": vendor, "total": int(totals[-1]) if totals else None}
        return {"invoice": {**found, "lines": re.findall(r"Line: (.+)", text)}}

    holds(struct(invoice=struct(vendor=TEXT, total=WHOLE, lines=array(TEXT))), text, read, 60, lambda choice: "900")


def test_a_later_mention_of_an_item_is_no_item_and_one_that_is_listed_again_is():
    text = (FILLER * 30).join(["Acme (the seller)\nItem: bolt\n", "Acme shall pay.\n", "Item: bolt\n"])

    def read(text):
        party = [{"name": "Acme", "role": "seller" if "seller" in text else None}] if "Acme" in text else []
        return {"things": party + [{"name": name, "role": None} for name in re.findall(r"Item: (\w+)", text)]}

    holds(struct(things=array(struct(name=TEXT, role=TEXT))), text, read, 50)


def test_many_rivals_are_narrowed_down_and_those_without_support_are_no_rivals():
    text = "".join(f"Offer: {number}\n{FILLER * 5}" for number in range(100, 120)) + FILLER * 30

    def read(text):
        return {"best": max(map(int, re.findall(r"Offer: (\d+)", text)), default=7), "name": "made up"}

    found = extracted(
        recipe_for(struct(best=WHOLE, name=TEXT)), text, read, words=50, choose=lambda one: max(one.values)
    )
    assert (found.value, found.withheld) == ({"best": 119, "name": None}, ["name"])
    assert all(len(one.values) <= 4 and "7" not in one.values for one in found.asked)


def test_a_counts_evidence_is_in_its_own_line():
    text, lines = "Page 1 of 2\n2 x pen\n1 x ink\n", [{"count": 2, "item": "pen"}, {"count": 1, "item": "ink"}]
    found = extracted(recipe_for(struct(lines=array(struct(count=WHOLE, item=TEXT)))), text, lambda _: {"lines": lines})
    assert [one.start for one in found.evidence] == [12, 16, 20, 24]


@law(100)
@given(st.text("ab |-.\n", min_size=64, max_size=900), st.integers(24, 60))
def test_chunks_and_halves_are_slices_that_cover_the_text_and_fit(text, words):
    chunks = [cut.chunk for cut in asyncio.run(chunking.cut([text], [], words, count_words))]
    halves = chunking.halves([chunking.Segment(0, 0, text)])
    assert all(sum(len(one.text) for one in half) < len(text) or len(half) > 1 for half in halves)
    for parts in filter(None, ([one.segments for one in chunks], halves)):
        segments = [segment for part in parts for segment in part]
        assert all(text[one.place.start : one.place.end] == one.text for one in segments)
        assert {at for one in segments for at in range(one.place.start, one.place.end)} == set(range(len(text)))


def test_another_wording_cuts_the_same_chunks(tmp_path, monkeypatch):
    schema = struct(vendor=TEXT, total=WHOLE)

    async def chunks(url):
        async with EndpointConnector((Address(url),), None, 4).open() as transport:
            return await recipe_for(schema).answerer(transport).cut([" ".join(f"w{number}" for number in range(2000))])

    with simulated_endpoint(tmp_path, "--max-model-len", "400") as url:
        before = asyncio.run(chunks(url))
        monkeypatch.setattr(wording, "for_the_model", lambda schema, instruction: Wording(after=" longer" * 120))
        assert asyncio.run(chunks(url)) == before
    assert len(before) > 5
