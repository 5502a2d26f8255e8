"""Files as people save them, and settings as people type them."""

import bz2
import gzip
import json
from decimal import Decimal
from functools import partial
from pathlib import Path

import pyarrow as pa
import pytest

from spark_llm import ConfigError
from spark_llm.cli.config import Config, read_labels
from spark_llm.cli.files import json_records, output_checks, reading, record_files
from spark_llm.cli.files.places import Place
from spark_llm.cli.files.writing import Output
from spark_llm.operators.generate import Generate
from spark_llm.requests.template import Template

CLEAN = 'id,review\n007,"Café; ""good"",\nreally"\n8,\n'
RECORDS = [{"id": "007", "review": 'Café; "good",\nreally'}, {"id": "8", "review": None}]


def read(tmp_path, content, name="in.csv", **settings):
    path = tmp_path / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return list(opened(path, **settings).records())


def opened(path, **settings):
    return reading.Input(Place.of(str(path)), Config(**settings), ["review"]).file


def delimited(delimiter):
    return CLEAN.replace("id,", f"id{delimiter}").replace("7,", f"7{delimiter}").replace("8,", f"8{delimiter}")


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        *(CLEAN.encode(encoding) for encoding in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")),
        *(CLEAN.replace("\n", end) for end in ("\r\n", "\r")),
        *map(delimited, (";", "\t", "|", ", ")),
        f'"Reviews, 2024\n\n{CLEAN}'.replace('"Reviews', "Reviews"),
        f"review,\n,\n{CLEAN}",
        f"sep=;\n{delimited(';')}",
        CLEAN.replace("\n8", "\n\n,\n  \n8"),
        CLEAN.replace("id,review", " id , review "),
        CLEAN.replace("review\n", "review,,\n"),
    ],
)
def test_csv_in_any_dress_gives_the_same_rows(tmp_path, content):
    assert read(tmp_path, content) == RECORDS


def test_a_value_that_looks_like_the_header_is_still_a_value(tmp_path):
    assert len(read(tmp_path, "id,review,kind\n1,good,review\n")) == 1
    lines = ["first", "Dear Sam,", "call, review, or write"]
    assert read(tmp_path, "\n".join(["review", *lines])) == [{"review": line} for line in lines]


@pytest.mark.parametrize("batch", [1, 1 << 20])
def test_json_columns_keep_their_fields_and_values_however_the_file_is_cut(tmp_path, monkeypatch, batch):
    monkeypatch.setattr(record_files, "_BATCH_CHARACTERS", batch)
    monkeypatch.setattr(json_records, "_CHUNK", batch)
    rows = '[{"a": {"title": "x", "tags": []}, "b": 1.5, "c": 1}, {"a": {"n": 12345}, "b": true, "c": 2.5}]'
    (tmp_path / "in.json").write_text(rows)
    file = opened(tmp_path / "in.json")
    first, second = (row for table in file.tables(file.kinds) for row in table.to_pylist())
    assert (first["a"], second["a"]["n"]) == ({"title": "x", "tags": [], "n": None}, 12345)
    assert [(row["b"], row["c"]) for row in (first, second)] == [("1.5", 1.0), ("true", 2.5)]


@pytest.mark.parametrize(("encoding", "text"), [("cp1252", "Très bon"), ("cp1252", "£5"), ("cp1251", "Отличный")])
def test_a_code_page_is_never_guessed(tmp_path, encoding, text):
    for before in (0, 50_000):
        content = "review\n" + "plain\n" * before + f"{text}\n"
        with pytest.raises(ConfigError, match=f"Line {before + 2} of .* is not UTF-8.*--encoding cp1252"):
            read(tmp_path, content.encode(encoding))
        assert read(tmp_path, content.encode(encoding), encoding=encoding)[-1] == {"review": text}
        assert read(tmp_path, content)[-1] == {"review": text}


