import datetime
import logging
import resource
import time
from decimal import Decimal

import pandas as pd
import psutil
import pydantic
import pytest
from pyspark.errors import AnalysisException, PythonException
from pyspark.sql import Row
from pyspark.sql import functions as F

from spark_llm import ConfigError, InferenceError, ServerLostError
from spark_llm.errors import unwrapping
from spark_llm.spark.session_settings import tuned
from tests.local.conftest import CAPACITY
from tests.support import answers, control, numbered, prompts, simulated, wait_until

TOO_LONG = "word " * 400
SMALL_BATCHES = {"spark.sql.execution.arrow.maxRecordsPerBatch": "3"}


@pytest.mark.core
def test_every_row_comes_out_beside_its_own_answer(spark, llm, server):
    texts = [None if n % 7 == 0 else f"row {n} é🙂 [sim:tokens={5 + n * 37 % 60}]" for n in range(300)]
    with tuned(spark, SMALL_BATCHES):
        assert answers(prompts(spark, texts, 2), llm.udf()("prompt")) == texts
    assert control(server)["requests"] == sum(text is not None for text in texts)


@pytest.mark.parametrize("tasks", [1, 8])
def test_the_window_follows_the_servers_capacity_across_batches_and_tasks(spark, llm, server, tasks):
    with tuned(spark, SMALL_BATCHES):
        answers(numbered(spark, 400, tasks, "[sim:delay=0.1] "), llm.udf(cache=False)("prompt"))
    assert CAPACITY < control(server)["peak_in_flight"] <= 2 * CAPACITY


@pytest.mark.core
def test_details_and_an_over_long_prompt(spark, llm, caplog):
    before = llm.stats()
    good, long, cut, null = answers(
        prompts(spark, ["two words", TOO_LONG, "a b c d e", None]), llm.udf(details=True, max_tokens=3)("prompt")
    )
    assert good.asDict() == {
        **{"value": "two words", "text": "two words", "reasoning": None, "finish_reason": "stop"},
        **{"prompt_tokens": 4, "completion_tokens": 2, "truncated": False, "reused": False, "error": None},
    }
    assert (long.value, long.error.kind, cut.value, cut.finish_reason, null) == (
        None,
        "too_long",
        "a b c",
        "length",
        None,
    )
    after = llm.stats()
    assert (after.rows - before.rows, after.cut_off - before.cut_off) == (4, 1)
    assert after.errors["too_long"] - before.errors.get("too_long", 0) == 1


def test_errors_reach_the_driver_unwrapped_and_without_the_rows_text(spark, caplog):
    df = prompts(spark, ["fine", f"confidential {TOO_LONG}"])
    with pytest.raises(InferenceError, match=r"^A row failed with too_long") as caught:  # noqa: SIM117
        with caplog.at_level(logging.INFO, "spark_llm"), simulated(spark, engine_args={"max_model_len": 99}) as llm:
            answers(df, llm.udf()("prompt"))
            answers(df, llm.udf(on_error="raise")("prompt"))
    assert "A row failed with too_long, and is null" in caplog.text
    assert "truncate=True" in caplog.text
    assert "confidential" not in caplog.text + str(caught.value) + str(llm.logs())


def test_max_error_rate_is_over_the_job_so_a_run_of_bad_rows_is_no_reason_to_stop(spark, llm):
    df = numbered(spark, 400, 4).withColumn("prompt", F.when(F.col("id") < 100, TOO_LONG).otherwise(F.col("prompt")))
    assert answers(df, llm.udf(max_error_rate=0.25)("prompt")).count(None) == 100
    with pytest.raises(InferenceError, match=r"100 of 400 rows failed \(25.0%\)"), unwrapping():
        answers(df, llm.udf(max_error_rate=0.2)("prompt"))


def test_max_error_rate_holds_for_each_column_of_one_udf(spark, llm):
    df, udf = (
        numbered(spark, 8, 2).withColumn("bad", F.when(F.col("id") < 6, TOO_LONG).otherwise("ok")),
        llm.udf(max_error_rate=0.1),
    )
    for names in (("bad", "prompt"), ("prompt", "bad")):
        with pytest.raises(InferenceError, match="6 of 8 rows failed"), unwrapping():
            df.select(*map(udf, names)).collect()


