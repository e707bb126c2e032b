"""Tells a folder's splits by the names of its files and folders, as Hugging Face's `datasets` does."""

import re
from pathlib import Path

from ft.errors import UserError
from ft.recipes.schema import Source
from ft.recipes.split import Split

_WORDS = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "val", "dev"),
    "test": ("test", "testing", "eval", "evaluation"),
}
_SPLIT_OF_WORD = {word: split for split, words in _WORDS.items() for word in words}
_SHARD = re.compile(r"(?:^|/)data/([\w.]+)-\d{5}-of-\d{5}[^/]*$")


def place_of_split(path: Path, source: Source) -> tuple[Path, str | None]:
    """Where a local source's files are, and the split to pick among them, unless all of them belong to it."""
    if not (split := Split.parse(source.split)):
        fix = "write it like `train[:90%]` or `train[100:]`; list a source for each further split"
        raise UserError(source.path, f"`split: {source.split}` is not one split or one slice of it", fix)
    if not path.is_dir() and (source.files or split.name != Split.name):
        what = "`files`" if source.files else f"a split `{split.name}`"
        raise UserError(source.path, f"only a folder or a Hub data set has {what}", "remove that key")
    if source.files or not (source.split and path.is_dir()):
        return path, None
    return (path / split.name, None) if (path / split.name).is_dir() else (path, split.name)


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
