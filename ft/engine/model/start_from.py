"""Loads a stored adapter's tensors into a model, each into the place that has its name."""

import re
from typing import Any

import torch
from peft import set_peft_model_state_dict
from torch import Tensor

from ft.engine.model.targets import embedding_names
from ft.engine.store.adapter import PREFIX
from ft.errors import UserError

_MISMATCH = re.compile(r"size mismatch for (\S+): .*?(\[.*?\]).*?(\[.*?\])")


def with_all_token_rows(tensors: dict[str, Tensor], model: Any) -> dict[str, Tensor]:
    """Adds the base's spare rows to the embeddings of an adapter that was trained with fewer."""
    completed = dict(tensors)
    for name in embedding_names(model):
        layer = model.get_submodule(name)
        for key in (key for key in tensors if key.startswith(f"{PREFIX}{name}.")):
            if "lora_embedding_A" in key:
                completed[key] = _completed(tensors[key].T, torch.zeros(len(layer.weight), len(tensors[key]))).T
            elif "lora_B" in key:
                completed[key] = _completed(tensors[key], torch.zeros(len(layer.weight), *tensors[key].shape[1:]))
            elif "lora_" not in key and key.endswith((".weight", ".bias")):
                completed[key] = _completed(tensors[key], getattr(layer, key.rpartition(".")[2]).detach())
    return completed


def fill(adapted: Any, tensors: dict[str, Tensor]) -> str | None:
    """Loads the tensors. Returns what is wrong if one has no place, or if a matrix of the adapter gets no values."""
    try:
        result = set_peft_model_state_dict(adapted, tensors)
    except RuntimeError as error:
        if not (found := _MISMATCH.search(str(error))):
            raise
        return f"its {_shown(found[1])} has the shape {found[2]}, and the model's has {found[3]}"
    if strays := result.unexpected_keys:
        return f"the model has no place for {len(strays)} of its tensors, such as {_shown(strays[0])}"
    if empty := [key for key in result.missing_keys if ".lora_" in key]:
        return f"it lacks {len(empty)} of the matrices that its config names, such as {_shown(empty[0])}"
    return None


def _completed(stored: Tensor, whole: Tensor) -> Tensor:
    if len(stored) > len(whole):
        cause = f"the adapter has embeddings for {len(stored):,} tokens, and this model has {len(whole):,}"
        fix = "save the adapter's tokenizer in its folder; its embeddings may not reach past both that and the model's"
        raise UserError("lora.start_from", cause, fix)
    if len(stored) == len(whole) or stored.shape[1:] != whole.shape[1:]:
        return stored
    return torch.cat([stored, whole[len(stored) :].to(stored)])


def _shown(key: str) -> str:
    return key.removeprefix(PREFIX).replace(".default", "")
