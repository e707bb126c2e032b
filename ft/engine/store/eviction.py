"""Holds the cache to its limit. The entries that were used longest ago go first, and none that a process reads."""

import os
import re
import shutil
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

from ft.cache import Kind, cache_folder, cache_root
from ft.errors import UserError, quoted
from ft.recipes.units import size_in_bytes

LIMIT_VARIABLE = "FT_CACHE_LIMIT"
KEPT_DAYS = 30
_USUAL_LIMIT = 20 * 10**9
_KINDS: tuple[Kind, ...] = ("tokens", "verdicts", "kernels")
_ENTRY = re.compile(r"\.?([0-9a-f]{32})(\.so|\.partial|\.old)?")  # any other file there is not ours


@dataclass(frozen=True)
class Entry:
    path: Path
    key: str
    size: int
    used_at: float


def cache_limit() -> int:
    stated = os.environ.get(LIMIT_VARIABLE)
    limit = 0 if stated == "0" else size_in_bytes(stated) if stated else _USUAL_LIMIT
    if limit is None:
        raise UserError(LIMIT_VARIABLE, f"{quoted(stated)} is not a size", "give one such as `5GB`, or 0")
    return limit


def entries() -> Iterator[Entry]:
    for path in (path for kind in _KINDS for path in (cache_root() / kind).glob("*")):
        if name := _ENTRY.fullmatch(path.name):
            with suppress(OSError):  # another process has just removed it
                size = sum(file.stat().st_size for file in (path.iterdir() if path.is_dir() else [path]))
                yield Entry(path, name[1], size, path.stat().st_mtime)


def lease(key: str) -> BaseFileLock:
    """The entry stays until this lock is released, or its process has ended."""
    lock = FileLock(cache_folder("locks") / f"{key}.{uuid.uuid4().hex}", thread_local=False)
    with _eviction_lock():
        lock.acquire()
    return lock


def trim() -> None:
    limit = cache_limit()
    oldest = time.time() - KEPT_DAYS * 24 * 3600
    with suppress(OSError):
        _remove_while(lambda entry, size: size > limit or entry.used_at < oldest)


def clear() -> None:
    if cache_root().exists():
        _remove_while(lambda entry, size: True)


def _remove_while(should_go: Callable[[Entry, int], bool]) -> None:
    with _eviction_lock():
        in_use = _leased_keys()
        found = sorted(entries(), key=lambda entry: entry.used_at)
        size = sum(entry.size for entry in found)
        for entry in found:
            if entry.key not in in_use and should_go(entry, size):
                _remove(entry)
                size -= entry.size


def _remove(entry: Entry) -> None:
    if entry.path.is_dir():
        shutil.rmtree(entry.path, ignore_errors=True)
    else:
        with suppress(OSError):
            entry.path.unlink()
    (cache_folder("locks") / entry.key).unlink(missing_ok=True)


def _leased_keys() -> set[str]:
    """Also removes the leases that have ended."""
    keys = set()
    for file in cache_folder("locks").glob("*.*"):
        key = file.stem
        if _ENTRY.fullmatch(key):
            try:
                with FileLock(file, timeout=0):
                    pass
                file.unlink(missing_ok=True)
            except Timeout:
                keys.add(key)
    return keys


def _eviction_lock() -> BaseFileLock:
    return FileLock(cache_folder("locks") / "eviction")
