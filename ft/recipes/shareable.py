"""What a model card or a report may show of a recipe: numbers, choices, and only the text that is listed here."""

import re
from pathlib import Path
from typing import Any

from ft.recipes.load import recipe_values
from ft.recipes.schema import Recipe
from ft.recipes.shape import Key, words_at

NOT_SHOWN = "(not shown)"
_SOURCE_TEXTS = ("columns", "system", "split", "subset", "revision", "sheet", "encoding")
_TEXTS = {
    *("model.revision", "model.template_args", "model.add_tokens", "model.add_special_tokens"),
    *("model.special_tokens", "lora.exclude", "train.only_modules"),
    *("lora.targets", "lora.modules_to_save", "lora.train_tokens"),
    *("data.columns", "data.system", "data.choices", "data.group_by"),
    *(f"data.{part}.{key}" for part in ("train", "eval") for key in _SOURCE_TEXTS),
    *("train.save_every", "engine.memory_limit", "grpo.timeout"),
}
_PATHS = {
    *("model.name", "model.chat_template", "lora.start_from", "distill.teacher", "grpo.tools", "grpo.environment"),
    *("model", "data", "data.schema", "grpo.rewards", "grpo.rewards.name"),
    *("data.train", "data.train.path", "data.eval", "data.eval.path", "data.train.files", "data.eval.files"),
}
_REWARD_ARGS = {
    "exact_match": ("column",),
    "final_number": ("column",),
    "regex": ("pattern",),
    "length": ("target",),
    "model": ("run", "quantize"),
    "judge": ("model", "rubric", "reference", "retries", "concurrency"),
}


def shareable_values(recipe: Recipe) -> dict[str, Any]:
    values = recipe_values(recipe)
    del values["output"]
    values["trl"] = {key: value for key, value in values["trl"].items() if "server" not in key}
    return _shown(values, ())


def shareable_value(dotted_key: str, value: Any) -> Any:
    """The same for one key's value, as an override gives it."""
    return _shown(value, tuple(int(part) if part.isdecimal() else part for part in re.findall(r"\w+", dotted_key)))


def without_folders(name: str) -> str:
    """A path's last part, or a Hub name as it is. A run's `model/` has the run's name."""
    path = Path(name)
    return name if not path.is_absolute() else path.parent.name if path.name == "model" else path.name


def _shown(value: Any, key: Key) -> Any:
    name = ".".join(part for part in key if isinstance(part, str))
    if name.startswith("grpo.rewards.args"):  # without its reward's name, it cannot be told from the user's own
        return NOT_SHOWN
    if f"{name}.".startswith(tuple(f"{each}." for each in _TEXTS)) or value is None or isinstance(value, int | float):
        return value
    if isinstance(value, list):
        return [_shown(entry, (*key, index)) for index, entry in enumerate(value)]
    if name == "grpo.rewards" and isinstance(value, dict):
        return _reward(value)
    if isinstance(value, dict):
        return {part: _shown(entry, (*key, part)) for part, entry in value.items()}
    if name in _PATHS:
        return without_folders(value)
    return value if value in words_at(key) else NOT_SHOWN


def _reward(reward: dict[str, Any]) -> dict[str, Any]:
    listed = _REWARD_ARGS.get(reward["name"], ())
    args = {key: value if key in listed else NOT_SHOWN for key, value in reward.get("args", {}).items()}
    if "run" in args:
        args["run"] = without_folders(args["run"])
    return reward | {"name": without_folders(reward["name"]), "args": args}
