"""Where the cache folder is. What is kept there can always be made again."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

_scratch: ContextVar[Path | None] = ContextVar("scratch", default=None)


def cache_folder(name: str) -> Path:
    root = os.environ.get("FT_CACHE_DIR") or Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "ft"
    return Path(_scratch.get() or root) / name


@contextmanager
def scratch_cache(folder: Path) -> Iterator[None]:
    """An empty cache inside the block, for work that must not be skipped and need not be kept."""
    token = _scratch.set(folder)
    try:
        yield
    finally:
        _scratch.reset(token)
