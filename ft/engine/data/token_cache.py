"""Keeps tokens between runs. Of the processes that want the same tokens, one makes them while the others wait."""

import os
import shutil
import stat
import tempfile
import weakref
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

import filelock

from ft.cache import cache_folder
from ft.engine.data.media import TEXT_ONLY, Media
from ft.engine.data.media_cache import have_changed
from ft.engine.data.tokens import Tokens
from ft.engine.store import atomic, eviction
from ft.engine.store.checksums import damage, write_checksums
from ft.errors import RunError


def cached_tokens(key: str, build: Callable[[Path], None], media: Media = TEXT_ONLY) -> Tokens:
    with ExitStack() as lease:
        try:
            folder = cache_folder("tokens") / key
            lease.callback(eviction.lease(key).release)
        except OSError:  # no cache here: the mapped files outlive their folder
            with tempfile.TemporaryDirectory(prefix="ft-tokens-", ignore_cleanup_errors=True) as scratch:
                _write(Path(scratch, key), build)
                return Tokens(Path(scratch, key), media)
        if not _is_usable(folder):
            with filelock.FileLock(cache_folder("locks") / key):
                if not _is_usable(folder):
                    _write(folder, build)
        with suppress(OSError):
            os.utime(folder)
        tokens = Tokens(folder, media)
        weakref.finalize(tokens, lease.pop_all().close)
    eviction.trim()
    return tokens


def _is_usable(folder: Path) -> bool:
    return not (damage(folder) or have_changed(folder))


def _write(folder: Path, build: Callable[[Path], None]) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    try:
        with atomic.new_folder(folder) as partial:
            build(partial)
            write_checksums(partial)
            for file in partial.iterdir():
                file.chmod(stat.S_IRUSR | stat.S_IWUSR)
    except OSError as error:
        fix = "Set FT_CACHE_DIR to a folder with free space."
        raise RunError(f"cannot write tokens to {folder.parent}: {error.strerror}. {fix}") from None
