"""Finds the rows that their file, folder or column marks as test, validation or not to be trained."""

import os
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path, PurePath
from typing import Any

from ft.engine.data.marks import MARK_KEYS
from ft.engine.data.names import fold
from ft.engine.data.read.inputs import Input
from ft.engine.data.read.record import Note
from ft.engine.data.values import as_label
from ft.recipes.split import Split

TRAIN_THEM = "set `data.marked_rows: train`"
_HELD_OUT = "test|tests|testing|val|valid|validation|validate|eval|evals|evaluation|dev|hold_?out|held_?out"
_SAYS_HELD_OUT = re.compile(rf"(^|_)({_HELD_OUT})(set|data)?(_|$)")
_SAYS_TRAIN = re.compile(r"(^|_)train(ing)?(set|data)?(_|$)")
_IS_HELD_OUT = re.compile(rf"((split|data|dataset)_)?({_HELD_OUT})(_?(set|data|split))?(_of|_v|_)*")
_SPLIT_COLUMN = re.compile(r"((data|dataset|train_?test|original)_?)?(split|set|subset|partition|fold)(_name|_type)?")
_HELD_OUT_FLAG = re.compile(rf"(is|for|in)_({_HELD_OUT})(_?set)?|test|eval|validation|hold_?out|held_?out")
_OFF_WHEN_FALSE = {*MARK_KEYS, "sample_weight", "is_train", "is_training", "use_for_training"} - {"masked"}
_OFF_WHEN_TRUE = ("masked", "do_not_train", "no_train", "exclude_from_training")


def column_mark(fields: Mapping[str, Any], names: Collection[str], *, follows_splits: bool) -> str | None:
    """Why one of these columns keeps the row from training, as the end of "N rows were left out because ..."."""
    for name in names:
        value = fields[name]
        if not isinstance(value, str | int | float):
            continue
        kind = fold(name)
        if kind in _OFF_WHEN_FALSE or kind in _OFF_WHEN_TRUE:
            if as_label(value) is (kind in _OFF_WHEN_TRUE):
                return f"they are marked as not to be trained, by `{name}`"
        elif follows_splits and _marks_as_held_out(kind, value):
            return f"they are marked as test or validation rows, by `{name}`"
    return None


def _marks_as_held_out(column: str, value: str | float) -> bool:
    if _SPLIT_COLUMN.fullmatch(column):
        words = _words(str(value))
        return bool(_SAYS_HELD_OUT.search(words)) and not _SAYS_TRAIN.search(words)
    return bool(_HELD_OUT_FLAG.fullmatch(column) and as_label(value))


def without_held_out_files(inputs: list[Input], evaluated: Sequence[Input], note: Note) -> list[Input]:
    """A source without the files of `evaluated`, and without those whose names or folders say that they are held out.

    If that would leave nothing, the source itself names them, and they stay.
    """
    source = inputs[0].source
    files = [file for each in inputs for file in _files(each)]
    named = {os.path.realpath(file) for each in evaluated if not _is_sliced(each) for file in _files(each)}
    left = [file for file in files if os.path.realpath(file) not in named] if named else files
    if 0 < len(left) < len(files):
        note(f"{source.path}: {len(files) - len(left):,} of its files are in `data.eval`, and are not trained.")
    left = left or files
    marked = set() if source.split else _marked_files(left, are_pictures=inputs[0].kind == "pictures")
    if 0 < len(marked) < len(left):
        note(
            f"{source.path}: {len(marked):,} of its files are named as test or validation rows, and are not trained "
            f"(first: {min(marked)}). To evaluate on them, name them under `data.eval`; to train them, {TRAIN_THEM}."
        )
        left = [file for file in left if file not in marked]
    kept = set(left)
    if (first := inputs[0]).kind == "pictures":
        return [replace(first, dataset=tuple(name for name in first.dataset if first.folder / name in kept))]
    return [each for each in inputs if Path(each.name) in kept]


def _is_sliced(each: Input) -> bool:
    return bool((Split.parse(each.source.split) or Split()).bounds)


def _files(each: Input) -> list[Path]:
    return [each.folder / name for name in each.dataset] if each.kind == "pictures" else [Path(each.name)]


def _marked_files(files: list[Path], *, are_pictures: bool) -> set[Path]:
    """A name like `test` or `val-001` is a mark. One like `blood_test` is so only beside one like `blood_train`."""
    if len(files) < 2:
        return set()
    root = Path(os.path.commonpath(files))
    names = {file: _names(file.relative_to(root), are_pictures=are_pictures) for file in files}
    training = {file for file in files if any(map(_SAYS_TRAIN.search, names[file]))}
    if are_pictures and not training:  # a class may well be called `valid`
        return set()
    marked = {file for file in files if any(map(_IS_HELD_OUT.fullmatch, names[file]))}
    if training and not are_pictures:
        marked |= {file for file in files if file not in training and any(map(_SAYS_HELD_OUT.search, names[file]))}
    return marked


def _names(file: PurePath, *, are_pictures: bool) -> list[str]:
    """Its folders' names, and its own without endings. A picture's own name says nothing."""
    stem = re.sub(r"\.\w+(\.(gz|gzip|zst|zstd))?$", "", file.name, flags=re.IGNORECASE)
    return [_words(name) for name in (file.parts[:-1] if are_pictures else (*file.parts[:-1], stem))]


def _words(name: str) -> str:
    """`myTest-01` gives `my_test_`."""
    return re.sub(r"[\W\d_]+|(?<=[a-z])(?=[A-Z])", "_", name.strip()).lower().lstrip("_")
