"""Applies an adapter to one weight at a time. PEFT does the arithmetic, on a model that holds no other weights."""

import re
import warnings
from collections import defaultdict
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn

from ft.engine.model.adapter_files import read_adapter, with_loaded_names
from ft.engine.model.base import Base
from ft.engine.store.adapter import adapter_config
from ft.errors import UserError, brief

_WRAPPERS = re.compile(r"\.(base_layer|token_adapter|modules_to_save\.default)(?=\.|$)")
_ADAPTERS_OWN = re.compile(r"\.(lora_|trainable_tokens_|original_module\.)")
_SAVED_WITHOUT = re.compile(r"(?<=lora_magnitude_vector)\.default\.weight|(\.modules_to_save)?\.default(?=\.|$)")
_CHANGE_THE_BASE = ("pissa", "olora", "corda", "loftq")


class WeightAdapter:
    """Weights go by the names that they have in the model without an adapter."""

    def __init__(self, base: Base, folder: Path) -> None:
        config = adapter_config(folder)
        if config.get("lora_bias") or str(config.get("init_lora_weights")).startswith(_CHANGE_THE_BASE):
            cause = "this adapter has `lora_bias`, or rewrites its base when it loads, and ft cannot merge that"
            raise UserError(str(folder), cause, "use PEFT's `merge_and_unload`")
        network = _with_adapter(base, folder)
        self._layers: dict[str, list[tuple[Any, str]]] = defaultdict(list)
        for path, layer in network.named_modules():
            if isinstance(layer, BaseTunerLayer):
                parameter = getattr(layer, "parameter_name", "weight")
                self._layers[f"{_WRAPPERS.sub('', path)}.{parameter}"].append((layer, parameter))
        self._whole = {
            _WRAPPERS.sub("", path): weight.detach()
            for path, weight in network.named_parameters(remove_duplicate=False)
            if not weight.is_meta and not _ADAPTERS_OWN.search(path)
        }
        self.names = frozenset({*self._layers, *self._whole})

    @torch.no_grad()
    def __call__(self, name: str, weight: Tensor) -> Tensor:
        if name not in self.names:
            return weight
        weight = self._whole.get(name, weight).to(torch.float32, copy=True)
        for layer, parameter in self._layers.get(name, []):
            holder = layer.get_base_layer()
            empty = getattr(holder, parameter)
            setattr(holder, parameter, nn.Parameter(weight, requires_grad=False))
            layer.merged_adapters = []
            layer.merge()
            weight = getattr(holder, parameter).data
            setattr(holder, parameter, empty)
        return weight


def _with_adapter(base: Base, folder: Path) -> Any:
    skeleton = deepcopy(base.skeleton).float()
    with warnings.catch_warnings(action="ignore"):  # PEFT announces each default that it corrects
        try:
            if base.vocabulary > base.text_config.vocab_size:
                skeleton.resize_token_embeddings(base.vocabulary, mean_resizing=False)
            config, tensors = read_adapter(folder, base.own_class)
            tensors = with_loaded_names(tensors, skeleton)
            config.task_type = base.head.peft_task
            with torch.device("meta"):
                adapted = PeftModel(skeleton, config, low_cpu_mem_usage=True)
            problem = _fill(adapted, tensors)
        except Exception as error:  # from PEFT or safetensors
            problem = brief(error)
    if problem:
        cause = f"the adapter does not fit {base.settings.name} ({problem})"
        raise UserError(str(folder), cause, "export it with the model that it was trained on")
    return adapted.get_base_model()


def _fill(adapted: Any, stored: dict[str, Tensor]) -> str | None:
    """PEFT's own loading would move each weight to its layer's device, where it has no values."""
    places = list(adapted.named_parameters(remove_duplicate=False))
    keys = {path: _SAVED_WITHOUT.sub("", path) for path, _ in places}
    # By identity, so that tied weights stay one.
    values = {id(empty): stored[keys[path]] for path, empty in places if keys[path] in stored}
    for path, empty in places:
        if (value := values.get(id(empty))) is None:
            if ".default" in path:
                return f"it lacks {keys[path]}"
        elif value.shape != empty.shape:
            return f"{keys[path]} has another shape"
        else:
            holder, _, name = path.rpartition(".")
            setattr(adapted.get_submodule(holder), name, nn.Parameter(value.float(), requires_grad=False))
    known = {*keys.values(), *(_SAVED_WITHOUT.sub("", path) for path, _ in adapted.named_buffers())}
    return next((f"there is no place for {key}" for key in stored if key not in known), None)
