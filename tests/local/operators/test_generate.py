import itertools
import json
import logging
import random
import re
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pandas as pd
import pytest
from pyspark.sql import functions as F

from spark_llm import ConfigError, InferenceError
from spark_llm.execution import plan
from spark_llm.requests.frames.columns import IDENTITY
from spark_llm.requests.frames.parts import Part
from tests.support import answers, control, in_background, numbered, of, prompts, sent, wait_until
from tests.unit.answering import recipe_for


@pytest.mark.core
def test_duplicates_are_paid_once_and_every_row_and_column_comes_back(spark, llm, server):
    texts = [None if n % 10 == 0 else f"text {n % 7}" for n in range(200)]
    df = prompts(spark, texts, 2).select(
        "*", F.create_map(F.lit("k"), "id").alias("key"), F.lit(1).alias("a.b"), F.lit(2).alias("a.b")
    )
    before = llm.stats()
    done = llm.generate(df, "Q: {prompt}", cache=False)
    assert done.columns == ["id", "prompt", "key", "a.b", "a.b", "answer"]
    assert [(row[2], row.answer) for row in sorted(done.collect())] == [
        ({"k": n}, t and f"Q: {t}") for n, t in enumerate(texts)
    ]
    assert sent(server) == 7
    after = llm.stats()
    assert after.rows - before.rows == 200
    assert after.skipped - before.skipped == 20
    assert after.reused_rows - before.reused_rows == 173


def test_details_have_the_same_shape_as_the_udfs(spark, llm):
    df = prompts(spark, ["a", None, "word " * 400])
    options = {"choices": ["x y", "x", "z"], "details": True, "cache": False}
    assert of(llm.generate(df, "{prompt}", **options)) == answers(df, llm.udf("{prompt}", **options)())


def test_an_input_that_changes_between_evaluations_gets_its_own_answers(spark, llm):
    unstable = F.udf(lambda: str(random.random())).asNondeterministic()
    rows = llm.generate(spark.range(50, numPartitions=2).select(unstable().alias("x")).limit(40), "{x}").collect()
    assert len(rows) == 40
    assert all(row.answer == row.x for row in rows)


def test_shared_prefixes_go_together_and_a_prefix_common_to_all_does_not_make_one_partition(spark):
    texts = [f"{'rule ' * 300} {f'doc{doc} ' * 100} question {n}" for doc in range(8) for n in range(10)]
    random.Random(0).shuffle(texts)
    part = Part(0, recipe_for("{prompt}"))
    requests = plan.stacked(plan.keyed(prompts(spark, texts), [part]), [part], [*IDENTITY, "request"])
    partitions = plan.in_prefix_order(plan.with_blocks(requests), 4).rdd.glom().collect()
    assert [len(partition) for partition in partitions] == [20] * 4
    order = [re.search(r"doc\d", row.request)[0] for partition in partitions for row in partition]
    assert len(list(itertools.groupby(order))) == 8


def test_bad_calls_fail_before_any_request(spark, llm, server):
    df = prompts(spark, ["a"])
    for call, message in [
        (lambda: llm.generate(df, "{promt}"), "promt"),
        (lambda: llm.generate(df, "{prompt}", output="ID"), "already has a column"),
        (lambda: llm.generate(pd.DataFrame(), "{prompt}"), "Spark DataFrame"),
        (lambda: llm.generate(df, "{prompt}", checkpoint_interval=0), "positive"),
    ]:
        with pytest.raises(ConfigError, match=message):
            call()
    assert llm.generate(df.limit(0), "{prompt}").count() == sent(server) == 0


def test_row_errors_are_bounded_over_the_whole_frame(spark, llm):
    df = prompts(spark, ["word " * 400] * 3 + ["fine"] * 7)
    assert of(llm.generate(df, "{prompt}", max_error_rate=0.3)).count(None) == 3
    with pytest.raises(InferenceError, match="3 of 10 rows failed"):
        llm.generate(df, "{prompt}", max_error_rate=0.2)


