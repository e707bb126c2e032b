"""Writes rows from memory as JSON lines: a list of dicts, a DataFrame, a Dataset or an Arrow table."""

import base64
import datetime
import decimal
import enum
import hashlib
import io
import json
import os
import sys
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from ft.engine.store import atomic, given_rows
from ft.errors import UserError, quoted

_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")


def is_table(value: Any) -> bool:
    """Whether this holds rows, and is no list. Streams count too, so that they get a message of their own."""
    kinds = ("Dataset", "DatasetDict", "IterableDataset")
    is_dataset = any(_is_a(value, "datasets", kind) for kind in kinds)
    return is_dataset or isinstance(value, Iterator) or _is_frame(value) or hasattr(value, "__arrow_c_stream__")


def rows_of(value: Any, argument: str) -> Iterable[Any]:
    """Each row, with its values as they are."""
    if isinstance(value, list | tuple):
        return value
    if _is_a(value, "datasets", "DatasetDict"):
        raise UserError(argument, f"this holds several splits: {', '.join(value)}", "give one of them")
    if _is_a(value, "datasets", "Dataset"):
        from ft.engine.data.read.columnar import read_hub_data

        return (record.fields for record in read_hub_data(value))
    if _is_frame(value):
        if twice := [name for name, count in Counter(map(str, value.columns)).items() if count > 1]:
            raise UserError(argument, f"two columns are called `{twice[0]}`", "rename one of them")
        return value.to_dict("records")
    if hasattr(value, "tolist"):  # a Series or an array
        return value.tolist()
    if hasattr(value, "__arrow_c_stream__"):
        import pyarrow

        return pyarrow.chunked_array(value).to_pylist()
    raise UserError(argument, "streamed rows are not supported", "give them as a list")


def write_rows(value: Any, argument: str, folder: Path) -> Path:
    """The file is named for its content, so other rows never replace those of an earlier call."""
    start = os.fsencode(Path.cwd())
    digest = hashlib.sha256(start)
    with tempfile.TemporaryDirectory(dir=folder, prefix=".") as scratch:
        partial = Path(scratch, "rows")
        with partial.open("wb") as file:
            for number, row in enumerate(rows_of(value, argument), start=1):
                line = _line(row, f"{argument}, row {number}")
                digest.update(line)
                file.write(line)
        if not partial.stat().st_size:
            raise UserError(argument, "there are no rows", "give at least one")
        path = given_rows.path_for(folder, argument, digest.hexdigest())
        given_rows.folder_note(path).write_bytes(start)
        atomic.sync(partial)
        partial.replace(path)
    return path


def _line(row: Any, where: str) -> bytes:
    if isinstance(row, Exception):  # a row of a Dataset that is too large
        raise UserError(where, *row.args)
    if isinstance(row, list | tuple):
        row = {"messages": row}
    if not isinstance(row, Mapping):
        raise UserError(where, f"{quoted(row)} is not a row", "give a dict, from each column's name to its value")
    cells = []
    for name, value in row.items():
        try:
            cells.append(json.dumps({str(name): value}, ensure_ascii=False, default=as_in_a_file)[1:-1])
        except (TypeError, ValueError, RecursionError, OSError) as error:
            raise UserError(where, f"`{name}` cannot be stored: {error}", "convert it, or drop the column") from None
    # Half of a character becomes its JSON escape, and is refused with its row when that is read.
    return ("{" + ", ".join(cells) + "}\n").encode(errors="backslashreplace")


def as_in_a_file(value: Any) -> Any:
    """A value that JSON lacks, as a file would hold it."""
    if (pandas := sys.modules.get("pandas")) and (value is pandas.NA or value is pandas.NaT):
        return None
    if isinstance(value, datetime.date | datetime.time | datetime.timedelta | decimal.Decimal | os.PathLike):
        return str(value)
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, enum.Enum):
        return value.value
    if _is_a(value, "numpy", "floating"):
        return float(str(value))  # 0.1 in float32 stays 0.1
    if (isinstance(value, bytes) or _is_a(value, "PIL.Image", "Image")) and (address := _data_url(value)):
        return address
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"it holds a value of the type {type(value).__name__}")


def _data_url(value: Any) -> str | None:
    """Of a Pillow image, without loss, or of a picture's bytes. None for other bytes."""
    from PIL import Image

    if isinstance(value, Image.Image):
        file = io.BytesIO()
        kind = "PNG" if value.mode in _PNG_MODES else "TIFF"
        value.save(file, kind, exif=value.getexif(), icc_profile=value.info.get("icc_profile"))
        value = file.getvalue()
    with suppress(OSError, Image.DecompressionBombError), Image.open(io.BytesIO(value)) as image:
        return f"data:{image.get_format_mimetype()};base64,{base64.b64encode(value).decode()}"
    return None


def _is_frame(value: Any) -> bool:
    return _is_a(value, "pandas", "DataFrame")


def _is_a(value: Any, module: str, kind: str) -> bool:
    """`isinstance` that imports nothing: the caller has imported the module of any value that it gives."""
    return isinstance(value, getattr(sys.modules.get(module), kind, ()))
