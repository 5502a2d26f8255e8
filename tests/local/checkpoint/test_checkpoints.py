import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyspark.sql import functions as F

from spark_llm import Checkpoint, ConfigError, Endpoint, ServerLostError, SparkLLMError
from spark_llm.checkpoint import commits
from tests.fixtures import calls
from tests.support import ROOT, control, in_background, mock_server, numbered, of, prompts, sent, simulated, wait_until

FIXTURES = ROOT / "tests/fixtures"


@pytest.mark.core
def test_a_checkpoint_pays_only_for_what_is_new_or_changed(spark, llm, server, tmp_path):
    def run(rows, template="{prompt}", **options):
        return of(llm.generate(numbered(spark, rows, 2), template, checkpoint=tmp_path, cache=False, **options))

    assert (run(20), sent(server)) == ([f"row {n}" for n in range(20)], 20)
    assert (run(20, details=True, temperature=0)[3].value, sent(server)) == ("row 3", 0)
    assert (run(25)[-1], sent(server)) == ("row 24", 5)
    assert (run(2, "New {prompt}"), sent(server)) == (["New row 0", "New row 1"], 2)
    assert (run(2, max_tokens=1), sent(server)) == (["row", "row"], 2)


def test_sampled_duplicates_stay_apart_and_resume(spark, llm, server, tmp_path):
    def run(rows):
        return set(of(llm.generate(prompts(spark, ["same"] * rows), "{prompt}", temperature=1, checkpoint=tmp_path)))

    first = run(10)
    assert (len(first), sent(server)) == (10, 10)
    assert first < run(12)
    assert sent(server) == 2


def test_passing_errors_are_tried_again_and_permanent_ones_kept_until_the_context_grows(spark, llm, server, tmp_path):
    df = prompts(spark, ["[sim:status=500][sim:times=5] flaky", "word " * 400])

    def kinds(servers):
        done = servers.generate(df, "{prompt}", checkpoint=tmp_path, details=True, cache=False, max_tokens=9)
        return [answer.error and answer.error.kind for answer in of(done)]

    assert kinds(llm) == ["server_error", "too_long"]
    before = control(server)["requests"]
    assert kinds(llm) == [None, "too_long"]
    assert control(server)["requests"] - before == 1
    with simulated(spark, engine_args={"max_model_len": 999, "lora_modules": ["tuned=/adapters/tuned"]}) as roomier:
        assert kinds(roomier) == [None, None]
        assert roomier.stats().reused_rows == 1


def test_raising_max_tokens_pays_only_for_the_rows_that_were_cut_off(spark, llm, server, tmp_path):
    texts = [f"{n} a b c d e" if n < 5 else f"{n} a" for n in range(50)]

    def run(limit):
        return of(llm.generate(prompts(spark, texts), "{prompt}", checkpoint=tmp_path, cache=False, max_tokens=limit))

    cut = [text[:5] if n < 5 else text for n, text in enumerate(texts)]
    assert (run(3), sent(server)) == (cut, 50)
    assert (run(9), sent(server)) == (texts, 5)
    assert (run(3), sent(server)) == (cut, 0)
    assert (run(F.when(F.col("id") == 0, 4).when(F.col("id") == 1, 0)), sent(server)) == (
        ["0 a b c", None, *texts[2:]],
        1,
    )


@pytest.mark.parametrize("what", ["model", "adapter"])
def test_a_retrained_model_or_adapter_gets_no_stale_answer(spark, tmp_path, what):
    for name in ("model", "adapter"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "weights.safetensors").write_text("old")
    weights = tmp_path / what / "weights.safetensors"

    def cell():
        return simulated(spark, tmp_path / "model", engine_args={"lora_modules": [f"a={tmp_path}/adapter"]}).start()

    def paid(llm):
        control(llm.servers()[0], "DELETE")
        llm.generate(numbered(spark, 3, 1), "{prompt}", checkpoint=tmp_path / "saved", adapter="a")
        return sent(llm.servers()[0])

    with cell() as first:
        pid = first.servers()[0].pid
        assert paid(first) == 3
        weights.write_text("new")
        assert paid(first) == 0  # the server still has the old weights
        again = cell()
        assert (again.servers()[0].pid != pid, paid(again), paid(again)) == (True, 3, 0)

        weights.write_text("newer")
        with pytest.raises(ServerLostError, match="other files than those"):
            again.generate(prompts(spark, ["[sim:crash]"]), "{prompt}", checkpoint=tmp_path / "saved")


