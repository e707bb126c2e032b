"""Matrix products in the form that the device runs fastest."""

from functools import cache
from importlib import import_module
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ft.kernels.dispatch import Implementation

_FEW_ROWS = 64
_TILE = 64
_AMX_COLUMNS = 32


def multiply(
    a: Tensor,
    b: Tensor,
    implementation: Implementation,
    *,
    into: Tensor | None = None,
    out: Tensor | None = None,
    scale: float = 1.0,
) -> Tensor:
    """`scale * a @ b`, added to `into` or written to `out` if one of those is given. Not for autograd."""
    if (own := _own_products(implementation)) and own.serves(a, b):
        return own.multiply(a, b, out if into is None else into, scale, adds=into is not None)
    a = _safe_to_overread(a)
    if into is None:
        product = torch.mm(a, b, out=out)
        return product if scale == 1 else product.mul_(scale)
    return into.addmm_(a, b, alpha=scale) if into.dtype == a.dtype else into.add_(a @ b, alpha=scale)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, implementation: Implementation) -> Tensor:
    """`F.linear` on `[rows, width]`. Not for autograd."""
    if (own := _own_products(implementation)) and own.serves(x, weight.T):
        output = own.multiply(x, weight.T, None, 1.0, adds=False)
    elif _is_better_in_tiles(x, weight):
        tiles = weight.view(-1, _TILE, x.shape[1])
        output = torch.bmm(tiles, x.T.expand(len(tiles), -1, -1)).view(-1, len(x)).T.contiguous()
    else:
        return F.linear(_safe_to_overread(x), weight, bias)
    return output if bias is None else output.add_(bias)


@cache
def _own_products(implementation: Implementation) -> Any:
    """The module with this implementation's own matrix product. Only C has one."""
    return import_module("ft.kernels.c.products") if implementation == "c" else None


def _safe_to_overread(a: Tensor) -> Tensor:
    """On a chip with AMX, oneDNN reads rows up to a whole tile and multiplies the excess by zero. Beside a slice of
    columns, that may be unwritten memory with a NaN in it."""
    width = a.shape[1]
    fits_tiles = width % (_AMX_COLUMNS if width > _AMX_COLUMNS else 2) == 0
    is_overread = a.is_cpu and a.itemsize == 2 and a.stride(1) == 1 and not fits_tiles
    return a.contiguous() if is_overread else a


def _is_better_in_tiles(x: Tensor, weight: Tensor) -> bool:
    """For a few rows, as in sampling, MKL would spend longer on rearranging the weight than on multiplying. A batch
    of its tiles is read in place."""
    is_for_mkl = x.is_cpu and x.dtype == torch.float32 and torch.backends.mkl.is_available()
    return is_for_mkl and 1 < len(x) <= _FEW_ROWS and len(weight) % _TILE == 0 and weight.is_contiguous()
