"""A program unpacks a few outputs' weights in its registers, tile by tile, and loads the next tile meanwhile."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ft.kernels.packed import Packed
from ft.kernels.triton.common import dot, operand, rounded, store, unit_stride
from ft.kernels.triton.dequantize import block_values, load_blocks, stored_as
from ft.kernels.triton.grouped import group_tile

_LEAST = 16  # rows or columns of a product
_SPARE_STEP = tl.constexpr(32)


def multiply_packed(x: Tensor, weight: Packed, beside: Tensor | None, bias: Tensor | None, out: Tensor) -> None:
    most = 64 if x.dtype == torch.bfloat16 else _LEAST  # the others would spill
    _launch(x, weight, beside, bias, None, out, max(_LEAST, min(most, triton.next_power_of_2(len(x)))))


def multiply_packed_groups(rows: Tensor, weight: Packed, ends: Tensor) -> Tensor:
    out = rows.new_empty(len(rows), weight.shape[2 if weight.is_transposed else 1])
    _launch(rows, weight, None, None, ends, out, _LEAST)
    return out


def _launch(
    x: Tensor, weight: Packed, beside: Tensor | None, bias: Tensor | None, ends: Tensor | None, out: Tensor, rows: int
) -> None:
    x = unit_stride(x)
    size = weight.state.blocksize
    tile = 8192 if x.dtype == torch.bfloat16 else 1024
    # Narrow tiles make enough programs to fill a card, but each reads all of its rows of `x`.
    outputs = size if weight.is_transposed else rows
    inputs = max(_LEAST if weight.is_transposed else size, tile // outputs)
    groups = 0 if ends is None else len(ends)
    tensors, constants = stored_as(weight.values, weight.state)
    optional = [x if each is None else each for each in (beside, bias, ends)]
    # Each group that has rows may end in a tile that is not full.
    _multiply[(triton.cdiv(out.shape[1], outputs), triton.cdiv(len(x), rows) + min(groups, len(x)))](
        *tensors, x, *optional, out, x.stride(0), optional[0].stride(0), out.stride(0), len(x),
        DEPTH=weight.shape[-2 if weight.is_transposed else -1], COLUMNS=out.shape[1],
        SPARE=0 if beside is None else beside.shape[1], HAS_BIAS=bias is not None, TRANSPOSED=weight.is_transposed,
        GROUPS=groups, GROUP_BLOCK=triton.next_power_of_2(max(1, groups)), ROWS=rows, BLOCK=outputs, STEP=inputs,
        num_warps=4, num_stages=1, **constants,
    )  # fmt: skip


@triton.jit
def _tile_blocks(
    group, first, start, DEPTH: tl.constexpr, COLUMNS: tl.constexpr, TRANSPOSED: tl.constexpr,
    SIZE: tl.constexpr, BLOCK: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """The blocks that hold the weights of the outputs from `first` on and the inputs from `start` on."""
    each = tl.arange(0, BLOCK * STEP // SIZE)[:, None]
    if TRANSPOSED:
        blocks = ((group * DEPTH + start + each) * COLUMNS + first) // SIZE
        inside = start + each < DEPTH
    else:
        columns = first + each // (STEP // SIZE)
        within = start // SIZE + each % (STEP // SIZE)
        blocks = (group * COLUMNS + columns) * (DEPTH // SIZE) + within
        inside = (columns < COLUMNS) & (within < DEPTH // SIZE)
    return blocks, inside


@triton.jit(do_not_specialize=["count"])
def _multiply(
    code_ptr, packed_ptr, scales_ptr, scale_code_ptr, scale_scales_ptr, offset_ptr,
    x_ptr, beside_ptr, bias_ptr, ends_ptr, out_ptr, x_stride, beside_stride, out_stride, count,
    DEPTH: tl.constexpr, COLUMNS: tl.constexpr, SPARE: tl.constexpr, HAS_BIAS: tl.constexpr, TRANSPOSED: tl.constexpr,
    GROUPS: tl.constexpr, GROUP_BLOCK: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, STEP: tl.constexpr,
    SIZE: tl.constexpr, SCALES_IN_A_BLOCK: tl.constexpr, IN_A_BYTE: tl.constexpr, HIGH_FIRST: tl.constexpr,
):  # fmt: skip
    first = tl.program_id(0) * BLOCK
    if GROUPS:
        group, first_row, end = group_tile(ends_ptr, tl.program_id(1), GROUPS, GROUP_BLOCK, ROWS)
    else:
        first_row = tl.program_id(1).to(tl.int64) * ROWS
        group = first_row * 0
        end = count
    if end > 0:
        rows = first_row + tl.arange(0, ROWS)[:, None]
        columns = first + tl.arange(0, BLOCK)[None, :]
        total = tl.zeros([ROWS, BLOCK], tl.float32)
        blocks, inside = _tile_blocks(group, first, 0, DEPTH, COLUMNS, TRANSPOSED, SIZE, BLOCK, STEP)
        codes, scales = load_blocks(
            packed_ptr, scales_ptr, scale_code_ptr, scale_scales_ptr, offset_ptr, blocks, inside,
            SIZE, SCALES_IN_A_BLOCK, IN_A_BYTE,
        )  # fmt: skip
        for start in range(0, DEPTH, STEP):
            blocks, inside = _tile_blocks(group, first, start + STEP, DEPTH, COLUMNS, TRANSPOSED, SIZE, BLOCK, STEP)
            next_codes, next_scales = load_blocks(
                packed_ptr, scales_ptr, scale_code_ptr, scale_scales_ptr, offset_ptr, blocks, inside,
                SIZE, SCALES_IN_A_BLOCK, IN_A_BYTE,
            )  # fmt: skip
            depths = start + tl.arange(0, STEP)[None, :]
            x = tl.load(x_ptr + rows * x_stride + depths, (rows < end) & (depths < DEPTH), 0.0)
            values = rounded(block_values(code_ptr, codes, scales, IN_A_BYTE, HIGH_FIRST), x.dtype)
            weights = values if TRANSPOSED else tl.trans(tl.reshape(values, [BLOCK, STEP]))
            total = dot(operand(x), operand(weights), total)
            codes = next_codes
            scales = next_scales
        for rank in range(0, SPARE, _SPARE_STEP):
            ranks = rank + tl.arange(0, _SPARE_STEP)
            low = tl.load(x_ptr + rows * x_stride + DEPTH + ranks[None, :], (rows < end) & (ranks < SPARE)[None, :], 0)
            has_weight = (ranks < SPARE)[:, None] & (columns < COLUMNS)
            up = tl.load(beside_ptr + columns * beside_stride + ranks[:, None], has_weight, 0.0)
            total = dot(operand(low), operand(up), total)
        if HAS_BIAS:
            total += tl.load(bias_ptr + columns, columns < COLUMNS, 0.0).to(tl.float32)
        store(out_ptr + rows * out_stride + columns, total, (rows < end) & (columns < COLUMNS))
