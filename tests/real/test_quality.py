"""A few rows of the benchmark `quality`, on a model that is good enough to show a difference."""

import pytest

from benchmarks.field_tasks import TASKS, spread_out
from spark_llm import ServerManager
from tests.support import QUALITY_MODEL, ROOT, of, prompts, spark_session

INVOICES = TASKS["invoices"]


@pytest.fixture(scope="module")
def spark():
    with spark_session("local[2]", {"spark.sql.shuffle.partitions": "2"}) as session:
        yield session


@pytest.fixture(scope="module")
def llm(spark):
    with ServerManager(spark, QUALITY_MODEL, engine_args={"max_model_len": 1024}) as manager:
        yield manager


@pytest.fixture(scope="module")
def reviews(spark):
    return spark.read.json(str(ROOT / "examples/reviews.jsonl"))


def test_fields_that_are_stated_are_found_and_with_examples_others_are_left_null(spark, llm):
    texts, wanted = zip(*INVOICES.rows(4), strict=True)
    df = prompts(spark, texts).withColumnRenamed("prompt", "text")
    found = of(llm.generate(df, INVOICES.template, schema=INVOICES.model))
    missed = [
        name
        for one, fields in zip(found, wanted, strict=True)
        for name in fields
        if fields[name] not in (None, one[name])
    ]
    assert missed == []
    found = of(llm.generate(df, INVOICES.template, schema=INVOICES.ddl, examples=INVOICES.rows(4, seed=1)))
    assert [one.vendor for one in found] == [fields["vendor"] for fields in wanted]
    absent = [one[name] for one, fields in zip(found, wanted, strict=True) for name in fields if fields[name] is None]
    assert absent.count(None) >= len(absent) / 2
    # This model invents an order number for the first text, which only `extract` can check.
    found = sorted(llm.extract(df, "{text}", INVOICES.ddl, examples=INVOICES.rows(4, seed=1)).collect())
    assert [row.fields.po_number for row in found] == [fields["po_number"] for fields in wanted]


def test_a_calibrated_filter_drops_the_rows_that_it_should(llm, reviews):
    labelled = reviews.where("id > 10").selectExpr("review", "sentiment = 'positive' as label")
    question = 'Review: "{review}"\n\nIs this review positive?'
    kept = llm.filter(reviews.where("id <= 10"), question, calibrate=labelled).collect()
    assert sum(row.sentiment == "positive" for row in kept) >= 4
    assert sum(row.sentiment == "negative" for row in kept) <= 1


def test_classify_with_examples_uses_both_labels(llm, reviews):
    examples = [("It broke within a week.", "negative"), ("Works perfectly, thank you.", "positive")]
    done = llm.classify(reviews, "{review}", ["positive", "negative"], examples=examples)
    assert done.where("label = sentiment").count() >= 17


def test_extract_finds_the_fields_of_a_short_and_of_a_long_document(spark, llm):
    ((text, wanted),) = INVOICES.rows(3)[2:]
    texts = [text, spread_out(text, words=250, seed=0)]
    done = llm.extract(prompts(spark, texts), "{prompt}", INVOICES.described_ddl, evidence=True, chunk_tokens=150)
    short, long = sorted(done.collect(), key=lambda row: len(row.prompt))
    assert short.fields.asDict() == wanted
    assert long.fields.vendor == wanted["vendor"]
    for row in (short, long):
        assert sum(row.fields[name] == value for name, value in wanted.items()) >= 2
        places = {one.field: row.prompt[one.start : one.end] for one in row.fields_evidence if one.kept}
        assert (places["vendor"], places["po_number"]) == (wanted["vendor"], wanted["po_number"])


def test_join_ranks_the_same_products_first_and_deduplicate_groups_them(spark, llm):
    titles = ["Sony WH-1000XM5 headphones", "Bosch electric kettle 1.7 l"]
    others = ["SONY WH1000XM5 wireless headphones", "Kettle, Bosch, 1.7 litres", "Oak dining table"]
    shown = [("Wool socks", False), ("Camera Canon EOS-R50", True)]
    examples = [({"left.prompt": "Canon EOS R50 camera", "right.prompt": other}, answer) for other, answer in shown]
    same = 'Is "{left.prompt}" the same product as "{right.prompt}"?'
    pairs = llm.join(
        prompts(spark, titles), prompts(spark, others), same, examples=examples, probability="p", threshold=0
    )
    best = pairs.orderBy("p", ascending=False).select("left.id", "right.id").take(2)
    assert sorted(best) == [(0, 0), (1, 1)]
    done = llm.deduplicate(prompts(spark, [titles[0], others[0], others[2]]), same, examples=examples, threshold=0.6)
    first, second, third = (row.group for row in sorted(done.collect()))
    assert first == second != third