def test_on_demand_a_new_start_gives_a_failed_server_another_chance(spark, tmp_path):
    (fault := tmp_path / "fault").write_text("OSError: No space left on device")
    df = prompts(spark, ["a"])
    with simulated(spark, on_demand=True, sim={"fail_with": fault}) as llm:
        with pytest.raises(PythonException, match="disk_full"):
            answers(df, llm.udf()("prompt"))
        fault.unlink()
        assert answers(df, llm.start().udf()("prompt")) == ["a"]


def test_a_flaky_server_loses_no_row(spark, llm, server):
    control(server, "POST", fail_rate=0.2, reset_rate=0.05)
    before = llm.stats().retries
    assert answers(numbered(spark, 300, 2), llm.udf(cache=False)("prompt")) == [f"row {n}" for n in range(300)]
    assert llm.stats().retries - before > 40


VALUES = (
    "select 0 id, {big} n, 2.5d d, cast(0.1 as float) f, 1e10 e, 12.50 dec, true b, date'2024-02-29' day, "
    "timestamp'2024-02-29 10:00:00' t, array(1, null) ns, array('a', 'é\"') ss, "
    "named_struct('x', named_struct('y', 7)) s, map('k', 1) m, 'p' `first name`, 'q' `a.b`, cast('bytes' as binary) bin"
)
FIELDS = "{n}|{d}|{f}|{dec}|{b}|{day}|{t}|{ns}|{ss}|{s.x.y}|{s}|{m}|{first name}|{`a.b`}|{bin}"
RENDERED = (
    "{}|2.5|0.1|12.50|true|2024-02-29|2024-02-29 10:00:00|[1, null]|"
    '["a", "é\\""]|7|{{"x": {{"y": 7}}}}|{{"k": 1}}|p|q|bytes'
)


@pytest.mark.core
def test_values_render_as_a_person_would_expect_from_python_and_from_sql(spark, llm):
    rows = [spark.sql(VALUES.format(big=big)) for big in ("3L", "9007199254740993L", "cast(null as bigint)")]
    df = rows[0].union(rows[1]).union(rows[2]).repartition(1)
    udf = llm.udf(FIELDS)
    assert set(answers(df, udf())) == {RENDERED.format(3), RENDERED.format(9007199254740993), None}
    spark.udf.register("render", udf)
    in_sql = F.expr("render(n, d, f, dec, b, day, t, ns, ss, s.x.y, s, m, `first name`, `a.b`, bin)")
    # pandas has rounded the large one by then, so it is refused rather than sent wrong.
    assert set(answers(df, in_sql)) == {RENDERED.format(3), None}


@pytest.mark.core
def test_text_that_looks_like_a_timestamp_or_a_marker_is_not_altered(spark, llm):
    text = "costs 1000~q7z~ each 2024-02-29 10:00:00.000000"
    df = spark.sql(
        f"select 0 id, '{text}' a, named_struct('at', array(timestamp'2024-02-29 10:00:00.50'), 'text', '{text}') b"
    )
    assert answers(df, llm.udf("{a} {b}")()) == [f'{text} {{"at": ["2024-02-29 10:00:00.5"], "text": "{text}"}}']


@pytest.mark.core
def test_invalid_utf_8_in_sql_costs_its_row_or_names_its_fix(spark, llm):
    spark.udf.register("say", llm.udf(details=True))
    df = spark.sql("select id, string(unhex(x)) as text from values (0, '61'), (1, 'FF62') as t(id, x)").coalesce(1)
    if pd.__version__ >= "3":
        good, bad = answers(df, F.expr("say(text)"))
        assert (good.value, bad.error.kind) == ("a", "bad_input")
    else:
        with pytest.raises(PythonException, match=r"not valid UTF-8.*cast\(x as binary\)"):
            answers(df, F.expr("say(text)"))
    good, bad = answers(df, F.expr("say(cast(text as binary))"))
    assert (good.value, bad.error.kind) == ("a", "bad_input")


