"""Runs linear layers through the fused LoRA path where that computes the same, and as they are elsewhere."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from peft.tuners.lora import LoraLayer
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from ft.engine.core.sharding import is_sharded
from ft.engine.model.codes import decoder_of
from ft.kernels.dispatch import Implementation
from ft.kernels.packed import Packed, PackedMatrix
from ft.kernels.projections import Projection, Recompute, project

_PLAIN_LORA = ("Linear", "Linear4bit", "Linear8bitLt")


def is_lora_linear(layer: nn.Module) -> bool:
    return isinstance(layer, LoraLayer) and type(layer).__name__ in _PLAIN_LORA


def apply_linears(
    x: Tensor, layers: Sequence[nn.Module], implementation: Implementation, recompute: Recompute | None = None
) -> list[Tensor]:
    """Each layer's output for the one input `x`."""
    projections = [found for found in map(as_projection, layers) if found]
    if len(projections) < len(layers):
        return [layer(x) for layer in layers]
    return project(x, projections, implementation, recompute)


def linear_forward(
    layer: nn.Module,
    own_forward: Callable[..., Tensor],
    implementation: Implementation,
    x: Tensor,
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    projection = None if args or kwargs else as_projection(layer)
    return project(x, [projection], implementation)[0] if projection else own_forward(x, *args, **kwargs)


def as_projection(layer: Any) -> Projection | None:
    """Describes a frozen or plain LoRA layer, or gives None. Not cached: adapters and dropout get switched."""
    if not is_lora_linear(layer):
        return _frozen(layer)
    frozen = _frozen(layer.base_layer)
    if frozen is None or layer.merged:
        return None
    names = [] if layer.disable_adapters else [name for name in layer.active_adapters if name in layer.lora_A]
    if not any(layer.scaling[name] for name in names):
        return frozen
    name = names[0]
    up, dropout = layer.lora_B[name], layer.lora_dropout[name]
    drops = dropout.training and isinstance(dropout, nn.Dropout)
    if len(names) > 1 or name in layer.lora_variant or up.bias is not None or drops:
        return None
    return replace(frozen, down=layer.lora_A[name].weight, up=up.weight, scale=layer.scaling[name])


def _frozen(layer: Any) -> Projection | None:
    kind = type(layer)
    if decoder_of(layer):
        projection = Projection(lambda: layer.weight, layer.bias, packed=_packed(layer))
        return None if layer.bias is not None and layer.bias.requires_grad else projection
    if kind is nn.Linear and not is_sharded(layer.weight):
        projection = Projection(lambda: layer.weight, layer.bias)
    elif kind is Conv1D:
        projection = Projection(lambda: layer.weight.T, layer.bias)
    elif kind.__module__.startswith("bitsandbytes.") and kind.__name__ in _PLAIN_LORA:
        projection = Projection(lambda: _dequantized(layer), layer.bias, packed=_packed(layer))
    else:
        return None
    return None if layer.weight.requires_grad or (layer.bias is not None and layer.bias.requires_grad) else projection


def packed_weight(layer: Any) -> Packed | None:
    """A linear layer's weight as it is now, if that is in a form which the kernels unpack."""
    if decode := decoder_of(layer):
        return decode.packed(layer.parametrizations.weight.original)
    state = getattr(layer.weight, "quant_state", None)
    return Packed(layer.weight.data, state, (layer.out_features, layer.in_features)) if state else None


def _packed(layer: Any) -> PackedMatrix | None:
    return PackedMatrix((weight,)) if (weight := packed_weight(layer)) else None


def _dequantized(layer: Any) -> Tensor:
    weight = layer.weight
    if hasattr(weight, "SCB"):
        row_maxima = layer.state.SCB if weight.SCB is None else weight.SCB
        return weight.data * (row_maxima / 127)[:, None]
    from bitsandbytes.functional import dequantize_4bit

    return dequantize_4bit(weight.data, weight.quant_state)
