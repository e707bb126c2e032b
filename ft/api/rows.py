"""Finds rows from memory among a call's arguments, and puts files in their place, which are read like any other."""

import os
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from ft.engine.data.read.memory import is_table, write_rows
from ft.engine.store import given_rows
from ft.errors import UserError
from ft.recipes.load import load_recipe
from ft.recipes.paths import ROWS_FOLDER
from ft.recipes.schema import Source

Names = dict[str, str]  # from each file that was written to the argument that it stands for


def are_rows(value: Any) -> bool:
    """A list whose dicts all have `path`, and only a source's keys, is a list of sources."""
    if not isinstance(value, list | tuple):
        return is_table(value)
    if value and (isinstance(value[0], str | os.PathLike | Source) or is_table(value[0])):
        return False
    return not (value and all(map(_is_source, value)))


@contextmanager
def stored_for_now(value: Any, argument: str, names: Names) -> Iterator[Any]:
    """Yields the value, or the path of a temporary file if it is rows."""
    with tempfile.TemporaryDirectory(prefix="ft-rows-") as scratch:
        yield _stored(value, argument, Path(scratch), names)


@contextmanager
def recipe_with_stored_rows(recipe: Any, names: Names) -> Iterator[Any]:
    """Yields the recipe with its rows in its run folder. They stay there if the run has begun."""
    if not (isinstance(recipe, Mapping) and _holds_rows(recipe.get("data"))):
        yield recipe
        return
    run = Path(str(load_recipe(_with_files(recipe, None, {})).output))  # the rest is checked before any row is written
    folder = run / ROWS_FOLDER
    new_folders = [each for each in (folder, *folder.parents) if not each.exists()]
    before = set(given_rows.files(run))
    try:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            stored = _with_files(recipe, folder, names)
        except OSError as error:
            raise UserError(str(run), f"cannot write the rows: {error.strerror}", "choose another `output`") from None
        yield stored
    finally:
        given_rows.remove_unused(run, set(map(Path, names)) - before)
        for each in new_folders:
            with suppress(OSError):
                each.rmdir()


def _holds_rows(value: Any) -> bool:
    if are_rows(value):
        return True
    if isinstance(value, Mapping):
        return any(_holds_rows(value.get(key)) for key in ("train", "eval", "path"))
    return isinstance(value, list | tuple) and any(map(_holds_rows, value))


def _with_files(recipe: Mapping[str, Any], folder: Path | None, names: Names) -> dict[str, Any]:
    data = recipe["data"]
    if isinstance(data, Mapping) and not is_table(data):
        parts = {part: _stored(data[part], f"data.{part}", folder, names) for part in ("train", "eval") if part in data}
        return {**recipe, "data": {**data, **parts}}
    return {**recipe, "data": _stored(data, "data", folder, names)}


def _stored(value: Any, argument: str, folder: Path | None, names: Names) -> Any:
    """Without a `folder`, nothing is written, and rows become a name that passes for one on the Hub."""
    if are_rows(value):
        if folder is None:
            return f"given-in-python/{argument}-rows"
        path = str(write_rows(value, argument, folder))
        names[path] = argument
        return path
    if isinstance(value, list | tuple):
        return [_stored(each, f"{argument}.{index}", folder, names) for index, each in enumerate(value)]
    if isinstance(value, Mapping) and "path" in value:
        return {**value, "path": _stored(value["path"], argument, folder, names)}
    return value


def _is_source(entry: Any) -> bool:
    if isinstance(entry, Mapping):
        return "path" in entry and entry.keys() <= Source.model_fields.keys()
    return isinstance(entry, str | os.PathLike | Source) or is_table(entry)
