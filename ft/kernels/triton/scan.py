"""The scan over a table of chunks, and for one token. The backward pass makes the states again."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ft.kernels.dispatch import no_autocast
from ft.kernels.scan import ScanInputs
from ft.kernels.triton.common import store, unit_stride
from ft.kernels.triton.scan_backward import gradients
from ft.kernels.triton.scan_chunks import Operands
from ft.kernels.triton.scan_forward import Factors, prepare, read_out, walk

_STATE_TILE = 4096


def scan_table(inputs: ScanInputs, table: Tensor) -> Tensor:
    """`table` is as `ChunkRow` describes it."""
    return _Scan.apply(*inputs, table)


def scan_from(inputs: ScanInputs, table: Tensor, initial: Tensor) -> tuple[Tensor, Tensor]:
    """The output and each chunk's last state, where the roots start from `initial`. Not for autograd."""
    given = _operands(inputs, table)
    factors = prepare(given)
    written, states = walk(given, factors, initial)
    return read_out(given, factors, written, states).view(inputs.value.shape), states


def scan_one_token(inputs: ScanInputs, state: Tensor) -> Tensor:
    given = _operands(inputs, state)
    rows, heads, key_size, value_size = state.shape
    output = given.value.new_empty(rows, heads, value_size)
    keys = triton.next_power_of_2(key_size)
    values = min(triton.next_power_of_2(value_size), max(8, _STATE_TILE // keys))
    _one_token[(rows * heads, triton.cdiv(value_size, values))](
        *given[:5], given.beta if given.skip is None else given.skip, state, output,
        *(x.stride(0) for x in given[:3]), KEYS=keys, VALUES=values, **given.constants,
    )  # fmt: skip
    return output


def _operands(inputs: ScanInputs, table: Tensor) -> Operands:
    query, key, value = (unit_stride(x.to(inputs.value.dtype).flatten(1)) for x in inputs[:3])
    log_decay, beta = (x.float().contiguous() for x in (inputs.log_decay, inputs.beta))
    skip = None if inputs.skip is None else inputs.skip.contiguous()
    return Operands(query, key, value, log_decay, beta, skip, table, inputs.key.shape[2])


class _Scan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *tensors: Any) -> Tensor:
        inputs = ScanInputs(*tensors[:-1])
        given = _operands(inputs, tensors[-1])
        factors = prepare(given)
        ctx.key_size = given.key_size
        ctx.save_for_backward(*given[:-1], *factors)
        return read_out(given, factors, *walk(given, factors)).view(inputs.value.shape)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        given = Operands._make((*saved[:-3], ctx.key_size))
        grad_skip = None
        with no_autocast(grad):
            grad_query, grad_key, grad_value, *others = gradients(grad.contiguous(), given, Factors(*saved[-3:]))
            if given.skip is not None and given.skip.requires_grad:
                grad_skip = (grad * given.value.view(grad.shape)).sum(dim=(0, 2), dtype=torch.float32)
        return grad_query, grad_key, grad_value.view(grad.shape), *others, grad_skip, None


@triton.jit
def _one_token(
    query_ptr, key_ptr, value_ptr, log_decay_ptr, beta_ptr, skip_ptr, state_ptr, output_ptr,
    query_stride, key_stride, value_stride, KEYS: tl.constexpr, VALUES: tl.constexpr,
    HEADS: tl.constexpr, SHARING: tl.constexpr, KEY: tl.constexpr, VALUE: tl.constexpr, DELTA: tl.constexpr,
):  # fmt: skip
    """Reads and writes some columns of one state, once."""
    at = tl.program_id(0).to(tl.int64)
    row = at // HEADS
    head = at % HEADS
    down = tl.arange(0, KEYS)
    across = tl.program_id(1) * VALUES + tl.arange(0, VALUES)
    query = tl.load(query_ptr + row * query_stride + head // SHARING * KEY + down, down < KEY, 0.0).to(tl.float32)
    key = tl.load(key_ptr + row * key_stride + head // SHARING * KEY + down, down < KEY, 0.0).to(tl.float32)
    value = tl.load(value_ptr + row * value_stride + head * VALUE + across, across < VALUE, 0.0).to(tl.float32)
    places = state_ptr + at * (KEY * VALUE) + down[:, None] * VALUE + across[None, :]
    inside = (down < KEY)[:, None] & (across < VALUE)[None, :]
    state = tl.load(places, inside, 0.0) * tl.exp(tl.load(log_decay_ptr + at))
    error = value
    if DELTA:
        error -= tl.sum(key[:, None] * state, axis=0)
    state += key[:, None] * (error * tl.load(beta_ptr + at))[None, :]
    output = tl.sum(query[:, None] * state, axis=0)
    if not DELTA:
        output += value * tl.load(skip_ptr + head).to(tl.float32)
    tl.debug_barrier()  # in a small tile several threads read the same place
    tl.store(places, state, inside)
    store(output_ptr + at * VALUE + across, output, across < VALUE)
