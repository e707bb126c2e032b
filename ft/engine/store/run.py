"""A run as its folder describes it: record, recipe and model. It may have moved, and its inputs may be gone."""

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from ft.engine.store.cache import digest
from ft.engine.store.checksums import damage
from ft.engine.store.folder import SWEEP, RunFolder
from ft.engine.store.migration import migrate
from ft.engine.store.spec import ModelSpec
from ft.engine.store.sweep import best_trial_or_same
from ft.engine.store.trust import Trust
from ft.errors import UserError, brief
from ft.recipes.draft import Draft
from ft.recipes.load import recipe_values
from ft.recipes.paths import follow_moved_rows
from ft.recipes.schema import Recipe
from ft.recipes.secrets import withheld
from ft.recipes.shape import dotted

EVALUATIONS = "eval"
SUMMARY = ".summary.json"
ANSWERS = ".answers.jsonl"
# Where the model's files are, and how they are run. Unlike the rest of the model, recipe.yaml may be edited for these.
_EDITABLE = {"name", "revision", "chat_template", "dtype", "trust_remote_code"}
_UNDO = "undo any edit to this file, or upgrade ft"


@dataclass(frozen=True)
class StoredRun:
    folder: RunFolder
    record: dict[str, Any]
    recipe: Recipe
    accept_changes: bool = False  # of its weights, and of what it stands on
    is_for_sweep: bool = False  # it was opened as the best trial of one

    @classmethod
    def read(cls, folder: RunFolder, spare: Recipe | None = None) -> "StoredRun | None":
        """None if the folder holds no run. `spare` stands in for a recipe.yaml that cannot be read."""
        if (record := folder.record()) is None:
            return None
        file = folder.path / "recipe.yaml"
        try:
            # Not `load_recipe`, which insists that the data is still there.
            draft = Draft.from_mapping(yaml.safe_load(file.read_text(encoding="utf-8")))
            follow_moved_rows(draft, folder.path.absolute())
            return cls(folder, *migrate(folder, record, {**draft.values, "output": str(folder.path)}))
        except (OSError, ValueError, TypeError, KeyError, AttributeError, yaml.YAMLError) as error:
            if spare:
                return cls(folder, *migrate(folder, record, recipe_values(spare)))
            if isinstance(error, ValidationError):
                key = ".".join(map(str, error.errors()[0]["loc"][:2]))
                raise UserError(str(file), f"`{key}` is not valid", _UNDO) from None
            raise UserError(str(file), f"this cannot be read ({brief(error)})", "restore the file") from None

    @classmethod
    def find(cls, path: Path, *, accept_changes: bool = False) -> "StoredRun | None":
        """The run that a run's folder, its `model/` or a sweep's folder stands for."""
        folder = RunFolder(best_trial_or_same(path).resolve())
        if folder.path.name == "model" and RunFolder(folder.path.parent).record():
            folder = RunFolder(folder.path.parent)
        folder.refuse_lost_record()
        run = cls.read(folder)
        return run and replace(run, accept_changes=accept_changes, is_for_sweep=(path / SWEEP).is_file())

    @classmethod
    def that_made(cls, folder: Path) -> "StoredRun | None":
        """The run whose `model/` or checkpoint this is."""
        run = RunFolder(folder.parent.parent if folder.parent.name == "checkpoints" else folder.parent)
        return cls.read(run) if folder == run.model or folder.parent == run.checkpoints.path else None

    @classmethod
    def open(cls, path: Path, *, accept_changes: bool = False) -> "StoredRun":
        if run := cls.find(path, accept_changes=accept_changes):
            return run
        cause = "this is not an ft run folder" if path.exists() else "there is no such folder"
        raise UserError(str(path), cause, _nearby_runs(path))

    @classmethod
    def named(cls, name: str) -> "StoredRun | None":
        """The run behind a recipe's name for a model, which may also be one of its checkpoints."""
        path = Path(name)
        return (cls.that_made(path) or cls.find(path)) if path.is_absolute() else None

    @property
    def trust(self) -> Trust:
        return Trust(self.path, self.record["id"], self.recipe)

    def check_rewards_can_run(self) -> None:
        """Refuses before any of its tools or rewards is loaded."""
        self.trust.require("tools", "rewards")
        if missing := withheld([{"args": each.args} for each in self.recipe.grpo.rewards], ("grpo", "rewards")):
            cause = f"{', '.join(f'`{dotted(key)}`' for key in missing)} looked secret, and ft did not store it"
            fix = "write the value there; or have the reward read it from the environment, and remove it there"
            raise UserError(str(self.path / "recipe.yaml"), cause, fix)

    @property
    def path(self) -> Path:
        return self.folder.path

    @property
    def name(self) -> str:
        return (self.path.parent if self.is_for_sweep else self.path).name

    @cached_property
    def spec(self) -> ModelSpec:
        """The model that it trains."""
        if self.recipe.model.trust_remote_code:
            self.trust.require("model")
        try:
            spec = ModelSpec.from_json(self.record["model"])
        except ValidationError:
            raise UserError(str(self.path / "run.json"), "`model` is not valid", _UNDO) from None
        if spec.adapter and self.recipe.lora:
            spec = replace(spec, adapter=spec.adapter.model_copy(update={"start_from": self.recipe.lora.start_from}))
        return spec.with_weights(**self.recipe.model.model_dump(include=_EDITABLE))

    @cached_property
    def metrics(self) -> list[dict[str, Any]]:
        return self.folder.metrics()

    @cached_property
    def fingerprint(self) -> str:
        """Differs between two trainings in one folder, so that an evaluation of the earlier one is not shown."""
        return digest(self.metrics, self.record.get("model_step"))

    @property
    def is_finished(self) -> bool:
        return self.record["status"] == "finished"

    @property
    def has_trained(self) -> bool:
        return self.is_finished or bool(self.record["checkpoint"]) or any("loss" in line for line in self.metrics)

    @property
    def has_helped(self) -> bool | None:
        """Whether the weights that ship beat step 0. None if that is not known."""
        return self.record.get("has_helped") if self.is_finished else None

    @property
    def has_held_out_rows(self) -> bool:
        """False if it is known to have evaluated on rows that it trained on."""
        return bool(self.record.get("eval", {}).get("is_held_out", True))

    @property
    def shipped_step(self) -> int:
        """The step whose weights are in `model/`."""
        return int(self.record.get("model_step") or self.record["steps"])

    def finished_model(self) -> Path:
        if not self.folder.model.is_dir():
            fix = "finish it by running its recipe again"
            if (self.path / "checkpoints").is_dir():
                fix += ", or take a checkpoint with `ft eval --checkpoint STEP` or `ft export --checkpoint STEP`"
            state = "was removed" if self.is_finished else "is not there yet"
            raise UserError(str(self.path), f"this run is {self.record['status']}, and its model {state}", fix)
        return self.folder.model

    def model_damage(self) -> str | None:
        """What is wrong with `model/`, or None."""
        if not self.folder.model.is_dir():
            return "it is missing"
        return damage(self.folder.model) if self.record["has_checksums"] else None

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


def _nearby_runs(asked: Path) -> str:
    runs = [str(each.parent) for parent in (asked, Path("runs")) for each in sorted(parent.glob("*/run.json"))]
    likeliest = [run for run in runs if Path(run).name == asked.stem] or list(dict.fromkeys(runs))[:5]
    return "give the folder that `ft run` wrote" + (f", such as {' or '.join(likeliest)}" if likeliest else "")
