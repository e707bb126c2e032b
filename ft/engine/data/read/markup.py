"""The text of an HTML page or a Word document, with its headings, lists, tables and code as Markdown."""

import warnings
import zipfile
from pathlib import Path
from typing import IO

import mammoth
from bs4 import BeautifulSoup
from bs4.dammit import EncodingDetector
from markdownify import MarkdownConverter

from ft.engine.data.read.record import BadRow, Expansion, Note, check_document_size, no_text
from ft.engine.data.read.text import TextFile, check_decoded, expansion_error
from ft.errors import UserError, brief

_NOT_CONTENT = "head, script, style, template, noscript, nav, svg, iframe, [hidden], [role=navigation]"
_ONLY_THEIR_TEXT = ["a", "b", "strong", "i", "em", "img", "video"]
_WORD_STYLES = "p[style-name='Title'] => h1:fresh"
_IGNORED_BY_MAMMOTH = "An unrecognised element was ignored"
_HEAD_BYTES = 4096


def html_text(path: Path, content: IO[bytes], encoding: str | None, code_page: str | None, note: Note) -> str:
    declared = EncodingDetector.find_declared_encoding(content.read(_HEAD_BYTES), is_html=True)
    markup = TextFile.detect(path, encoding, note, declared, code_page).whole()
    check_decoded(markup)
    return _as_markdown(markup)


def word_text(path: Path, content: IO[bytes], note: Note) -> str:
    try:
        parts = zipfile.ZipFile(content).infolist()
        Expansion(path.stat().st_size, expansion_error(path)).check(sum(part.file_size for part in parts))
        check_document_size(path, sum(part.file_size for part in parts if part.filename.endswith(".xml")))
        converted = mammoth.convert_to_html(
            content,
            style_map=_WORD_STYLES,
            include_embedded_style_map=False,
            convert_image=mammoth.images.img_element(lambda image: {}),
        )
    except UserError:
        raise
    except Exception as error:  # a damaged file can fail anywhere in the zip and XML readers
        raise BadRow(f"this is not a readable Word document ({brief(error)})", "save it again as .docx") from None
    if any(_IGNORED_BY_MAMMOTH in each.message and "oMath" in each.message for each in converted.messages):
        note(f"{path}: its equations are left out.")
    return _as_markdown(converted.value)


def _as_markdown(markup: str) -> str:
    with warnings.catch_warnings(action="ignore"):  # that it looks like XML, or like a file's name
        page = BeautifulSoup(markup, "lxml", huge_tree=True)
    for element in page.select(_NOT_CONTENT):
        element.extract()
    converter = MarkdownConverter(
        strip=_ONLY_THEIR_TEXT,
        heading_style="atx",
        bullets="-",
        sup_symbol="^",  # or 10³ would read 103
        escape_asterisks=False,
        escape_underscores=False,
        table_infer_header=True,
    )
    try:
        text = converter.convert_soup(page).strip()
    except RecursionError:
        raise BadRow("its elements are nested hundreds of levels deep", "close them, or save it as text") from None
    if not any(map(str.isalnum, text)):
        raise no_text(is_scan=bool(page.find("img")))
    return text
