"""Writes that are whole or absent, never half done, also after a power cut."""

import errno
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


def is_failed_write(error: Exception) -> bool:
    """safetensors and tokenizers write from Rust, and raise errors of their own."""
    return isinstance(error, OSError) or "(os error " in str(error)


def is_out_of_room(error: OSError) -> bool:
    return error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def partial_path(path: Path) -> Path:
    """Where `path` is written before it is renamed into place."""
    return path.with_name(f".{path.name}.partial")


def write_text(path: Path, text: str) -> None:
    with new_file(path) as partial:
        partial.write_text(text, encoding="utf-8")


@contextmanager
def new_file(path: Path) -> Iterator[Path]:
    """Yields a path to write to, which becomes `path` once the block ends without an error."""
    partial = partial_path(path)
    try:
        partial.unlink(missing_ok=True)  # a link there would lead the write to another file
        yield partial
        sync(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    sync(path.parent)


def sync(path: Path) -> None:
    """Flushes a file's content, or a folder's list of names, to the disk."""
    if not path.is_dir():
        with path.open("r+b") as file:
            os.fsync(file.fileno())
        return
    with suppress(OSError):  # Windows and some network file systems cannot
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextmanager
def new_folder(path: Path, replaced: Iterable[str] = ()) -> Iterator[Path]:
    """Yields a folder to fill, which becomes `path` once the block ends without an error.

    Of a folder that is at `path` already, the files named in `replaced` go, and any others move into the new one.
    """
    recover(path)
    partial = partial_path(path)
    partial.mkdir()
    try:
        yield partial
        if path.is_symlink():
            path.unlink()
        elif path.exists():
            _carry_over(path, partial, set(replaced))
        swap_in(partial, path, _backup_path(path))
    finally:
        recover(path)


def swap_in(new: Path, path: Path, backup: Path) -> None:
    """Syncs the folder `new` and renames it to `path`. What was there moves to `backup`, and back if that fails."""
    for written in [*new.rglob("*"), new]:
        if not written.is_symlink():
            sync(written)
    try:
        if path.exists():
            path.rename(backup)
        new.rename(path)
        sync(path.parent)
    finally:
        if backup.exists() and not path.exists():
            backup.rename(path)


def recover(path: Path) -> None:
    """Clears up after a `new_folder` that was cut short."""
    if _backup_path(path).exists() and not path.exists():
        _backup_path(path).rename(path)
    for leftover in (_backup_path(path), partial_path(path)):
        shutil.rmtree(leftover, ignore_errors=True)


def remove_files(folder: Path, names: Iterable[str]) -> None:
    """Removes these files, and the folders that this leaves empty."""
    for file in (folder / name for name in names):
        file.unlink(missing_ok=True)
    for each in [*sorted(folder.rglob("*"), reverse=True), folder]:
        with suppress(OSError):
            each.rmdir()


def _backup_path(path: Path) -> Path:
    return path.with_name(f".{path.name}.old")


def _carry_over(old: Path, new: Path, replaced: set[str]) -> None:
    for file in old.rglob("*"):
        name = file.relative_to(old).as_posix()
        if (file.is_symlink() or not file.is_dir()) and name not in replaced and not (new / name).exists():
            (new / name).parent.mkdir(parents=True, exist_ok=True)
            try:
                os.link(file, new / name, follow_symlinks=False)
            except (OSError, NotImplementedError):
                shutil.copy2(file, new / name, follow_symlinks=False)
