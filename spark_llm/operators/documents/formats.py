"""From a file's bytes to its text. Libraries do the parsing, and each is imported on first use."""

from __future__ import annotations

import io
import itertools
import json
import re
import zipfile
from collections.abc import Callable
from pathlib import PurePosixPath
from typing import TYPE_CHECKING, Any, NamedTuple

from spark_llm import limits

if TYPE_CHECKING:
    from pypdfium2 import PdfDocument, PdfPage

PACKAGES = ("pypdfium2", "mammoth", "markdownify", "lxml", "webencodings")
_BETWEEN_PAGES = "\n\n"
# A scan may have a stamp or a page number as text.
_MOST_CHARACTERS_OF_A_SCAN = 100
_SHARE_UNDER_A_SCAN = 0.5
_PAGES_NAMED = 10
_OFFICE_CONTAINER = b"\xd0\xcf\x11\xe0"
_NOT_SHOWN = ("script", "style", "template", "noscript", "svg")
# markdownify does not know that these stand on lines of their own.
_BLOCKS = (
    "title",
    "header",
    "footer",
    "nav",
    "main",
    "aside",
    "address",
    "center",
    "form",
    "legend",
    "summary",
    "option",
)
_SIMPLE_FIELD_TAG = re.compile(rb"</?w:fldSimple\b[^>]*>")


class Document(NamedTuple):
    text: str | None
    page_starts: list[int] | None = None
    error: dict[str, str] | None = None

    @classmethod
    def failed(cls, kind: str, message: str) -> Document:
        return cls(None, None, {"kind": kind, "message": message})


def refusal(path: str, size: int) -> Document | None:
    """Returns the error of a file that is refused by its name or its size alone."""
    if _suffix(path) not in _READERS:
        known = ", ".join(_READERS)
        return Document.failed("unsupported", f"The file has an unsupported format. Convert it to one of: {known}.")
    if not size:
        return Document.failed("empty", "The file is empty.")
    if size > limits.DOCUMENT_BYTES:
        return _too_large(f"has over {limits.DOCUMENT_BYTES >> 20} MiB")
    return None


def parse(path: str, content: bytes) -> Document:
    """Returns a file's text, or why it has none. The file has passed `refusal`."""
    try:
        document = _READERS[_suffix(path)](content)
    except UnicodeError:
        return Document.failed("not_unicode", "The file's text is not Unicode. Save it as UTF-8.")
    except MemoryError:
        return _too_large(f"needs over {limits.PARSER_MEMORY_BYTES >> 30} GiB of memory")
    except ImportError:
        raise
    except Exception as error:  # a parser's message may quote the file
        return Document.failed("corrupt", f"The file is corrupt, or not what its name says ({type(error).__name__}).")
    if document.text is None:
        return document
    if len(document.text) > limits.ROW_CHARACTERS:
        return _too_large(f"has over {limits.ROW_CHARACTERS:,} characters")
    return document if document.text.strip() else Document.failed("empty", "The file holds no text.")


def _suffix(path: str) -> str:
    return PurePosixPath(path).suffix.lower()


def _too_large(what: str) -> Document:
    return Document.failed("too_large", f"The file is too large: it {what}. Split it.")


def _encrypted() -> Document:
    return Document.failed("encrypted", "The file is encrypted. Save it without its password.")


def _plain_text(content: bytes, encoding: str | None = None) -> Document:
    text = content.decode(encoding or json.detect_encoding(content))
    if "\0" in text:
        return Document.failed("corrupt", "The file is corrupt, or not what its name says: it holds binary data.")
    return Document(re.sub(r"\r\n?", "\n", text))


def _html(content: bytes) -> Document:
    import webencodings
    from bs4.dammit import EncodingDetector

    declared = webencodings.lookup(EncodingDetector.find_declared_encoding(content, is_html=True) or "")
    is_unicode = not declared or declared.name.startswith("utf") or json.detect_encoding(content) != "utf-8"
    source = _plain_text(content, None if is_unicode else declared.codec_info.name)
    return source if source.text is None else Document(_as_markdown(source.text))


def _as_markdown(html: str) -> str:
    from bs4 import BeautifulSoup
    from markdownify import MarkdownConverter

    page = BeautifulSoup(re.sub(r"^\s*<\?xml[^>]*>", "", html), "lxml")
    for element in page.find_all(_NOT_SHOWN):
        element.decompose()
    for block in page.find_all(_BLOCKS):
        block.name = "div"
    for raised in page.find_all("sup"):
        if re.match(r"[-+\u2212]?\d", raised.get_text()):
            raised.insert_before("^")  # else ten cubed would read as 103
    as_typed: dict[str, Any] = {"escape_asterisks": False, "escape_underscores": False}
    # Marks of emphasis and the addresses of links would break up the words that `extract` quotes.
    without_marks = ["a", "img", "b", "strong", "i", "em"]
    converter = MarkdownConverter(heading_style="ATX", table_infer_header=True, strip=without_marks, **as_typed)
    return re.sub(r"\n{3,}", "\n\n", str(converter.convert_soup(page))).strip()