@pytest.mark.core
def test_bytes_that_are_not_utf_8_are_never_replaced(spark, llm):
    df = spark.sql("select * from values (0, unhex('C2A33530EFBFBD')), (1, unhex('A33530')) as t(id, price)")
    for column in (F.col("price"), F.col("price").cast("string"), F.array(F.col("price").cast("string"))):
        good, bad = answers(df, llm.udf("Pay {price}", details=True)(column))
        assert "£50\ufffd" in good.value
        assert bad.error.kind == "bad_input"


def test_fields_can_be_rebound_and_a_missing_one_fails_on_the_driver(spark, llm):
    df, udf = prompts(spark, ["x"]), llm.udf("{id} {title}")
    assert answers(df, udf(title=F.upper("prompt"))) == ["0 X"]
    with pytest.raises(AnalysisException, match="title"):
        df.select(udf())
    with pytest.raises(ConfigError, match="Did you mean 'title'"):
        udf(titel="prompt")
    with pytest.raises(ConfigError, match="one column for each"):
        llm.udf()()


def test_chat_messages_and_options_as_columns(spark, llm, server):
    turns = [Row(role="user", content="hi"), Row(role="assistant", content="ho"), Row(role="user", content="a b c")]
    df = spark.createDataFrame(
        [
            (0, turns, "Be brief", 2, 2**60 + 1, "tuned"),
            (1, turns, None, None, None, "absent"),
            (2, turns, None, -1, None, None),
        ],
        "id long, chat array<struct<role string, content string>>, rule string, cap int, seed long, lora string",
    ).coalesce(1)
    udf = llm.udf(system=df.rule, max_tokens=df.cap, seed=df.seed, temperature=1, adapter=df.lora, details=True)
    first, *others = answers(df, udf("chat"))
    assert [first.value, *(other.error.kind for other in others)] == ["a b", "bad_input", "bad_input"]
    (sent,) = [body for body in control(server)["recent"] if body["model"] == "tuned"]
    assert ([turn["content"] for turn in sent["messages"]], sent["seed"]) == (
        ["Be brief", "hi", "ho", "a b c"],
        2**60 + 1,
    )


TYPED = (
    "n bigint, price decimal(38,2), day date, at timestamp, tags array<string>, "
    "inner struct<big: bigint>, m map<string,int>"
)
SAID = (
    '[sim:say]{"n": 9223372036854775807, "price": 123456789012345678901234567890.12, "day": "1999-12-31", '
    '"at": "2024-02-29T12:00:00+02:00", "tags": ["a", null], "inner": {"big": 9007199254740993}, "m": {"k": 1}}'
)


@pytest.mark.core
@pytest.mark.parametrize("way", ["udf", "sql", "generate"])
def test_typed_answers_arrive_exactly(spark, llm, way):
    df = prompts(spark, [SAID, "[sim:say]no", None])
    if way == "generate":
        done = llm.generate(df, "{prompt}", schema=TYPED)
    else:
        spark.udf.register("typed", llm.udf(schema=TYPED))
        done = df.withColumn("answer", llm.udf(schema=TYPED)("prompt") if way == "udf" else F.expr("typed(prompt)"))
    good, bad, null = answers(done, F.col("answer"))
    assert (good.n, good.inner.big, good.price) == (2**63 - 1, 2**53 + 1, Decimal("123456789012345678901234567890.12"))
    assert (good.day, good.tags, good.m) == (datetime.date(1999, 12, 31), ["a", None], {"k": 1})
    assert good.at.astimezone(datetime.timezone.utc).isoformat() == "2024-02-29T10:00:00+00:00"
    assert [bad and set(bad), null and set(null)] == [{None} if way == "sql" else None] * 2


def test_bad_ddl_and_a_wrong_count_of_sql_arguments_are_named(spark, llm):
    with pytest.raises(ConfigError, match="not valid DDL"):
        llm.udf(schema="a strng")
    assert llm.udf(schema="array<int>").returnType.simpleString() == "array<int>"
    spark.udf.register("two", llm.udf("{a} {b}"))
    with pytest.raises(PythonException, match="takes 2 arguments and got 1"):
        spark.sql("select two('x')").collect()


