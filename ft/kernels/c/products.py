from functools import cache

import torch
from torch import Tensor

from ft.kernels.c.library import call, library, strided

_THIN = 64


def serves(a: Tensor, b: Tensor) -> bool:
    """PyTorch's libraries are slow on thin products, and on large ones they are tuned only for some chips."""
    return a.dtype == b.dtype and min(*a.shape, b.shape[1]) <= _largest_side(a.dtype)


def multiply(a: Tensor, b: Tensor, out: Tensor | None, scale: float, *, adds: bool) -> Tensor:
    rows, depth = a.shape
    other_depth, columns = b.shape
    out = a.new_empty(rows, columns) if out is None else out
    if depth != other_depth or out.shape != (rows, columns) or a.dtype != b.dtype:
        raise ValueError(f"{tuple(a.shape)} times {tuple(b.shape)} is not {tuple(out.shape)}, or their types differ")
    call("multiply", strided(a), strided(b), strided(out), rows, columns, depth, float(scale), adds)
    return out


@cache
def _largest_side(dtype: torch.dtype) -> float:
    """How long a product's shortest side may be."""
    if dtype not in (torch.float32, torch.bfloat16):
        return -1
    return _THIN if library().has_faster_library(int(dtype == torch.bfloat16)) else float("inf")
