from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from ft.kernels.triton.common import sigmoid, store, unit_stride, warps_for

_TILE, _MOST_COLUMNS = 2048, 512


def forward(gate: Tensor, up: Tensor, activation: str) -> Tensor:
    gate, up, out = unit_stride(gate), unit_stride(up), gate.new_empty(gate.shape)
    grid, constants = _launch(gate, activation)
    _forward[grid](gate, up, out, gate.stride(0), up.stride(0), len(gate), **constants)
    return out


def backward(
    grad: Tensor,
    gate: Tensor,
    up: Tensor,
    activation: str,
    grad_gate: Tensor,
    grad_up: Tensor,
    output: Tensor | None = None,
) -> None:
    matrices = *map(unit_stride, (grad, gate, up)), grad_gate, grad_up, grad_up if output is None else output
    grid, constants = _launch(gate, activation)
    _backward[grid](*matrices, *(x.stride(0) for x in matrices), len(gate), AGAIN=output is not None, **constants)


def _launch(gate: Tensor, activation: str) -> tuple[tuple[int], dict[str, Any]]:
    count, width = gate.shape
    block = min(_MOST_COLUMNS, triton.next_power_of_2(width))
    constants = {"ACTIVATION": activation, "WIDTH": width, "ROWS": _TILE // block, "BLOCK": block}
    programs = triton.cdiv(count, _TILE // block) * triton.cdiv(width, block)
    return (programs,), {**constants, "num_warps": warps_for(_TILE)}


@triton.jit
def _place(program, count, WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    across: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    rows = (program // across).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = program % across * BLOCK + tl.arange(0, BLOCK)[None, :]
    return rows, columns, (rows < count) & (columns < WIDTH)


@triton.jit
def _activate(x, ACTIVATION: tl.constexpr):
    """The activation and its slope. GELU too is `x * sigmoid(u(x))`, since `(1 + tanh(z)) / 2 = sigmoid(2z)`."""
    if ACTIVATION == "gelu_tanh":
        inner = 1.5957691216057308 * x * (1.0 + 0.044715 * x * x)
        inner_slope = 1.5957691216057308 * (1.0 + 0.134145 * x * x)
    else:
        inner = x
        inner_slope = 1.0
    active = sigmoid(inner)
    slope = active * (1.0 - active) * inner_slope
    if ACTIVATION != "sigmoid":
        active, slope = x * active, active + x * slope
    return active, slope


@triton.jit(do_not_specialize=["count"])
def _forward(
    gate_ptr, up_ptr, out_ptr, gate_stride, up_stride, count,
    ACTIVATION: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    rows, columns, inside = _place(tl.program_id(0), count, WIDTH, ROWS, BLOCK)
    gate = tl.load(gate_ptr + rows * gate_stride + columns, inside, 0.0).to(tl.float32)
    up = tl.load(up_ptr + rows * up_stride + columns, inside, 0.0).to(tl.float32)
    active, _ = _activate(gate, ACTIVATION)
    store(out_ptr + rows * WIDTH + columns, active * up, inside)


@triton.jit(do_not_specialize=["count"])
def _backward(
    grad_ptr, gate_ptr, up_ptr, grad_gate_ptr, grad_up_ptr, output_ptr,
    grad_stride, gate_stride, up_stride, grad_gate_stride, grad_up_stride, output_stride, count,
    AGAIN: tl.constexpr, ACTIVATION: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    rows, columns, inside = _place(tl.program_id(0), count, WIDTH, ROWS, BLOCK)
    grad = tl.load(grad_ptr + rows * grad_stride + columns, inside, 0.0).to(tl.float32)
    gate = tl.load(gate_ptr + rows * gate_stride + columns, inside, 0.0).to(tl.float32)
    up = tl.load(up_ptr + rows * up_stride + columns, inside, 0.0).to(tl.float32)
    active, slope = _activate(gate, ACTIVATION)
    store(grad_gate_ptr + rows * grad_gate_stride + columns, grad * up * slope, inside)
    store(grad_up_ptr + rows * grad_up_stride + columns, grad * active, inside)
    if AGAIN:
        store(output_ptr + rows * output_stride + columns, active * up, inside)