def test_a_backslash_is_an_escape_only_where_spark_made_it_one(tmp_path):
    for name in ("in.csv", "part-00000-a.csv"):
        for content, texts in (
            (r'''"a 5\" screen, C:\\dir" C:\dir "\""''', [r'a 5" screen, C:\dir', r"C:\dir", '"']),
            (r'''"C:\dir\" "a""b\\c"''', ["C:\\dir\\", r'a"b\\c']),
        ):
            cells = content.replace('" C', '"\nC').replace('dir "', 'dir\n"').replace('" "', '"\n"')
            assert [row["review"] for row in read(tmp_path, f"review\n{cells}\n", name)] == texts


def test_only_the_part_of_a_value_that_has_no_one_type_becomes_text(tmp_path):
    (tmp_path / "in.jsonl").write_text('{"review": [{"content": "Hi"}]}\n{"review": [{"content": [1]}]}')
    file = opened(tmp_path / "in.jsonl")
    assert next(file.tables(file.kinds))["review"].to_pylist() == [[{"content": "Hi"}], [{"content": "[1]"}]]


def test_tabs_without_quoting_and_files_without_a_header(tmp_path):
    for reviews in (['"Great', "meh", 'is 5"'], ['"Great" value', "meh"]):
        rows = [{"id": str(at), "review": text} for at, text in enumerate(reviews)]
        lines = "".join(f"{at}\t{text}\n" for at, text in enumerate(reviews))
        assert read(tmp_path, f"id\treview\n{lines}", "in.tsv") == read(tmp_path, lines, names=["id", "review"]) == rows


def test_one_column_may_hold_bare_commas(tmp_path):
    assert read(tmp_path, "review\ngood, really\nbad\n") == [{"review": "good, really"}, {"review": "bad"}]


@pytest.mark.parametrize(
    ("content", "name", "message"),
    [
        ("id,review\n1,good, really\n", "in.csv", "Line 2 .* 3 values"),
        ("id,review\n1,good\nTotal\n", "in.csv", "Line 3 .* 1 values"),
        ('id,review\n1,"open\n2,b\n', "in.csv", "line 2 .* quotes"),
        ("id,text,type\n1,hello,comment\n2,great,review\n", "in.csv", "no column 'review'"),
        pytest.param("review\n" + "a" * 33_000_000, "in.csv", "Line 2 .* 32,000,000 characters", id="long line"),
        pytest.param('{"review": "' + "a" * 70_000_000, "in.json", "32,000,000 characters", id="long row"),
        *(pytest.param('{"review":' * n + "1" + "}" * n, "in.json", "50 levels", id=f"{n} deep") for n in (51, 9999)),
        ('[{"review": "a"} {"review": "b"}]', "in.json", "needs a comma"),
        ("review,review\na,b\n", "in.csv", "twice"),
        ("id,text\n1,a\n", "in.csv", "no column 'review'.*id, text.*--names"),
        ("id,review\n", "in.csv", "no rows"),
        pytest.param(
            b"review\n" + "é\n".encode() * 99_999 + b"\xe9\n", "in.csv", "Line 100001 .*--encoding cp1252", id="mixed"
        ),
        (b"PK\x03\x04", "in.csv", "workbook"),
        ('{"review": "a"}\n{"review": oops}\n', "in.jsonl", "Line 2"),
        ('{"review": "a"}\n"bare"\n', "in.jsonl", "Line 2 .* object"),
        ('{"review": "a", "review": "b"}', "in.jsonl", "twice"),
        ('{"id":{"0":1,"1":2},"review":{"0":"good","1":"bad"}}', "in.json", "orient='columns'"),
        ('{"review":{"a":"good","b":"bad"}}', "in.json", "orient='columns'"),
        ('{"0":{"review":"good"},"1":{"review":"bad"}}', "in.json", "orient='index'"),
        ('{"columns":["review"],"index":[0],"data":[["good"]]}', "in.json", "orient='split'"),
        ('{"review": ["good", "bad"]}', "in.json", "a list for each column"),
        ('{"review": "a"}\n{"Review": "b"}', "in.jsonl", "only in case"),
    ],
)
def test_what_is_ambiguous_is_refused_with_its_cause(tmp_path, content, name, message):
    with pytest.raises(ConfigError, match=message):
        read(tmp_path, content, name)


