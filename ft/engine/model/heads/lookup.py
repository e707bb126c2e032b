"""Finds a head by its name, or by what was saved with it."""

from functools import cache
from importlib import import_module
from typing import Any

from ft.engine.model.heads.head import Head
from ft.recipes.methods import METHODS, TOKENS


@cache
def head_named(name: str) -> Head:
    return getattr(import_module(f"{__package__}.{name}"), f"{name.title().replace('_', '')}Head")()


def saved_head(config: Any, adapter_config: dict[str, Any] | None = None) -> Head:
    """The head that a checkpoint was saved with. That of an adapter on it comes first."""
    task = (adapter_config or {}).get("task_type")
    found = (head for head in _others() if head.peft_task == task or head.is_saved_with(config))
    return next(found, head_named(TOKENS))


def head_on(network: Any) -> Head:
    return next((head for head in _others() if head.is_on(network)), head_named(TOKENS))


def output_layer(network: Any) -> Any:
    return head_on(network).layer(network)


def _others() -> list[Head]:
    """All heads but a language model's."""
    return [head_named(method.head) for method in METHODS.values() if method.head != TOKENS]
