"""Convolutional and recurrent layers, between their projections, over a flat row.

They are known by their parts and not by their family, so a new family that has one gets flat rows if those match.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ft.engine.core.facts import RecurrenceFacts
from ft.engine.recurrence.tree import Recurrence
from ft.kernels.dispatch import Implementation, pick
from ft.kernels.group_norm import GroupNorm, group_norm
from ft.kernels.scan import ScanInputs
from ft.kernels.scan_gates import Decay, scan_gates

_UNIT_EPS = 1e-6
# The gated norms that can be fused, by how their classes' names begin.
_GATE_AFTER_NORM = ("Qwen3",)
_GATE_BEFORE_NORM = ("Mamba2", "Zamba2", "NemotronH", "Bamba", "GraniteMoeHybrid")


class Mixer(NamedTuple):
    """A kind of layer. `mix` takes the outputs of its `linears` but the last, apart or side by side."""

    linears: tuple[str, ...]
    marks: tuple[str, ...]  # what else the module has
    mix: Callable[[Any, Sequence[Tensor], Recurrence, Implementation], Tensor]
    describe: Callable[[Any], RecurrenceFacts]


def mixer_of(module: nn.Module) -> Mixer | None:
    if "out_proj" not in module._modules:
        return None
    return next((each for each in _MIXERS if all(hasattr(module, x) for x in (*each.linears, *each.marks))), None)


def _short_convolution(module: Any, projected: Sequence[Tensor], recurrence: Recurrence, _: Implementation) -> Tensor:
    before, after, x = projected[0].chunk(3, dim=1)
    return after * _convolved(module.conv, before * x, recurrence, silu=False)


def _delta_rule(module: Any, projected: Sequence[Tensor], recurrence: Recurrence, how: Implementation) -> Tensor:
    widths = [module.conv_dim, module.value_dim, module.num_v_heads, module.num_v_heads]
    x, gate, strength, step = projected if projected[1:] else projected[0].split(widths, dim=1)
    x = _convolved(module.conv1d, x, recurrence, _is_silu(module.activation))
    query, key, value = x.split([module.key_dim, module.key_dim, module.value_dim], dim=1)
    size = module.head_k_dim

    def with_length(x: Tensor, length: float) -> Tensor:
        norm = GroupNorm(size, _UNIT_EPS / size, length * size**-0.5)
        return pick(group_norm, how)(x, None, norm).unflatten(1, (-1, size))

    vectors = with_length(query, size**-0.5), with_length(key, 1.0), value.unflatten(1, (-1, module.head_v_dim))
    gates = pick(scan_gates, how)(step, strength, Decay(module.A_log, module.dt_bias))
    output = recurrence.scan(module, ScanInputs(*vectors, *gates))
    norm = module.norm
    if type(norm).__name__.startswith(_GATE_AFTER_NORM) and _is_silu(getattr(norm, "activation", "silu")):
        settings = GroupNorm(module.head_v_dim, norm.variance_epsilon, norm.weight)
        return pick(group_norm, how)(output.flatten(1), gate, settings)
    return norm(output.flatten(0, 1), gate.reshape(-1, module.head_v_dim)).view(gate.shape)


def _delta_rule_by_head(
    module: Any, projected: Sequence[Tensor], recurrence: Recurrence, how: Implementation
) -> Tensor:
    """Qwen3-Next's, whose projections hold all the parts of one key head together."""
    both = torch.cat(list(projected), dim=1) if projected[1:] else projected[0]
    orders = _column_orders(module.num_k_heads, module.key_dim, module.value_dim, module.num_v_heads, both.device)
    return _delta_rule(module, [_Reordered.apply(both, *orders)], recurrence, how)


