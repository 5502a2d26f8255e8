"""The command line, run in this process on the shared session. tests/platforms runs it as a program."""

import csv
import gzip
import io
import json
import re
import shlex
from contextlib import nullcontext
from pathlib import Path

import pyarrow.parquet
import pytest

from spark_llm import testing
from spark_llm.cli import job, main, session
from tests.documents import pdf
from tests.local.operators.test_batch import line as batch_line
from tests.support import control, mock_server, simulated_endpoint


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    labels = tmp_path_factory.mktemp("sim") / "labels.json"
    labels.write_text(json.dumps({'"one': "Yes", "two": "No", "three": "Yes"}))
    with simulated_endpoint(labels.parent, "--max-model-len", "99", labels=labels) as address:
        yield address


@pytest.fixture
def cli(spark, url, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    for module in (job, session):
        monkeypatch.setattr(module, "open_session", lambda *_, **__: nullcontext(spark))

    def call(words):
        endpoint = ["--endpoint", url] * (
            not words.startswith(("doctor", "diagnose")) and not re.search("--command|--endpoint", words)
        )
        monkeypatch.setattr("sys.argv", ["spark-llm", *shlex.split(words), *endpoint])
        try:
            main.main()
        except SystemExit as ended:
            assert ended.code  # Databricks takes SystemExit(0) for a failure
            return ended.code
        return 0

    return call


@pytest.mark.core
def test_csv_keeps_its_order_and_values_and_model_text_stays_text(cli, tmp_path):
    rows = [["007", "=1+1"], ["-5", "two\nlines"], ["1e3", ""], *([str(n), f"r{n}"] for n in range(50))]
    with open("in.csv", "w", newline="") as file:
        csv.writer(file, delimiter=";").writerows([["ID", "Review Text"], *rows])
    assert cli("run in.csv out.csv --prompt '{review text}'") == 0
    with open("out.csv", newline="") as file:
        header, first, *rest = csv.reader(file)
    assert (header, first) == (["ID", "Review Text", "answer"], ["007", "=1+1", "'=1+1"])
    assert rest == [[*row, row[1]] for row in rows[1:]]
    assert "--overwrite" in cli("run in.csv out.csv --prompt '{review text}'")
    assert cli("run in.csv out.csv --prompt '{id}' --overwrite --limit 2") == 0
    assert (tmp_path / "out.csv").read_text().endswith('lines",-5\n')


def test_json_passes_through_as_typed_and_every_format_reads_and_writes(cli, spark, tmp_path):
    lines = [
        '{"id": 1, "q": {"text": "a"}, "n": 1.10}',
        '{"id": "007", "q": {"text": "b"}, "big": 123456789012345678901}',
    ]
    (tmp_path / "in.jsonl").write_text("\n".join(lines))
    saved = Path("saved").absolute()  # the shared JVM has another working folder
    assert cli(f"run in.jsonl out.jsonl --prompt '{{q.text}}' --schema 'said string' --checkpoint {saved}") == 0
    assert list(saved.rglob("*.parquet"))
    expected = [f'{line[:-1]}, "answer": {{"said": "{text}"}}}}' for line, text in zip(lines, "ab", strict=True)]
    assert (tmp_path / "out.jsonl").read_text().splitlines() == expected

    assert cli("run in.jsonl out.parquet --prompt '{id}' --choices yes,no") == 0
    table = pyarrow.parquet.read_table("out.parquet")
    assert (table["id"].to_pylist(), set(table["answer"].to_pylist()) <= {"yes", "no"}) == (["1", "007"], True)
    pyarrow.parquet.write_table(table.select(["id", "q"]), "in.parquet")
    assert cli("run in.parquet folder.csv/ --prompt '={id}'") == 0
    assert {row.answer for row in spark.read.csv(str(tmp_path / "folder.csv"), header=True).collect()} == {
        "'=1",
        "'=007",
    }

    spark.sql(f"create database shop location '{tmp_path}/shop'")
    spark.sql("create table shop.source using parquet as select 'x' as text, date'2024-02-29' as day")
    assert cli("run shop.source shop.target --prompt '{text}'") == 0
    assert spark.table("shop.target").first().answer == "x"
    assert "--overwrite" in cli("run shop.source shop.target --prompt '{text}'")
    assert cli("run shop.source array.json --prompt '{day}'") == 0
    assert json.loads((tmp_path / "array.json").read_text()) == [
        {"text": "x", "day": "2024-02-29", "answer": "2024-02-29"}
    ]


def test_formats_can_be_named_and_a_delta_table_is_never_read_as_parquet(cli, spark, url, tmp_path):
    import deltalake

    deltalake.write_deltalake(
        "reviews", pyarrow.table({"text": ["kept", "deleted"], "day": [1, 1]}), partition_by="day"
    )
    deltalake.DeltaTable("reviews").delete("text = 'deleted'")
    spark.range(2).selectExpr("string(id) as text").write.json(str(tmp_path / "plain"))
    control(url, "DELETE")
    for words in (
        "reviews out.csv",
        "reviews/day=1 out.csv",
        f"file://{tmp_path}/reviews/ out.csv --format parquet",
        "plain out --output-format delta",
    ):
        assert "io.delta:delta-spark" in cli(f"run {words} --prompt '{{text}}'")
    assert "--format" in cli(f"run file://{tmp_path}/plain/ out.csv --prompt '{{text}}'")
    assert control(url)["requests"] == 0

    assert cli(f"run file://{tmp_path}/plain/ out --format json --output-format orc --prompt '{{text}}'") == 0
    assert sorted(row.answer for row in spark.read.orc(str(tmp_path / "out")).collect()) == ["0", "1"]
    spark.sql(f"create database quoted location '{tmp_path}/quoted'")
    assert cli("run plain '`spark_catalog`.`quoted`.`t`' --prompt '{text}'") == 0
    assert spark.table("quoted.t").count() == 2


def test_everything_is_checked_before_a_server_starts(cli, url, tmp_path, capsys):
    (tmp_path / "in.jsonl").write_text('{"text": "a"}')
    (tmp_path / "bad.parquet").write_text("no")
    control(url, "DELETE")
    for words, message in [
        ("in.jsonl out.jsonl", "Missing --prompt"),
        ("absent.csv out.jsonl --prompt '{text}'", "does not exist"),
        ("bad.parquet out.jsonl --prompt '{text}'", "Cannot read bad.parquet"),
        ("in.jsonl out.jsonl --prompt '{txet}'", "Did you mean 'text'"),
        ("in.jsonl out.jsonl --prompt '{text}' --schema 'a strng'", "not valid DDL"),
        ("in.jsonl out.jsonl --prompt '{text}' --checkpoint-interval 0", "--checkpoint-interval must be"),
        ("in.jsonl no_such.table --prompt '{text}'", "no database no_such"),
    ]:
        said = cli(f"run {words}")
        assert (message in said, "\tat " in said, len(said) < 900) == (True, False, True), said
    assert cli("run in.jsonl out.jsonl --prompt 'Q: {text}' --dry-run") == 0
    assert "Q: a" in capsys.readouterr().out
    assert cli("classify in.jsonl out.jsonl --prompt 'Q: {text}' --labels p,q --dry-run") == 0
    assert "- p\n- q\n\nQ: a" in capsys.readouterr().out
    assert (control(url)["requests"], (tmp_path / "out.jsonl").exists()) == (0, False)


def test_a_run_without_any_answer_fails_and_leaves_the_old_output(cli, tmp_path, caplog):
    (tmp_path / "in.csv").write_text(f"id,text\n1,{'word ' * 200}\n2,\n")
    (tmp_path / "out.csv").write_text("old")
    assert "No row got an answer" in cli("run in.csv out.csv --prompt 'Q {text}' --overwrite")
    assert (tmp_path / "out.csv").read_text() == "old"
    assert ("--truncate shortens" in caplog.text, caplog.text.count("prompt tokens: ")) == (True, 1)
    saving = f"--checkpoint {tmp_path}/saved --checkpoint-interval 10"
    assert cli(f"run in.csv out.csv --prompt 'Q {{text}}!' --overwrite --null-as '' {saving}") == 0
    assert list((tmp_path / "saved").rglob("*.parquet"))
    assert (tmp_path / "out.csv").read_text().endswith("2,,Q !\n")


def test_the_other_verbs_and_the_shape_of_the_output(cli, tmp_path):
    (tmp_path / "in.tsv").write_text('b\t"one\tx\na\ttwo\ty\nb\tthree\tz\n')

    def result(words):
        assert cli(f"{words} in.tsv out.jsonl --overwrite --names group,text,answer --prompt '{{text}}'") == 0
        return [json.loads(line) for line in (tmp_path / "out.jsonl").read_text().splitlines()]

    assert "--column" in cli("run in.tsv out.jsonl --names group,text,answer --prompt '{text}'")
    flat = result("run --column new --schema 'said string, n int' --flatten")
    assert flat[0] == {"group": "b", "text": '"one', "answer": "x", "said": '"one', "n": 1}
    (tmp_path / "labels.txt").write_text("p: the first\nq\n")
    assert [row["label"] in "pq" for row in result("classify --labels labels.txt --agreement 0.9")] == [True] * 3
    assert [row["text"] for row in result("filter --max-tokens 5")] == ['"one', "three"]
    assert result("summarize --instruction Sum. --by Group") == [
        {"group": "a", "summary": "two\n\nSum."},
        {"group": "b", "summary": '"one\n\nthree\n\nSum.'},
    ]
    embedder = shlex.quote(shlex.join(testing.command(kind="embedding", speed=50)))
    assert [len(row["embedding"]) for row in result(f"embed --model e --command {embedder} --dimensions 4")] == [4] * 3


def test_a_batch_file_gives_a_result_for_each_line_in_order(cli, tmp_path):
    lines = [batch_line(str(number), f"é {number}") for number in range(30)]
    (tmp_path / "in.jsonl").write_text("\r\n".join([*lines, "", "oops"]), "utf-8-sig")
    assert cli("batch in.jsonl out.jsonl") == 0
    *results, bad = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
    said = [
        (one["custom_id"], one["response"]["body"]["choices"][0]["message"]["content"], one["error"]) for one in results
    ]
    assert said == [(str(number), f"é {number}", None) for number in range(30)]
    assert (bad["response"], bad["error"]["code"]) == (None, "bad_input")


def test_a_batch_file_may_be_an_array_and_one_that_gets_no_answer_fails(cli, tmp_path):
    (tmp_path / "in.json").write_text(
        json.dumps([json.loads(batch_line(name, model="gpt-4o")) for name in "ab"], indent=2)
    )
    assert cli("batch in.json out.jsonl --model sim") == 0
    assert [json.loads(one)["error"] for one in (tmp_path / "out.jsonl").read_text().splitlines()] == [None, None]
    assert "No row got an answer" in cli("batch in.json none.jsonl")
    never_starts = "--model sim --command /bin/false"
    (tmp_path / "bad.jsonl").write_text(batch_line("a", url="/v1/audio/speech"))
    assert "No line of the input can run" in cli(f"batch bad.jsonl none.jsonl {never_starts}")
    (tmp_path / "two.jsonl").write_text("\n".join(batch_line(name, model=name) for name in "ab"))
    assert "several models" in cli(f"batch two.jsonl none.jsonl {never_starts}")


@pytest.mark.parametrize("codec", ["gzip", "snappy"])
def test_compressed_files_in_and_out(cli, spark, tmp_path, codec):
    spark.createDataFrame([("one",), ("two",)], "text string").coalesce(1).write.json(
        f"{tmp_path}/in", compression=codec
    )
    (part,) = (tmp_path / "in").glob("part-*")
    for source in ("in", part):
        assert cli(f"run {source} out.jsonl.gz --prompt {{text}} --overwrite") == 0
        lines = gzip.decompress((tmp_path / "out.jsonl.gz").read_bytes()).splitlines()
        assert [json.loads(one)["answer"] for one in lines] == ["one", "two"]


def test_extract(cli, tmp_path):
    (tmp_path / "in.csv").write_text("text\nThere is 1 cat.\n")
    assert cli("extract in.csv out.jsonl --prompt {text} --schema 'cats int' --evidence --flatten") == 0
    row = json.loads((tmp_path / "out.jsonl").read_text())
    assert (row["cats"], row["fields_evidence"][0]["start"]) == (1, 9)


def test_doctor_and_diagnose(cli, tmp_path, capsys):
    command = shlex.quote(shlex.join(testing.command()))
    assert cli(f"doctor --command {command}") == 0
    assert cli(f"doctor sim --command {command} --engine-arg gpu_memory_utilization=7") == 1
    (tmp_path / "log").write_text("OSError: No space left on device")
    assert cli("diagnose log") == 0
    printed = capsys.readouterr().out
    assert ("gpu_memory_utilization is 7" in printed, "Cause (disk_full)" in printed) == (True, True)
    assert "No such file" in cli("diagnose absent")


AWKWARD = ['a 5" screen', 'a 5" screen, wide', "C:\\dir, D:\\", "two\nlines", "@sam", "+44 20 7946"]


def cells(path):
    files = [path] if path.is_file() else sorted(path.glob("*.csv"))
    return [row for file in files for row in csv.DictReader(io.StringIO(file.read_text()))]


@pytest.mark.core
def test_a_file_and_a_folder_are_read_and_written_alike(cli, spark, tmp_path):
    df = spark.createDataFrame([(text, 1) for text in AWKWARD], "text string, day int").coalesce(1)
    df.write.partitionBy("day").csv(str(tmp_path / "spark"), header=True)
    (part,) = tmp_path.glob("spark/*/*.csv")
    expected = [(text, f"'{text}" if text[0] in "@+" else text) for text in AWKWARD]
    for source, target in (("spark", "a.csv"), (part, "b.csv/"), ("b.csv", "c.csv/")):
        assert cli(f"run {source} {target} --prompt '{{text}}' --column {target[0]}") == 0
        assert sorted((row["text"], row[target[0]]) for row in cells(tmp_path / target)) == sorted(expected)
    assert cells(tmp_path / "a.csv")[0]["day"] == "1"
    assert cli("run spark plain.csv --prompt '{text}' --no-mark-formulas") == 0
    assert [row["answer"] for row in cells(tmp_path / "plain.csv")] == AWKWARD


def test_the_rules_of_a_file_hold_for_each_file_of_a_folder(cli, tmp_path):
    (folder := tmp_path / "in").mkdir()
    (folder / "a.csv").write_bytes("Title\n\nid;text\r\n1;Très bon\n".encode("utf-16-be"))
    (folder / "b.csv").write_text("text,id\n£5,2\n£6,3\n", "utf-8-sig")
    (folder / "c.csv").touch()
    assert cli("run in out.csv --prompt '{text}' --limit 2") == 0
    assert [(row["id"], row["answer"]) for row in cells(tmp_path / "out.csv")] == [("1", "Très bon"), ("2", "£5")]
    (folder / "c.csv").write_text("id,text\n4,£7\n", "cp1252")
    assert re.search(r"Line 2 of .*c\.csv is not UTF-8.*--encoding cp1252", cli("run in new.csv --prompt '{text}'"))
    (folder / "a.json").write_text('{"text":{"0":"good","1":"bad"}}')
    assert "orient='columns'" in cli("run 'in/*.json' new.csv --prompt '{text}'")


def test_overwrite_keeps_the_mode_and_never_takes_the_input(cli, spark, tmp_path):
    (tmp_path / "in.csv").write_text("text\na\n")
    assert "replace the input" in cli("filter '*.csv' in.csv --prompt '{text}' --overwrite")
    for target, mode in (("out.jsonl", 0o600), ("out.parquet/", 0o700)):
        assert cli(f"run in.csv {target} --prompt '{{text}}'") == 0
        (tmp_path / target).chmod(mode)
        assert cli(f"run in.csv {target} --prompt 'new {{text}}' --overwrite") == 0
        assert (tmp_path / target).stat().st_mode & 0o777 == mode
    assert spark.read.parquet(str(tmp_path / "out.parquet")).collect() == [("a", "new a")]
    spark.sql(f"create database own location '{tmp_path}/own'")
    spark.sql("create table own.rows using parquet as select 'x' as text")
    assert "replace the input" in cli("run own.rows spark_catalog.OWN.rows --prompt '{text}' --overwrite")


def test_a_filter_that_keeps_nothing_keeps_the_types_and_one_with_a_failed_row_fails(cli, tmp_path):
    table = pyarrow.table({"text": ["[sim:status=400]"], "n": [1], "tags": [[0.5]]})
    pyarrow.parquet.write_table(table, "in.parquet")
    assert "--on-error null" in cli("filter in.parquet out.parquet --prompt '{text}'")
    assert cli("filter in.parquet out.parquet --prompt '{text}' --where 'n = 2'") == 0
    assert [str(kind) for kind in pyarrow.parquet.read_schema("out.parquet").types] == [
        "string",
        "int64",
        "list<element: double>",
    ]


def test_a_command_that_fails_goes_on_from_a_checkpoint_of_its_own(cli, url, tmp_path):
    (tmp_path / "in.csv").write_text("\n".join(["text", *(f"row {n}" for n in range(40))]))
    control(url, "DELETE")
    control(url, "POST", fail_after=30, status=401)
    words = "run in.csv out.csv --prompt '{text}' --max-concurrency 2"
    assert "SPARK_LLM_API_KEY" in cli(words)
    control(url, "DELETE")
    assert cli(words) == 0
    assert control(url)["requests"] < 15
    assert len(cells(tmp_path / "out.csv")) == 40
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.csv", "out.csv"]


def test_filter_takes_labelled_rows_and_gives_probabilities(cli):
    Path("in.csv").write_text("Some Text\ntwo\nthree\n")
    Path("right.csv").write_text("some_text;LABEL\n" + "two;no \nthree;TRUE\n" * 5 + "four;\n")
    cli("filter in.csv out.csv --prompt '{some text}' --calibrate-on right.csv --probability p --threshold 0")
    rows = list(csv.DictReader(io.StringIO(Path("out.csv").read_text("utf-8-sig"))))
    assert [(row["Some Text"], float(row["p"]) > 0.5) for row in rows] == [("two", False), ("three", True)]


def test_join_and_deduplicate_read_two_files_and_write_plain_columns(cli, tmp_path, capsys):
    Path("a.csv").write_text("Shop A\nID;Long Title;Kind\n1;kettle;x\n2;=lamp;y\n3;rug;z\n")
    Path("b.jsonl").write_text('{"name": "=lamps", "sort": "y"}\n{"name": "kettles", "sort": "x"}\n')
    join = (
        "join a.csv out.csv --right b.jsonl --prompt '{left.long title} or {right.NAME}?' --on kind=sort --threshold 0"
    )
    assert cli(f"{join} --dry-run") == 0
    assert "kettle or =lamps?" in capsys.readouterr().out
    assert cli(f"{join} --how left") == 0
    assert Path("out.csv").read_text().splitlines() == [
        "left_ID,left_Long Title,left_Kind,right_name,right_sort",
        "1,kettle,x,kettles,x",
        "2,=lamp,y,'=lamps,y",
        "3,rug,z,,",
    ]
    assert "input" in cli(f"{join.replace('out.csv', 'b.jsonl')} --overwrite")
    Path("c.csv").write_text("id,name\n1,rug\n2,\n3,rug\n")
    assert cli("deduplicate c.csv groups.jsonl --prompt '{left.Name} or {right.Name}?'") == 0
    first, second, third = (json.loads(line)["group"] for line in Path("groups.jsonl").read_text().splitlines())
    assert first == third != second


def test_join_keeps_each_files_values_as_typed_and_takes_its_own_output_as_labels(cli):
    Path("a.csv").write_text("name,phone,zip\nrug,+44 20 7946,02134\n")
    Path("b.jsonl").write_text("".join(f'{{"name": "rug {n}", "size": {n}, "zip": 2134}}\n' for n in (3, 3.5)))
    join = "join a.csv out.csv --prompt '{left.name} or {right.name}?' --on zip --threshold 0 --overwrite"
    assert cli(f"{join} --right b.jsonl") == 0
    heading, *lines = Path("out.csv").read_text().splitlines()
    assert lines == ["rug,+44 20 7946,02134,rug 3,3,2134", "rug,+44 20 7946,02134,rug 3.5,3.5,2134"]
    Path("labelled.csv").write_text(f"{heading},label\n" + f"{lines[0]},yes\n{lines[1]},No\n{lines[1]},\n" * 5)
    assert cli(f"{join} --right b.jsonl --calibrate-on labelled.csv --best") == 0
    assert len(Path("out.csv").read_text().splitlines()) == 2
    Path("b.csv").write_text("name,zip\nrug,2134.0\n")
    assert "'02134' and '2134.0', which differ, and are the same number" in cli(f"{join} --right b.csv")


def test_labelled_rows_may_be_typed_loosely_and_no_input_may_be_the_output(cli):
    Path("in.csv").write_text("text\ntwo\n")
    Path("right.csv").write_text("text,label\n" + "two,Billing\nthree,bug \n" * 5 + "four,\n")
    Path("labels.json").write_text('["billing", "bug"]')
    words = "--prompt {text} --labels labels.json --calibrate-on right.csv --overwrite"
    assert cli(f"classify in.csv out.csv {words} --dry-run") == 0
    for output in ("right.csv", "labels.json"):
        assert "would replace the input" in cli(f"classify in.csv {output} {words}")


def test_each_table_has_its_own_encoding(cli, capsys):
    Path("a.csv").write_text("name\nCafé\n", "cp1252")
    Path("b.csv").write_text("name\nThé\n", "utf-8")
    words = "--prompt '{left.name} or {right.name}?' --dry-run"
    assert cli(f"join a.csv out.csv --right b.csv --encoding cp1252 {words}") == 0
    assert "Café or Thé?" in capsys.readouterr().out
    assert "such as --right-encoding cp1252" in cli(f"join b.csv out.csv --right a.csv {words}")
    assert cli(f"join b.csv out.csv --right a.csv --right-encoding cp1252 {words}") == 0
    assert "Thé or Café?" in capsys.readouterr().out


def test_a_summary_is_marked_whatever_its_name_and_a_dry_run_shows_groups(cli, capsys):
    Path("in.csv").write_text("kind,summary\na,=1+1\na,2\na,3\n")
    words = "summarize in.csv out.csv --prompt {summary} --instruction Sum. --by kind"
    assert cli(f"{words} --dry-run") == 0
    assert re.match(r"1 group of 3 rows .*\n---\n=1\+1\n\n2\n\n3\n\nSum\.\n$", capsys.readouterr().out)
    assert cli(words) == 0
    assert cells(Path("out.csv"))[0]["summary"].startswith("'=1+1")


@pytest.mark.parametrize("weights", ["", "--weights mock"])
def test_its_own_checkpoint_reuses_no_error_and_no_answer_of_unknown_weights(cli, weights, caplog):
    def say(body, earlier):
        return (400, {"error": "No."}) if model == "old" and "bad" in str(body) else model

    Path("in.csv").write_text("text\ngood\nbad\n")
    with mock_server(say) as server:
        words, model = f"run in.csv out.csv --prompt {{text}} --max-error-rate 0 --endpoint {server.url}", "old"
        assert "1 of 2 rows failed" in cli(words)
        assert "add --weights mock to go on" in caplog.text
        model = "new"
        assert cli(f"{words} {weights}") == 0
    assert [row["answer"] for row in cells(Path("out.csv"))] == ["old" if weights else "new", "new"]


def test_estimate_before_a_report_after_and_a_retry(cli, tmp_path, capsys):
    (tmp_path / "in.csv").write_text("Some Text\none\ntwo\n[sim:status=400]\n")
    assert cli("estimate in.csv --prompt '{some text}' --labels a,b --rows 300 --price-per-gpu-hour 2") == 0
    printed = capsys.readouterr().out
    assert all(line in printed for line in ("requests: 300\n", "cost: about", "- a\\n- b"))
    assert "--verb extract" in cli("estimate in.csv --prompt '{some text}' --schema 'a int' --instruction Do.")
    assert "would be written over" in cli("run in.csv out.csv --prompt '{some text}' --report in.csv")
    words = "run in.csv out.csv --prompt '{some text}' --checkpoint saved --report run.json --overwrite"
    for flags, requests, has_failed in (("", 3, False), ("--retry-errors --max-error-rate 0", 1, True)):
        assert bool(cli(f"{words} {flags}")) == has_failed
        report = json.loads((tmp_path / "run.json").read_text())
        assert (report["rows"], report["requests"], report["errors"]) == (3, requests, {"bad_input": 1})


def test_a_document_that_cannot_be_read_is_a_failed_row(cli, tmp_path, caplog):
    (tmp_path / "files").mkdir()
    for name, content in {"b.pdf": pdf(["two"]), "a.html": b"<p>one", "c.pdf": b"torn"}.items():
        (tmp_path / "files" / name).write_bytes(content)
    assert "--format documents" in cli("run files out.jsonl --prompt {text}")
    words = "files out.jsonl --format documents --prompt {text}"
    assert "--on-error null" in cli(f"filter {words}")
    assert "1 of 3 rows failed" in cli(f"run {words} --max-error-rate 0.1")
    assert cli(f"run {words} --report run.json") == 0
    rows = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
    assert [row["answer"] or row["error"]["kind"] for row in rows] == ["one", "two", "corrupt"]
    assert "1 failed" in caplog.text
    assert json.loads((tmp_path / "run.json").read_text())["errors"] == {"bad_input": 1}
