"""From the rows of a CSV file or a sheet to records: finds the header, and names each cell."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice

from ft.engine.data.names import KNOWN_COLUMNS, SYNONYMS, fold
from ft.engine.data.read.record import BadRow, Note, Record
from ft.errors import UserError, quoted

HEAD_ROWS = 60
_HEAD_LINES = 100_000  # blank ones too
_TITLE_ROWS = 6  # above a table of one column
_LONE_COLUMNS = frozenset([*SYNONYMS["prompt"], *SYNONYMS["messages"], *SYNONYMS["text"]])
Cells = list[str]


@dataclass(slots=True)
class Line:
    """A row of cells. `text` is how a CSV file spells it, with its line end."""

    number: int
    cells: Cells | BadRow
    text: str = ""

    @property
    def is_blank(self) -> bool:
        return isinstance(self.cells, list) and not any(cell.strip() for cell in self.cells)


@dataclass(frozen=True)
class Dialect:
    """How a CSV file was saved."""

    separator: str = ","
    encoding: str = "utf-8"
    line_end: str = "\r\n"
    has_spaces: bool = False  # after its separators
    has_quoting: bool = True
    declaration: str = ""  # Excel's `sep=` line


@dataclass(frozen=True)
class Grid:
    """A table, cut at its header. Without any row, it has no `headings` and no `lines`."""

    name: str
    above: list[Line]
    header: Line
    headings: Cells
    lines: Iterator[Line]  # those below the header, blank ones too
    dialect: Dialect | None = None  # of a CSV file
    sheet_part: str | None = None  # of a workbook: the sheet's file in the archive

    @cached_property
    def _names(self) -> Cells:
        return list(map(_trimmed, self.headings))

    def column(self, index: int) -> str:
        """The name that records have for it."""
        name = self._names[index] if index < len(self._names) else ""
        return name or f"unnamed {index + 1}"

    def records(self, note: Note) -> Iterator[Record]:
        for line in self.lines:
            if (fields := self.fields(line, note)) is not None:
                yield Record(line.number, fields)

    def fields(self, line: Line, note: Note) -> dict[str, str] | BadRow | None:
        """None for a line that is not data."""
        cells = line.cells
        names = self._names
        if isinstance(cells, BadRow):
            return cells
        if line.is_blank:
            return None
        if len(names) > 1 and list(map(_trimmed, cells)) == names:
            note(f"{self.name}: the header is repeated further down, and is not read as a row.")
            return None
        needed = max(index for index, name in enumerate(names, start=1) if name)
        if self.dialect and (len(cells) < needed or any(cell.strip() for cell in cells[len(names) :])):
            fix = "put cells that hold the separator or a line break in double quotes"
            return BadRow(f"the row has {len(cells)} cells, but the header has {len(names)}", fix)
        cells = cells + [""] * (needed - len(cells))
        return {self.column(at): cell for at, cell in enumerate(cells) if cell.strip() or (at < needed and names[at])}


def read_grid(
    lines: Iterable[Line],
    name: str,
    wanted: frozenset[str],
    note: Note,
    *,
    dialect: Dialect | None = None,
    sheet_part: str | None = None,
) -> Grid:
    lines = iter(lines)
    head = _head(lines)
    filled = [(at, line.cells) for at, line in enumerate(head) if isinstance(line.cells, list) and not line.is_blank]
    filled = [(at, cells) for at, cells in filled if any(map(_trimmed, cells))]
    at, headings = filled[find_header([cells for _, cells in filled], wanted)] if filled else (len(head), [])
    for line in head[:at]:
        if isinstance(line.cells, BadRow):
            raise UserError(f"{name}:{line.number}", line.cells.cause, line.cells.fix)
    if not filled:
        return Grid(name, [], Line(0, []), [], iter(()))
    header = head[at]
    if at > filled[0][0]:
        title = quoted(" ".join(filled[0][1]).strip())
        note(f"{name}: the header is row {header.number}; what is above it ({title}) is not data.")
    grid = Grid(name, head[:at], header, headings, chain(head[at + 1 :], lines), dialect, sheet_part)
    column, count = Counter(map(grid.column, range(len(headings)))).most_common(1)[0]
    if count > 1:
        raise UserError(f"{name}:{header.number}", f"two columns are named `{column}`", "rename one of them")
    return grid


def find_header(head: Sequence[Cells], wanted: frozenset[str]) -> int:
    """The index of the header among a table's first rows. A title above it fills fewer cells than the data."""
    filled = [sum(bool(cell.strip()) for cell in cells) for cells in head]
    named = [{fold(cell) for cell in cells} & (KNOWN_COLUMNS | wanted) for cells in head]
    if (lone := _lone_header(head, filled, named, wanted)) is not None:
        return lone
    usual = max(Counter(filled).items(), key=lambda item: (item[1], item[0]))[0]
    for index, names in enumerate(named):
        is_first_named = names and index == 0 and not any(len(later) > 1 for later in named[1:4])
        if (filled[index] >= usual and usual > 1) or len(names) > 1 or is_first_named:
            return index
    return 0


def _lone_header(head: Sequence[Cells], filled: list[int], named: list[set[str]], wanted: frozenset[str]) -> int | None:
    """In a table of one column, a title is as wide as the data. So only its name tells the header."""
    for names in (wanted, _LONE_COLUMNS):
        for index, cells in enumerate(head[:_TITLE_ROWS]):
            is_alone = len(cells) == 1 or max(filled[: index + 1]) == 1
            others = zip(filled[: index + 4], named, strict=False)
            has_rival = any(count > 1 and (len(own) > 1 or own & wanted) for count, own in others)
            if is_alone and named[index] & names and not has_rival:
                return index
    return None


def _head(lines: Iterator[Line]) -> list[Line]:
    head = []
    filled = 0
    for line in islice(lines, _HEAD_LINES):
        head.append(line)
        filled += not line.is_blank
        if filled == HEAD_ROWS:
            break
    return head


def _trimmed(cell: str) -> str:
    return cell.strip().lstrip("\ufeff")
