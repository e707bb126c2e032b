"""Where the cache folder is. What is kept there can always be made again, and only its user can read it."""

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Literal, get_args

Kind = Literal["tokens", "verdicts", "kernels", "features", "locks"]
_scratch: ContextVar[Path | None] = ContextVar("scratch", default=None)


def cache_root() -> Path:
    root = os.environ.get("FT_CACHE_DIR") or Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "ft"
    return Path(_scratch.get() or root)


def cache_folder(kind: Kind) -> Path:
    """Makes the folder. Raises `OSError` if it cannot be made or kept private, as when it is another user's."""
    root = cache_root()
    folder = root / kind
    folder.mkdir(parents=True, exist_ok=True)
    if folder.stat().st_mode & (stat.S_IRWXG | stat.S_IRWXO):
        folder.chmod(stat.S_IRWXU)
        with suppress(OSError):
            if {each.name for each in root.iterdir()} <= set(get_args(Kind)):  # else it has other uses, as /tmp has
                root.chmod(stat.S_IRWXU)
    return folder


@contextmanager
def scratch_cache(folder: Path) -> Iterator[None]:
    """An empty cache inside the block, for work that must not be skipped and need not be kept."""
    token = _scratch.set(folder)
    try:
        yield
    finally:
        _scratch.reset(token)
