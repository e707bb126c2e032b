"""Multimodal checkpoints that are trained on text: which class loads them, and what their own class calls a layer."""

from collections.abc import Iterable
from copy import deepcopy
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import nn
from transformers import (
    AutoModelForImageTextToText,
)

from ft.engine.model.heads.lookup import output_layer, saved_head


@dataclass(frozen=True)
class OwnClass:
    """A checkpoint's multimodal class, where `AutoModelForCausalLM` gives only its text model (Qwen3.5) or refuses it
    (Mistral 3). Both models are on the meta device, and are the same if ft loads the whole."""

    whole: Any
    loaded: Any

    @cached_property
    def to_whole(self) -> dict[str, str]:
        """From the paths of the decoder and the head in the loaded model to those in the whole one."""
        return dict(zip(_text_paths(self.loaded), _text_paths(self.whole), strict=True))

    @property
    def to_loaded(self) -> dict[str, str]:
        return {whole: loaded for loaded, whole in self.to_whole.items()}

    def is_naming_of(self, names: Iterable[str]) -> bool:
        """Whether these names of weights are the whole model's, and so have to be changed for the loaded one."""
        decoder = _text_paths(self.whole)[0]
        return self.whole is not self.loaded and any(name.startswith(f"{decoder}.") for name in names)

    def holding(self, names: Iterable[str]) -> "OwnClass":
        """Has the whole model loaded, if any of these weights belongs to a part that the text model lacks."""
        text = tuple(f"{path}." for path in self.to_loaded)
        owners = {name.rpartition(".")[0] + "." for name, _ in self.whole.named_parameters()}
        towers = tuple(owner for owner in owners if not owner.startswith(text))
        return OwnClass(self.whole, self.whole) if any(name.startswith(towers) for name in names) else self


def auto_class(config: Any) -> Any:
    """The Auto class that loads a checkpoint for text."""
    return saved_head(config).auto_class(config)


def saved_class(config: Any) -> Any:
    """The Auto class of the model that ft had loaded when it saved this config."""
    return saved_head(config).auto_class(config, with_towers=True)


def own_class(config: Any, skeleton: Any) -> OwnClass | None:
    """None if `AutoModelForCausalLM` gives the checkpoint's own class."""
    if config.get_text_config() is config or saved_class(config) is not AutoModelForImageTextToText:
        return None
    if auto_class(config) is AutoModelForImageTextToText:
        return OwnClass(skeleton, skeleton)
    if skeleton.config.get_text_config() is not skeleton.config:
        return None
    with torch.device("meta"):
        return OwnClass(AutoModelForImageTextToText.from_config(deepcopy(config)), skeleton)


def text_modules(model: Any) -> set[nn.Module]:
    """All modules but those of a vision or audio tower and its projector."""
    if model.config.get_text_config() is model.config:
        return set(model.modules())
    return {*model.get_decoder().modules(), *output_layer(model).modules()}


def freeze_towers(model: Any, trained: Iterable[nn.Parameter] = ()) -> None:
    """Freezes all of their weights but those that are `trained`."""
    text = {weight for module in text_modules(model) for weight in module.parameters(recurse=False)}
    for weight in set(model.parameters()) - text - set(trained):
        weight.requires_grad_(False)


def renamed(name: str, paths: dict[str, str]) -> str:
    """The name with the one of `paths` that it starts with replaced."""
    old = next((path for path in paths if f"{name}.".startswith(f"{path}.")), None)
    return name if old is None else paths[old] + name.removeprefix(old)


def _text_paths(model: Any) -> tuple[str, str]:
    paths = {module: path for path, module in model.named_modules()}
    return paths[model.get_input_embeddings()].rpartition(".")[0], paths[model.get_output_embeddings()]
