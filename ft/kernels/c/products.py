from functools import cache

import torch
from torch import Tensor

from ft.kernels.c.library import call, library, strided, typed

_THIN = 64
_WIDEST_VECTOR = 16
_FEW_ROWS = {torch.float32: 12, torch.bfloat16: 32}


def serves(a: Tensor, b: Tensor) -> bool:
    """PyTorch's libraries are slow on thin products, and on large ones they are tuned only for some chips."""
    smallest = min(*a.shape, b.shape[1])
    if not smallest or a.dtype != b.dtype or a.dtype not in _FEW_ROWS:
        return False
    return smallest <= _THIN or not _has_faster_library(a.dtype)


def multiply(a: Tensor, b: Tensor, out: Tensor | None, scale: float, *, adds: bool) -> Tensor:
    rows, depth = a.shape
    columns = b.shape[1]
    out = a.new_empty(rows, columns) if out is None else out
    if (depth, rows, columns) != (b.shape[0], *out.shape) or a.dtype != b.dtype:
        raise ValueError(f"{tuple(a.shape)} times {tuple(b.shape)} is not {tuple(out.shape)}, or their types differ")
    is_weight_by_rows = b.stride(0) == 1
    if rows <= _FEW_ROWS[a.dtype] and is_weight_by_rows and out.stride(1) == 1 and out.dtype == a.dtype:
        call("multiply_few_rows", *map(typed, (a, b.T, out)), rows, columns, depth, float(scale), adds)
    elif rows <= _THIN < columns and is_weight_by_rows:  # as in sampling: the weight is then read in place
        call("multiply", *map(strided, (b.T, a.T, out.T)), columns, rows, depth, float(scale), adds)
    elif columns <= _THIN and a.stride(0) == 1 and rows % _WIDEST_VECTOR == 0:  # as for an adapter's gradient
        call("sum_outer_products", *map(strided, (a.T, b, out)), depth, rows, columns, float(scale), adds)
    else:
        call("multiply", strided(a), strided(b), strided(out), rows, columns, depth, float(scale), adds)
    return out


@cache
def _has_faster_library(dtype: torch.dtype) -> bool:
    return bool(library().has_faster_library(int(dtype == torch.bfloat16)))