def test_the_result_is_the_rows_that_the_call_saw_and_holds_nothing_on_the_executors(spark, llm, tmp_path):
    def cached():
        return set(spark.sparkContext._jsc.getPersistentRDDs())

    source, before = str(tmp_path / "input"), cached()
    numbered(spark, 100, 2).write.parquet(source)
    done = llm.generate(spark.read.parquet(source), "{prompt}", checkpoint=tmp_path / "saved")
    assert cached() <= before
    for mode in ("append", "overwrite"):
        numbered(spark, 30, 1, "other ").write.mode(mode).parquet(source)
        assert of(done.select("id", "answer")) == [f"row {n}" for n in range(100)]


def test_an_input_that_has_to_be_read_again_and_has_changed_is_an_error(spark, llm, server, tmp_path):
    (keep := tmp_path / "keep").write_text("4")
    before = set(spark.sparkContext._jsc.getPersistentRDDs())
    df = numbered(spark, 4, 1, "[sim:delay=3] ").where(F.udf(lambda n: n < int(keep.read_text()), "boolean")("id"))
    job = in_background(lambda: llm.generate(df, "{prompt}", checkpoint=tmp_path / "saved"))
    wait_until(lambda: control(server)["in_flight"])
    keep.write_text("2")
    copies = spark.sparkContext._jsc.getPersistentRDDs()
    copies[min(set(copies) - before)].unpersist(True)  # as the loss of its executor would
    with pytest.raises(SparkLLMError, match="changed during the call"):
        job.result()


def test_a_column_that_parquet_cannot_hold_still_comes_back(spark, llm, tmp_path, caplog):
    df = prompts(spark, ["a"]).withColumn("gap", F.expr("make_interval(1, 0, 0, 2)"))
    done = llm.generate(df, "{prompt}", checkpoint=tmp_path)
    assert tuple(done.selectExpr("string(gap)", "answer").first()) == ("1 years 2 days", "a")
    assert "kept on the executors" in caplog.text


def test_a_copy_that_a_killed_program_left_goes_after_a_week(spark, llm, tmp_path):
    old, recent = (
        tmp_path / f"spark-llm-temporary/{day}T000000-a_b/part-0.parquet" for day in ("20200101", "29990101")
    )
    for file in (old, recent):
        file.parent.mkdir(parents=True)
        file.write_text("rows")
    llm.generate(prompts(spark, ["a"]), "{prompt}", checkpoint=tmp_path)
    assert (old.parent.exists(), recent.exists()) == (False, True)


def test_the_callers_job_group_cancels_it(spark, llm, server, tmp_path):
    def run():
        spark.sparkContext.setJobGroup("mine", "a cell")
        llm.generate(numbered(spark, 500, 1, "[sim:delay=600] "), "{prompt}", checkpoint=tmp_path)

    job = in_background(run)
    wait_until(lambda: control(server)["in_flight"])
    spark.sparkContext.cancelJobGroup("mine")
    assert "cancel" in str(job.exception(60))
    wait_until(lambda: not control(server)["in_flight"])


def test_a_damaged_file_costs_only_its_rows(spark, llm, server, tmp_path):
    for rows in (10, 14):
        llm.generate(numbered(spark, rows, 1), "{prompt}", checkpoint=tmp_path, cache=False)
    newest = max(tmp_path.glob("spark-llm-format-*/*/*commit*/*.parquet"), key=lambda path: path.stat().st_mtime)
    newest.write_bytes(newest.read_bytes()[:100])
    sent(server)
    done = llm.generate(numbered(spark, 14, 1), "{prompt}", checkpoint=tmp_path, cache=False)
    assert (of(done), sent(server)) == ([f"row {n}" for n in range(14)], 4)


def test_two_jobs_at_once_lose_and_double_nothing(spark, llm, server, tmp_path):
    def run(rows):
        df = numbered(spark, rows, 1, "[sim:delay=0.5] ")
        return of(llm.generate(df, "{prompt}", checkpoint=tmp_path, cache=False, temperature=1))

    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(run, (30, 40)))
    assert sent(server) == 70  # so the store has two answers to 30 of the requests
    results += [run(40), run(40)]
    assert [[int(text.split()[1]) for text in result] for result in results] == [
        list(range(n)) for n in (30, 40, 40, 40)
    ]
    assert (results[2] == results[3], sent(server)) == (True, 0)
    assert spark.conf.get("spark.sql.inMemoryColumnarStorage.batchSize") == "10000"


