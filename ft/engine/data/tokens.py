"""A source's tokens on disk, memory-mapped, so that memory does not grow with the data."""

import hashlib
import json
from array import array
from functools import cached_property
from pathlib import Path
from types import TracebackType
from typing import Any

import numpy as np

from ft.engine.core.example import Example
from ft.engine.data.digests import Digests
from ft.engine.data.formats import Row
from ft.engine.data.limits import Sides
from ft.engine.data.media import TEXT_ONLY, Attachment, Media, filled
from ft.engine.data.media_cache import BYTES_FILE, AttachmentWriter, stored_entries
from ft.engine.data.split import RowDigests

_PER_TOKEN = {"tokens": np.int32, "supervised": np.bool_}
# Per sequence: where it ends, its side, and its supervised tokens. The rest are per row.
_TABLES = (
    *("ends", "sides", "counts", "row_ends", "numbers", "inputs", "places", "labels", "digests", "original_ends"),
    *RowDigests._fields,
    "earlier",  # per earlier answer of a chat: its row, how many answers stand before it, and its prompt's digest
)
_FILES = (*_PER_TOKEN, "originals", BYTES_FILE)


class TokenWriter:
    def __init__(self, folder: Path, media: Media = TEXT_ONLY) -> None:
        self.folder = folder
        self._files = {name: (folder / name).open("wb") for name in _FILES}
        self.attachments = AttachmentWriter(self._files[BYTES_FILE], media)
        self._tables = {name: array("q") for name in _TABLES}
        self._written = self._original_bytes = 0
        self._digest = hashlib.sha256()  # of all tokens and masks

    def __enter__(self) -> "TokenWriter":
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: TracebackType | None) -> None:
        for file in self._files.values():
            file.close()

    @property
    def rows(self) -> int:
        return len(self._tables["row_ends"])

    def add(self, sides: Sides, *, number: int, input_index: int, place: int, row: Row, known_by: Digests) -> None:
        """Appends a row. `number` counts the source's rows from 0, and `place` is the line or row in its input."""
        tables, digest = self._tables, hashlib.blake2b(digest_size=8)
        for side, examples in enumerate(sides):
            for example in examples:
                tokens, supervised = self.attachments.renumbered(example.tokens).tobytes(), example.supervised.tobytes()
                self._files["tokens"].write(tokens)
                self._files["supervised"].write(supervised)
                self._digest.update(tokens + supervised)
                digest.update(self.attachments.comparable(example.tokens))
                self._written += len(example)
                tables["ends"].append(self._written)
                tables["sides"].append(side)
                tables["counts"].append(example.supervised_tokens)
        tables["row_ends"].append(len(tables["ends"]))
        tables["numbers"].append(number)
        tables["inputs"].append(input_index)
        tables["places"].append(place)
        tables["labels"].append(row.label)
        for name, value in zip(RowDigests._fields, known_by[:-1], strict=True):
            tables[name].append(value)
        for turn in known_by.earlier:
            tables["earlier"].extend((self.rows - 1, *turn))
        if row.original:
            self._files["originals"].write(original := json.dumps(row.original, default=_storable).encode())
            self._original_bytes += len(original)
        tables["original_ends"].append(self._original_bytes)
        tables["digests"].append(int.from_bytes(digest.digest(), signed=True))

    def finish(self, report: dict[str, Any]) -> None:
        for file in self._files.values():
            file.close()
        for name, table in self._tables.items():
            (self.folder / name).write_bytes(table.tobytes())
        self.attachments.finish(self.folder)
        (self.folder / "report.json").write_text(json.dumps(report))
        for name in ("ends", "sides", "row_ends", "labels"):
            self._digest.update(self._tables[name])
        (self.folder / "digest").write_text(self._digest.hexdigest())


def _storable(value: Any) -> str | None:
    """An attachment is found again by its tokens."""
    return None if isinstance(value, Attachment) else str(value)


class Tokens:
    """Reads what `TokenWriter` wrote. The caller has verified the folder's checksums."""

    def __init__(self, folder: Path, media: Media = TEXT_ONLY) -> None:
        self._media = media
        self.entries = stored_entries(folder, media)
        self._entry_ids = np.array([entry.token for entry in self.entries], np.int32)
        self.report: dict[str, Any] = json.loads((folder / "report.json").read_text())
        self.digest = (folder / "digest").read_text()  # of the rows' tokens and masks
        has_originals = (folder / "originals").stat().st_size > 0
        self._tokens, self._supervised = (np.memmap(folder / name, kind, "r") for name, kind in _PER_TOKEN.items())
        self._originals = np.memmap(folder / "originals", np.uint8, "r") if has_originals else np.empty(0)
        self.table = {name: np.fromfile(folder / name, np.int64) for name in _TABLES}

    def __len__(self) -> int:
        return len(self.table["row_ends"])

    def sides(self, row: int) -> Sides:
        ends, row_ends = self.table["ends"], self.table["row_ends"]
        sides: Sides = []
        for sequence in range(row_ends[row - 1] if row else 0, row_ends[row]):
            span = slice(ends[sequence - 1] if sequence else 0, ends[sequence])
            if self.table["sides"][sequence] == len(sides):
                sides.append([])
            side = len(sides) - 1 if self.table["labels"][row] else 1
            tokens = np.array(self._tokens[span])
            if self.entries:
                tokens[tokens < 0] = self._entry_ids[-1 - tokens[tokens < 0]]
            sides[-1].append(Example(tokens, np.array(self._supervised[span]), side))
        return sides

    def original(self, row: int) -> dict[str, Any]:
        start, end = self.table["original_ends"][row - 1] if row else 0, self.table["original_ends"][row]
        original = json.loads(self._originals[start:end].tobytes()) if end > start else {}
        if self.entries and "chat" in original:
            entries = self._media.entries_in([self.sides(row)[0][0].tokens])
            original["chat"] = filled(original["chat"], [entry.attachment for entry in entries])
        return original

    @cached_property
    def row_tokens(self) -> np.ndarray:
        return self._by_row(np.add, np.diff(self.table["ends"], prepend=0))

    @cached_property
    def row_longest(self) -> np.ndarray:
        return self._by_row(np.maximum, np.diff(self.table["ends"], prepend=0))

    @cached_property
    def row_supervised(self) -> np.ndarray:
        return self._by_row(np.add, self.table["counts"])

    def _by_row(self, operation: np.ufunc, per_sequence: np.ndarray) -> np.ndarray:
        return operation.reduceat(per_sequence, np.concatenate([[0], self.table["row_ends"][:-1]]))