def test_sparks_second_evaluation_is_free_and_filters_are_still_pushed_down(spark, llm, server):
    df = numbered(spark, 100, 2, "cached ")
    repeated = df.union(df).withColumn("a", llm.udf()("prompt")).filter("a != ''").orderBy("a")
    assert len(repeated.collect()) == 200
    assert control(server)["requests"] == 100
    df.withColumn("a", llm.udf(cache=False)("prompt")).filter("id = 5").collect()
    assert control(server)["requests"] == 101


def test_sampled_duplicates_stay_independent_unless_seeded(spark, llm, server):
    df = prompts(spark, ["same"] * 20)
    assert not llm.udf(temperature=1).deterministic
    assert (
        len({row.a for row in df.withColumn("a", llm.udf(temperature=1)("prompt")).filter("a != ''").collect()}) == 20
    )
    assert len(set(answers(df, llm.udf(temperature=1, seed=1)("prompt")))) == 1
    assert control(server)["requests"] == 21


def test_one_bad_row_does_not_spoil_a_batch_of_embeddings(spark):
    texts = [f"text {n}" for n in range(100)]
    texts[3:5] = TOO_LONG, None
    with simulated(spark, sim={"kind": "embedding"}, engine_args={"max_model_len": 99}) as llm:
        vectors = answers(prompts(spark, texts), llm.embed_udf(dimensions=8)("prompt"))
        assert [vector and len(vector) for vector in vectors] == [8] * 3 + [None] * 2 + [8] * 95
        assert control(llm.servers()[0])["requests"] < 45
        before = llm.stats().truncated
        assert None not in answers(prompts(spark, [*texts[:4], "a " * 150]), llm.embed_udf(truncate=True)("prompt"))
        assert llm.stats().truncated - before == 2
        spark.udf.register("score", llm.score_udf(details=True))
        assert spark.sql("select score('a b', 'b c').value").first()[0] == 0.5
        with pytest.raises(PythonException, match="embed_udf"):
            answers(prompts(spark, ["x"]), llm.udf()("prompt"))


def test_streaming_pays_no_start_and_leaks_no_connection_for_each_batch(spark, llm, server, tmp_path):
    for n in range(5):
        (tmp_path / f"{n}.txt").write_text(f"line {n}")
    supervisor, seen = psutil.Process(server.pid).parent(), []

    def sink(batch, number):
        seen.append((batch.collect()[0].answer, supervisor.num_fds()))

    stream = spark.readStream.option("maxFilesPerTrigger", 1).text(str(tmp_path))
    query = (
        stream.select(llm.udf()("value").alias("answer"))
        .writeStream.foreachBatch(sink)
        .trigger(availableNow=True)
        .start()
    )
    query.awaitTermination()
    assert sorted(answer for answer, _ in seen) == [f"line {n}" for n in range(5)]
    assert seen[-1][1] <= seen[0][1] + 2
    assert llm.servers()[0].pid == server.pid


def test_a_task_gets_an_openai_client_for_its_executors_server(spark, llm):
    def twice(texts):
        with llm.openai_client() as client:
            for text in texts:
                for _ in range(2):
                    messages = [{"role": "user", "content": f"{text}!"}]
                    text = (
                        client.chat.completions.create(model="sim", messages=messages, temperature=0)
                        .choices[0]
                        .message.content
                    )
                yield text

    assert spark.sparkContext.parallelize(["a", "b"], 1).mapPartitions(twice).collect() == ["a!!", "b!!"]
    with pytest.raises(ConfigError, match="inside a Spark task"):
        llm.openai_client()


def test_a_low_open_file_limit_slows_the_job_and_does_not_fail_it(spark, llm, server):
    supervisor = psutil.Process(server.pid).parent()
    before = supervisor.rlimit(resource.RLIMIT_NOFILE)
    engine = psutil.Process(server.pid)  # its idle connections expire; the listener and the health check stay
    wait_until(lambda: sum(one.laddr == server.socket for one in engine.net_connections("unix")) <= 3)
    supervisor.rlimit(resource.RLIMIT_NOFILE, (supervisor.num_fds() + 8, before[1]))
    try:
        # Rows share connections once answers with the same options have been short, also in an earlier test.
        df = numbered(spark, 200, 1, "[sim:delay=0.02][sim:tokens=40] ")
        assert None not in answers(df, llm.udf(cache=False, max_tokens=41)("prompt"))
        supervisor.rlimit(resource.RLIMIT_NOFILE, (3, before[1]))
        time.sleep(2.5)  # each of its periodic looks at the host fails once
    finally:
        supervisor.rlimit(resource.RLIMIT_NOFILE, before)
    seen = control(server)
    assert seen["http_requests"] == 200
    assert seen["peak_in_flight"] < CAPACITY
    assert llm.servers()[0].pid == server.pid