def _docx(content: bytes) -> Document:
    import mammoth

    if content.startswith(_OFFICE_CONTAINER):
        if "EncryptedPackage".encode("utf-16-le") in content:
            return _encrypted()
        return Document.failed("unsupported", "The file has Word's old format, which is unsupported. Save it as .docx.")
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        members = archive.infolist()
        if sum(member.file_size for member in members) > limits.DOCUMENT_UNPACKED_BYTES:
            return _too_large(f"unpacks to over {limits.DOCUMENT_UNPACKED_BYTES >> 20} MiB")
        file = _with_fields_as_text(archive)
    styles = "p[style-name='Title'] => h1:fresh"
    html = mammoth.convert_to_html(file, style_map=styles, convert_image=lambda image: []).value
    text = _as_markdown(html) if html else ""
    if not text and any(member.filename.startswith("word/media/") for member in members):
        return Document.failed("scanned", "The file has pictures and no text, as a scan does. Run OCR on it first.")
    return Document(text)


def _with_fields_as_text(archive: zipfile.ZipFile) -> io.BytesIO:
    """Copies a Word file's XML without the tags of its simple fields, whose text Mammoth would leave out."""
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as copy:
        for name in archive.namelist():
            if name.endswith((".xml", ".rels")):
                copy.writestr(name, _SIMPLE_FIELD_TAG.sub(b"", archive.read(name)))
    return file


def _pdf(content: bytes) -> Document:
    import pypdfium2

    try:
        pdf = pypdfium2.PdfDocument(content)
    except pypdfium2.PdfiumError as error:
        if re.search("password|security", str(error), re.I):
            return _encrypted()
        raise
    pages, scans = [], []
    try:
        if len(pdf) > limits.DOCUMENT_PAGES:
            return _too_large(f"has over {limits.DOCUMENT_PAGES:,} pages")
        pdf.init_forms()
        for number in range(1, len(pdf) + 1):
            page = _flattened_page(pdf, number - 1)
            # PDFium joins a word that is hyphenated at a line's end, and leaves a mark in the hyphen's place.
            text = page.get_textpage().get_text_range().replace("\r\n", "\n")
            pages.append(text.replace("\ufffe", "").replace("\x02", "").strip())
            if len(pages[-1]) <= _MOST_CHARACTERS_OF_A_SCAN and _is_a_picture(page, has_text=bool(pages[-1])):
                scans.append(number)
            page.close()
    finally:
        pdf.close()
    if scans and all(number in scans or not text for number, text in enumerate(pages, 1)):
        return Document.failed("scanned", "The file is a scan without text. Run OCR on it first.")
    starts = list(itertools.accumulate((len(text) + len(_BETWEEN_PAGES) for text in pages[:-1]), initial=0))
    return Document(_BETWEEN_PAGES.join(pages), starts, _partly_scanned(scans, len(pages)) if scans else None)


def _flattened_page(pdf: PdfDocument, index: int) -> PdfPage:
    """Returns a page whose content includes what was typed into its form fields and text boxes."""
    from pypdfium2.raw import FLAT_NORMALDISPLAY, FLATTEN_SUCCESS, FPDFPage_Flatten, FPDFPage_GetAnnotCount

    page = pdf[index]
    if not FPDFPage_GetAnnotCount(page) or FPDFPage_Flatten(page, FLAT_NORMALDISPLAY) != FLATTEN_SUCCESS:
        return page
    page.close()
    return pdf[index]


def _is_a_picture(page: PdfPage, *, has_text: bool) -> bool:
    """Returns whether a page with little or no text shows images: any, or beside text, on half of it."""
    from pypdfium2.raw import FPDF_PAGEOBJ_IMAGE

    bounds = [image.get_bounds() for image in page.get_objects(filter=[FPDF_PAGEOBJ_IMAGE])]
    covered = sum((right - left) * (top - bottom) for left, bottom, right, top in bounds)
    return bool(covered >= _SHARE_UNDER_A_SCAN * page.get_width() * page.get_height() if has_text else bounds)


def _partly_scanned(scans: list[int], pages: int) -> dict[str, str]:
    named = ", ".join(map(str, scans[:_PAGES_NAMED])) + (", ..." if scans[_PAGES_NAMED:] else "")
    message = f"The text lacks the pages that are scans, which are {len(scans):,} of {pages:,}: {named}. Run OCR first."
    return {"kind": "partly_scanned", "message": message}


_READERS: dict[str, Callable[[bytes], Document]] = {
    ".pdf": _pdf,
    ".docx": _docx,
    **dict.fromkeys((".html", ".htm", ".xhtml"), _html),
    **dict.fromkeys((".md", ".markdown", ".txt", ".text"), _plain_text),
}
