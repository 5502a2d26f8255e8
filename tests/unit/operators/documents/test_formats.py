import io
import signal
import threading
import zipfile

import docx
import psutil
import pytest
from docx.oxml import parse_xml
from docx.oxml.ns import nsdecls
from hypothesis import given, settings
from hypothesis import strategies as st

from spark_llm import limits
from spark_llm.operators.documents import formats
from spark_llm.operators.documents.parser_process import ParserProcess
from tests.documents import FORM_FIELD, SCAN, TEXT_BOX, pdf, with_annotation, word
from tests.support import mock_server, wait_until

TABLE = "| Part | Price |\n| --- | --- |\n| bolt_2 | 3 * 4 |"


def read(name, content):
    return formats.refusal(name, len(content)) or formats.parse(name, content)


def zipped(size):
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("word/document.xml", bytes(size))
    return file.getvalue()


_LINES = st.text("ab\u00e9\u20ac(", min_size=1, max_size=9).map("Line {}".format)


@settings(derandomize=True, max_examples=30)
@given(st.lists(st.lists(_LINES, max_size=4).map("\n".join), min_size=1))
def test_each_page_stands_at_its_start(pages):
    text, starts, error = read("a.PDF", pdf(pages))
    if any(pages):
        assert ([text[start:end].strip() for start, end in zip(starts, [*starts[1:], None], strict=True)], error) == (
            pages,
            None,
        )
    else:
        assert (text, error["kind"]) == (None, "empty")


def test_headings_and_tables_stay_and_what_no_reader_sees_goes_and_nothing_is_fetched():
    assert (
        read("a.docx", word("Parts", ["Caf\u00e9."], [("Part", "Price"), ("bolt_2", "3 * 4")])).text
        == f"# Parts\n\nCaf\u00e9.\n\n{TABLE}"
    )
    with mock_server(lambda *_: "") as server:
        server.handle_error = server.verify_request = lambda *_: server.bodies.append("fetched")
        page = f"""<!DOCTYPE html SYSTEM "{server.url}/a.dtd"><title>Shop</title><style>p {{ color: red }}</style>
        <script src="{server.url}/a.js">alert(1)</script><!-- a note --><h1>Parts</h1><img src="{server.url}/a.png">
        <p>Caf&eacute; <a href="{server.url}">and</a> <b>more</b>.
        <table><tr><td>Part<td>Price<tr><td>bolt_2<td>3 * 4</table>"""
        assert read("a.Htm", page.encode()).text == f"Shop\n\n# Parts\n\nCaf\u00e9 and more.\n\n{TABLE}"
        assert server.bodies == []


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("name", ["a.txt", "a.md", "a.html"])
def test_a_text_as_people_save_it_is_the_same_text(name, encoding):
    assert read(name, "Caf\u00e9\r\nnoir".encode(encoding)).text == "Caf\u00e9\nnoir"


@pytest.mark.parametrize(
    ("declared", "encoding"),
    [
        ("windows-1252", "cp1252"),
        ("ISO-8859-1", "cp1252"),
        ("gb2312", "gbk"),
        ("utf-16", "utf-8"),
        ("utf8mb4", "utf-8"),
    ],
)
def test_a_page_is_read_in_the_encoding_that_a_browser_would_choose(declared, encoding):
    text = "\u9555" if encoding == "gbk" else "\u201cFive\u201d \u20ac"
    assert read("a.html", f'<meta charset="{declared}"><p>{text}'.encode(encoding)).text == text


@pytest.mark.parametrize(
    ("page", "text"),
    [
        (
            "<header>Acme</header><nav>Home</nav><main>Price 5</main><footer>6 Main St</footer>",
            "Acme|Home|Price 5|6 Main St",
        ),
        ("10<sup>3</sup> m<sup>2</sup>, 10<sup>-6</sup> on the 1<sup>st</sup>", "10^3 m^2, 10^-6 on the 1st"),
    ],
)
def test_what_a_reader_sees_apart_does_not_run_together(page, text):
    assert read("a.html", page.encode()).text.replace("\n\n", "|") == text


