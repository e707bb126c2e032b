"""A source's attachments in the token cache: files by their path, and the bytes of those that the rows held."""

import json
from pathlib import Path
from typing import BinaryIO

import numpy as np

from ft.engine.data.media import Attachment, Entry, Footprint, Media

BYTES_FILE = "attachment_bytes"
_LIST_FILE = "attachments.json"


class AttachmentWriter:
    """In the cache, the nth attachment has the id -n."""

    def __init__(self, file: BinaryIO, media: Media) -> None:
        self._file = file
        self._media = media
        self._numbers: dict[str, int] = {}
        self._footprints: dict[Footprint, int] = {}
        self._listed: list[tuple[object, ...]] = []
        self._stamps: dict[str, list[int] | None] = {}

    def depends_on(self, attachment: Attachment) -> None:
        """Also for a row that is skipped, which counts once its file is mended."""
        if isinstance(attachment.content, Path):
            self._stamps[str(attachment.content)] = _stamp(attachment.content)

    def renumbered(self, tokens: np.ndarray) -> np.ndarray:
        found = self._media.found_in(tokens)
        own = tokens.copy() if found else tokens
        for entry, places in found:
            own[places] = -(self._numbers.get(entry.digest) or self._add(entry))
        return own

    def comparable(self, tokens: np.ndarray) -> bytes:
        """Equal for equal rows, also of different sources."""
        found = self._media.found_in(tokens)
        digests = "".join(entry.digest for entry, _ in found).encode()
        return (tokens.clip(-1) if found else tokens).tobytes() + digests

    def finish(self, folder: Path) -> None:
        listed = {"entries": self._listed, "footprints": list(self._footprints), "files": self._stamps}
        (folder / _LIST_FILE).write_text(json.dumps(listed))

    def _add(self, entry: Entry) -> int:
        content = entry.attachment.content
        start = self._file.tell()
        where = str(content) if isinstance(content, Path) else (start, start + self._file.write(content))
        footprint = self._footprints.setdefault(entry.footprint, len(self._footprints))
        self._listed.append((where, entry.attachment.name, entry.digest, footprint))
        return self._numbers.setdefault(entry.digest, len(self._listed))


def stored_entries(folder: Path, media: Media) -> list[Entry]:
    has_bytes = (folder / BYTES_FILE).stat().st_size
    stored = np.memmap(folder / BYTES_FILE, np.uint8, "r").data if has_bytes else memoryview(b"")
    listed = json.loads((folder / _LIST_FILE).read_text())
    footprints = [Footprint(tuple(size), *others) for size, *others in listed["footprints"]]
    return [
        media.restore(Path(where) if isinstance(where, str) else stored[slice(*where)], name, digest, footprints[at])
        for where, name, digest, at in listed["entries"]
    ]


def have_changed(folder: Path) -> bool:
    """Whether an attached file is not as it was when these tokens were made."""
    stamps = json.loads((folder / _LIST_FILE).read_text())["files"]
    return any(_stamp(Path(name)) != stamp for name, stamp in stamps.items())


def _stamp(path: Path) -> list[int] | None:
    try:
        status = path.stat()
    except (OSError, ValueError):
        return None
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]
