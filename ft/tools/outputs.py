"""What a command may write to: never its own input, and another file only if that is asked for."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from fnmatch import fnmatch
from pathlib import Path

import filelock

from ft.errors import UserError
from ft.recipes.schema import Source


def refuse_among_inputs(out: Path, sources: Iterable[Source], flag: str = "--out") -> None:
    """Refuses a file that is one of the sources, or that would be read with one the next time."""
    for name in (each.path for each in sources if Path(each.path).is_absolute()):
        path = Path(name)
        if path.is_file() and out.exists() and out.samefile(path):
            raise UserError(flag, f"{out} is the input", "choose another file")
        if path.is_dir() and out.resolve().is_relative_to(path.resolve()):
            raise UserError(flag, f"{out} is inside {path}, whose files are the input", "choose a place outside it")
        if not path.exists() and _matches(out, name):
            raise UserError(flag, f"{out} matches {name}, whose files are the input", "choose another name")


def refuse_taken(
    out: Path, flag: str = "--out", *, overwrite: bool, is_own: Callable[[Path], bool] = lambda file: False
) -> None:
    """`is_own` knows an earlier output of the same command, which is replaced unasked."""
    if out.is_dir():
        raise UserError(flag, f"{out} is a folder", "name a file")
    if out.is_file() and not (overwrite or is_own(out)):
        raise UserError(str(out), "this file exists", f"add `--overwrite` to replace it, or choose another `{flag}`")


@contextmanager
def only_writer(out: Path) -> Iterator[None]:
    """Refuses an output that another command is at work on."""
    path = out.with_name(f".{out.name}.lock")
    lock = filelock.FileLock(path, blocking=False)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise UserError(str(out), "another `ft` is writing it", "wait for it, or choose another `--out`") from None
    try:
        yield
    finally:
        lock.release()
        path.unlink(missing_ok=True)


def _matches(file: Path, pattern: str) -> bool:
    spellings = {Path(os.path.normpath(file.absolute())), file.resolve()}
    if "**" in pattern:  # which `Path.match` takes for one folder
        return any(fnmatch(str(each), pattern.replace(f"**{os.sep}", "*")) for each in spellings)
    return any(each.match(pattern) for each in spellings)