@pytest.mark.parametrize("layout", ["{}\n\n{}", "[{},\r\n{}]", "\ufeff{}\r\n{}\r\n"])
def test_json_lines_and_arrays(tmp_path, layout):
    text = layout.format('{"review": "a\u2028b",\n "n": 1.10}', '{"n": "007"}')
    assert read(tmp_path, text, "in.json") == [{"review": "a\u2028b", "n": Decimal("1.10")}, {"n": "007"}]


def test_the_template_is_fitted_to_the_headers_spelling():
    template = Template.parse("{{x}} {review_text} {a.b} {meta.lang}")
    assert (
        Generate(template=str(template)).respelt([reading.Spellings(["Review Text", "a.b", "Meta"], "f")]).template
        == "{{x}} {`Review Text`} {`a.b`} {`Meta`.lang}"
    )
    with pytest.raises(ConfigError, match="Did you mean 'review'"):
        Generate(template="{reveiw}").respelt([reading.Spellings(["review"], "f")])


def test_labels_come_from_a_file(tmp_path):
    (tmp_path / "a.txt").write_text("billing: charges, refunds\r\n\r\n bug \r\n", "utf-8-sig")
    (tmp_path / "a.json").write_text('["billing", "bug"]')
    assert read_labels(tmp_path / "a.txt") == {"billing": "charges, refunds", "bug": ""}
    assert Config.of({"choices": (str(tmp_path / "a.json"),)}, {}).options["choices"] == ["billing", "bug"]


def test_flags_win_over_the_toml_file(tmp_path):
    path = tmp_path / "job.toml"
    path.write_text(
        'overwrite = true\nmodel = "a"\nmax-tokens = 5\ntemperature = 1\n'
        '[engine_args]\ndtype = "half"\n[conf]\nspark.task.cpus = 1\n'
    )
    flags = {
        "model": "b",
        "temperature": 0.0,
        "choices": ("x, y",),
        "engine_arg": ("seed=1", "eager=True", "revision=1e10"),
    }
    config = Config.of({"config": path, "overwrite": False, **flags}, {})
    assert (config.model, config.options) == ("b", {"max_tokens": 5, "temperature": 0, "choices": ["x", "y"]})
    assert config.engine_args == {"dtype": "half", "seed": 1, "eager": True, "revision": "1e10"}
    assert (config.conf, config.overwrite) == ({"spark.task.cpus": 1}, False)
    for text, message in (
        ("modle = 'a'", "Did you mean 'model'"),
        ("limit = 'x'", "type int"),
        ("a = ", "not valid TOML"),
    ):
        path.write_text(text)
        with pytest.raises(ConfigError, match=message):
            Config.of({"config": path}, {})


def test_an_output_never_replaces_what_it_should_not(tmp_path):
    (tmp_path / "data.parquet").mkdir()
    (tmp_path / "data.parquet/notes.txt").touch()
    (tmp_path / "old.csv").touch()
    (tmp_path / "link.csv").symlink_to("old.csv")
    for output, source, overwrite, message in [
        ("old.csv", "in.csv", False, "--overwrite"),
        ("data.parquet", "in.csv", True, "Spark did not write"),
        ("data.parquet", "data.parquet/a.parquet", True, "replace the input"),
        ("old.csv", "old.csv", True, "replace the input"),
        ("old.csv", "*.csv", True, "replace the input"),
        ("old.csv", "link.csv", True, "replace the input"),
        ("old.csv", "", True, "replace a part of the input"),
        ("absent/out.csv", "in.csv", False, "does not exist"),
        ("out.xlsx", "in.csv", False, "Cannot tell the format"),
    ]:
        with pytest.raises(ConfigError, match=message):
            output_checks.check_local(
                Place.of(str(tmp_path / output)), Place.of(str(tmp_path / source)), None, overwrite
            )


