"""The models that a run only asks: its teacher, and its reward models. run.json knows each by its content."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from ft.engine.core.events import Report
from ft.engine.model.hub import cached_commit
from ft.engine.model.lineage import Lineage, origin_of
from ft.engine.model.origin import find_model
from ft.engine.model.source import SourceModel
from ft.engine.store.identity import content_digest
from ft.engine.store.run import StoredRun
from ft.engine.store.spec import ModelSpec
from ft.errors import UserError
from ft.recipes.schema import Recipe, method_of

_TEACHER = "distill.teacher"
_REWARD_MODELS = "grpo.reward_models"


def learned_from(teacher: ModelSpec | None, reward_models: list[ModelSpec]) -> dict[str, Any]:
    """Their keys among a run's `learned`: samples of all their files, and checksums of every byte of their weights."""
    keys: dict[str, Any] = {}
    if teacher:
        keys[_TEACHER] = _samples(teacher)
        keys[f"{_TEACHER}_checksums"] = _checksums(teacher)
    if reward_models:
        keys[_REWARD_MODELS] = list(map(_samples, reward_models))
        keys[f"{_REWARD_MODELS}_checksums"] = list(map(_checksums, reward_models))
    return keys


def refuse_damaged(recipe: Recipe) -> None:
    """Refuses one that is a run, and is not as that run left it. Other faults are reported when it is opened."""
    for name in [*_teachers(recipe), *_reward_models(recipe)]:
        if _found(name):
            find_model(name, _silent)


def check_unchanged(run: StoredRun, report: Report) -> None:
    """Refuses one that is no longer what the run learned from, because the run's scores depend on it."""
    lineage = Lineage(run.path, run.record, run.accept_changes, report)
    learned = run.record["learned"]

    def differs(now: dict[str, Any]) -> bool:
        return any(learned.get(key, value) != value for key, value in now.items())

    for name in _teachers(run.recipe):
        if (teacher := _found(name)) and differs(learned_from(teacher, [])):
            lineage.refuse_or_warn(name, f"this teacher has changed since the run in {run.path} learned from it")
    names = _reward_models(run.recipe)
    models = list(filter(None, map(_found, names)))
    if len(models) == len(names) and differs(learned_from(None, models)):
        cause = f"a reward model has changed since the run in {run.path} learned from it"
        lineage.refuse_or_warn(", ".join(names), cause)


def _teachers(recipe: Recipe) -> list[str]:
    return [str(recipe.distill.teacher)] * method_of(recipe).has_teacher


def _reward_models(recipe: Recipe) -> list[str]:
    return [str(each.args["run"]) for each in recipe.grpo.rewards if each.name == "model" and "run" in each.args]


def _found(name: str) -> ModelSpec | None:
    """The model as it is now, or None if it cannot be opened."""
    with suppress(UserError):
        spec = find_model(name, _silent, accept_changes=True)
        if SourceModel(spec.weights).file("config.json"):  # which also finds a Hub model's newest commit
            return spec
    return None


def _samples(spec: ModelSpec) -> list[Any]:
    model = spec.weights
    is_local = Path(model.name).is_absolute()
    weights = content_digest(Path(model.name)) if is_local else cached_commit(model.name, model.revision)
    return [weights, content_digest(spec.saved_adapter) if spec.saved_adapter else False]


def _checksums(spec: ModelSpec) -> list[str | None]:
    return [part["sha256"] for part in origin_of(spec).values()]


def _silent(event: object) -> None:
    """All is said again when the model is opened."""
