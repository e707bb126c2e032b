"""The rows of a user's files as they were first read, and what is to be written from them."""

from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

from ft.engine.data.read.record import Note
from ft.engine.data.read.tables import Dialect, Grid
from ft.tools.table.spool import Spool
from ft.tools.table.values import kind_of, stored

if TYPE_CHECKING:  # it imports NumPy, and `ft --help` imports this
    from ft.engine.data.read.inputs import Input


@dataclass(slots=True)
class Row:
    input_index: int
    number: int  # its line or row in that input
    values: dict[str, Any]  # of every column, also those without a name
    fields: dict[str, Any] | None  # as training reads it. None for a blank row or a repeated header
    text: str = ""  # as a CSV file spells all its cells


@dataclass
class Column:
    heading: str  # as the file spells it
    kinds: set[type] = field(default_factory=set)
    is_filled: bool = False


@dataclass
class Table:
    inputs: "list[Input]"
    rows: Spool[Row]
    note: Note
    digests: list[str]  # of the inputs' content
    columns: dict[str, Column] = field(default_factory=dict)
    data_rows: "array[int]" = field(default_factory=lambda: array("Q"))  # the indices of the rows that have `fields`
    grid: Grid | None = None  # if the table is one CSV file or sheet
    dialect: Dialect | None = None  # if its files are CSV, and all alike
    workbook: IO[bytes] | None = None  # a copy of the file, if the output is to be one
    batches: Spool[Any] | None = None  # Arrow's own, if the output can take them

    @property
    def row_count(self) -> int:
        return len(self.data_rows)

    def records(self) -> Iterator[tuple[str, dict[str, Any], Path]]:
        """Each row of data: where it is, its fields, and the folder that its paths are relative to."""
        for row in self.rows:
            if row.fields is not None:
                yield self.where(row), row.fields, self.inputs[row.input_index].folder

    def where(self, row: Row) -> str:
        return self.inputs[row.input_index].where(row.number)

    def add(self, row: Row) -> None:
        if row.fields is not None:
            self.data_rows.append(len(self.rows))
        self.rows.append(row)
        for name, value in row.values.items():
            if name not in self.columns:
                self.columns[name] = Column(name)
            if (value := stored(value)) is not None:
                self.columns[name].kinds.add(kind_of(value))
                self.columns[name].is_filled |= value != ""


@dataclass
class Extended:
    """A table with columns added. `values` has a tuple for each row of data, and may be gone through several times."""

    table: Table
    added: Mapping[str, type]
    values: Iterable[Sequence[Any]]
    order: Sequence[int] | None = None  # these rows of data alone, in place of all rows

    @cached_property
    def added_kinds(self) -> dict[str, type]:
        """By the names that they are written under: one that the table has gets `ft_` in front."""
        taken = {name.lower() for name in self.table.columns}
        kinds = {}
        for name, kind in self.added.items():
            while name.lower() in taken or name in kinds:
                name = f"ft_{name}"
            kinds[name] = kind
        return kinds

    @cached_property
    def keys(self) -> dict[str, str]:
        """For formats that name each value: the key of each column that has a heading or a value."""
        return {
            name: column.heading if column.heading.strip() else name
            for name, column in self.table.columns.items()
            if column.heading.strip() or column.heading == name or column.is_filled
        }

    def rows(self) -> Iterator[tuple[Row, Sequence[Any]]]:
        table = self.table
        rows = iter(table.rows) if self.order is None else (table.rows[table.data_rows[at]] for at in self.order)
        values = iter(self.values)
        nothing = [None] * len(self.added)
        for row in rows:
            yield row, nothing if row.fields is None else next(values)

    def objects(self) -> Iterator[dict[str, Any]]:
        for row, added in self.rows():
            own = {self.keys[name]: value for name, value in row.values.items() if name in self.keys}
            yield own | dict(zip(self.added_kinds, added, strict=True))