def test_tags_that_are_never_closed_cost_no_text():
    parser = ParserProcess()
    try:
        assert parser.parse("a.html", b"<font>line " * 3000 + b"end").text == "line " * 3000 + "end"
    finally:
        parser.close()


def test_the_text_of_a_word_field_stays():
    document, file = docx.Document(), io.BytesIO()
    field = f'<w:fldSimple {nsdecls("w")} w:instr="MERGEFIELD Name"><w:r><w:t>customer</w:t></w:r></w:fldSimple>'
    document.add_paragraph("Dear ")._element.append(parse_xml(field))
    document.save(file)
    assert read("a.docx", file.getvalue()).text == "Dear customer"


@pytest.mark.parametrize("typed", [FORM_FIELD, TEXT_BOX])
def test_what_was_typed_into_a_pdf_is_part_of_its_page(typed):
    text, starts, _ = read("a.pdf", with_annotation(pdf(["Name:", "Next page"]), typed))
    assert (text[: starts[1]].split(), text[starts[1] :]) == (["Name:", "Typed"], "Next page")


@pytest.mark.parametrize(
    ("name", "content", "kind"),
    [
        ("a.pdf", lambda: pdf(["Secret"], password="x"), "encrypted"),
        ("a.docx", lambda: b"\xd0\xcf\x11\xe0" + "EncryptedPackage".encode("utf-16-le"), "encrypted"),
        ("a.pdf", lambda: b"%PDF-1.4 and no more", "corrupt"),
        ("a.docx", lambda: word("A", [])[:900], "corrupt"),
        ("a.txt", lambda: b"text\0\0binary", "corrupt"),
        ("a.xlsx", lambda: b"PK", "unsupported"),
        ("README", lambda: b"text", "unsupported"),
        ("a.txt", lambda: "Caf\u00e9".encode("cp1252"), "not_unicode"),
        ("a.html", lambda: "<p>Caf\u00e9".encode("cp1252"), "not_unicode"),
        ("a.pdf", lambda: pdf([SCAN, "", (SCAN, "Page 3")]), "scanned"),
        ("a.md", lambda: b"", "empty"),
        ("a.md", lambda: b" \n", "empty"),
        ("a.html", lambda: b"<script>draw()</script>", "empty"),
        ("a.txt", lambda: bytes(limits.DOCUMENT_BYTES + 1), "too_large"),
        ("a.txt", lambda: b"a" * (limits.ROW_CHARACTERS + 1), "too_large"),
        ("a.pdf", lambda: pdf([""] * (limits.DOCUMENT_PAGES + 1)), "too_large"),
        ("a.docx", lambda: zipped(limits.DOCUMENT_UNPACKED_BYTES + 1), "too_large"),
    ],
)
def test_no_file_passes_as_empty(name, content, kind):
    text, starts, error = read(name, content())
    assert (text, starts, error["kind"]) == (None, None, kind)


def test_a_pdf_with_some_scans_has_its_other_text_and_says_so():
    text, starts, error = read("a.pdf", pdf(["One", SCAN, "", "Four"]))
    assert (text.split(), len(starts), error["kind"]) == (["One", "Four"], 4, "partly_scanned")
    assert "1 of 4: 2." in error["message"]
    assert read("a.pdf", pdf(["Anyone may open it."], password="")).error is None


@pytest.mark.parametrize(("fault", "message"), [(signal.SIGSEGV, "crashed"), (None, "took over 1 seconds")])
def test_a_parser_that_crashes_or_hangs_costs_that_file_alone(fault, message):
    parser, slow = ParserProcess(seconds=60 if fault else 1), b"<p><b>word</b>" * 2_000_000
    try:
        assert parser.parse("a.txt", b"Before").text == "Before"
        process = psutil.Process(parser.process.pid)
        assert process.rlimit(psutil.RLIMIT_AS)[0] == limits.PARSER_MEMORY_BYTES

        def crash():
            wait_until(lambda: process.memory_info().rss > 4 * len(slow))
            process.send_signal(fault)

        if fault:
            threading.Thread(target=crash).start()
        assert message in parser.parse("b.html", slow).error["message"]
        assert parser.parse("c.txt", b"After").text == "After"
    finally:
        parser.close()
