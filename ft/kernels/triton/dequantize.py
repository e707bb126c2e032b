"""A byte holds one index into a table of values, or two. A block of values shares a scale, which may itself be a byte
that indexes a second table."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ft.kernels import dequantize as twin
from ft.kernels.triton.common import store

_TILE = 4096


def dequantize(packed: Tensor, state: Any, out: Tensor) -> None:
    if out.shape[1] % state.blocksize:  # a block would run over the end of a row
        twin.dequantize(packed, state, out)
        return
    count = out.numel() // state.blocksize
    blocks = max(1, _TILE // state.blocksize)
    tensors, constants = stored_as(packed, state)
    _unpack[(triton.cdiv(count, blocks),)](
        *tensors, out, out.stride(0), count,
        IN_A_ROW=out.shape[1] // state.blocksize, BLOCKS=blocks, num_warps=4, **constants,
    )  # fmt: skip


def stored_as(packed: Tensor, state: Any) -> tuple[tuple[Tensor, ...], dict[str, Any]]:
    """The first arguments and the constants of a kernel that reads this weight."""
    if isinstance(state, twin.Codes):
        return _coded(packed, state)
    inner = state.state2 if state.nested else state
    offset = state.offset if state.nested else state.code
    tensors = state.code, packed.view(torch.uint8), state.absmax, inner.code, inner.absmax, offset
    sizes = {"SIZE": state.blocksize, "SCALES_IN_A_BLOCK": inner.blocksize if state.nested else 0}
    return tensors, {**sizes, "IN_A_BYTE": 2, "HIGH_FIRST": True}


def _coded(packed: Tensor, codes: twin.Codes) -> tuple[tuple[Tensor, ...], dict[str, Any]]:
    """A row's factor is the scale of its scales. Their offset is the first value of the table, which is 0."""
    table = codes.table
    optional = (table if each is None else each for each in (codes.scale_table, codes.factors))
    sizes = {"SIZE": codes.blocksize, "SCALES_IN_A_BLOCK": 0 if codes.factors is None else codes.scales.shape[1]}
    return (table, packed, codes.scales, *optional, table), {**sizes, "IN_A_BYTE": codes.in_a_byte, "HIGH_FIRST": False}


@triton.jit
def load_blocks(
    packed_ptr, scales_ptr, scale_code_ptr, scale_scales_ptr, offset_ptr, blocks, inside,
    SIZE: tl.constexpr, SCALES_IN_A_BLOCK: tl.constexpr, IN_A_BYTE: tl.constexpr,
):  # fmt: skip
    """The bytes and the scale of each of a column of blocks. Those that are not `inside` get a scale of 0."""
    scales = tl.load(scales_ptr + blocks, inside, 0)
    codes = tl.load(packed_ptr + blocks * (SIZE // IN_A_BYTE) + tl.arange(0, SIZE // IN_A_BYTE)[None, :], inside, 0)
    if SCALES_IN_A_BLOCK:
        outer = tl.load(scale_scales_ptr + blocks // SCALES_IN_A_BLOCK, inside, 0.0)
        scales = tl.where(inside, tl.load(scale_code_ptr + scales.to(tl.int32)) * outer + tl.load(offset_ptr), 0.0)
    return codes, scales.to(tl.float32)


@triton.jit
def block_values(code_ptr, codes, scales, IN_A_BYTE: tl.constexpr, HIGH_FIRST: tl.constexpr):
    indices = codes.to(tl.int32)
    if IN_A_BYTE == 1:
        values = tl.load(code_ptr + indices)
    elif HIGH_FIRST:
        values = tl.interleave(tl.load(code_ptr + (indices >> 4)), tl.load(code_ptr + (indices & 15)))
    else:
        values = tl.interleave(tl.load(code_ptr + (indices & 15)), tl.load(code_ptr + (indices >> 4)))
    return values.to(tl.float32) * scales


@triton.jit
def _unpack(
    code_ptr, packed_ptr, scales_ptr, scale_code_ptr, scale_scales_ptr, offset_ptr, out_ptr, out_stride, count,
    SIZE: tl.constexpr, IN_A_ROW: tl.constexpr, BLOCKS: tl.constexpr, SCALES_IN_A_BLOCK: tl.constexpr,
    IN_A_BYTE: tl.constexpr, HIGH_FIRST: tl.constexpr,
):  # fmt: skip
    blocks = tl.program_id(0).to(tl.int64) * BLOCKS + tl.arange(0, BLOCKS)[:, None]
    inside = blocks < count
    codes, scales = load_blocks(
        packed_ptr, scales_ptr, scale_code_ptr, scale_scales_ptr, offset_ptr, blocks, inside,
        SIZE, SCALES_IN_A_BLOCK, IN_A_BYTE,
    )  # fmt: skip
    starts = blocks // IN_A_ROW * out_stride + blocks % IN_A_ROW * SIZE
    values = block_values(code_ptr, codes, scales, IN_A_BYTE, HIGH_FIRST)
    store(out_ptr + starts + tl.arange(0, SIZE)[None, :], values, inside)
