"""Writes CSV and TSV. From a file of that kind, each line stays as it is, with the added cells at its end."""

import codecs
import re
from collections.abc import Iterable
from dataclasses import replace
from itertools import chain
from typing import IO, Any

from ft.engine.data.model_written import LIKE_A_FORMULA
from ft.engine.data.read.tables import Dialect
from ft.tools.table.table import Extended
from ft.tools.table.values import as_text

_NUMBER = re.compile(r"\s*[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")


def write_delimited(file: IO[bytes], extended: Extended, separator: str) -> None:
    table = extended.table
    own = _own_dialect(extended, separator)
    dialect = _widened(extended, own) if own else Dialect(separator)
    grid = table.grid if own else None
    keeps_lines = bool(grid and own and own.has_quoting == dialect.has_quoting)
    between = dialect.separator + " " * dialect.has_spaces
    headings = [column.heading for column in table.columns.values()]
    quotes_all = bool(grid and grid.header.text.rstrip("\r\n") == between.join(map(_quoted, headings)))
    needs_quotes = re.compile(f'[{re.escape(dialect.separator)}"\r\n]' + "|^ " * dialect.has_spaces).search
    encode = codecs.getincrementalencoder(dialect.encoding)("backslashreplace").encode

    def joined(cells: Iterable[str]) -> str:
        return between.join(_quoted(x) if quotes_all or (dialect.has_quoting and needs_quotes(x)) else x for x in cells)

    def write(text: str, cells: Iterable[Any], added: Iterable[Any]) -> None:
        body = text.rstrip("\r\n")
        ending = text[len(body) :] or dialect.line_end
        body = body if text and keeps_lines else joined(map(as_text, cells))
        file.write(encode(body + between + joined(map(defused, added)) + ending))

    file.write(encode(dialect.declaration + "".join(line.text for line in (grid.above if grid else ()))))
    write(grid.header.text if grid else "", headings, extended.added_kinds)
    for row, added in extended.rows():
        write(row.text if grid else "", map(row.values.get, table.columns), added)


def _own_dialect(extended: Extended, separator: str) -> Dialect | None:
    """The input's, unless the output's name asks for the other of CSV and TSV. Some .csv files have tabs."""
    if not (own := extended.table.dialect):
        return None
    has_tabs = own.separator == "\t"
    is_alike = has_tabs if separator == "\t" else not has_tabs or extended.table.inputs[0].kind == "csv"
    return own if is_alike else None


def _widened(extended: Extended, dialect: Dialect) -> Dialect:
    """Changes only what could not hold an added value."""
    for text in chain(extended.added_kinds, (as_text(value) for row in extended.values for value in row)):
        if not dialect.has_quoting and re.search("[\t\r\n]", text):
            dialect = replace(dialect, has_quoting=True)
        if dialect.encoding.startswith("utf") or text.isascii():
            continue
        try:
            text.encode(dialect.encoding)
        except UnicodeEncodeError as error:
            extended.table.note(f"The output is UTF-8, because {dialect.encoding} has no {text[error.start]!r}.")
            dialect = replace(dialect, encoding="utf-8-sig")  # Excel needs the mark
    return dialect


def defused(value: Any) -> str:
    """A spreadsheet would run a model's text that looks like a formula, so that gets a quote in front."""
    text = as_text(value)
    return f"'{text}" if LIKE_A_FORMULA.match(text) and not _NUMBER.fullmatch(text) else text


def _quoted(text: str) -> str:
    return '"' + text.replace('"', '""') + '"'
