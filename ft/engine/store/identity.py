"""What a run learns, in a form that can be stored and compared: its recipe's keys, and the content of its inputs."""

import hashlib
import json
from pathlib import Path
from typing import Any, get_args

from ft.engine.store.cache import digest
from ft.recipes.load import recipe_values
from ft.recipes.methods import BUILT_IN_REWARDS
from ft.recipes.schema import Recipe
from ft.recipes.secrets import hidden, without_secrets

# They may change between two starts of one run. So may the number of steps, which is judged by itself.
_FREE = (
    *("engine", "output", "report_to", "model.trust_remote_code", "train.epochs", "train.max_steps"),
    *("train.eval_every", "train.save_every", "train.keep_checkpoints", "train.ship", "train.patience"),
    *("grpo.timeout", "distill.teacher"),  # the teacher is known by its content
)
WHERE_VLLM_RUNS = ("vllm_server", "vllm_group_port", "vllm_gpu_memory", "vllm_enable_sleep")
_MODEL_FILES = (".safetensors", ".bin", ".json", ".jinja", ".model", ".py")
_SAMPLED_BLOCKS, _BLOCK_BYTES = 256, 1 << 18  # a larger file is sampled, so that a start never reads it all


def learned_keys(values: dict[str, Any]) -> dict[str, Any]:
    """The values of a stored recipe that decide what is learned, under dotted keys."""
    flat: dict[str, Any] = {}
    for name, value in values.items():
        if name == "trl":
            flat[name] = {key: each for key, each in value.items() if not key.startswith(WHERE_VLLM_RUNS)}
        elif isinstance(value, dict):
            flat |= {name: "block"} | {f"{name}.{key}": entry for key, entry in value.items()}
        else:
            flat[name] = value
    keys = {key: value for key, value in flat.items() if key not in _FREE and key.partition(".")[0] not in _FREE}
    return json.loads(json.dumps(keys, default=str))


def learned(recipe: Recipe, commit: str | None) -> dict[str, Any]:
    """`learned_keys`, with each path replaced by a hash of its content, so that the inputs may move.

    `commit` is that of a model from the Hub. The data's hash is stored separately.
    """
    keys, model = learned_keys(without_secrets(recipe_values(recipe))), recipe.model
    is_local = Path(model.name).is_absolute()
    keys["model.name"] = content_digest(Path(model.name)) if is_local else model.name
    keys["model.revision"] = None if is_local else commit or model.revision
    for key in ("model.chat_template", "lora.start_from", "data.schema"):
        if keys.get(key) and Path(keys[key]).is_absolute():
            keys[key] = content_digest(Path(keys[key]))
    for part in ("train", "eval"):
        if isinstance(sources := getattr(recipe.data, part), list):
            keys[f"data.{part}"] = [each.model_dump(exclude={"path"}, exclude_defaults=True) for each in sources]
    for reward in keys.get("grpo.rewards", []):
        reward["name"] = Path(reward["name"]).name
        if reward["name"] == "model":  # `Job.identity` has its content
            reward["args"].pop("run", None)
        reward |= private_arguments(reward)
    if recipe.grpo.has_tools:
        keys["grpo.tools"] = [Path(name).name for name in keys["grpo.tools"]]
        keys["grpo.environment"] = keys["grpo.environment"] and Path(keys["grpo.environment"]).name
    return keys


def private_arguments(reward: dict[str, Any]) -> dict[str, Any]:
    """`args` as run.json has them: for the user's own reward, only a hash."""
    args = reward["args"]
    if reward["name"] in BUILT_IN_REWARDS:
        return {"args": hidden(args)}
    return {"args": args if isinstance(args, str) else arguments_digest(args)}


def arguments_digest(args: dict[str, Any]) -> str:
    """A secret does not count, so that it may be renewed."""
    return digest(json.loads(json.dumps(hidden(args), default=str)))


def changed_keys(before: dict[str, Any], now: dict[str, Any]) -> dict[str, Any]:
    """The keys whose values differ, with what they were. A key that is newer than the run was at its default."""
    was = {key: _default(key, value) for key, value in now.items() if before.get(key.partition(".")[0]) == "block"}
    was |= before
    return {key: was[key] for key in now if key in was and was[key] != now[key]}


def _default(key: str, otherwise: Any) -> Any:
    block, _, name = key.partition(".")
    annotation = Recipe.model_fields[block].annotation
    field = getattr((get_args(annotation) or [annotation])[0], "model_fields", {}).get(name)
    return otherwise if field is None or field.is_required() else field.default


def content_digest(path: Path) -> str:
    """A hash of samples of a file, or of a model's files."""
    files = [path] if path.is_file() else sorted(file for file in path.iterdir() if file.suffix in _MODEL_FILES)
    return digest([_sampled(file) for file in files if file.is_file()])


def _sampled(file: Path) -> str:
    size, found = file.stat().st_size, hashlib.sha256()
    with file.open("rb") as content:
        for start in range(0, size, max(_BLOCK_BYTES, size // _SAMPLED_BLOCKS)):
            content.seek(start)
            found.update(content.read(_BLOCK_BYTES))
    return f"{size}:{found.hexdigest()}"
