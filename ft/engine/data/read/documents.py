"""Files that are one document. Under the ending .txt there may also be rows, or a prompt on each line."""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO

from ft.engine.data.names import KNOWN_COLUMNS, fold
from ft.engine.data.read.delimited import SEPARATORS
from ft.engine.data.read.json_values import parse_json
from ft.engine.data.read.record import MAX_ROW_CHARS, BadRow, Note, Record
from ft.engine.data.read.tables import Grid, Line, read_grid
from ft.engine.data.read.text import TextFile, check_decoded
from ft.errors import UserError

FORMATTED = ("pdf", "word", "html")
_FIRST_KEY = re.compile(r'\s*\[?\s*\{\s*"([^"]+)"\s*:')
_LONGEST_HEADER = 2000


def kind_of_text(file: TextFile, wanted: frozenset[str]) -> str:
    """Excel and other programs save tables as .txt. Their first line then names columns."""
    with file.open() as stream:
        line = stream.readline(MAX_ROW_CHARS)
        second = stream.readline(MAX_ROW_CHARS)
    if first_key := _FIRST_KEY.match(line):
        keys = [first_key[1]]
        with suppress(BadRow):
            row = parse_json(line)
            keys = list(row[0] if isinstance(row, list) else row)
        return "json" if set(map(fold, keys)) & (KNOWN_COLUMNS | wanted) else "document"
    for separator in SEPARATORS:
        names = {fold(cell.strip(' "\n')) for cell in line[:_LONGEST_HEADER].split(separator)} - {""}
        needed = 1 if separator == "\t" else 2
        is_header = len(names) > 1 and (names & wanted or len(names & KNOWN_COLUMNS) >= needed)
        if is_header and (second.count(separator) >= line.count(separator) or '"' in second):
            return "tsv"
    return "document"


def read_document(file: TextFile) -> Iterator[Record]:
    text = file.whole()
    try:
        check_decoded(text)
    except BadRow as problem:
        offset = next(index for index, character in enumerate(text) if "\udc80" <= character <= "\udcff")
        yield Record(text.count("\n", 0, offset) + 1, problem)
    else:
        yield Record(1, {"text": text})


def read_formatted(
    kind: str, path: Path, content: IO[bytes], encoding: str | None, code_page: str | None, note: Note
) -> Iterator[Record]:
    try:
        from ft.engine.data.read.markup import html_text, word_text
        from ft.engine.data.read.pdf import pdf_text
    except ImportError:
        fix = 'install ft\'s `documents` extra: run `pip install ".[documents]"` in its folder'
        raise UserError(str(path), "PDF, Word and HTML files need libraries that are not installed", fix) from None
    try:
        if kind == "html":
            text = html_text(path, content, encoding, code_page, note)
        else:
            text = pdf_text(path, content, note) if kind == "pdf" else word_text(path, content, note)
    except BadRow as problem:
        yield Record(1, problem)
    else:
        yield Record(1, {"text": text})


def read_lines(file: TextFile, wanted: frozenset[str], note: Note) -> Grid:
    """A table of one column, which is named `text` unless the first line is its name."""
    first = next(file.lines(), "")
    lines = (_line(number, text) for number, text in enumerate(file.lines(), start=1))
    if fold(first) in wanted | {"prompt"}:
        return read_grid(lines, str(file.path), frozenset([fold(first)]), note)
    return Grid(str(file.path), [], Line(0, ["text"]), ["text"], lines)


def _line(number: int, text: str) -> Line:
    try:
        check_decoded(text)
    except BadRow as problem:
        return Line(number, problem)
    return Line(number, [text.removesuffix("\n")])
