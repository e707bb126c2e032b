"""Writes Parquet. From Parquet or Arrow, the columns keep their own types."""

import datetime
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from typing import IO, Any

from ft.tools.table.spool import Spool
from ft.tools.table.table import Extended
from ft.tools.table.values import LargeInt, as_json, stored

_BATCH_ROWS = 1024
_GROUP_BYTES = 64 << 20
# A column has the first type that holds all its kinds of value.
_ARROW_TYPES: dict[str, set[type]] = {
    "string": {str},
    "bool": {bool},
    "int64": {int, LargeInt},
    "double": {int, float},
    "binary": {bytes},
    "timestamp[us]": {datetime.datetime},
    "date32": {datetime.date},
    "time64[us]": {datetime.time},
    "duration[us]": {datetime.timedelta},
}


def write_parquet(file: IO[bytes], extended: Extended) -> None:
    import pyarrow.parquet

    batches = extended.table.batches
    groups = _grouped(_from_values(extended) if batches is None else _from_batches(extended, batches))
    first = next(groups)
    with pyarrow.parquet.ParquetWriter(file, first.schema) as writer:
        for group in chain([first], groups):
            writer.write_table(group)


def _from_values(extended: Extended) -> Iterator[Any]:
    import pyarrow

    kinds = {key: extended.table.columns[name].kinds for name, key in extended.keys.items()}
    kinds |= {name: {kind} for name, kind in extended.added_kinds.items()}
    rows = extended.objects()
    while True:
        batch = list(islice(rows, _BATCH_ROWS))
        yield pyarrow.table({key: _array([row.get(key) for row in batch], own) for key, own in kinds.items()})
        if len(batch) < _BATCH_ROWS:
            return


def _from_batches(extended: Extended, batches: Spool[Any]) -> Iterator[Any]:
    import pyarrow

    tables = (pyarrow.Table.from_batches([batch]) for batch in batches)
    if extended.order is not None:
        tables = (whole.take(pyarrow.array(extended.order, "int64")) for whole in [pyarrow.concat_tables(tables)])
    values = iter(extended.values)
    for table in tables:
        rows = list(islice(values, len(table)))
        for index, (name, kind) in enumerate(extended.added_kinds.items()):
            table = table.append_column(name, _array([row[index] for row in rows], {kind}))
        yield table


def _array(values: Sequence[Any], kinds: set[type]) -> Any:
    """A column with lists, objects or values of several types becomes JSON."""
    import pyarrow

    if name := next((name for name, held in _ARROW_TYPES.items() if kinds <= held), None):
        return pyarrow.array(list(map(stored, values)), pyarrow.type_for_alias(name))
    return pyarrow.array([None if stored(value) is None else as_json(value) for value in values], pyarrow.json_())


def _grouped(tables: Iterator[Any]) -> Iterator[Any]:
    """Joins small tables, because each becomes a row group."""
    import pyarrow

    group = []
    size = 0
    for table in tables:
        group.append(table)
        size += table.nbytes
        if size > _GROUP_BYTES:
            yield pyarrow.concat_tables(group)
            group = []
            size = 0
    if group:
        yield pyarrow.concat_tables(group)
