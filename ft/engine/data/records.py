"""A source's records, up to `data.max_rows`, each with the roles of its columns."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

from ft.engine.data.columns import Columns, map_columns, named_in, unknown_column
from ft.engine.data.model_written import as_written
from ft.engine.data.names import fold
from ft.engine.data.read.inputs import Input
from ft.engine.data.read.record import BadRow, Note
from ft.engine.data.selection import Selection
from ft.errors import UserError
from ft.recipes.methods import ANSWERS, MethodSpec
from ft.recipes.schema import Data

_ROWS_TO_FIND_COLUMNS = 100
_MAX_COLUMN_SETS = 1000


@dataclass(slots=True)
class MappedRecord:
    input_index: int
    place: int  # its line or row in that input
    fields: dict[str, Any]
    columns: Columns | BadRow


def mapped_records(inputs: list[Input], data: Data, method: MethodSpec, note: Note) -> Iterator[MappedRecord]:
    selection = Selection(inputs, named_in(data.columns))
    by_input = (_of_input(inputs, index, selection, data, method, note) for index in range(len(inputs)))
    records = chain.from_iterable(by_input)
    listed = (data.columns or {}).get("completion")
    taken = islice(records, data.max_rows)
    yield from _with_each_of(listed, taken, inputs[0].source.path) if isinstance(listed, list) else taken
    if data.max_rows and next(records, None):
        note(f"{inputs[0].source.path}: only the first {data.max_rows:,} rows are read, as `max_rows` says.")


def _with_each_of(listed: list[str], records: Iterator[MappedRecord], path: str) -> Iterator[MappedRecord]:
    """A row may leave out some of the answer's columns. One that no row has is misspelt."""
    seen: dict[str, Any] = {}
    for record in records:
        seen |= record.fields
        yield record
    if seen and (missing := [name for name in listed if fold(name) not in map(fold, seen)]):
        problem = unknown_column(missing[0], list(seen))
        raise UserError(path, problem.cause, problem.fix)


def _of_input(
    inputs: list[Input], index: int, selection: Selection, data: Data, method: MethodSpec, note: Note
) -> Iterator[MappedRecord]:
    """If none of the first records has usable columns, the whole file is refused."""
    each, given = inputs[index], data.columns
    known: dict[tuple[str, ...], Columns | BadRow] = {}

    def columns(fields: dict[str, Any] | BadRow) -> Columns | BadRow:
        if isinstance(fields, BadRow):
            return fields
        if (found := known.get(names := tuple(fields))) is None:
            try:
                found = _roles(fields, data, method, each.source.path)
            except BadRow as problem:
                found = problem
            if len(known) < _MAX_COLUMN_SETS:
                known[names] = found
        return found

    records = selection.taken(each.records(named_in(given), note))
    head = list(islice(records, _ROWS_TO_FIND_COLUMNS))
    rows = [record.fields for record in head if isinstance(record.fields, dict)]
    # Amazon's form of plain text. Among other rows it would be a question that has lost its answer.
    is_lone_input = each.kind == "json" and rows and all(list(fields) == ["input"] for fields in rows)
    if is_lone_input and not given and method.rows is ANSWERS:
        known["input",] = map_columns(rows[0], {"text": "input"}, method, each.source.path)
        note(f"{each.name}: its rows have only `input`, which is trained as plain text.")
    mapped = list(map(columns, rows))
    if mapped and isinstance(mapped[0], BadRow) and not any(isinstance(found, Columns) for found in mapped):
        raise UserError(each.name, mapped[0].cause, mapped[0].fix)
    if not head and len(inputs) > 1 and selection.takes_all:
        note(f"{each.name} holds no rows.")
    for record in chain(head, records):
        fields = record.fields if isinstance(record.fields, dict) else {}
        if each.kind in ("csv", "tsv"):
            fields = as_written(fields)
        yield MappedRecord(index, record.number, fields, columns(record.fields))


def _roles(fields: dict[str, Any], data: Data, method: MethodSpec, path: str) -> Columns:
    """The column of `data.group_by` may have a role too, but is no reason to doubt those of the others."""
    try:
        return map_columns(fields, data.columns, method, path)
    except BadRow:
        others = {name: value for name, value in fields.items() if fold(name) != fold(data.group_by or "")}
        if data.group_by and len(others) < len(fields):
            with suppress(BadRow):
                return map_columns(others, data.columns, method, path)
        raise
