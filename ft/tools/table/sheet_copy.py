"""Copies a sheet's XML with cells added, so that all else stays as stored.

Through openpyxl, formulas would lose their values, and the workbook its charts and pictures.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import IO, Any
from xml.parsers import expat
from xml.sax.saxutils import quoteattr

from ft.tools.table.sheet_cells import cells_xml, escaped


@dataclass(frozen=True)
class Addition:
    """The block of added cells. Rows and columns count from 1."""

    header_row: int
    last_row: int
    first_column: int
    names: Sequence[str]

    @property
    def last_column(self) -> int:
        return self.first_column + len(self.names) - 1

    def widened(self, reference: str) -> str:
        """A filter's range, with the added columns if it is the table's. Else sorting would leave those behind."""
        from openpyxl.worksheet.cell_range import CellRange

        try:
            area = CellRange(reference)
        except (ValueError, TypeError):  # whole columns or rows
            return reference
        if area.min_row == self.header_row and area.max_col == self.first_column - 1:
            area.expand(right=len(self.names))
        return area.coord


class SheetCopy:
    """`rows` has the number and the added values of each row that gets any, in order."""

    def __init__(self, target: IO[str], addition: Addition, rows: Iterator[tuple[int, Sequence[Any]]]) -> None:
        self._target = target
        self._addition = addition
        self._rows = rows
        self._next = next(rows, None)
        self._path: list[str] = []  # the open elements, without their prefixes
        self._dropped_depth = 0  # of the element that is being left out
        self._row = 0
        self._column = 0
        self._values: Sequence[Any] | None = None  # that this row has yet to get
        self._gets_values = False
        self._header_style = 0

    def copy(self, source: IO[bytes]) -> None:
        parser = expat.ParserCreate()
        parser.buffer_text = True
        parser.StartElementHandler = self._start
        parser.EndElementHandler = self._end
        parser.CharacterDataHandler = lambda text: self._write(escaped(text))
        self._write('<?xml version="1.0" encoding="UTF-8" standalone="yes"?>\n')
        parser.ParseFile(source)

    def _start(self, name: str, attributes: dict[str, str]) -> None:
        from openpyxl.utils import get_column_letter

        self._path.append(name.rpartition(":")[2])
        match self._path[1:]:
            case ["dimension"]:
                stated = "".join(filter(str.isdecimal, attributes.get("ref", "").rpartition(":")[2]))
                last_row = max(self._addition.last_row, int(stated or 0))
                attributes["ref"] = f"A1:{get_column_letter(self._addition.last_column)}{last_row}"
            case ["autoFilter"] if "ref" in attributes:
                attributes["ref"] = self._addition.widened(attributes["ref"])
            case ["sheetData", "row"]:
                self._start_row(attributes)
            case ["sheetData", "row", "c"]:
                self._start_cell(name, attributes)
            case ["sheetData", "row", _]:
                self._add_cells(name)
        self._write(f"<{name}{''.join(f' {key}={quoteattr(value)}' for key, value in attributes.items())}>")

    def _end(self, name: str) -> None:
        if self._path[1:] == ["sheetData", "row"]:
            self._add_cells(name)
        self._write(f"</{name}>")
        if len(self._path) == self._dropped_depth:
            self._dropped_depth = 0
        self._path.pop()

    def _start_row(self, attributes: dict[str, str]) -> None:
        attributes.pop("spans", None)  # a hint of the row's width
        self._row = int(float(attributes.get("r", self._row + 1)))
        self._column = 0
        self._gets_values = False
        if self._next and self._next[0] == self._row:
            self._gets_values = True
            self._values = self._next[1]
            self._next = next(self._rows, None)

    def _start_cell(self, name: str, attributes: dict[str, str]) -> None:
        """A cell from the first added column on is empty, and has only a style."""
        from openpyxl.utils.cell import coordinate_to_tuple

        self._column = coordinate_to_tuple(attributes["r"])[1] if "r" in attributes else self._column + 1
        if self._column < self._addition.first_column:
            self._header_style = int(attributes.get("s") or 0) if self._row == self._addition.header_row else 0
        elif self._gets_values:
            self._add_cells(name)
            self._dropped_depth = len(self._path) if self._column <= self._addition.last_column else 0

    def _add_cells(self, neighbour: str) -> None:
        if self._values is not None:
            prefix = neighbour[: neighbour.find(":") + 1]
            first = self._addition.first_column
            self._write(cells_xml(self._row, first, self._values, lambda number_format: self._header_style, prefix))
            self._values = None

    def _write(self, text: str) -> None:
        if not self._dropped_depth:
            self._target.write(text)
