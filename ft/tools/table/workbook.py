"""Writes xlsx: the user's own workbook with cells added to one sheet, or else a new one."""

import io
import shutil
from collections.abc import Container, Iterator
from functools import cache
from itertools import chain
from typing import IO
from zipfile import ZIP_DEFLATED, ZipFile

from ft.errors import UserError
from ft.tools.table.sheet_cells import CELL_CHARACTERS, OTHER_FORMAT, cells_xml
from ft.tools.table.sheet_copy import Addition, SheetCopy
from ft.tools.table.table import Extended, Table
from ft.tools.table.values import as_text

_SHEET_ROWS = 1_048_575  # below the header
_SHEET_COLUMNS = 16_384
_ROOM_FOR_ADDED = 384  # columns
_NEW_SHEET = "xl/worksheets/sheet1.xml"
_LARGE_PART = 256 << 20  # of spooled rows, whose XML may pass the 2 GB of a plain zip entry


def check_fits_a_sheet(table: Table) -> None:
    if len(table.rows) > _SHEET_ROWS or len(table.columns) > _SHEET_COLUMNS - _ROOM_FOR_ADDED:
        cause = f"a sheet holds {_SHEET_ROWS:,} rows of {_SHEET_COLUMNS - _ROOM_FOR_ADDED:,} cells"
        raise UserError(table.inputs[0].source.path, cause, OTHER_FORMAT)
    for row in table.rows:
        for name, value in row.values.items():
            if len(as_text(value)) > CELL_CHARACTERS:
                cause = f"`{name}` is longer than a cell's {CELL_CHARACTERS:,} characters"
                raise UserError(table.where(row), cause, OTHER_FORMAT)


def write_workbook(file: IO[bytes], extended: Extended) -> None:
    table = extended.table
    with ZipFile(file, "w", ZIP_DEFLATED) as archive:
        if table.workbook and table.grid and table.grid.sheet_part and extended.order is None:
            _write_copy(archive, ZipFile(table.workbook), table.grid.sheet_part, table.grid.header.number, extended)
        else:
            _write_new(archive, extended)


def _write_copy(archive: ZipFile, original: ZipFile, part: str, header_row: int, extended: Extended) -> None:
    table = extended.table
    addition = Addition(header_row, table.rows[-1].number, len(table.columns) + 1, list(extended.added_kinds))
    rows = ((row.number, added) for row, added in extended.rows() if row.fields is not None)
    widened = dict(_widened_tables(original, part, addition))
    _copy_parts(original, archive, but={part, *widened})
    for name, content in widened.items():
        archive.writestr(name, content)
    with original.open(part) as source, _new_part(archive, part, table) as target:
        SheetCopy(target, addition, chain([(header_row, addition.names)], rows)).copy(source)


def _widened_tables(original: ZipFile, part: str, addition: Addition) -> Iterator[tuple[str, bytes]]:
    """What Excel calls a table has a part of its own, with its range and its columns."""
    from openpyxl.packaging.relationship import get_dependents, get_rels_path
    from openpyxl.worksheet.table import Table, TableColumn
    from openpyxl.xml.functions import fromstring, tostring

    if get_rels_path(part) not in original.namelist():
        return
    for relation in get_dependents(original, get_rels_path(part)).find(Table._rel_type):
        table = Table.from_tree(fromstring(original.read(relation.target)))
        if table.tableType in (None, "worksheet") and addition.widened(table.ref) != table.ref:
            table.ref = addition.widened(table.ref)
            if table.autoFilter:
                table.autoFilter.ref = addition.widened(table.autoFilter.ref)
            first = max(column.id for column in table.tableColumns) + 1
            table.tableColumns += [TableColumn(id=at, name=name) for at, name in enumerate(addition.names, first)]
            yield relation.target, tostring(table.to_tree())


def _write_new(archive: ZipFile, extended: Extended) -> None:
    """openpyxl makes all parts but the sheet's."""
    import openpyxl
    from openpyxl.utils import get_column_letter
    from openpyxl.xml.constants import SHEET_MAIN_NS

    table = extended.table
    book = openpyxl.Workbook()
    book.active.title = "predictions"

    @cache
    def style(number_format: str) -> int:
        cell = openpyxl.cell.Cell(book.active)
        cell.number_format = number_format
        return cell.style_id

    headings = [column.heading or None for column in table.columns.values()] + list(extended.added_kinds)
    rows = ([*map(row.values.get, table.columns), *added] for row, added in extended.rows())
    last_row = 1 + len(table.rows if extended.order is None else extended.order)
    with _new_part(archive, _NEW_SHEET, table) as sheet:
        sheet.write(f'<worksheet xmlns="{SHEET_MAIN_NS}">')
        sheet.write(f'<dimension ref="A1:{get_column_letter(len(headings))}{last_row}"/><sheetData>')
        for number, values in enumerate(chain([headings], rows), start=1):
            sheet.write(f'<row r="{number}">{cells_xml(number, 1, values, style)}</row>')
        sheet.write("</sheetData></worksheet>")
    content = io.BytesIO()
    book.save(content)
    _copy_parts(ZipFile(content), archive, but={_NEW_SHEET})


def _new_part(archive: ZipFile, name: str, table: Table) -> IO[str]:
    part = archive.open(name, "w", force_zip64=table.rows.size > _LARGE_PART)
    return io.TextIOWrapper(part, "utf-8", newline="")


def _copy_parts(original: ZipFile, archive: ZipFile, but: Container[str]) -> None:
    for part in original.infolist():
        if part.filename not in but and not part.is_dir():
            is_large = part.file_size > _LARGE_PART
            with original.open(part) as source, archive.open(part.filename, "w", force_zip64=is_large) as target:
                shutil.copyfileobj(source, target)
