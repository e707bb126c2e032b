"""One launch each way. Only the inputs are kept, and they are read where they lie."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ft.kernels.group_norm import GroupNorm
from ft.kernels.triton.common import sigmoid, store, unit_stride, warps_for

_TILE = 2048
_TILES_PER_WEIGHT_SUM = 16


def group_norm(x: Tensor, gate: Tensor | None, norm: GroupNorm) -> Tensor:
    weight = norm.weight if isinstance(norm.weight, Tensor) else None
    return _GroupNorm.apply(x, gate, weight, norm)


def forward(x: Tensor, gate: Tensor | None, weight: Tensor | None, norm: GroupNorm) -> Tensor:
    arguments, constants = _launch(x, gate, weight, norm)
    out = x.new_empty(x.shape)
    _forward[(triton.cdiv(len(x), constants["ROWS"]) * constants["GROUPS"],)](out, *arguments, **constants)
    return out


def backward(
    grad: Tensor, x: Tensor, gate: Tensor | None, weight: Tensor | None, norm: GroupNorm
) -> tuple[Tensor | None, ...]:
    arguments, constants = _launch(x, gate, weight, norm)
    grad = unit_stride(grad)
    grad_x = x.new_empty(x.shape)
    grad_gate = None if gate is None else gate.new_empty(gate.shape)
    with_weight = weight is not None and weight.requires_grad
    tiles = _TILES_PER_WEIGHT_SUM if with_weight else 1
    spans = triton.cdiv(len(x), constants["ROWS"] * tiles)
    shares = x.new_empty(spans if with_weight else 1, x.shape[1], dtype=torch.float32)
    _backward[(spans * constants["GROUPS"],)](
        grad, grad.stride(0), grad_x, grad_x if grad_gate is None else grad_gate, shares, *arguments,
        TILES=tiles, WITH_WEIGHT=with_weight, **constants,
    )  # fmt: skip
    grad_weight = shares.view(-1, len(weight)).sum(0) if weight is not None and with_weight else None
    return grad_x, grad_gate, grad_weight


def _launch(
    x: Tensor, gate: Tensor | None, weight: Tensor | None, norm: GroupNorm
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    x = unit_stride(x)
    gates = x if gate is None else unit_stride(gate)
    weights = x if weight is None else weight.contiguous()
    scale = 1.0 if isinstance(norm.weight, Tensor) else float(norm.weight)
    block = triton.next_power_of_2(norm.size)
    rows = max(1, _TILE // block)
    constants = {
        "GROUPS": x.shape[1] // norm.size,
        "SIZE": norm.size,
        "WEIGHTS": 0 if weight is None else len(weight),
        "GATE_BEFORE": gate is not None and norm.gates_first,
        "GATE_AFTER": gate is not None and not norm.gates_first,
        "ROWS": rows,
        "BLOCK": block,
        "num_warps": warps_for(rows * block),
    }
    return (x, gates, weights, x.stride(0), gates.stride(0), len(x), float(norm.eps), scale), constants


class _GroupNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gate: Tensor | None, weight: Tensor | None, norm: GroupNorm) -> Tensor:
        ctx.save_for_backward(x, gate, weight)
        ctx.norm = norm
        return forward(x, gate, weight, norm)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, gate, weight = ctx.saved_tensors
        return *backward(grad, x, gate, weight, ctx.norm), None


@triton.jit
def _weights(weight_ptr, group, scale, SIZE: tl.constexpr, WEIGHTS: tl.constexpr, BLOCK: tl.constexpr):
    within = tl.arange(0, BLOCK)[None, :]
    weights = tl.full([1, BLOCK], 1.0, tl.float32) * scale
    if WEIGHTS:
        weights = tl.load(weight_ptr + group % (WEIGHTS // SIZE) * SIZE + within, within < SIZE, 0.0).to(tl.float32)
    return weights


@triton.jit(do_not_specialize=["count"])
def _forward(
    out_ptr, x_ptr, gate_ptr, weight_ptr, x_stride, gate_stride, count, eps, scale,
    GROUPS: tl.constexpr, SIZE: tl.constexpr, WEIGHTS: tl.constexpr, GATE_BEFORE: tl.constexpr,
    GATE_AFTER: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    group = tl.program_id(0) % GROUPS
    rows = (tl.program_id(0) // GROUPS).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    within = tl.arange(0, BLOCK)[None, :]
    columns = group * SIZE + within
    inside = (rows < count) & (within < SIZE)
    x = tl.load(x_ptr + rows * x_stride + columns, inside, 0.0).to(tl.float32)
    if GATE_BEFORE or GATE_AFTER:
        gate = tl.load(gate_ptr + rows * gate_stride + columns, inside, 0.0).to(tl.float32)
    if GATE_BEFORE:
        x *= gate * sigmoid(gate)
    x *= tl.rsqrt(tl.sum(x * x, axis=1) / SIZE + eps)[:, None]
    x *= _weights(weight_ptr, group, scale, SIZE, WEIGHTS, BLOCK)
    if GATE_AFTER:
        x *= gate * sigmoid(gate)
    store(out_ptr + rows * (GROUPS * SIZE) + columns, x, inside)


@triton.jit(do_not_specialize=["count"])
def _backward(
    grad_ptr, grad_stride, grad_x_ptr, grad_gate_ptr, shares_ptr,
    x_ptr, gate_ptr, weight_ptr, x_stride, gate_stride, count, eps, scale,
    TILES: tl.constexpr, WITH_WEIGHT: tl.constexpr, GROUPS: tl.constexpr, SIZE: tl.constexpr, WEIGHTS: tl.constexpr,
    GATE_BEFORE: tl.constexpr, GATE_AFTER: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    group = tl.program_id(0) % GROUPS
    span = (tl.program_id(0) // GROUPS).to(tl.int64)
    within = tl.arange(0, BLOCK)[None, :]
    columns = group * SIZE + within
    weights = _weights(weight_ptr, group, scale, SIZE, WEIGHTS, BLOCK)
    share = tl.zeros([1, BLOCK], tl.float32)
    for tile in range(TILES):
        rows = (span * TILES + tile) * ROWS + tl.arange(0, ROWS)[:, None]
        inside = (rows < count) & (within < SIZE)
        places = rows * (GROUPS * SIZE) + columns
        x = tl.load(x_ptr + rows * x_stride + columns, inside, 0.0).to(tl.float32)
        grad = tl.load(grad_ptr + rows * grad_stride + columns, inside, 0.0).to(tl.float32)
        if GATE_BEFORE or GATE_AFTER:
            gate = tl.load(gate_ptr + rows * gate_stride + columns, inside, 0.0).to(tl.float32)
            opening = sigmoid(gate)
            active = gate * opening
            slope = opening + active * (1.0 - opening)
        normed = x
        if GATE_BEFORE:
            normed = x * active
        inverse_rms = tl.rsqrt(tl.sum(normed * normed, axis=1) / SIZE + eps)[:, None]
        normed *= inverse_rms
        if GATE_AFTER:
            store(grad_gate_ptr + places, grad * normed * weights * slope, inside)
            grad *= active
        if WITH_WEIGHT:
            share += tl.sum(grad * normed, axis=0)[None, :]
        grad *= weights
        grad = (grad - normed * (tl.sum(grad * normed, axis=1) / SIZE)[:, None]) * inverse_rms
        if GATE_BEFORE:
            store(grad_gate_ptr + places, grad * x * slope, inside)
            grad *= active
        store(grad_x_ptr + places, grad, inside)
    if WITH_WEIGHT:
        tl.store(shares_ptr + span * (GROUPS * SIZE) + columns, share, within < SIZE)
