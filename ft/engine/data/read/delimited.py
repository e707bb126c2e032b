"""CSV and TSV, with whichever separator they were saved."""

import csv
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import islice

from ft.engine.data.names import KNOWN_COLUMNS, fold
from ft.engine.data.read.record import CODE_FENCE, MAX_ROW_CHARS, REMOVE_FENCE, BadRow, Note, Shown, too_large
from ft.engine.data.read.tables import HEAD_ROWS, Cells, Dialect, Grid, Line, find_header, read_grid
from ft.engine.data.read.text import TextFile, check_decoded
from ft.errors import UserError

SEPARATORS = ",;\t|"
_SEPARATOR_LINE = re.compile(r'"?sep=(.)"?[\r\n]*', re.IGNORECASE)  # Excel's way to name the separator
_HEAD_LINES = 400


def read_delimited(file: TextFile, usual: str, wanted: frozenset[str], note: Note) -> Grid:
    head = list(islice(file.lines(newline=""), _HEAD_LINES))
    if head and head[0].startswith(CODE_FENCE):
        raise UserError(f"{file.path}:1", "this line is not part of a table", REMOVE_FENCE)
    declared = _SEPARATOR_LINE.fullmatch(head[0]) if head else None
    separator = declared[1] if declared and declared[1] != '"' else _separator(head, usual, wanted)
    line_end = head[0][len(head[0].rstrip("\r\n")) :] if head else ""
    dialect = Dialect(separator, file.saved_encoding, line_end or "\n", declaration=declared[0] if declared else "")

    def lines(dialect: Dialect) -> Iterator[Line]:
        return _lines(file.lines(newline=""), dialect)

    # Many programs write TSV with no quoting at all, and then a quote is just a character.
    if separator == "\t" and _is_unquoted(lines(dialect), lines(replace(dialect, has_quoting=False))):
        dialect = replace(dialect, has_quoting=False)
    rows = _first_rows(lines(dialect))
    table = rows[find_header(rows, wanted) :] if any(rows) else []
    if _is_prose(table):
        grid = read_grid(lines(dialect), str(file.path), wanted, note, dialect=dialect)
        return replace(grid, lines=map(_as_one_cell, grid.lines))
    if _has_spaces_after_separators(table):
        dialect = replace(dialect, has_spaces=True)
        note(f"{file.path} has a space after each separator, which is not read as part of a cell.")
    return read_grid(lines(dialect), str(file.path), wanted, note, dialect=dialect)


def _first_rows(lines: Iterable[Line]) -> list[Cells]:
    """Without the blank ones. A row that cannot be read has no cells."""
    found = islice((line.cells for line in lines if not line.is_blank), HEAD_ROWS)
    return [cells if isinstance(cells, list) else [] for cells in found]


def _is_prose(table: list[Cells]) -> bool:
    """Whether it has one column, so that a separator is just punctuation. Even rows may lack a name in the header."""
    if not table or len(table[0]) != 1:
        return False
    widths = {len(cells) for cells in table[1:]}
    return len(widths) != 1 or widths == {1} or any(cell[:1] == " " for cells in table for cell in cells[1:])


def _as_one_cell(line: Line) -> Line:
    if isinstance(line.cells, BadRow) or len(line.cells) < 2 or line.is_blank:
        return line
    return Line(line.number, [line.text.rstrip("\r\n")])  # its text would not do as a cell among others


def _has_spaces_after_separators(table: list[Cells]) -> bool:
    """Whether both the header and the first row have them. A cell's own leading space is kept."""
    spaced = [[len(cell) > 1 and cell[0] == " " for cell in cells[1:]] for cells in table[:2]]
    return bool(spaced and spaced[0]) and all(spaced[0]) and any(spaced[-1])  # a quoted cell may have no space


def _is_unquoted(with_quotes: Iterator[Line], without: Iterator[Line]) -> bool:
    if not any(isinstance(line.cells, BadRow) for line in with_quotes):
        return False
    return len({len(line.cells) for line in without if isinstance(line.cells, list) and len(line.cells) > 1}) == 1


def _separator(head: list[str], usual: str, wanted: frozenset[str]) -> str:
    """Picks the separator that gives a header of known names, or else the most rows as wide as the header."""

    def merit(separator: str) -> tuple[int, float, bool]:
        rows = _first_rows(_lines(head, Dialect(separator)))
        if not any(rows):
            return 0, 0.0, separator == usual
        at = find_header(rows, wanted)
        known = len({fold(cell) for cell in rows[at]} & (KNOWN_COLUMNS | wanted))
        even = sum(len(cells) == len(rows[at]) for cells in rows[at:]) / len(rows)
        return known, even if len(rows[at]) > 1 else 0.0, separator == usual

    return max(SEPARATORS, key=merit)


def _lines(texts: Iterable[str], dialect: Dialect) -> Iterator[Line]:
    skipped = 1 if dialect.declaration else 0
    ending = ""
    consumed: list[str] = []  # for the row that is being read

    def watched() -> Iterator[str]:
        nonlocal ending
        for text in islice(texts, skipped, None):
            ending = text[len(text.rstrip("\r\n")) :] or ending
            consumed.append(text if ending and text.endswith(ending) else text.rstrip("\x1a"))
            yield consumed[-1]

    reader = csv.reader(
        watched(),
        delimiter=dialect.separator,
        strict=True,
        skipinitialspace=dialect.has_spaces,
        quoting=csv.QUOTE_MINIMAL if dialect.has_quoting else csv.QUOTE_NONE,
    )
    while True:
        consumed.clear()
        first = skipped + reader.line_num + 1
        usual_limit = csv.field_size_limit(MAX_ROW_CHARS)  # the limit is the whole process's, so put it back
        try:
            cells = next(reader, None)
            if cells is None:
                return
            text = "".join(consumed)
            check_decoded(text)
            if ending != "\n" and len(consumed) > 1:  # a cell's line breaks follow the file's
                cells = [Shown.of(cell.replace(ending, "\n"), cell) if ending in cell else cell for cell in cells]
            line = Line(first, cells, text)
        except BadRow as problem:
            line = Line(first, problem)
        except csv.Error as error:
            line = Line(first, _malformed(error, first, skipped + reader.line_num))
        finally:
            csv.field_size_limit(usual_limit)
        yield line


def _malformed(error: csv.Error, first: int, last: int) -> BadRow:
    if "field limit" in str(error):
        return too_large()
    reach = f", so lines {first} to {last} cannot be told apart" if last > first else ""
    return BadRow(f"a quoted cell does not close properly{reach}", 'close it, and write a quote inside it as ""')
