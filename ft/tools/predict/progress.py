"""The predictions made so far. They are kept beside the output until it is whole, so that the command can go on."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import IO, Any

from ft.engine.core.events import Notice, Report
from ft.tools.outputs import only_writer

Prediction = tuple[Any, ...]  # a value for each added column


class Progress:
    """A line with a hash of the settings, then a line for each row."""

    def __init__(self, file: IO[bytes], settings: str, report: Report) -> None:
        self._file = file
        self.rows = 0
        file.seek(0)
        if (first := file.readline()) != (heading := f"{settings}\n".encode()):
            if file.readline():
                report(
                    Notice("An unfinished output was made from another file, model or settings, so this starts anew.")
                )
            file.truncate(0)
            file.write(heading)
            return
        whole = len(first)
        for line in file:
            if not _is_whole(line):
                break
            self.rows += 1
            whole += len(line)
        file.truncate(whole)
        if self.rows:
            report(Notice(f"Going on after the {self.rows:,} rows that are done."))

    def add(self, prediction: Prediction) -> None:
        self._file.write(json.dumps(prediction).encode() + b"\n")
        self._file.flush()
        self.rows += 1

    def __iter__(self) -> Iterator[Prediction]:
        self._file.seek(0)
        return (tuple(json.loads(line)) for line in islice(self._file, 1, None))


@contextmanager
def kept_progress(out: Path, settings: str, report: Report) -> Iterator[Progress]:
    """The file goes once the block ends without an error."""
    path = out.with_name(f".{out.name}.progress")
    with only_writer(out):
        with path.open("a+b") as file:
            yield Progress(file, settings, report)
        path.unlink()


def _is_whole(line: bytes) -> bool:
    with suppress(ValueError):
        return line.endswith(b"\n") and isinstance(json.loads(line), list)
    return False
