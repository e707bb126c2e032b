"""Tells a folder's splits by the names of its files and folders, as Hugging Face's `datasets` does."""

import re
from pathlib import Path

from ft.errors import UserError

_WORDS = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "val", "dev"),
    "test": ("test", "testing", "eval", "evaluation"),
}
_SPLIT_OF_WORD = {word: split for split, words in _WORDS.items() for word in words}
_SHARD = re.compile(r"(?:^|/)data/([\w.]+)-\d{5}-of-\d{5}[^/]*$")


def files_of_split(folder: Path, files: list[Path], name: str) -> list[Path]:
    """Where no file is named for `train`, those that are named for no split are."""
    wanted = _SPLIT_OF_WORD.get(name.lower(), name.lower())
    splits = {file: _split_of(file.relative_to(folder), wanted) for file in files}
    found = [file for file, split in splits.items() if split == wanted]
    if not found and wanted == "train":
        found = [file for file, split in splits.items() if split is None]
    if not found:
        others = ", ".join(sorted({split or "train" for split in splits.values()}))
        raise UserError(str(folder), f"no file here belongs to the split `{name}`", f"set `split` to one of: {others}")
    return found


def _split_of(relative: Path, wanted: str) -> str | None:
    if shard := _SHARD.search(relative.as_posix().lower()):
        return _SPLIT_OF_WORD.get(shard[1], shard[1])
    parts = [part.lower() for part in relative.parts]
    if wanted in (part.partition(".")[0] for part in parts):
        return wanted
    words = (word for part in parts for word in re.split(r"[-._ \d]+", part))
    return next((_SPLIT_OF_WORD[word] for word in words if word in _SPLIT_OF_WORD), None)
