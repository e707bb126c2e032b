import gc
import os
import stat
from pathlib import Path

import pytest

from ft import UserError
from ft.cache import cache_folder
from ft.engine.data import token_cache
from ft.engine.store import cache, eviction
from tests.shipping import command, refusal

KEYS = [str(number) * 32 for number in range(4)]


class Read:
    def __init__(self, folder, media):
        self.folder = folder


@pytest.fixture
def use(monkeypatch):
    """Makes or reads an entry of 1 MB."""
    monkeypatch.setattr(token_cache, "Tokens", Read)
    monkeypatch.setattr(token_cache, "have_changed", lambda folder: False)
    return lambda key: token_cache.cached_tokens(key, lambda folder: (folder / "tokens").write_bytes(bytes(10**6)))


def kept():
    return sorted(entry.key for entry in eviction.entries())


def mode(path):
    return stat.S_IMODE(Path(path).stat().st_mode)


def test_only_its_user_can_read_it_also_if_it_was_open_before(use):
    Path(".cache/tokens").mkdir(parents=True)
    for folder in (".cache", ".cache/tokens"):
        Path(folder).chmod(0o755)
    folder = use(KEYS[0]).folder
    assert (mode(".cache"), mode(".cache/tokens"), mode(folder / "tokens")) == (0o700, 0o700, 0o600)


def test_a_folder_with_other_uses_keeps_its_mode_and_its_files(use):
    Path(".cache/tokens").mkdir(parents=True)
    for name in (".cache/notes", ".cache/tokens/notes"):
        Path(name).touch()
    Path(".cache").chmod(0o755)
    use(KEYS[0])
    command("cache", "--clear")
    assert mode(".cache") == 0o755 and os.listdir(".cache/tokens") == ["notes"]  # noqa: PTH208


def test_what_was_used_longest_ago_goes_first_but_not_while_it_is_read(use, monkeypatch):
    monkeypatch.setenv("FT_CACHE_LIMIT", "3.5MB")
    live = use(KEYS[0])
    for key in (KEYS[1], KEYS[2], KEYS[1], KEYS[3]):
        use(key)
    assert kept() == [KEYS[0], KEYS[1], KEYS[3]]
    cache.remember(True, "a check")
    shown = command("cache", "--clear").stdout
    assert kept() == [KEYS[0]] and all(text in shown for text in (str(Path(".cache").absolute()), "1 MB", "3.5 MB"))
    del live
    gc.collect()
    command("cache", "--clear")
    assert kept() == [] and {file.name for file in cache_folder("locks").iterdir()} <= {"eviction"}


def test_an_entry_expires_and_a_killed_process_holds_none(use):
    os.utime(use(KEYS[0]).folder, (0, 0))
    (cache_folder("locks") / f"{KEYS[0]}.killed").touch()
    use(KEYS[1])
    assert kept() == [KEYS[1]]


def test_a_limit_that_is_no_size_is_refused(use, monkeypatch):
    monkeypatch.setenv("FT_CACHE_LIMIT", "plenty")
    assert "FT_CACHE_LIMIT" in refusal("cache")
    with pytest.raises(UserError, match="not a size"):
        use(KEYS[0])
