"""Small PDF and Word files, written without the libraries that read them."""

import zipfile
import zlib
from pathlib import Path

PICTURE = b"/Scan Do"
_WORD_NAMES = 'xmlns:w="http://schemas.openxmlformats.org/wordprocessingml/2006/main"'


def lines_on_a_page(*lines):
    return b"BT /Font 12 Tf 14 TL 50 750 Td " + b" T* ".join(b"(%s) Tj" % x.encode("cp1252") for x in lines) + b" ET"


def write_pdf(path, *pages):
    """Each page is its drawing commands. Equal pages share one stream."""

    def stream(data, entries=b""):
        packed = zlib.compress(data)
        return b"<< %s /Filter /FlateDecode /Length %d >>\nstream\n%s\nendstream" % (entries, len(packed), packed)

    def page(drawing):
        resources = b"/Font << /Font 3 0 R >>" + b" /XObject << /Scan 4 0 R >>" * (drawing == PICTURE)
        own = b"/Contents %d 0 R /Resources << %s >>" % (5 + drawings.index(drawing), resources)
        return b"<< /Type /Page /Parent 2 0 R /MediaBox [0 0 600 800] %s >>" % own

    drawings = list(dict.fromkeys(pages))
    kids = b" ".join(b"%d 0 R" % (5 + len(drawings) + index) for index in range(len(pages)))
    objects = [
        b"<< /Type /Catalog /Pages 2 0 R >>",
        b"<< /Type /Pages /Count %d /Kids [%s] >>" % (len(pages), kids),
        b"<< /Type /Font /Subtype /Type1 /BaseFont /Helvetica /Encoding /WinAnsiEncoding >>",
        stream(b"\0", b"/Subtype /Image /Width 1 /Height 1 /ColorSpace /DeviceGray /BitsPerComponent 8"),
        *map(stream, drawings),
        *map(page, pages),
    ]
    body = b"%PDF-1.4\n"
    table = b"xref\n0 %d\n0000000000 65535 f \n" % (len(objects) + 1)
    for number, each in enumerate(objects, start=1):
        table += b"%010d 00000 n \n" % len(body)
        body += b"%d 0 obj\n%s\nendobj\n" % (number, each)
    trailer = b"trailer\n<< /Size %d /Root 1 0 R >>\nstartxref\n%d\n%%%%EOF\n" % (len(objects) + 1, len(body))
    Path(path).write_bytes(body + table + trailer)
    return Path(path).absolute()


def paragraph(text, style=""):
    properties = f'<w:pPr><w:pStyle w:val="{style}"/></w:pPr>' * bool(style)
    return f"<w:p>{properties}<w:r><w:t>{text}</w:t></w:r></w:p>"


def write_word(path, body, compression=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(path, "w", compression) as file:
        file.writestr("word/document.xml", f"<w:document {_WORD_NAMES}><w:body>{body}</w:body></w:document>")
    return Path(path).absolute()
