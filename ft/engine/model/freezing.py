"""Trains only some of a model's own weights: `train.only_layers` and `train.only_modules`."""

from typing import Any

from torch import nn

from ft.engine.model.base import Base, decoder_layers
from ft.engine.model.heads.lookup import head_on
from ft.engine.model.towers import renamed, text_modules
from ft.engine.store.spec import Unfrozen
from ft.errors import UserError, suggest
from ft.recipes.patterns import is_named, with_owners


def layer_paths(model: Any, indices: list[int] | None, key: str) -> tuple[str, ...]:
    """What the names in these decoder layers start with. None stands for all layers."""
    paths = {module: f"{path}." for path, module in model.named_modules()}
    layers = [paths[layer] for layer in decoder_layers(model)]
    if outside := [index for index in indices or () if not -len(layers) <= index < len(layers)]:
        fix = f"count from 0 to {len(layers) - 1}, or back from -1"
        raise UserError(key, f"this model has {len(layers)} layers, and none with the index {outside[0]}", fix)
    return tuple(layers if indices is None else (layers[index] for index in indices))


def frozen_weights(model: Any, unfrozen: Unfrozen, own_paths: dict[str, str]) -> set[nn.Parameter]:
    """Those of the text model. Tied weights are trained if either name is, and a new head always is."""
    if unfrozen.is_everything:
        return set()
    text = {weight for module in text_modules(model) for weight in module.parameters(recurse=False)}
    weights = {name: weight for name, weight in model.named_parameters(remove_duplicate=False) if weight in text}
    every = layer_paths(model, None, "")
    chosen = layer_paths(model, unfrozen.layers, "train.only_layers")
    if unfrozen.modules:
        named = {name for wanted in unfrozen.modules for name in _named(list(weights), wanted, own_paths)}
        trained = {name for name in named if name.startswith(chosen) or not name.startswith(every)}
    else:
        trained = {name for name in weights if name.startswith(chosen)}
    if not trained:
        raise UserError("train.only_modules", "none of these lies in `train.only_layers`", "change one of the keys")
    trained |= weights.keys() & set(head_on(model).new_weights)
    return text - {weights[name] for name in trained}


def frozen_size(base: Base) -> int:
    """How many weights stay frozen. Raises if the keys do not fit the model."""
    return sum(weight.numel() for weight in frozen_weights(base.skeleton, base.spec.unfrozen, base.own_paths))


def _named(names: list[str], wanted: str, own_paths: dict[str, str]) -> list[str]:
    found = [name for name in names if is_named([*with_owners(name), *with_owners(renamed(name, own_paths))], wanted)]
    if not found:
        parts = dict.fromkeys(part for name in names for part in name.split(".") if not part.isdecimal())
        raise UserError("train.only_modules", f"`{wanted}` matches no weight of the text model", suggest(wanted, parts))
    return found
