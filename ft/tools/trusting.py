"""What `--trust` does at the start of a command. Whatever runs a run's code later asks `Trust` itself."""

import os
from collections.abc import Iterable
from pathlib import Path

from ft.engine.store.folder import RunFolder
from ft.engine.store.run import StoredRun
from ft.engine.store.sweep import BEST_RECIPE, SweepFolder
from ft.engine.store.trust import Trust
from ft.recipes.schema import Recipe


def trust_run(run: StoredRun) -> None:
    """With its teacher and its reward models."""
    run.trust.give()
    _trust_each(run.recipe.other_models)


def admit_recipe(recipe: Recipe, source: object, *, trust: bool) -> None:
    """A recipe is the user's own, unless its `source` is the file that a run or a sweep keeps in its folder."""
    if trust:
        start = recipe.lora and recipe.lora.start_from
        _trust_each([recipe.model.name, *recipe.other_models, *([start] if start else [])])
        output = Path(str(recipe.output))
        for folder in map(RunFolder, [output, *output.glob("trial-*")]):
            if run := StoredRun.read(folder, recipe):
                run.trust.give()
    if isinstance(source, str | os.PathLike) and (folder_trust := _trust_of_keeper(Path(source).absolute(), recipe)):
        if trust:
            folder_trust.give()
        folder_trust.require("tools", "rewards", "training", "template")
        if recipe.model.trust_remote_code:
            folder_trust.require("model")


def _trust_each(names: Iterable[str]) -> None:
    for run in filter(None, map(StoredRun.named, names)):
        run.trust.give()


def _trust_of_keeper(file: Path, recipe: Recipe) -> Trust | None:
    folder = RunFolder(file.parent)
    if file.name == BEST_RECIPE and (sweep := SweepFolder(file.parent).record()):
        folder = RunFolder(file.parent / (sweep.best or ""))
    elif file.name != "recipe.yaml" or not ((folder.path / "run.json").exists() or folder.has_lost_its_record()):
        return None
    return Trust(folder.path, (folder.record() or {}).get("id"), recipe)