@pytest.mark.parametrize(
    ("name", "message"),
    [("sales/part-0.parquet", "holds something else"), ("spark-llm-format-4/a/b.parquet", "has format 4")],
)
def test_a_folder_that_is_not_ours_is_refused_and_left_alone(spark, llm, server, tmp_path, name, message):
    (tmp_path / name).parent.mkdir(parents=True)
    (tmp_path / name).write_text("precious")
    with pytest.raises(ConfigError, match=message):
        llm.generate(prompts(spark, ["a"]), "{prompt}", checkpoint=tmp_path)
    assert [path.read_text() for path in tmp_path.rglob("*") if path.is_file()] == ["precious"]
    assert sent(server) == 0


def test_a_checkpoint_that_cannot_be_written_is_refused_at_once(spark, llm, server, tmp_path):
    (tmp_path / "spark-llm-format-3").touch()  # root can write to a folder whatever its mode
    for path in (tmp_path, tmp_path / "spark-llm-format-3/below"):
        with pytest.raises(SparkLLMError, match=r"cannot be written.*holds is safe"):
            llm.generate(prompts(spark, ["a"]), "{prompt}", checkpoint=path)
    assert sent(server) == 0


def fixture_calls(spark, llm, path):
    """The calls that wrote the fixture. Neither they nor it may ever change."""
    df = spark.sql(
        "select * from values (0, 'plain', 1.5, date'2024-02-29'), (1, null, 2.0, null), "
        "(2, repeat('word ', 400), 3.0, date'2000-01-01') as t(id, text, price, day)"
    )
    template = "{text} {price} {day}"
    options = [
        {"details": True},
        {"schema": "n bigint, day date", "system": "S", "max_tokens": 9},
        {"choices": ["a", "b"]},
    ]
    return [of(llm.generate(df, template, checkpoint=path, cache=False, **one)) for one in options]


def test_format_1_still_opens(spark, llm, server, tmp_path):
    shutil.copytree(FIXTURES / "checkpoint-format-1", tmp_path / "old")
    text, typed, labels = fixture_calls(spark, llm, tmp_path / "old")
    assert sent(server) == 0
    assert [text[0].value, text[1].error.kind, text[2].error.kind] == ["plain 1.5 2024-02-29", "bad_input", "too_long"]
    assert (typed[0].n, str(typed[0].day), labels[0] in "ab") == (1, "2024-02-29", True)


@pytest.mark.core
def test_every_format_serves_the_calls_that_wrote_it(spark, tmp_path, caplog):
    with simulated(spark, engine_args=calls.ENGINE_ARGS) as llm:
        (server,) = llm.servers()
        for name, sampled in (
            ("format-3", "#35c4baae7bae"),
            ("format-2", "#42eda5ceaa6a"),
            ("format-1-options", "#218f24e323a1"),
        ):
            assert "format 1" not in caplog.text
            path = shutil.copytree(FIXTURES / f"checkpoint-{name}", tmp_path / name)
            control(server, "DELETE")
            plain, drawn, cut, _, labels = map(of, calls.with_engine_options(spark, llm, path))
            assert sent(server) == 0
            assert (plain[1:], cut[0], labels[:2]) == (
                ["one two three 2024-02-29 10:00:00.5", None],
                "one two",
                ["b", "b"],
            )
            assert f"{plain[0]} {sampled}" in drawn
        assert "This call sets dtype." in caplog.text
        assert list(map(of, calls.mangled_by_format_1(spark, llm, path))) == [["Hi"], ["costs 1000~q7z~ each"]]


def test_changed_bytes_without_hadoops_checksum_are_passed_over(spark, llm, server, tmp_path):
    df = prompts(spark, ["The total is 500"])
    llm.generate(df, "{prompt}", checkpoint=tmp_path, cache=False)
    (stored,) = tmp_path.glob("spark-llm-format-*/*/*commit*/*.parquet")
    stored.with_name(f".{stored.name}.crc").unlink()
    assert b"is 500" in stored.read_bytes()
    stored.write_bytes(stored.read_bytes().replace(b"is 500", b"is 900"))
    assert of(llm.generate(df, "{prompt}", checkpoint=tmp_path, cache=False)) == ["The total is 500"]


def test_the_copy_of_the_users_columns_is_private(spark, llm, tmp_path):
    llm.generate(prompts(spark, ["a"]).withColumn("ssn", F.lit("078-05-1120")), "{prompt}", checkpoint=tmp_path)
    holders = [file for file in tmp_path.rglob("*.parquet") if b"078-05-1120" in file.read_bytes()]
    assert [file.stat().st_mode & 0o077 for file in holders] == [0]


@pytest.mark.parametrize(
    "name", ["out/_checkpoint", "new/.saved", "out/checkpoint", "table/saved", "table/_checkpoints/a", "results.jsonl"]
)
def test_a_checkpoint_that_an_output_would_delete_or_be_taken_for_is_refused(spark, llm, server, tmp_path, name):
    (tmp_path / "table").mkdir()
    (tmp_path / "table/_SUCCESS").touch()
    with pytest.raises(ConfigError, match=r"inside an output's folder|looks like a file for the results"):
        llm.generate(prompts(spark, ["a"]), "{prompt}", checkpoint=tmp_path / name)
    assert sent(server) == 0


