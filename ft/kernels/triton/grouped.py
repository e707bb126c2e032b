"""Each program finds its group on the device, so the host never waits and a CUDA graph can hold the product."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from ft.kernels.triton.common import dot, operand, store, unit_stride

_ROWS, _COLUMNS = 64, 128
_THIN = 64


def multiply_groups(rows: Tensor, matrices: Tensor, ends: Tensor, into: Tensor | None = None) -> Tensor:
    rows, (groups, depth, columns) = unit_stride(rows), matrices.shape
    if into is None and _suits_torch(rows, matrices):
        return F.grouped_mm(rows, matrices, offs=ends)
    out = rows.new_empty(len(rows), columns) if into is None else into
    block, step = _block(columns, _widest(rows)), _block(depth, _depth_at_a_time(rows))
    # Each group may end in a tile that is not full.
    _multiply[((triton.cdiv(len(rows), _ROWS) + groups) * triton.cdiv(columns, block),)](
        rows, matrices, out, ends, rows.stride(0), matrices.stride(0), out.stride(0),
        DEPTH_STRIDE=matrices.stride(1), COLUMN_STRIDE=matrices.stride(2), DEPTH=depth, COLUMNS=columns,
        GROUPS=groups, GROUP_BLOCK=triton.next_power_of_2(groups), ADDS=into is not None,
        ROWS=_ROWS, BLOCK=block, STEP=step, num_warps=4, num_stages=3,
    )  # fmt: skip
    return out


def sum_outer_products(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    left, right, height, width = unit_stride(left), unit_stride(right), left.shape[1], right.shape[1]
    out = left.new_empty(len(ends), height, width, dtype=torch.float32)
    down, across = _block(height, _COLUMNS if width <= _THIN else _ROWS), _block(width, _widest(left))
    _sum_outer[(triton.cdiv(height, down) * triton.cdiv(width, across), len(ends))](
        left, right, out, ends, left.stride(0), right.stride(0),
        HEIGHT=height, WIDTH=width, DOWN=down, ACROSS=across, STEP=_depth_at_a_time(left), num_warps=4, num_stages=3,
    )  # fmt: skip
    return out


def _suits_torch(rows: Tensor, matrices: Tensor) -> bool:
    """PyTorch has one grouped kernel, for aligned bfloat16 on sm_90 and sm_100. Elsewhere it waits for the device."""
    if not (rows.is_cuda and rows.dtype == torch.bfloat16 and torch.cuda.get_device_capability()[0] in (9, 10)):
        return False
    is_aligned = all(size % 8 == 0 for size in (*matrices.shape[1:], rows.stride(0)))
    return is_aligned and min(matrices.shape[1:]) > _THIN and len(matrices) < 1024 and not torch.version.hip


def _block(size: int, most: int) -> int:
    return max(16, min(most, triton.next_power_of_2(size)))


def _widest(x: Tensor) -> int:
    """Float16 is for a T4, on which Triton multiplies in ordinary registers."""
    return _COLUMNS // 2 if x.dtype == torch.float16 else _COLUMNS


def _depth_at_a_time(x: Tensor) -> int:
    return 64 if x.dtype == torch.bfloat16 else 16  # the others would spill


@triton.jit
def group_tile(ends_ptr, tile, GROUPS: tl.constexpr, GROUP_BLOCK: tl.constexpr, ROWS: tl.constexpr):
    """A tile's group, its first row, and the end of the group's rows. That end is 0 for a tile that is left over."""
    groups = tl.arange(0, GROUP_BLOCK)
    ends = tl.load(ends_ptr + groups, groups < GROUPS, 0)
    starts = tl.load(ends_ptr + groups - 1, (groups > 0) & (groups < GROUPS), 0)
    tiles = (ends - starts + ROWS - 1) // ROWS
    within = tile - (tl.cumsum(tiles, axis=0) - tiles)
    is_own = (within >= 0) & (within < tiles)
    group = tl.sum(tl.where(is_own, groups, 0), axis=0).to(tl.int64)
    first = tl.sum(tl.where(is_own, starts + within * ROWS, 0), axis=0).to(tl.int64)
    return group, first, tl.sum(tl.where(is_own, ends, 0), axis=0)


@triton.jit
def _multiply(
    rows_ptr, matrices_ptr, out_ptr, ends_ptr, row_stride, matrix_stride, out_stride,
    DEPTH_STRIDE: tl.constexpr, COLUMN_STRIDE: tl.constexpr, DEPTH: tl.constexpr, COLUMNS: tl.constexpr,
    GROUPS: tl.constexpr, GROUP_BLOCK: tl.constexpr, ADDS: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    across: tl.constexpr = (COLUMNS + BLOCK - 1) // BLOCK
    group, first, end = group_tile(ends_ptr, tl.program_id(0) // across, GROUPS, GROUP_BLOCK, ROWS)
    if end > 0:
        rows = first + tl.arange(0, ROWS)[:, None]
        columns = tl.program_id(0) % across * BLOCK + tl.arange(0, BLOCK)[None, :]
        matrices_ptr += group * matrix_stride
        total = tl.zeros([ROWS, BLOCK], tl.float32)
        for start in range(0, DEPTH, STEP):
            depths = start + tl.arange(0, STEP)
            left = tl.load(
                rows_ptr + rows * row_stride + depths[None, :], (rows < end) & (depths[None, :] < DEPTH), 0.0
            )
            places = depths[:, None] * DEPTH_STRIDE + columns * COLUMN_STRIDE
            right = tl.load(matrices_ptr + places, (depths[:, None] < DEPTH) & (columns < COLUMNS), 0.0)
            total = dot(operand(left), operand(right), total)
        places, inside = out_ptr + rows * out_stride + columns, (rows < end) & (columns < COLUMNS)
        if ADDS:
            total += tl.load(places, inside, 0.0).to(tl.float32)
        store(places, total, inside)


@triton.jit
def _sum_outer(
    left_ptr, right_ptr, out_ptr, ends_ptr, left_stride, right_stride,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr, DOWN: tl.constexpr, ACROSS: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    across: tl.constexpr = (WIDTH + ACROSS - 1) // ACROSS
    group = tl.program_id(1).to(tl.int64)
    ups = tl.program_id(0) // across * DOWN + tl.arange(0, DOWN)
    columns = tl.program_id(0) % across * ACROSS + tl.arange(0, ACROSS)[None, :]
    first = tl.where(group > 0, tl.load(ends_ptr + tl.maximum(group - 1, 0)), 0)
    end = tl.load(ends_ptr + group)
    total = tl.zeros([DOWN, ACROSS], tl.float32)
    for start in range(first, end, STEP):
        rows = (start + tl.arange(0, STEP)[:, None]).to(tl.int64)
        left = tl.load(left_ptr + rows * left_stride + ups[None, :], (rows < end) & (ups[None, :] < HEIGHT), 0.0)
        right = tl.load(right_ptr + rows * right_stride + columns, (rows < end) & (columns < WIDTH), 0.0)
        total = dot(tl.trans(operand(left)), operand(right), total)
    places = out_ptr + (group * HEIGHT + ups[:, None]) * WIDTH + columns
    tl.store(places, total, (ups[:, None] < HEIGHT) & (columns < WIDTH))
