"""Files of each format, made from texts."""

import io

import docx
import pypdf
from pypdf.generic import DictionaryObject, NameObject

SCAN = object()
"""A page that is one picture."""
FORM_FIELD = b"/Subtype/Widget/FT/Tx/T(name)/V(Typed)"
TEXT_BOX = b"/Subtype/FreeText/Contents(Typed)"


def pdf(pages, password=None):
    """A page is a text, SCAN, or a pair of SCAN and a stamp."""
    image = b"<</Subtype/Image/Width 1/Height 1/ColorSpace/DeviceGray/BitsPerComponent 8/Length 1>>stream\nx\nendstream"
    kids = " ".join(f"{5 + 2 * at} 0 R" for at in range(len(pages)))
    objects = [b"<</Type/Catalog/Pages 2 0 R>>", f"<</Type/Pages/Count {len(pages)}/Kids[{kids}]>>".encode()]
    objects += [b"<</Type/Font/Subtype/Type1/BaseFont/Helvetica/Encoding/WinAnsiEncoding>>", image]
    for at, page in enumerate(pages):
        is_scan, text = (False, page) if isinstance(page, str) else (True, "" if page is SCAN else page[1])
        lines = " T* ".join(f"<{line.encode('cp1252').hex()}> Tj" for line in text.splitlines())
        drawn = "q 612 0 0 792 0 0 cm /I Do Q " * is_scan + f"BT /F 10 Tf 12 TL 50 750 Td {lines} ET"
        resources = "/Resources<</Font<</F 3 0 R>>/XObject<</I 4 0 R>>>>"
        objects.append(
            f"<</Type/Page/Parent 2 0 R/MediaBox[0 0 612 792]{resources}/Contents {6 + 2 * at} 0 R>>".encode()
        )
        objects.append(f"<</Length {len(drawn)}>>stream\n{drawn}\nendstream".encode())
    file, places = io.BytesIO(), []
    file.write(b"%PDF-1.4\n%\xe2\xe3\n")
    for number, body in enumerate(objects, 1):
        places.append(b"%010d 00000 n \n" % file.tell())
        file.write(b"%d 0 obj\n%s\nendobj\n" % (number, body))
    table = b"xref\n0 %d\n0000000000 65535 f \n%s" % (len(objects) + 1, b"".join(places))
    file.write(table + b"trailer<</Root 1 0 R/Size %d>>\nstartxref\n%d\n%%%%EOF\n" % (len(objects) + 1, file.tell()))
    if password is not None:
        writer, file = pypdf.PdfWriter(clone_from=file), io.BytesIO()
        writer.encrypt(password, "the owner's")
        writer.write(file)
    return file.getvalue()


def with_annotation(content, entries):
    """The first page gets an annotation that shows the word Typed."""
    look = b"BT /F 10 Tf 2 5 Td (Typed) Tj ET"
    form = b"<</Subtype/Form/BBox[0 0 99 20]/Resources<</Font<</F<</Subtype/Type1/BaseFont/Helvetica>>>>>>/Length %d>>"
    writer, file = pypdf.PdfWriter(clone_from=io.BytesIO(content)), io.BytesIO()
    appearance = DictionaryObject.read_from_stream(
        io.BytesIO(form % len(look) + b"stream\n%s\nendstream " % look), None
    )
    annotation = DictionaryObject.read_from_stream(io.BytesIO(b"<<%s/Rect[99 745 198 765]/AP<<>>>> " % entries), None)
    annotation["/AP"][NameObject("/N")] = writer._add_object(appearance)
    writer.add_annotation(0, annotation)
    writer.write(file)
    return file.getvalue()


def word(heading, paragraphs, table=()):
    document, file = docx.Document(), io.BytesIO()
    document.add_heading(heading, 1)
    for text in paragraphs:
        document.add_paragraph(text)
    if table:
        for row, values in zip(document.add_table(len(table), len(table[0])).rows, table, strict=True):
            for cell, value in zip(row.cells, values, strict=True):
                cell.text = value
    document.save(file)
    return file.getvalue()
