"""A run folder as the commands after `ft run` read it. It may have moved, and its inputs may be gone."""

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from ft.engine.store.cache import digest
from ft.engine.store.folder import SWEEP, RunFolder
from ft.engine.store.sweep import best_trial_or_same
from ft.errors import UserError, brief
from ft.recipes.load import load_recipe
from ft.recipes.schema import Recipe, Source, method_of

EVALUATIONS = "eval"
SUMMARY, ANSWERS = ".summary.json", ".answers.jsonl"


@dataclass(frozen=True)
class StoredRun:
    folder: RunFolder
    record: dict[str, Any]
    recipe: Recipe
    accept_changes: bool = False  # of what it stands on
    is_for_sweep: bool = False  # it was opened as the best trial of one

    @classmethod
    def open(cls, path: Path, *, accept_changes: bool = False) -> "StoredRun":
        folder = RunFolder(best_trial_or_same(path).resolve())
        if folder.path.name == "model" and RunFolder(folder.path.parent).record():
            folder = RunFolder(folder.path.parent)
        folder.refuse_lost_record()
        record = folder.record()
        if record is None:
            cause = "this is not an ft run folder" if path.exists() else "there is no such folder"
            raise UserError(str(path), cause, _nearby_runs(path))
        file = folder.path / "recipe.yaml"
        try:
            # Not `load_recipe`, which insists that the data is still there.
            values = yaml.safe_load(file.read_text(encoding="utf-8"))
            recipe = Recipe.model_validate({**values, "output": str(folder.path)})
        except ValidationError as error:
            key = ".".join(map(str, error.errors()[0]["loc"][:2]))
            raise UserError(str(file), f"`{key}` is not valid", "undo any edit to this file, or upgrade ft") from None
        except (OSError, ValueError, TypeError, yaml.YAMLError) as error:
            raise UserError(str(file), f"this cannot be read ({brief(error)})", "restore the file") from None
        return cls(folder, record, recipe, accept_changes, (path / SWEEP).is_file())

    @property
    def path(self) -> Path:
        return self.folder.path

    @property
    def name(self) -> str:
        return (self.path.parent if self.is_for_sweep else self.path).name

    @property
    def media(self) -> tuple[str, ...]:
        return ("pictures",) if self.record.get("pictures") else ()

    @cached_property
    def metrics(self) -> list[dict[str, Any]]:
        return self.folder.metrics()

    @cached_property
    def fingerprint(self) -> str:
        """Differs between two trainings in one folder, so that an evaluation of the earlier one is not shown."""
        return digest(self.metrics, self.record.get("model_step"))

    @property
    def shipped_step(self) -> int:
        """The step whose weights are in `model/`."""
        return int(self.record.get("model_step") or self.record["steps"])

    def finished_model(self) -> Path:
        if not self.folder.model.is_dir():
            fix = "finish it by running its recipe again"
            if (self.path / "checkpoints").is_dir():
                fix += ", or take a checkpoint with `ft export --checkpoint STEP`"
            state = "was removed" if self.record["status"] == "finished" else "is not there yet"
            raise UserError(str(self.path), f"this run is {self.record['status']}, and its model {state}", fix)
        return self.folder.model

    def refuse_reward_model(self, what: str) -> None:
        if not method_of(self.recipe).writes_text:
            fix = "`ft predict` scores rows with it, and `ft export --format merged` writes it for transformers"
            raise UserError(
                str(self.path), f"this is a reward model, which writes no text, so {what} cannot take it", fix
            )

    def evaluations(self) -> dict[str, dict[str, Any]]:
        """What `ft eval` has saved of this very training, by the name that its files begin with."""
        found = {}
        for file in sorted((self.path / EVALUATIONS).glob(f"*{SUMMARY}")):
            with suppress(OSError, ValueError, TypeError, KeyError):
                summary = json.loads(file.read_text(encoding="utf-8"))
                if summary["fingerprint"] == self.fingerprint:
                    found[file.name.removesuffix(SUMMARY)] = summary
        return found

    def lines(self, name: str, limit: int | None = None) -> Iterator[dict[str, Any]]:
        """The whole lines of one of the folder's JSONL files, which may still be growing."""
        with suppress(OSError, ValueError), (self.path / name).open(encoding="utf-8") as file:
            yield from map(json.loads, islice(file, limit))


def given_source(data: str) -> Source:
    """What `--data` names."""
    try:
        return load_recipe({"model": "any/model", "data": data}).data.train[0]
    except UserError as error:
        raise UserError("--data", error.problems[0].cause, error.problems[0].fix) from None


def open_run_or_model(name: str, data: Source, *, accept_changes: bool) -> StoredRun | Recipe:
    """A finished run; or, for a model's folder or its name on the Hub, a recipe that names it."""
    path = Path(name)
    is_run = any((folder / "recipe.yaml").exists() for folder in [path, *[path.parent] * (path.name == "model")])
    is_model = any((path / file).exists() for file in ("config.json", "adapter_config.json"))
    if is_run or not (is_model or (not path.exists() and len(path.parts) == 2 and not path.parent.exists())):
        (run := StoredRun.open(path, accept_changes=accept_changes)).finished_model()
        return run
    try:
        return load_recipe({"model": name, "data": data.path})
    except UserError as error:
        raise UserError(name, error.problems[0].cause, error.problems[0].fix) from None


def _nearby_runs(asked: Path) -> str:
    runs = [str(each.parent) for parent in (asked, Path("runs")) for each in sorted(parent.glob("*/run.json"))]
    likeliest = [run for run in runs if Path(run).name == asked.stem] or list(dict.fromkeys(runs))[:5]
    return "give the folder that `ft run` wrote" + (f", such as {' or '.join(likeliest)}" if likeliest else "")