def test_a_stage_in_which_every_row_fails_raises(spark, llm):
    df = numbered(spark, 40, 4).withColumn("prompt", F.when(F.col("id") < 20, TOO_LONG))
    with pytest.raises(InferenceError, match=r"All 20 rows failed.*too_long"), unwrapping():
        answers(df, llm.udf()("prompt"))
    assert answers(df, llm.udf(max_error_rate=1)("prompt")) == [None] * 40
    assert answers(df.where("id > 0"), llm.udf()("prompt")) == [None] * 39


@pytest.mark.core
@pytest.mark.parametrize("zone", ["America/New_York", "+05:30"])
def test_a_time_without_an_offset_is_in_the_sessions_zone(spark, llm, zone):
    said = '[sim:say]{"at": "2024-02-29T21:00:00", "all": ["2024-03-10 02:30", "2024-02-29T21:00:00Z"]}'
    df, schema = prompts(spark, [said]), "at timestamp, all array<timestamp>"
    same = "answer = named_struct('at', timestamp'2024-02-29 21:00', 'all', "
    same += "array(timestamp'2024-03-10 02:30', timestamp'2024-02-29 21:00:00Z'))"
    udf = llm.udf(schema=schema)
    with tuned(spark, {"spark.sql.session.timeZone": zone}):
        for done in (df.withColumn("answer", udf("prompt")), llm.generate(df, "{prompt}", schema=schema)):
            assert done.selectExpr(same).first()[0]


@pytest.mark.core
@pytest.mark.filterwarnings("ignore:Pydantic V1 style")
def test_pydantics_validators_run(spark, llm):
    class Line(pydantic.BaseModel):
        total: float
        vendor: str

        @pydantic.validator("total")
        def is_positive(cls, total):
            if total <= 0:
                raise ValueError("must be above 0")
            return total

        @pydantic.validator("vendor")
        def in_capitals(cls, vendor):
            return vendor.upper()

    class Invoice(pydantic.BaseModel):
        lines: list[Line]

    df = prompts(spark, [f'[sim:say]{{"lines": [{{"total": {total}, "vendor": "a"}}]}}' for total in (5, -5)])
    good, bad = answers(df, llm.udf(schema=Invoice, details=True)("prompt"))
    assert good.value.lines == [(5, "A")]
    assert (bad.value, bad.error.kind) == (None, "invalid_output")
    assert "must be above 0" in bad.error.message


@pytest.mark.core
def test_a_columns_name_in_the_system_prompt_is_refused(spark, llm, server):
    df = prompts(spark, ["a"]).withColumn("gold", F.lit("b"))
    for call in (
        lambda: answers(df, llm.udf(system="Compare with {gold}.")("prompt")),
        lambda: llm.udf("{gold}", system="Compare with {gold}."),
        lambda: llm.generate(df, "{prompt}", system="Compare with {gold}."),
        lambda: llm.summarize(df, "{prompt}", "Compare with {gold}."),
        lambda: llm.classify(df, "{prompt}", {"same": "as {gold}", "other": ""}),
    ):
        with pytest.raises(ConfigError, match=r"Move \{gold\} into the template"), unwrapping():
            call()
    assert control(server)["requests"] == 0
    for system in ("Reply as {name}.", F.lit("Write {gold}.")):
        assert answers(df, llm.udf(system=system)("prompt")) == ["a"]


def test_a_function_from_before_a_restart_says_so(spark):
    llm = simulated(spark, "restarted").start()
    earlier = llm.udf()
    llm.stop()
    with pytest.raises(ServerLostError, match=r"Call llm.udf\(\) again after start"), llm:
        answers(prompts(spark, ["a"]), earlier("prompt"))
