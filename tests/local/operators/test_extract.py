"""`extract`, against a server that reads `name: value` lines as a perfect model would."""

import json
import re

import pytest

from spark_llm import ConfigError, Endpoint
from tests.support import control, mock_server, prompts

FIELDS = "vendor string NOT NULL COMMENT 'who issued it', total double, items array<string>"
FILLER = "Nothing is said in this line.\n"


def reading(body, earlier):
    text, schema = body["messages"][-1]["content"], body.get("response_format", {}).get("json_schema", {}).get("schema")
    if len(text) > 3000:
        return 400, {"error": {"code": "context_length_exceeded", "message": "No."}}
    if "broken" in text:
        return 422, {"error": "No."}
    if schema and "label" in schema["properties"]:
        return json.dumps({"label": re.search(r"final total: (\d+)", text)[1]})
    found = {name: re.findall(rf"{name}: (\w+)$", text, re.M) for name in ("vendor", "total", "item")}
    totals = [int(total) for total in found["total"]]
    return json.dumps(
        {"vendor": next(iter(found["vendor"]), None), "total": next(iter(totals), None), "items": found["item"]}
    )


def document(items):
    lines = "".join(f"item: {item}\n{FILLER}" for item in items)
    return f"vendor: Acme\ntotal: 5\n{lines}final total: 77\n"


@pytest.fixture
def reader():
    with mock_server(reading) as server:
        yield server


@pytest.mark.parametrize("chunk_tokens", [150, None], ids=["cut ahead", "split when refused"])
def test_a_long_document_is_merged_in_order_and_traced(spark, reader, tmp_path, chunk_tokens):
    items = [f"part{number % 70}" for number in range(100)]
    texts = [document(items), "vendor: Small\ntotal: 3\n", document(items), FILLER * 200 + "broken\n", None]
    llm, options = (
        Endpoint(reader.url),
        {"chunk_tokens": chunk_tokens, "checkpoint": tmp_path, "evidence": True, "details": True},
    )
    long, short, twin, broken, empty = rows = sorted(
        llm.extract(prompts(spark, texts), "{prompt}", FIELDS, **options).collect()
    )
    assert long.fields.value.asDict() == {"vendor": "Acme", "total": 77.0, "items": items}
    assert short.fields.value.asDict() == {"vendor": "Small", "total": 3.0, "items": []}
    assert {**twin.fields.asDict(), "reused": None} == {**long.fields.asDict(), "reused": None}
    assert {twin.fields.reused, long.fields.reused} == {True, False}
    assert (broken.fields.value, broken.fields.error.kind) == (None, "bad_input")
    assert (empty.fields, empty.fields_evidence) == (None, None)
    assert [one.field for one in long.fields_evidence] == ["vendor", "total", *(f"items[{at}]" for at in range(100))]
    assert [long.prompt[one.start : one.end] for one in long.fields_evidence] == ["Acme", "77", *items]
    starts = [one.start for one in long.fields_evidence[2:]]
    assert starts == sorted(set(starts))
    assert sum("vendor: Small" in str(body) for body in reader.bodies) == 1
    again = sorted(llm.extract(prompts(spark, texts), "{prompt}", FIELDS, max_requests=0, **options).collect())
    assert [row.fields_evidence for row in again] == [row.fields_evidence for row in rows]


def test_a_short_field_stands_in_every_chunk_and_offsets_are_of_each_column(spark, reader):
    df = spark.createDataFrame([("vendor: Acme", FILLER * 60 + "total: 9\n")], "head string, body string")
    done = Endpoint(reader.url).extract(df, "{head}\n{body}", FIELDS, evidence=True, chunk_tokens=150).first()
    assert [tuple(one) for one in done.fields_evidence] == [
        ("vendor", "Acme", "head", 8, 12),
        ("total", "9", "body", 1807, 1808),
    ]
    assert len(reader.bodies) > 4
    assert all("vendor: Acme" in str(body) for body in reader.bodies[1:])


def test_quotes_that_are_not_in_the_text_are_counted(spark, llm, caplog):
    df = prompts(spark, ['It is Oslo. [sim:say]{"city": "Oslo"}', "Not said."])
    with mock_server(lambda body, earlier: '{"city": "Oslo"}') as server:
        rows = sorted(Endpoint(server.url).extract(df, "{prompt}", "city string", evidence=True).collect())
    assert [row.fields_evidence[0].start for row in rows] == [6, None]
    assert "1 of 2 quotes not found in the text" in caplog.text


def test_on_our_own_server_chunks_are_counted_estimated_and_shown_the_examples(spark, llm, server):
    df, options = prompts(spark, ["One two three. " * 300, "Short."]), {"examples": [("Two cats.", {"counts": [2]})]}
    cost = llm.estimate(df, "{prompt}", verb="extract", schema="counts array<int> COMMENT 'how many'", **options)
    control(server, "DELETE")
    done = llm.extract(df, "{prompt}", "counts array<int> COMMENT 'how many'", cache=False, **options)
    assert [row.fields.counts[0] for row in done.collect()] == [1, 1]
    seen = control(server)
    assert seen["refused"] == 0
    assert 5 < seen["requests"] == cost.requests
    assert all("how many" in body["messages"][-3]["content"] for body in seen["recent"])
    with pytest.raises(ConfigError, match="already has a column 'fields_evidence'"):
        llm.extract(df.withColumnRenamed("id", "fields_evidence"), "{prompt}", "a int", evidence=True)
