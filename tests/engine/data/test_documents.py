import gzip
import sys
from pathlib import Path

import pypdf
import pytest

from ft.engine.data.read import record
from tests.documents import PICTURE, lines_on_a_page, paragraph, write_pdf, write_word
from tests.engine.data.rows import Loaded, refusal
from tests.support import write_jsonl

PAGE = """<!doctype html><head><title>Shop</title><style>p {}</style><script>track()</script></head>
<nav><a href="/">Home</a></nav><h1>Returns</h1><p>Send it <b>back</b> to <a href="/x">the café</a> &amp; wait.
<p hidden>Draft<p>10<sup>3</sup> snake_case<!-- a remark --><ul><li>one<li>two</ul>
<table><tr><td>size<td>price<tr><td>S<td>1.50</table>"""
READ = "# Returns\n\nSend it back to the café & wait.\n\n10^3^ snake_case\n\n- one\n- two\n\n"
READ += "| size | price |\n| --- | --- |\n| S | 1.50 |"


def texts(source, **data):
    loaded = Loaded(source, **data)
    return [loaded.tokenizer.decode(each.tokens, skip_special_tokens=True) for each in loaded.examples]


def html(content, name="page.html"):
    Path(name).write_bytes(content)
    return Path(name).absolute()


def test_a_pdf_is_its_pages_text_and_scanned_pages_are_named():
    path = write_pdf("a.pdf", lines_on_a_page("Café rules", "No dogs."), PICTURE, b"", lines_on_a_page("The end."))
    assert texts(path) == ["Café rules\nNo dogs.\n\nThe end."]
    assert Loaded(path).notes.endswith("as scans are, and are left out: 2")


def test_a_pdf_opens_unless_it_needs_a_password():
    for name, password in {"open.pdf": "", "closed.pdf": "secret"}.items():
        writer = pypdf.PdfWriter(clone_from=write_pdf(name, lines_on_a_page("No dogs.")))
        writer.encrypt(password, "owner", algorithm="AES-128")
        writer.write(name)
    assert texts("open.pdf") == ["No dogs."]
    assert "closed.pdf: this PDF needs a password" in refusal("closed.pdf")


def test_a_word_document_keeps_its_order_with_changes_accepted():
    table = "<w:tbl><w:tr>" + "".join(f"<w:tc>{paragraph(cell)}</w:tc>" for cell in ("S", "1.50")) + "</w:tr></w:tbl>"
    changed = "<w:p><w:del><w:r><w:delText>old</w:delText></w:r></w:del><w:ins><w:r><w:t>new</w:t></w:r></w:ins></w:p>"
    path = write_word("a.docx", paragraph("Prices", "Heading1") + table + changed + paragraph("a &lt;b&gt;"))
    assert texts(path) == ["# Prices\n\n| S | 1.50 |\n| --- | --- |\n\nnew\n\na <b>"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("declared", ["", "utf-8", "iso-8859-1"])
def test_a_page_is_its_content_however_it_was_saved(encoding, declared):
    assert texts(html(PAGE.replace("<head>", f'<head><meta charset="{declared}">').encode(encoding))) == [READ]


def test_a_page_in_the_code_page_that_it_declares():
    page = '<meta charset="windows-1250"><p>Žluťoučký kůň'.encode("cp1250")
    assert texts(html(gzip.compress(page), "page.html.gz")) == ["Žluťoučký kůň"]


def test_no_text_is_lost_to_tags_that_are_never_closed():
    assert texts(html(b"<p>word" * 600))[0].count("word") == 600
    assert texts(html(b"<div>word" * 300))[0].count("word") == 300
    assert "nested" in refusal(html(b"<div>word" * 3000))


def test_files_without_text_are_named_and_can_be_skipped():
    Path("docs").mkdir()
    write_pdf("docs/scan.pdf", PICTURE, PICTURE)
    html(b"<script>draw()</script>", "docs/app.html")
    html(b"%PDF-1.4\n1 0 obj", "docs/cut.pdf")
    html(b"PK\x03\x04 cut short", "docs/cut.docx")
    write_word("docs/good.docx", paragraph("No dogs."))
    message = refusal("docs")
    assert "scan.pdf: it has only pictures and no text, like a scan" in message
    assert "app.html: it has no text" in message
    assert "cut.pdf: this is not a readable PDF" in message
    assert "cut.docx: this is not a readable Word document" in message
    assert texts("docs", bad_rows="skip") == ["No dogs."]


def test_beside_files_of_rows_they_are_left_out():
    Path("data").mkdir()
    write_jsonl("data/rows.jsonl", [{"text": "A row."}])
    write_pdf("data/licence.pdf", lines_on_a_page("Terms."))
    assert texts("data") == ["A row."]
    assert "left out: licence.pdf" in Loaded("data").notes


def test_the_limits_on_expansion_and_size(monkeypatch):
    monkeypatch.setattr(record, "EXPANSION_ALLOWANCE", 1 << 20)
    monkeypatch.setattr(record, "MAX_EXPANSION", 100)
    padding = " " * (2 << 20)
    assert "expands" in refusal(write_pdf("a.pdf", *[lines_on_a_page("Hi") + b" " * 100_000] * 20))
    assert "expands" in refusal(write_word("a.docx", padding))
    assert "expands" in refusal(html(gzip.compress(padding.encode()), "a.html.gz"))
    monkeypatch.setattr(record, "MAX_DOCUMENT_CHARS", 10)
    long = "More than ten."
    for path in write_pdf("b.pdf", lines_on_a_page(long)), write_word("b.docx", paragraph(long)), html(long.encode()):
        assert "the document is larger than" in refusal(path)


def test_without_the_extra_its_name_is_given(monkeypatch):
    monkeypatch.setitem(sys.modules, "ft.engine.data.read.markup", None)
    assert "`documents` extra" in refusal(html(b"<p>Hello"))