@cache
def _column_orders(key_heads: int, keys: int, values: int, heads: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """The order that sorts columns by part and not by key head, and its inverse."""
    layers = (keys, keys, values, values), (heads, heads)
    columns = torch.arange(sum(map(sum, layers)), device=device).split(list(map(sum, layers)))
    by_head = (
        own.view(key_heads, -1).split([width // key_heads for width in widths], dim=1)
        for own, widths in zip(columns, layers, strict=True)
    )
    order = torch.cat([part.flatten() for parts in by_head for part in parts])
    return order, order.argsort()


class _Reordered(torch.autograd.Function):
    """`index_select` of all columns, whose backward pass needs no sums."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, order: Tensor, inverse: Tensor) -> Tensor:
        ctx.inverse = inverse
        return x.index_select(1, order)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return grad.index_select(1, ctx.inverse), None, None


def _mamba2(module: Any, projected: Sequence[Tensor], recurrence: Recurrence, how: Implementation) -> Tensor:
    width = module.intermediate_size
    keys = module.n_groups * module.ssm_state_size
    gate, x, step = projected[0].split([width, width + 2 * keys, module.num_heads], dim=1)
    x = _convolved(module.conv1d, x, recurrence, _is_silu(module.activation))
    value, *vectors = x.split([width, keys, keys], dim=1)
    key, query = (each.unflatten(1, (module.n_groups, -1)) for each in vectors)
    log_decay, beta = pick(scan_gates, how)(step, None, Decay(module.A_log, module.dt_bias, module.time_step_limit))
    inputs = ScanInputs(query, key, value.unflatten(1, (-1, module.head_dim)), log_decay, beta, module.D)
    output = recurrence.scan(module, inputs).flatten(1)
    norm = module.norm
    if type(norm).__name__.startswith(_GATE_BEFORE_NORM):
        settings = GroupNorm(getattr(norm, "group_size", width), norm.variance_epsilon, norm.weight, gates_first=True)
        return pick(group_norm, how)(output, gate, settings)
    return norm(output, gate).to(x.dtype)


def _convolved(layer: Any, x: Tensor, recurrence: Recurrence, silu: bool) -> Tensor:
    if type(layer) is not nn.Conv1d or layer.groups != layer.in_channels or layer.dilation != (1,):
        raise NotImplementedError("its convolution has an adapter, or is not a plain one")
    return recurrence.convolve(layer, x, layer.weight.squeeze(1), layer.bias, silu)


def _is_silu(activation: str) -> bool:
    if activation not in ("silu", "swish"):
        raise NotImplementedError(f"its recurrent layers use `{activation}`")
    return True


def _describe_convolution(module: Any) -> RecurrenceFacts:
    return RecurrenceFacts(kept=6 * module.conv.in_channels, window=module.conv.weight.numel())


def _describe_delta_rule(module: Any) -> RecurrenceFacts:
    keys, values, window = module.key_dim, module.value_dim, module.conv_dim * module.conv_kernel_size
    return RecurrenceFacts(
        6 * keys + 6 * values, window, module.num_v_heads, module.head_k_dim, module.head_v_dim, True
    )


def _describe_mamba2(module: Any) -> RecurrenceFacts:
    kept, window = 8 * module.intermediate_size + 2 * module.conv_dim, module.conv_dim * module.conv_kernel_size
    return RecurrenceFacts(kept, window, module.num_heads, module.ssm_state_size, module.head_dim)


_DELTA_MARKS = "conv1d", "A_log", "dt_bias", "norm", "head_k_dim"
_MIXERS = (
    Mixer(
        ("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a", "out_proj"),
        _DELTA_MARKS,
        _delta_rule,
        _describe_delta_rule,
    ),
    Mixer(("in_proj_qkvz", "in_proj_ba", "out_proj"), _DELTA_MARKS, _delta_rule_by_head, _describe_delta_rule),
    Mixer(
        ("in_proj", "out_proj"),
        ("conv1d", "A_log", "dt_bias", "D", "norm", "n_groups", "time_step_limit"),
        _mamba2,
        _describe_mamba2,
    ),
    Mixer(("in_proj", "out_proj"), ("conv",), _short_convolution, _describe_convolution),
)
