"""Trades time for memory: a layer keeps only its input, and runs again in the backward pass."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

from ft.engine.core.plan import Route
from ft.engine.device.resident import release_free_pages
from ft.engine.device.stash import Stash, Take
from ft.engine.model.families.lookup import whole_layer
from ft.engine.model.layers import is_fused_call


def recomputed_forward(
    layer: nn.Module, index: int, route: Callable[[], Route], stash: Callable[[], Stash | None], has_dropout: bool
) -> Any:
    """Wraps a layer's forward in checkpointing. `route` and `stash` are functions because they can change mid-run."""
    own_forward, parts = layer.forward, whole_layer(layer)

    def releasing(*args: Any, **kwargs: Any) -> Any:
        if route().mlp_tokens and args and args[0].is_cpu:
            release_free_pages()
        return own_forward(*args, **kwargs)

    def forward(*args: Any, **kwargs: Any) -> Any:
        recomputes_itself = route().tiled and parts and is_fused_call(parts, args[1:], kwargs)
        if not torch.is_grad_enabled() or index >= route().recompute or recomputes_itself:
            return releasing(*args, **kwargs)
        with _stashing(place, args[0].shape) if args and (place := stash()) else nullcontext():
            # Keeping the state of the random numbers cannot be captured in a graph.
            return checkpoint(partial(releasing, **kwargs), *args, use_reentrant=False, preserve_rng_state=has_dropout)

    return forward


def _stashing(stash: Stash, shape: torch.Size) -> saved_tensors_hooks:
    """Inside the block, hidden states of this shape that are saved for the backward pass wait in the stash."""

    def pack(tensor: Tensor) -> Take:
        return stash.put([tensor]) if tensor.shape == shape else [tensor].copy

    return saved_tensors_hooks(pack, lambda take: take()[0])
