import sys

import pytest
from pyspark.sql import functions as F

from spark_llm import ConfigError, Endpoint, limits, read_documents
from tests.documents import SCAN, pdf, word
from tests.support import mock_server, prompts

PAGES = ["\n".join(f"Page {page} has line {line}." for line in range(30)) for page in (1, 2, 3)]


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "in/year=2026/100% \u00e9").mkdir(parents=True)
    files = {"a.PDF": pdf(PAGES), "scan.pdf": pdf([SCAN]), "year=2026/b.docx": word("B", ["Text."])}
    files.update(
        {"year=2026/100% \u00e9/c #1.md": b"# C", "year=2026/100% \u00e9/e%20mpty.txt": b"", "_notes.txt": b"x"}
    )
    for name, content in files.items():
        (tmp_path / "in" / name).write_bytes(content)
    with open(tmp_path / "in/huge.txt", "wb") as file:
        file.truncate(40 * limits.DOCUMENT_BYTES)
    return tmp_path / "in"


@pytest.mark.core
def test_every_file_has_a_row_and_its_chunks_are_slices_that_know_their_page(spark, llm, folder):
    documents = read_documents(spark, folder)
    found = {row.path.removeprefix(f"file:{folder}/"): row for row in documents.collect()}
    assert {name: row.error.kind if row.error else row.text[:6] for name, row in found.items()} == {
        "a.PDF": "Page 1",
        "scan.pdf": "scanned",
        "huge.txt": "too_large",
        "year=2026/b.docx": "# B\n\nT",
        "year=2026/100% \u00e9/c #1.md": "# C",
        "year=2026/100% \u00e9/e%20mpty.txt": "empty",
    }
    chunks = llm.chunk(documents, "text", tokens=40, overlap=5)
    assert chunks.columns == ["path", "page_starts", "error", "chunk"]
    rows = chunks.collect()
    assert {row.path for row in rows if row.chunk is None} == {row.path for row in found.values() if row.error}
    assert [row.chunk.page for row in rows if row.path.endswith(".md")] == [None]
    own = sorted((row.chunk for row in rows if row.path.endswith("a.PDF")), key=lambda chunk: chunk.start)
    assert [chunk["index"] for chunk in own] == list(range(len(own)))
    for chunk in own:
        assert chunk.text == found["a.PDF"].text[chunk.start : chunk.end]
        assert len(chunk.text.split()) <= 40
        assert chunk.page == found["a.PDF"].text[: chunk.start].count("\n\n") + 1
    assert {chunk.page for chunk in own} == {1, 2, 3}
    assert (own[0].start, own[-1].end, llm.last_call.rows) == (0, len(found["a.PDF"].text), len(rows))


def test_a_glob_and_a_stream(spark, folder, tmp_path):
    assert [row.text for row in read_documents(spark, f"{folder}/*/*.docx").collect()] == ["# B\n\nText."]
    reader = spark.readStream.format("binaryFile").schema(
        spark.read.format("binaryFile").load(f"{folder}/a.PDF").schema
    )
    writer = read_documents(spark, reader.load(f"{folder}/*.PDF")).writeStream.format("memory").queryName("documents")
    writer.option("checkpointLocation", str(tmp_path / "stream")).trigger(availableNow=True).start().awaitTermination()
    assert spark.table("documents").first().text == "\n\n".join(PAGES)
    spark.catalog.dropTempView("documents")


def test_by_default_a_chunk_is_what_the_context_holds(spark, llm):
    chunks = llm.chunk(prompts(spark, ["word " * 700, " ", None]), F.col("prompt")).collect()
    assert [(row.id, row.chunk and 200 < len(row.chunk.text.split()) <= 300) for row in chunks] == [
        *[(0, True)] * 3,
        (1, None),
        (2, None),
    ]
    assert chunks[0].asDict().keys() == {"id", "chunk"}
    assert chunks[0].chunk.asDict().keys() == {"text", "index", "start", "end"}


def test_mistakes_are_named(spark, llm, tmp_path, monkeypatch):
    df = spark.createDataFrame([(pdf(["Hi"]), "Hi")], "content binary, text string")
    assert "read_documents" in llm.generate(df, "{content}", details=True).first().answer.error.message
    with mock_server(lambda *_: "") as other:
        for message, call in {
            "read_documents": lambda: llm.chunk(df, "content"),
            "Did you mean 'text'": lambda: llm.chunk(df, "txt"),
            "at most half": lambda: llm.chunk(df, "text", tokens=50, overlap=50),
            "Pass tokens=": lambda: Endpoint(other.url).chunk(df, "text"),
            "columns `path` and `content`": lambda: read_documents(spark, df),
            "Cannot read the documents": lambda: read_documents(spark, tmp_path / "absent"),
        }.items():
            with pytest.raises(ConfigError, match=message):
                call()
    monkeypatch.setitem(sys.modules, "pypdfium2", None)
    with pytest.raises(ConfigError, match=r"spark-llm-batch\[documents\]"):
        read_documents(spark, tmp_path)
