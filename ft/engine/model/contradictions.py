"""Holds the `lora` keys that a recipe states against the adapter that it starts from."""

from pathlib import Path
from typing import Any

from ft.engine.core.events import Notice, Report
from ft.engine.model.adapter import targets_of
from ft.engine.model.base import Base
from ft.engine.model.targets import counted, matching
from ft.engine.store.adapter import adapter_config
from ft.errors import Problem, UserError
from ft.recipes.schema import Lora

_PLAIN_KEYS = ("r", "alpha", "dora", "rslora")
_SELECTING_KEYS = ("targets", "exclude", "experts", "layers")
_FIX = "remove the key; for another adapter, merge this one with `ft export`, and name the export as `model`"


def check_stated_keys(stated: Lora, base: Base, report: Report, *, is_resumed: bool) -> None:
    """`base` has the adapter's own settings. A run that has begun with those goes on with them."""
    own = base.spec.adapter
    assert own is not None
    found = _contradictions(stated, own, base)
    problems = [
        Problem(f"lora.{key}", f"the adapter in {own.start_from} {cause}", _FIX) for key, cause in found.items()
    ]
    if problems and not is_resumed:
        raise UserError.of(problems)
    for problem in problems:
        report(Notice(f"`{problem.where}` is not used: {problem.cause}."))


def _contradictions(stated: Lora, own: Lora, base: Base) -> dict[str, str]:
    config = adapter_config(Path(str(own.start_from)))
    other = {key for key in stated.model_fields_set if getattr(stated, key) != getattr(own, key)}
    found = {key: f"has {str(getattr(own, key)).lower()}" for key in _PLAIN_KEYS if key in other}
    if selecting := [key for key in _SELECTING_KEYS if key in other]:
        asked = own.model_copy(update={key: getattr(stated, key) for key in _SELECTING_KEYS})
        adapted = targets_of(_as_configured(own, config), base).names
        if set(targets_of(asked, base).names) != set(adapted):
            kinds = ", ".join(f"{count} {kind}" for kind, count in counted(adapted).items())
            found[selecting[0]] = f"adapts other modules ({kinds})"
    if lacking := [name for name in stated.modules_to_save if not matching(own.modules_to_save, [name])]:
        found["modules_to_save"] = f"does not train `{lacking[0]}`"
    if stated.train_tokens != "auto":
        trained = _trained_token_ids(config)
        if lacking := [x for x in stated.train_tokens if base.tokenizer.convert_tokens_to_ids(x) not in trained]:
            found["train_tokens"] = f"does not train `{lacking[0]}`"
    return found


def _as_configured(own: Lora, config: dict[str, Any]) -> Lora:
    """The keys that select what PEFT's config does."""
    selection = {
        "targets": _as_list(config.get("target_modules")) + _as_list(config.get("target_parameters")),
        "exclude": _as_list(config.get("exclude_modules")),
        "layers": _as_list(config.get("layers_to_transform")) or None,
    }
    return own.model_copy(update=selection)


def _trained_token_ids(config: dict[str, Any]) -> set[int]:
    indices = config.get("trainable_token_indices") or []
    return set().union(*indices.values()) if isinstance(indices, dict) else set(indices)


def _as_list(value: Any) -> list[Any]:
    return [] if value is None else value if isinstance(value, list) else [value]
