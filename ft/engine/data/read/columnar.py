"""Parquet and Arrow files, and Hub data sets."""

import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

from ft.engine.data.read.arrow_sizes import declared_bytes, row_bytes
from ft.engine.data.read.json_values import parse_json
from ft.engine.data.read.record import MAX_ROW_CHARS, BadRow, Expansion, Record, WithoutNulls, check_nesting, too_large
from ft.engine.data.read.text import expansion_error
from ft.errors import UserError, brief

_BATCH_ROWS = 64
_MEASURED_ROWS = 4096
_MEASURED_FIRST = 64 << 20  # a larger file is held to the limit on expansion while it is read


def read_columnar(path: Path, content: IO[bytes]) -> Iterator[Record]:
    import pyarrow

    stored, error = path.stat().st_size, expansion_error(path)
    try:
        is_parquet = content.read(4) == b"PAR1"
        batches = _parquet_batches if is_parquet else _arrow_batches
        if stored < _MEASURED_FIRST:
            expansion = Expansion(stored, error)
            for batch in batches(content, expansion, measuring=True):
                batch.validate(full=True)
                row_bytes(batch, expansion)
        expansion = Expansion(stored, error)
        yield from _records(batches(content, expansion, measuring=False), expansion)
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError, MemoryError) as problem:
        cause = f"this is not a readable Parquet or Arrow file ({brief(problem)})"
        raise UserError(str(path), cause, "copy or export it again") from None


def _parquet_batches(content: IO[bytes], expansion: Expansion, *, measuring: bool) -> Iterable[Any]:
    """For measuring, a repeated value stays a reference to its one copy."""
    from pyarrow.parquet import ParquetFile

    file = ParquetFile(content)
    groups = map(file.metadata.row_group, range(file.num_row_groups))
    chunks = [(index, group.column(index)) for group in groups for index in range(group.num_columns)]
    widths = [max(1, file.schema.column(index).length) for index in range(len(file.schema))]
    expansion.check(sum(max(chunk.total_uncompressed_size, chunk.num_values * widths[at]) for at, chunk in chunks))
    # These encodings cannot be read as references, and one of them lets each value repeat the last.
    deltas = [chunk for _, chunk in chunks if any(each.endswith("_BYTE_ARRAY") for each in chunk.encodings)]
    rows = _MEASURED_ROWS if measuring else _BATCH_ROWS
    rows = min([rows, *(max(1, 4 * MAX_ROW_CHARS // (1 + chunk.total_uncompressed_size)) for chunk in deltas)])
    if measuring:
        texts = {chunk.path_in_schema for _, chunk in chunks if chunk.physical_type == "BYTE_ARRAY"}
        texts -= {chunk.path_in_schema for chunk in deltas}
        file = ParquetFile(content, read_dictionary=sorted(texts), arrow_extensions_enabled=False)
    return (batch for group in range(file.num_row_groups) for batch in file.iter_batches(rows, [group]))


def _arrow_batches(content: IO[bytes], expansion: Expansion, *, measuring: bool) -> Iterable[Any]:
    from pyarrow import ipc

    content.seek(0)
    is_file = content.read(6) == b"ARROW1"
    if measuring:
        content.seek(8 * is_file)
        expansion.check(declared_bytes(ipc.MessageReader.open_stream(content)))
    content.seek(0)
    if not is_file:
        return ipc.open_stream(content)
    reader = ipc.open_file(content)
    return map(reader.get_batch, range(reader.num_record_batches))


def stored_batches(content: IO[bytes]) -> Iterable[Any]:
    """The batches of a file that `read_columnar` has passed."""
    batches = _parquet_batches if content.read(4) == b"PAR1" else _arrow_batches
    return batches(content, Expansion(sys.maxsize, MemoryError()), measuring=False)


def read_hub_data(dataset: Any) -> Iterator[Record]:
    """`datasets` has written it out already, so its size is no surprise."""
    return _records(dataset.with_format("arrow").iter(_BATCH_ROWS), Expansion(sys.maxsize, MemoryError()))


def _records(batches: Iterable[Any], expansion: Expansion) -> Iterator[Record]:
    number = 0
    for batch in batches:
        batch.validate(full=True)  # damaged offsets would otherwise read outside the buffers
        sizes, kinds = row_bytes(batch, expansion), {field.name: field.type for field in batch.schema}
        for start in range(0, len(batch), _BATCH_ROWS):
            part, own = batch.slice(start, _BATCH_ROWS), sizes[start : start + _BATCH_ROWS]
            rows = part.to_pylist() if own.sum() <= MAX_ROW_CHARS else None
            for index, size in enumerate(own):
                number += 1
                try:
                    if size > MAX_ROW_CHARS:
                        raise too_large()
                    check_nesting(row := rows[index] if rows else part.slice(index, 1).to_pylist()[0])
                    yield Record(number, {name: _as_written(value, kinds[name]) for name, value in row.items()})
                except BadRow as problem:
                    yield Record(number, problem)


def _as_written(value: Any, kind: Any) -> Any:
    """Decodes JSON and maps, and removes the nulls that Arrow's one schema adds for keys which only other rows have."""
    if isinstance(value, str) and getattr(kind, "extension_name", "") == "arrow.json":
        return parse_json(value)
    if isinstance(value, dict) and hasattr(kind, "get_field_index"):
        entries = {name: _as_written(entry, kind[name].type) for name, entry in value.items() if entry is not None}
        if len(entries) == len(value):
            return entries
        sparse = WithoutNulls(entries)
        sparse.names = tuple(value)
        return sparse
    if isinstance(value, list) and hasattr(kind, "item_type"):
        return {str(name): _as_written(entry, kind.item_type) for name, entry in value}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        inner = kind.value_type
        return value if "int" in str(inner)[:4] else [_as_written(entry, inner) for entry in value]
    return value
