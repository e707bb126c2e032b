"""The output file: its format by its name, and a write that is whole or absent."""

import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any

from ft.engine.store.atomic import is_out_of_room, partial_path, sync
from ft.errors import RunError, UserError
from ft.recipes.schema import Source
from ft.tools.outputs import refuse_among_inputs, refuse_taken
from ft.tools.table.delimited import write_delimited
from ft.tools.table.parquet import write_parquet
from ft.tools.table.table import Extended, Table
from ft.tools.table.values import as_json
from ft.tools.table.workbook import write_workbook


def _write_json_lines(file: IO[bytes], extended: Extended) -> None:
    file.writelines(f"{as_json(row)}\n".encode() for row in extended.objects())


def _write_json_array(file: IO[bytes], extended: Extended) -> None:
    file.write(b"[")
    file.writelines(f"{',' if at else ''}\n{as_json(row)}".encode() for at, row in enumerate(extended.objects()))
    file.write(b"\n]\n")


_WRITERS: dict[str, Callable[[IO[bytes], Extended], None]] = {
    ".csv": partial(write_delimited, separator=","),
    ".tsv": partial(write_delimited, separator="\t"),
    ".xlsx": write_workbook,
    ".jsonl": _write_json_lines,
    ".json": _write_json_array,
    ".parquet": write_parquet,
}


def check_output(out: Path, *sources: Source, overwrite: bool) -> None:
    if out.suffix.lower() not in _WRITERS or out.is_dir():
        raise UserError("--out", "its name does not say what format to write", f"end it in {', '.join(_WRITERS)}")
    refuse_among_inputs(out, sources)
    refuse_taken(out, "--out", overwrite=overwrite)


def write_table(
    table: Table,
    out: Path,
    added: Mapping[str, type],
    values: Iterable[Sequence[Any]],
    order: Sequence[int] | None = None,
) -> list[str]:
    """Writes it as `Extended` says, inside the block of `read_table`. Returns the added columns' names."""
    extended = Extended(table, added, values, order)
    unfinished = partial_path(out)
    try:
        with unfinished.open("wb") as file:
            _WRITERS[out.suffix.lower()](file, extended)
        sync(unfinished)
        unfinished.replace(out)
    finally:
        unfinished.unlink(missing_ok=True)
    return list(extended.added_kinds)


@contextmanager
def writing(out: Path | None) -> Iterator[None]:
    """Makes sure of the output's folder. A full disk fails several open files at once, and becomes one error."""
    try:
        if out:
            out.parent.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=out.parent).close()
    except OSError as error:
        raise UserError(str(out), f"cannot write here: {error.strerror}", "choose another `--out`") from None
    try:
        yield
    except OSError as error:
        if not is_out_of_room(error):
            raise
        place = out or tempfile.gettempdir()
        raise RunError(f"{place}: cannot write it: {error.strerror}. Make room, and try again.") from None
