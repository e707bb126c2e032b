"""PEFT's trained tokens, applied to a layer's output.

PEFT's own layer uploads the ids and copies the whole matrix in every pass, which no CUDA graph can hold.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from peft.utils.other import TrainableTokensWrapper
from torch import Tensor, nn

from ft.engine.core.batch import to_device
from ft.engine.core.sharding import is_sharded
from ft.kernels.head import Replaced


def has_trained_tokens(module: nn.Module) -> bool:
    return isinstance(module, TrainableTokensWrapper)


def unwrapped(module: Any) -> tuple[Any, Replaced | None]:
    """The layer under the trained tokens, and their rows. Any other module comes back as it is."""
    if not has_trained_tokens(module):
        return module, None
    layer = module.token_adapter
    names = [name for name in layer.active_adapters if name in layer.trainable_tokens_delta]
    if layer.disable_adapters or layer.merged or len(names) != 1:
        return module, None
    ids = tuple(layer.token_indices[names[0]])
    rows = layer.trainable_tokens_delta[names[0]]
    if len(set(ids)) < len(ids) or is_sharded(rows) or is_sharded(layer.base_layer.weight):
        return module, None
    return layer.base_layer, Replaced(_uploaded(ids, rows.device), rows)


def embedding_forward(module: Any, own_forward: Callable[..., Tensor], tokens: Tensor) -> Tensor:
    base, replaced = unwrapped(module)
    if not (replaced and isinstance(base, nn.Embedding)):
        return own_forward(tokens)
    frozen = base(tokens)
    is_trained, places = (tokens[..., None] == replaced.ids).max(dim=-1)
    trained = F.embedding(places, replaced.rows).to(frozen.dtype)
    if base.padding_idx is not None:
        trained = torch.where(tokens[..., None] == base.padding_idx, trained.detach(), trained)
    if (scale := getattr(base, "embed_scale", None)) is not None:
        trained = trained * (scale.to(frozen.dtype) if isinstance(scale, Tensor) else scale)
    return torch.where(is_trained[..., None], trained, frozen)


@cache
def _uploaded(ids: tuple[int, ...], device: torch.device) -> Tensor:
    return to_device(ids, device)
