"""The text of a PDF file, page after page."""

import logging
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import IO, Any

import pypdf
from pypdf.errors import FileNotDecryptedError, LimitReachedError

from ft.engine.data.read.record import BadRow, Expansion, Note, check_document_size, no_text
from ft.engine.data.read.text import expansion_error
from ft.errors import UserError, brief

# Fonts draw "fi" as one glyph, and one without a meaning as NUL.
_AS_TYPED = {code: unicodedata.normalize("NFKC", chr(code)) for code in range(0xFB00, 0xFB07)} | {0: ""}
_LOSES_TEXT = ("pypdf.filters", "pypdf._page")  # the other loggers tell of faults that were repaired
_PAGES_NAMED = 10


def pdf_text(path: Path, content: IO[bytes], note: Note) -> str:
    expansion = Expansion(path.stat().st_size, expansion_error(path))
    texts = []
    scanned = []
    characters = 0
    with _parsing(path, note):
        pages = pypdf.PdfReader(content).pages
        for page in pages:  # all of them first, because unpacking is much faster than laying out text
            expansion.add(sum(len(each.get_data()) for each in _drawings(page)))
        for number, page in enumerate(pages, start=1):
            if text := page.extract_text().translate(_AS_TYPED).strip():
                texts.append(text)
                characters += len(text)
                expansion.check(characters)
                check_document_size(path, characters)
            elif page.images:
                scanned.append(number)
    if not texts:
        raise no_text(is_scan=bool(scanned))
    if scanned:
        named = ", ".join(map(str, scanned[:_PAGES_NAMED])) + ", ..." * (len(scanned) > _PAGES_NAMED)
        note(
            f"{path}: {len(scanned):,} of its pages are pictures with no text, as scans are, and are left out: {named}"
        )
    return "\n\n".join(texts)


def _drawings(page: Any) -> Iterator[Any]:
    """The streams that may hold the page's text."""
    if (contents := page.get_contents()) is not None:
        yield contents
    if "/Resources" in page and "/XObject" in page["/Resources"]:
        objects = (each.get_object() for each in page["/Resources"]["/XObject"].values())
        yield from (each for each in objects if isinstance(each, dict) and each.get("/Subtype") == "/Form")


@contextmanager
def _parsing(path: Path, note: Note) -> Iterator[None]:
    logger = logging.getLogger("pypdf")
    warnings = BufferingHandler(capacity=1 << 20)
    logger.addHandler(warnings)
    try:
        yield
    except UserError:
        raise
    except FileNotDecryptedError:
        raise BadRow("this PDF needs a password", "save a copy without one") from None
    except LimitReachedError as error:
        cause = f"a part of this PDF expands too far, or is too complex ({error})"
        raise UserError(str(path), cause, "print it to a new PDF, or save it as text") from None
    except Exception as error:  # a damaged file can fail anywhere in the parser
        raise BadRow(f"this is not a readable PDF ({brief(error)})", "copy or save it again") from None
    finally:
        logger.removeHandler(warnings)
    if fault := next((each for each in warnings.buffer if each.name in _LOSES_TEXT), None):
        note(f"{path} is damaged, so some of its text may be missing ({fault.getMessage()[:200]}).")