def test_a_conversation_reaches_the_model_as_one(spark, llm, server, tmp_path):
    parts = [{"type": "text", "text": "Look"}, {"type": "image_url", "image_url": {"url": "data:image/png;base64,AA"}}]
    chats = [
        [{"role": "system", "content": "S", "weight": 0.5}, {"role": "user", "content": one}] for one in ("Hi", parts)
    ]
    (tmp_path / "in.jsonl").write_text("\n".join(json.dumps({"id": n, "chat": chat}) for n, chat in enumerate(chats)))
    df = spark.read.json(str(tmp_path / "in.jsonl"))
    assert of(llm.generate(df, "{chat}", cache=False)) == ["Hi", "Look"]
    assert sorted((body["messages"] for body in control(server)["recent"]), key=lambda chat: len(str(chat))) == chats
    assert llm.estimate(df, "{chat}").prompt_tokens == 6 + 6 + 64


def test_two_calls_at_once_each_count_their_own_rows(spark, llm, caplog):
    def run(rows):
        return llm.generate(prompts(spark, [f"[sim:delay=2] {rows} {n % 10}" for n in range(rows)]), "{prompt}")

    before = llm.stats()
    with caplog.at_level(logging.INFO, "spark_llm"), ThreadPoolExecutor(2) as pool:
        list(pool.map(run, (30, 50)))
    after = llm.stats()
    assert (after.rows - before.rows, after.reused_rows - before.reused_rows) == (80, 60)
    summaries = re.findall(r"Done in .*rows: (\d+); reused: (\d+);.*completion tokens: (\d+)", caplog.text)
    assert sorted(summaries) == [("30", "20", "30"), ("50", "40", "30")]


def test_what_truncation_cuts_is_counted(spark, llm):
    before = llm.stats().truncated
    done = llm.generate(prompts(spark, ["word " * 400, "short"]), "{prompt}", truncate=True, max_tokens=9, details=True)
    assert [answer.truncated for answer in of(done)] == [True, False]
    assert llm.stats().truncated - before == 1


def test_estimate_is_close_and_pays_for_a_small_sample(spark, llm, server):
    documents = [f"{f'document{n} ' * 100} question {q} [sim:tokens=9]" for n in range(100) for q in range(4)]
    found = llm.estimate(prompts(spark, documents * 2 + [f"{n} " * 400 for n in range(20)], 2), "{prompt}")
    assert (found.rows, found.requests, round(found.duplicate_share, 2)) == (820, 420, 0.49)
    assert found.prompt_tokens == 400 * 105
    assert found.completion_tokens == 400 * 9
    assert found.too_long_rows == 20
    assert 0.6 < found.prefix_share < 0.8
    assert (found.seconds > 0, found.filled_server) == (True, False)
    assert sent(server) <= 20


def test_a_call_in_which_every_row_fails_raises(spark, llm):
    with pytest.raises(InferenceError, match=r"All 20 rows failed.*too_long"):
        llm.generate(prompts(spark, [f"{n} " * 400 for n in range(20)] + [None]), "{prompt}")


def test_an_answer_is_cut_only_at_the_users_own_limit(spark, llm):
    df = prompts(spark, ["word " * 289 + "[sim:say]The total is not 5 but 500"])
    for options in ({}, {"max_tokens": 50}):
        (answer,) = of(llm.generate(df, "{prompt}", details=True, **options))
        assert (answer.value, answer.error.kind) == (None, "cut_off")
        assert answer.text == "The total"
        assert "context of 300" in answer.error.message
    assert of(llm.generate(df, "{prompt}", max_tokens=1)) == ["The"]


def test_calls_in_a_loop_do_not_square_the_plans_size(spark, llm):
    df = prompts(spark, ["a"])
    for number in range(3):
        df = llm.generate(df, "{prompt}", output=f"answer_{number}")
    assert df._jdf.queryExecution().optimizedPlan().stats().sizeInBytes() < 2**70


def test_a_template_reads_the_columns_of_an_aliased_join(spark, llm):
    one = spark.createDataFrame([(1, "x")], "id long, p string")
    joined = one.alias("a").crossJoin(one.selectExpr("upper(p) p").alias("b"))
    assert llm.generate(joined, "{a.p} vs {b.p}").collect() == [(1, "x", "X", "x vs X")]


def test_an_interrupt_stops_the_requests(spark, llm, server):
    def interrupt():
        wait_until(lambda: control(server)["in_flight"])
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    usual = signal.signal(signal.SIGINT, signal.default_int_handler)  # as Jupyter sets it, in place of PySpark's
    try:
        in_background(interrupt)
        with pytest.raises(KeyboardInterrupt):
            llm.generate(numbered(spark, 500, 1, "[sim:delay=600] "), "{prompt}")
    finally:
        signal.signal(signal.SIGINT, usual)
    wait_until(lambda: not control(server)["in_flight"])