@pytest.mark.parametrize(
    ("suffix", "pack"),
    [("gz", gzip.compress), ("BZ2", bz2.compress), ("zst", partial(pa.compress, codec="zstd", asbytes=True))],
)
def test_a_compressed_file_gives_the_same_rows(tmp_path, suffix, pack):
    assert read(tmp_path, pack(CLEAN.encode("utf-8-sig")), f"00000.csv.{suffix}") == RECORDS
    lines = b"".join(b'{"review": "%d"}\n' % number for number in range(9000))
    assert len(read(tmp_path, pack(lines) + pack(lines), f"00000.jsonl.{suffix}")) == 18_000
    with pytest.raises(ConfigError, match=r"Cannot read .*Truncated"):
        read(tmp_path, pack(lines)[:-200], f"00000.jsonl.{suffix}")


def test_a_name_that_repeats_and_is_not_read_gets_a_number(tmp_path):
    rows = read(tmp_path, "note,review,Note,note_1\na,b,c,d\n")
    assert rows == [{"note_2": "a", "review": "b", "Note_3": "c", "note_1": "d"}]


@pytest.mark.parametrize("after_colon", [" ", "\u00a0", "\t", "", "  "])
def test_any_space_or_none_may_follow_a_labels_colon(tmp_path, after_colon):
    (tmp_path / "a.txt").write_text(f"billing:{after_colon}charges and refunds\nbug:{after_colon}\nother\n")
    assert read_labels(tmp_path / "a.txt") == {"billing": "charges and refunds", "bug": "", "other": ""}


def test_a_colon_may_be_a_part_of_a_label(tmp_path):
    (path := tmp_path / "a.txt").write_text("topic:a\ntopic:b: the second\n10:30\nurl:x:\n")
    assert read_labels(path) == {"topic:a": "", "topic:b": "the second", "10:30": "", "url:x": ""}
    path.write_text("billing:charges\nbug\n")
    with pytest.raises(ConfigError, match="may be one label, or a label and its description"):
        read_labels(path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_that_contradicts_its_encoding_is_refused(tmp_path, encoding):
    text = "review\n" + "plain\n" * 300_000 + "Café\n"
    assert read(tmp_path, text.encode("cp1252"), encoding="cp1252")[-1] == {"review": "Café"}
    with pytest.raises(ConfigError, match="is Unicode, and --encoding cp1252 would garble it"):
        read(tmp_path, text.encode(encoding), encoding="cp1252")


@pytest.mark.parametrize("top", ["", "# exported\n", "# exported\n# by the shop, on Monday, at 9\n", "Shop\nMay\n\n"])
@pytest.mark.parametrize("delimiter", ",;")
def test_comments_and_titles_are_no_header_where_the_question_names_no_column(tmp_path, top, delimiter):
    (path := tmp_path / "in.csv").write_text(top + delimited(delimiter))
    assert list(reading.Input(Place.of(str(path)), Config(), ()).file.records()) == RECORDS


def test_a_comment_that_could_be_the_header_is_refused(tmp_path):
    (path := tmp_path / "in.csv").write_text("# id,review\n1,good\n2,bad\n")
    with pytest.raises(ConfigError, match=r"Line 1 .* may be a comment or the header"):
        reading.Input(Place.of(str(path)), Config(), ())
    path.write_text("#,review\n1,good\n")
    assert list(reading.Input(Place.of(str(path)), Config(), ()).file.kinds) == ["#", "review"]


def test_one_object_with_short_lists_is_one_row(tmp_path):
    row = {"tags": ["a", "b"], "scores": [1, 2]}
    assert read(tmp_path, json.dumps(row), "in.json") == [row]
    with pytest.raises(ConfigError, match="a list for each column"):
        read(tmp_path, json.dumps({"review": ["a"] * 11, "id": [1] * 11}), "in.json")


def test_an_old_folder_stays_if_the_new_one_cannot_take_its_place(tmp_path, monkeypatch):
    (old := tmp_path / "out.parquet").mkdir()
    (old / "part").write_text("old")
    monkeypatch.setattr(Path, "replace", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError), Output(Place.of(str(old)), True, set(), True)._replacing():
        pass
    assert [path.read_text() for path in tmp_path.glob("*/part")] == [(old / "part").read_text()] == ["old"]