@pytest.mark.core
def test_a_result_outlasts_the_overwrite_of_a_folder_that_holds_only_its_checkpoint(spark, llm, tmp_path):
    done = llm.generate(numbered(spark, 3, 1), "{prompt}", checkpoint=tmp_path / "reviews/checkpoint")
    done.select("id", "answer").write.mode("overwrite").parquet(str(tmp_path / "reviews"))
    assert of(spark.read.parquet(str(tmp_path / "reviews"))) == ["row 0", "row 1", "row 2"]
    assert of(llm.generate(prompts(spark, ["a"]), "{prompt}", checkpoint=tmp_path / "_checkpoints/reviews")) == ["a"]


def test_weights_without_an_identity_get_no_checkpoint(spark, llm, server, tmp_path, monkeypatch):
    known = llm._backend.deployment(spark)
    unknown = replace(known, info=replace(known.info, identity_problem="no answer in 120 s"))
    monkeypatch.setattr(llm._backend, "deployment", lambda spark: unknown)
    with pytest.raises(ConfigError, match="could not be identified: no answer in 120 s"):
        llm.generate(prompts(spark, ["a"]), "{prompt}", checkpoint=tmp_path)
    assert sent(server) == 0


def test_what_an_earlier_release_misjudged_is_asked_again(spark, tmp_path):
    df, schema = prompts(spark, ["part", "fenced", "whole"]), "a int"
    with mock_server(lambda *_: '{"a": 1}') as mock:
        llm = Endpoint(mock.url)
        llm.generate(df, "{prompt}", schema=schema, checkpoint=tmp_path)
        (file,) = tmp_path.glob("spark-llm-format-*/*/*commit*/*.parquet")
        records = pq.read_table(file).drop_columns(["call", "is_cached"])
        part, fenced, whole = records.to_pylist()
        part.update(finish_reason="repetition")
        fenced.update(value=None, text='```json\n{"a": 1}\n```', error_kind="invalid_output", error_message="No JSON.")
        pq.write_table(pa.Table.from_pylist([part, fenced, whole], records.schema), file)
        file.with_name(f".{file.name}.crc").unlink()
        mock.bodies.clear()
        assert of(llm.generate(df, "{prompt}", schema=schema, checkpoint=tmp_path)) == [(1,)] * 3
    assert len(mock.bodies) == 2


def test_small_commits_are_merged_and_still_serve(spark, llm, server, tmp_path, monkeypatch):
    monkeypatch.setattr(commits, "_SMALL_ONES_WORTH_MERGING", 2)
    for rows in (1, 2, 3):
        llm.generate(numbered(spark, rows, 1), "{prompt}", checkpoint=tmp_path, cache=False)
    (merged,) = tmp_path.glob("*/*/*-merged-2")
    for name in (merged / "_replaces").read_text().split()[:-1]:
        shutil.rmtree(merged.with_name(name))
    done = llm.generate(numbered(spark, 3, 1), "{prompt}", checkpoint=tmp_path, max_requests=0)
    assert of(done) == ["row 0", "row 1", "row 2"]


def test_a_filter_finds_what_format_2_stored_under_its_earlier_wording(spark, tmp_path):
    path = shutil.copytree(FIXTURES / "checkpoint-format-2-filter", tmp_path / "old")
    with simulated(spark, engine_args=calls.ENGINE_ARGS) as llm:
        sent(server := llm.servers()[0])
        assert [sorted(row.id for row in kept.collect()) for kept in calls.filters(spark, llm, path)] == [
            [2],
            [0, 1, 3, 4],
        ]
        assert sent(server) == 0
        ranking = {"template": "{prompt}. Is it good?", "checkpoint": path, "probability": "p"}
        assert llm.estimate(numbered(spark, 6, 1), **ranking).requests == 6, (
            "those probabilities are of another wording"
        )
        saved = Checkpoint(spark, path)
        saved.forget(saved.tasks().where("verb = 'filter' and options not like '%example%'").first())
        assert (
            llm.estimate(numbered(spark, 6, 1), "{prompt}. Is it good?", verb="filter", checkpoint=path).requests == 6
        )
        llm.filter(numbered(spark, 6, 1), "{prompt}. Is it good?", checkpoint=path, probability="p")
        assert control(server)["recent"][-1]["messages"][0]["content"].endswith("Is it good?")
