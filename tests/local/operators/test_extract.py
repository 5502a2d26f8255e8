"""`extract`, against a server that reads `name: value` lines as a perfect model would."""

import json
import re

import pyarrow.parquet as pq
import pytest

from spark_llm import ConfigError, Endpoint
from tests.support import control, mock_server, numbered, prompts

FIELDS = "vendor string NOT NULL COMMENT 'who issued it', total double, items array<string>"
FILLER = "Nothing is said in this line.\n"


def reading(body, earlier):
    text, schema = body["messages"][-1]["content"], body.get("response_format", {}).get("json_schema", {}).get("schema")
    if len(text) > 3000:
        return 400, {"error": {"code": "context_length_exceeded", "message": "No."}}
    if "broken" in text:
        return "No JSON."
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
    assert (broken.fields.value, broken.fields.error.kind, broken.fields.text) == (None, "invalid_output", "No JSON.")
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
    assert [one[:5] for one in done.fields_evidence] == [
        ("vendor", "Acme", "head", 8, 12),
        ("total", "9", "body", 1807, 1808),
    ]
    assert len(reader.bodies) > 4
    assert all("vendor: Acme" in str(body) for body in reader.bodies[1:])


def test_a_value_without_support_is_withheld_and_counted_and_other_arguments_pay_nothing(spark, tmp_path, caplog):
    def say(body, earlier):
        reply = '{"city": "Oslo", "mood": "calm"}'
        logprobs = {"content": [{"token": character, "logprob": -0.1} for character in reply]}
        return {"message": {"content": reply}, "finish_reason": "stop", "logprobs": body.get("logprobs") and logprobs}

    def cities(**arguments):
        done = llm.extract(df, "{prompt}", "city string, mood string", checkpoint=tmp_path, **arguments)
        rows = sorted(done.collect())
        return [row.fields.city for row in rows], rows

    df = prompts(spark, ["It is Oslo.", "Not said.", "Not said."])
    with mock_server(say) as server:
        llm = Endpoint(server.url)
        assert cities()[0] == ["Oslo", None, None]
        assert (llm.stats().withheld_values, "withheld values: 5" in caplog.text) == (5, True)
        assert "5 values withheld, for want of support in the text: 3 of mood, 2 of city." in caplog.text
        _, (first, second, _) = cities(evidence=True, composed=["mood"], max_requests=0)
        assert (first.fields.mood, first.fields_evidence[0].start) == ("calm", 6)
        assert tuple(second.fields_evidence[0]) == ("city", "Oslo", None, None, None, "Oslo", False, None)
        # This server was not asked for probabilities before, so that takes new answers, once.
        kept, (first, *_) = cities(evidence=True, min_probability=0.5)
        assert (kept, first.fields_evidence[0].probability) == (["Oslo", None, None], pytest.approx(0.549, abs=1e-3))
        assert cities(min_probability=0.6, max_requests=0)[0] == [None] * 3


def test_a_field_that_is_withheld_in_the_first_rows_stops_the_call(spark, tmp_path):
    df, fields = numbered(spark, 100, 2), "word string, summary string"
    with mock_server(lambda body, earlier: '{"word": "row", "summary": "It counts."}') as server:
        llm = Endpoint(server.url)
        with pytest.raises(ConfigError, match=r"In 32 of the first 32 rows.*composed=\['summary'\]"):
            llm.extract(df, "{prompt}", fields, checkpoint=tmp_path)
        assert sum("row " in str(body) for body in server.bodies) == 32
        done = llm.extract(df, "{prompt}", fields, composed=["summary"], checkpoint=tmp_path, details=True)
        assert done.where("fields.value.summary = 'It counts.' and not fields.reused").count() == 68
        assert sum("row " in str(body) for body in server.bodies) == 100


def test_the_choices_between_chunks_count_and_no_passage_is_stored(spark, reader, tmp_path):
    llm, df = Endpoint(reader.url), prompts(spark, [document(["pen"] * 40), "x" * 8_000_001])
    call = {"chunk_tokens": 150, "checkpoint": tmp_path, "details": True}
    chunks = llm.estimate(df.limit(1), "{prompt}", verb="extract", schema=FIELDS, chunk_tokens=150).requests
    with pytest.raises(ConfigError, match=f"needs 1 more request, after the {chunks + 1} "):
        llm.extract(df, "{prompt}", FIELDS, max_requests=chunks + 1, **call)
    long, huge = sorted(llm.extract(df, "{prompt}", FIELDS, max_requests=1, **call).select("id", "fields").collect())
    assert (long.fields.value.total, len(long.fields.value["items"])) == (77, 40)
    assert huge.fields.error.message.endswith("Split it into several rows.")
    stored = [pq.read_table(file).to_pylist() for file in tmp_path.glob("spark-llm-format-3/*/*/*.parquet")]
    assert ("Acme" in str(stored), "Nothing is said" in str(stored)) == (True, False)


def test_on_our_own_server_chunks_are_counted_estimated_and_shown_the_examples(spark, llm, server):
    texts, fields = ["One two 3. " * 300, "Just 4."], "counts array<int> COMMENT 'how many'"
    df, options = prompts(spark, texts), {"examples": [("Two cats.", {"counts": [2]})]}
    cost = llm.estimate(df, "{prompt}", verb="extract", schema=fields, **options)
    control(server, "DELETE")
    rows = sorted(llm.extract(df, "{prompt}", fields, cache=False, evidence=True, **options).collect())
    assert [row.fields.counts for row in rows] == [[3], [4]]
    assert all(0 < row.fields_evidence[0].probability < 1 for row in rows)
    seen = control(server)
    assert seen["refused"] == 0
    assert 5 < seen["requests"] == cost.requests + 1, "one more shows that the repeated number is one item"
    assert all("how many" in body["messages"][-3]["content"] for body in seen["recent"])
    with pytest.raises(ConfigError, match="already has a column 'fields_evidence'"):
        llm.extract(df.withColumnRenamed("id", "fields_evidence"), "{prompt}", "a int", evidence=True)
