"""Keeps tokens between runs. Of the processes that want the same tokens, one makes them while the others wait."""

import shutil
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import filelock

from ft.cache import cache_folder
from ft.engine.data.media import TEXT_ONLY, Media
from ft.engine.data.media_cache import have_changed
from ft.engine.data.tokens import Tokens
from ft.engine.store import atomic
from ft.engine.store.checksums import damage, write_checksums
from ft.errors import RunError


def cached_tokens(key: str, build: Callable[[Path], None], media: Media = TEXT_ONLY) -> Tokens:
    folder = cache_folder("tokens") / key
    if _is_usable(folder):
        return Tokens(folder, media)
    with ExitStack() as stack:
        try:
            folder.parent.mkdir(parents=True, exist_ok=True)
            cache_folder("locks").mkdir(exist_ok=True)
            stack.enter_context(filelock.FileLock(cache_folder("locks") / key))
        except OSError:  # no cache here: the mapped files outlive their folder
            scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="ft-tokens-", ignore_cleanup_errors=True))
            folder = Path(scratch, key)
        if not _is_usable(folder):
            _write(folder, build)
        return Tokens(folder, media)


def _is_usable(folder: Path) -> bool:
    return not (damage(folder) or have_changed(folder))


def _write(folder: Path, build: Callable[[Path], None]) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    try:
        with atomic.new_folder(folder) as partial:
            build(partial)
            write_checksums(partial)
    except OSError as error:
        fix = "Set FT_CACHE_DIR to a folder with free space."
        raise RunError(f"cannot write tokens to {folder.parent}: {error.strerror}. {fix}") from None
