"""Excel workbooks. A cell becomes the text that the sheet shows, where its format says what that is."""

import datetime
import re
import shlex
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any

from ft.engine.data.names import KNOWN_COLUMNS, fold
from ft.engine.data.read.record import Expansion, Formula, FormulaError, Note, Shown
from ft.engine.data.read.tables import HEAD_ROWS, Grid, Line, read_grid
from ft.engine.data.read.text import expansion_error
from ft.errors import UserError, brief, suggest

_ROWS_AHEAD = 10_000  # so that a sheet which expands too far is refused before any row is tokenized
_PLAIN_NUMBER_FORMAT = re.compile(r"(#,##)?(0+)(?:\.(0+))?(%?)")
_ESCAPED_CHARACTER = re.compile(r"_x(00[01][0-9A-F]|005F|FFF[EF])_")


def read_workbook(path: Path, content: IO[bytes], sheet_name: str | None, wanted: frozenset[str], note: Note) -> Grid:
    expansion = Expansion(path.stat().st_size, expansion_error(path))
    with _parsing(path):
        expansion.check(sum(part.file_size for part in zipfile.ZipFile(content).infolist()))
        sheet = _choose_sheet(path, _open(content, values=True), sheet_name, wanted, note)
    lines = _lines(path, content, sheet, expansion)
    head = list(islice(lines, _ROWS_AHEAD))
    return read_grid(chain(head, lines), str(path), wanted, note, sheet_part=sheet._worksheet_path)


def _lines(path: Path, content: IO[bytes], sheet: Any, expansion: Expansion) -> Iterator[Line]:
    from openpyxl.cell.read_only import EMPTY_CELL

    width = 0
    formulas = _formula_rows(content, sheet.title)
    with _parsing(path):
        for number, cells in enumerate(sheet.iter_rows(), start=1):
            width = max(width, len(cells))
            expansion.add(width + sum(len(cell.value) for cell in cells if isinstance(cell.value, str)))
            shown = list(map(_shown, cells))
            blank = [at for at, x in enumerate(cells) if x is not EMPTY_CELL and x.value is None and x.data_type == "n"]
            written = next(row for own, row in formulas if own == number) if blank else ()
            for at in (at for at in blank if written[at].data_type == "f"):
                shown[at] = Formula(getattr(written[at].value, "text", written[at].value))
            while shown and not shown[-1] and not isinstance(shown[-1], Shown):
                shown.pop()
            yield Line(number, shown)


@contextmanager
def _parsing(path: Path) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # a damaged workbook can fail anywhere in the zip, XML or style readers
        cause = f"this is not a readable .xlsx workbook ({brief(error)})"
        raise UserError(str(path), cause, "save it again as .xlsx or CSV; unpack a .zip first") from None


def _open(content: IO[bytes], *, values: bool) -> Any:
    import openpyxl

    with warnings.catch_warnings(action="ignore"):  # of styles and extensions, which hold no data
        book = openpyxl.load_workbook(content, read_only=True, data_only=values)
    for sheet in book.worksheets:
        sheet.reset_dimensions()  # some programs write a wrong size, which would cut rows off
    return book


def _formula_rows(content: IO[bytes], title: str) -> Iterator[tuple[int, Any]]:
    """The sheet again, with formulas in place of their values. It is opened only if a row is asked for."""
    yield from enumerate(_open(content, values=False)[title].iter_rows(), start=1)


def _choose_sheet(path: Path, book: Any, name: str | None, wanted: frozenset[str], note: Note) -> Any:
    if name is not None:
        if name not in book.sheetnames:
            raise UserError(str(path), f"there is no sheet `{name}`", suggest(name, book.sheetnames))
        return book[name]
    used = [sheet for sheet in book.worksheets if any(any(row) for row in sheet.iter_rows(values_only=True))]
    tables = [sheet for sheet in used if _has_header(sheet, wanted)]
    if len(used) > 1 and len(tables) == 1:
        note(f"{path}: only the sheet `{tables[0].title}` is read, because no other has columns that ft knows.")
        return tables[0]
    if len(used) > 1:
        title = (tables or used)[0].title
        in_recipe = f"`train: {{path: {path.name}, sheet: {title}}}`"
        fix = f"name one: {in_recipe} in a recipe, `--sheet {shlex.quote(title)}` when predicting"
        raise UserError(str(path), f"several sheets hold data: {', '.join(sheet.title for sheet in used)}", fix)
    return (used or book.worksheets)[0]


def _has_header(sheet: Any, wanted: frozenset[str]) -> bool:
    head = sheet.iter_rows(max_row=HEAD_ROWS, values_only=True)
    return any(fold(str(value)) in KNOWN_COLUMNS | wanted for row in head for value in row)


def _shown(cell: Any) -> str:
    value = cell.value
    if value is None:
        return Shown.of("", None) if cell.data_type == "str" else ""  # a formula may give nothing
    if cell.data_type == "e":
        return FormulaError(value)
    if isinstance(value, str):
        text = _ESCAPED_CHARACTER.sub(lambda found: chr(int(found[1], 16)), value)
        return Shown.of(text.replace("\r\n", "\n"), text) if "\r\n" in text else text
    text, remark = _formatted(value, cell.number_format)
    return Shown.of(text, value, cell.number_format, remark)


def _formatted(value: Any, number_format: str) -> tuple[str, str]:
    """The text, and a remark if the sheet shows it another way."""
    if isinstance(value, bool):
        return str(value).upper(), ""
    if not isinstance(value, int | float):
        at_midnight = isinstance(value, datetime.datetime) and value.time() == datetime.time()
        return str(value.date() if at_midnight else value), "is a date or time, and is read like 2031-04-09 14:30:00"
    if plain := _PLAIN_NUMBER_FORMAT.fullmatch(number_format):
        grouped, digits, decimals, percent = plain.groups("")
        width = len(digits) + (len(decimals) + 1 if decimals else 0) + (value < 0)
        return f"{value * (100 if percent else 1):0{width}{',' if grouped else ''}.{len(decimals)}f}{percent}", ""
    remark = "" if number_format in ("General", "@") else f"has the format {number_format}, and is read without it"
    return str(value) if isinstance(value, int) else f"{value:.15g}", remark
