"""Reads a user's files once, so that nothing done to them later can put an answer on another row."""

import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import islice
from pathlib import Path
from typing import IO, Any

from ft.engine.data.names import KNOWN_COLUMNS, fold
from ft.engine.data.read.inputs import Input
from ft.engine.data.read.record import BadRow, Note
from ft.engine.data.read.tables import Grid, Line
from ft.engine.data.read.text import open_bytes
from ft.errors import UserError, quoted
from ft.tools.table.output import writing
from ft.tools.table.spool import Spool
from ft.tools.table.table import Column, Row, Table
from ft.tools.table.workbook import check_fits_a_sheet

_WORD = re.compile(r"[^\W\d_]+")
_ROWS_COMPARED = 20


@contextmanager
def read_table(
    inputs: list[Input], wanted: frozenset[str], note: Note, out: Path | None = None, *, of_prompts: bool = False
) -> Iterator[Table]:
    """`wanted` helps to find a header. The rows wait beside `out`, and a full disk in the block is its error.

    In a table `of_prompts`, a lone .txt file has a row on each line, and a lone column needs no known name.
    """
    suffix = out.suffix.lower() if out else ""
    with writing(out), ExitStack() as files:

        def new_file() -> IO[bytes]:
            return files.enter_context(tempfile.TemporaryFile(dir=out.parent if out else None))

        table = Table(inputs, Spool(new_file()), note, [each.content_digest() for each in inputs])
        grids = [_add_input(table, index, wanted, of_prompts) for index in range(len(inputs))]
        table.grid = grids[0] if len(grids) == 1 else None
        dialects = {grid.dialect if grid else None for grid in grids}
        table.dialect = dialects.pop() if len(dialects) == 1 else None
        if suffix == ".xlsx" and table.grid and table.grid.sheet_part and not inputs[0].name.lower().endswith(".xlsm"):
            table.workbook = new_file()
            with open_bytes(Path(inputs[0].name)) as content:
                shutil.copyfileobj(content, table.workbook)
        if suffix == ".parquet" and all(each.kind == "columnar" for each in inputs):
            table.batches = _alike_batches(inputs, Spool(new_file()))
        for each, digest in zip(inputs, table.digests, strict=True):
            if each.content_digest() != digest:
                raise UserError(each.name, "the file changed while it was read", "try again once it is saved")
        if not table.row_count:
            raise UserError(inputs[0].source.path, "there are no rows here", "check that the file is the right one")
        if suffix == ".xlsx":
            check_fits_a_sheet(table)
        yield table


def _add_input(table: Table, index: int, wanted: frozenset[str], of_prompts: bool) -> Grid | None:
    each = table.inputs[index]
    with each.opened(wanted, table.note, by_line=of_prompts and each.name == each.source.path) as content:
        if isinstance(content, Grid):
            start = len(table.rows)
            _add_grid(table, index, content)
            if of_prompts:
                _check_lone_heading(table, content, wanted, start)
            return content
        for record in content:
            fields = _usable(each, record.number, record.fields)
            table.add(Row(index, record.number, fields, fields))
    return None


def _add_grid(table: Table, index: int, grid: Grid) -> None:
    _add_columns(table, grid, len(grid.headings))
    end = len(table.rows)
    for line in grid.lines:
        row = _row_of_cells(table, index, grid, line)
        table.add(row)
        if any(row.values.values()) or line.text.rstrip("\r\n"):
            end = len(table.rows)
    table.rows.truncate(end)  # empty lines at a file's end are no rows


def _row_of_cells(table: Table, index: int, grid: Grid, line: Line) -> Row:
    each = table.inputs[index]
    cells = _usable(each, line.number, line.cells)
    fields = _usable(each, line.number, grid.fields(line, table.note))
    missing = len(grid.headings) - len(cells)
    if grid.sheet_part:
        _add_columns(table, grid, len(cells))
        values = [cell or None for cell in cells] + [None] * missing
    else:
        values = [*cells, *[""] * missing][: len(grid.headings)]  # further cells are blank
    text = "" if missing else line.text
    return Row(index, line.number, {grid.column(at): value for at, value in enumerate(values)}, fields, text)


def _add_columns(table: Table, grid: Grid, count: int) -> None:
    for index in range(count):
        if (name := grid.column(index)) not in table.columns:
            table.columns[name] = Column(grid.headings[index] if index < len(grid.headings) else "")


def _usable(each: Input, number: int, content: Any) -> Any:
    """A row that cannot even be read ends it, because the output could not hold that row."""
    if isinstance(content, BadRow):
        raise UserError(each.where(number), content.cause, content.fix)
    return content


def _check_lone_heading(table: Table, grid: Grid, wanted: frozenset[str], start: int) -> None:
    """Above one column, a title or a first row looks like a header. Taken for one, it would get no answer."""
    headings = [heading for heading in grid.headings if heading.strip()]
    if len(headings) != 1 or fold(headings[0]) in KNOWN_COLUMNS | wanted:
        return
    words = re.split(r"[\s_-]+", headings[0].strip().lower())
    below = (table.rows[at].fields for at in range(start, len(table.rows)))
    cells = [next(iter(fields.values())) for fields in islice(filter(None, below), _ROWS_COMPARED)]
    is_word_above_phrases = len(headings[0].split()) == 1 and all(len(cell.split()) > 1 for cell in cells)
    ends_in_known_name = len(words) == 2 and words[-1] in KNOWN_COLUMNS | wanted
    if not (all(map(_WORD.fullmatch, words)) and (is_word_above_phrases or ends_in_known_name)):
        cause = f"the only column has no header that ft knows: {quoted(headings[0])} may be a title, or the first row"
        fix = "put the header `prompt` right above the first row; or save a prompt on each line of a .txt file"
        raise UserError(f"{grid.name}:{grid.header.number}", cause, fix)


def _alike_batches(inputs: list[Input], batches: Spool[Any]) -> Spool[Any] | None:
    """None if the files differ in their columns."""
    schema = None
    for batch in (batch for each in inputs for batch in each.arrow_batches()):
        schema = schema or batch.schema
        if not batch.schema.equals(schema):
            return None
        batches.append(batch)
    return batches
