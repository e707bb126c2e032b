"""The only code that knows of earlier versions: it gives what their run folders leave unsaid an explicit value.

The folder itself is not changed. A run that goes on writes today's files, with those values.
"""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from ft.engine.core.task import Task
from ft.engine.store.adapter import Outline
from ft.engine.store.folder import RunFolder
from ft.engine.store.identity import learned_keys, private_arguments
from ft.engine.store.spec import ModelSpec, WeightLayout
from ft.errors import UserError
from ft.recipes.load import recipe_values
from ft.recipes.schema import Recipe, method_of

# What a key meant before it existed, where that is not today's default.
_OLD_DEFAULTS = {
    ("data", "code_page"): "cp1252",
    ("data", "control_tokens"): "note",
    ("data", "documents"): "text_files",
    ("data", "marked_rows"): "train",
    ("data", "row_weights"): "ignore",
    ("data", "schema"): "off",
    ("grpo", "show_media"): False,
    ("train", "eval_every"): None,
    ("train", "ship"): "last",
}
_KNOWN_BY_CONTENT = ("model.name", "model.chat_template", "lora.start_from", "data.train", "data.eval", "grpo.rewards")


def migrate(folder: RunFolder, record: dict[str, Any], values: dict[str, Any]) -> tuple[dict[str, Any], Recipe]:
    """From the content of run.json and of recipe.yaml to today's record and recipe."""
    defaults = {} if "model" in record else {key: x for key, x in _OLD_DEFAULTS.items() if key[0] in values}
    for (block, key), value in defaults.items():
        values[block].setdefault(key, value)
    recipe = _with_rate(Recipe.model_validate(values), record)
    learned = {".".join(key): value for key, value in defaults.items()} | _learned(record, recipe)
    missing = {
        "id": None,
        "checkpoint": record["steps"],
        "planned_steps": record["steps"],
        "tokens": None,
        "split_by": "row",
        "has_task": "model" in record,
        "has_checksums": "id" in record,
    }
    origin = _origin(recipe, learned) | record.get("origin", {})
    model = record["model"] if "model" in record else _spec(folder, record, recipe).as_json()
    return missing | record | {"learned": learned, "origin": origin, "model": model, "route": _route(record)}, recipe


def _with_rate(recipe: Recipe, record: dict[str, Any]) -> Recipe:
    """Where recipe.yaml has no rate, it is that in run.json, or else the fixed one that was the default."""
    if recipe.train.learning_rate is not None:
        return recipe
    fixed = float(f"{(2e-4 if recipe.lora else 2e-5) * method_of(recipe).rate_share:.1g}")
    rate = record.get("learned", {}).get("train.learning_rate", fixed)
    return recipe.model_copy(update={"train": recipe.train.model_copy(update={"learning_rate": rate})})


def _route(record: dict[str, Any]) -> dict[str, Any] | None:
    """None, so that the run is planned again, if it took flash-linear-attention's scan."""
    if not isinstance(route := record.get("route"), dict) or route.get("scan") == "fla":
        return None
    return {key: value for key, value in route.items() if key != "samples_merged"}


def _spec(folder: RunFolder, record: dict[str, Any], recipe: Recipe) -> ModelSpec:
    spec = ModelSpec.of(recipe)
    media = ("pictures",) if record.get("pictures") else ()
    return replace(spec, media=media, layout=_layout(folder, record), task=_task(spec.task, record, recipe))


def _learned(record: dict[str, Any], recipe: Recipe) -> dict[str, Any]:
    if "learned" in record:
        rewards = [each | private_arguments(each) for each in record["learned"].get("grpo.rewards", [])]
        return record["learned"] | ({"grpo.rewards": rewards} if rewards else {})
    keys = learned_keys(recipe_values(recipe))
    return {key: value for key, value in keys.items() if key not in _KNOWN_BY_CONTENT and value != "block"}


def _origin(recipe: Recipe, learned: dict[str, Any]) -> dict[str, Any]:
    """a7e4229 has a Hub model's commit, and for a folder only a hash of samples of its files."""
    base = {"name": recipe.model.name, "commit": learned.get("model.revision"), "sha256": None}
    parts = {"base": base | {"samples": learned.get("model.name")}}
    if recipe.lora and recipe.lora.start_from:
        adapter = {"name": recipe.lora.start_from, "commit": None, "sha256": None}
        parts["adapter"] = adapter | {"samples": learned.get("lora.start_from")}
    return parts


def _layout(folder: RunFolder, record: dict[str, Any]) -> WeightLayout:
    """In a7e4229, `all-linear` was PEFT's, and experts and towers got no treatment of their own."""
    saved = [path for path in (*(each.path for each in folder.checkpoints), folder.model) if path.is_dir()]
    if record.get("layout", 1) > 1 or not saved:
        return WeightLayout()
    outline = next(filter(None, map(_outline, saved)), None)
    return WeightLayout(quantizes_experts=False, freezes_towers=False, saves_checkpoint_names=False, outline=outline)


def _outline(folder: Path) -> Outline | None:
    with suppress(UserError):
        return Outline.of(folder)
    return None


def _task(stated: Task, record: dict[str, Any], recipe: Recipe) -> Task:
    """What the folder itself says of the task. The rest was only in the rows."""
    columns: list[Any] = [source.columns or recipe.data.columns or {} for source in recipe.data.train]
    names_prompts = all(each.keys() & {"prompt", "messages", "text"} for each in columns)
    answers = record.get("answers") or []
    return replace(
        stated,
        columns=columns if names_prompts else [],
        tools=record.get("tools") or None,
        uses_tools=recipe.grpo.has_tools,
        choices=[] if any(answer.lstrip().startswith("{") for answer in answers) else answers,
    )
