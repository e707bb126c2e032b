"""The replies so far. They are kept beside the output until it is whole, so that none is paid for twice."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from ft.tools.outputs import only_writer


class ReplyLog:
    """A line for each entry: its key, and its value. The last line of a key counts."""

    def __init__(self, file: IO[bytes]) -> None:
        self.is_needed_again = False
        self._file = file
        self._offsets: dict[str, int] = {}
        end = file.seek(0)
        for line in file:
            if line.endswith(b"\n"):
                with suppress(ValueError, TypeError):
                    key, _ = json.loads(line)
                    self._offsets[key] = end
                end += len(line)
        file.truncate(end)

    def __contains__(self, key: str) -> bool:
        return key in self._offsets

    def __len__(self) -> int:
        return len(self._offsets)

    def __getitem__(self, key: str) -> Any:
        self._file.seek(self._offsets[key])
        return json.loads(self._file.readline())[1]

    def get(self, key: str, default: Any) -> Any:
        return self[key] if key in self._offsets else default

    def __setitem__(self, key: str, value: Any) -> None:
        self._offsets[key] = self._file.seek(0, 2)
        self._file.write(json.dumps([key, value]).encode() + b"\n")
        self._file.flush()


def log_path(out: Path) -> Path:
    return out.with_name(f".{out.name}.replies")


@contextmanager
def kept_replies(out: Path) -> Iterator[ReplyLog]:
    """The file goes once the block ends without an error, unless it `is_needed_again`."""
    path = log_path(out)
    with only_writer(out):
        try:
            with path.open("a+b") as file:
                log = ReplyLog(file)
                yield log
            if not log.is_needed_again:
                path.unlink()
        finally:
            if path.exists() and not path.stat().st_size:
                path.unlink()
