"""Rounds merged weights to 16 bits without losing a small update."""

import zlib

import torch
from torch import Tensor

_CHUNK = 1 << 20  # values that are rounded at a time
_EXPONENT_BITS = 0x7F800000  # of a float32


def round_stochastically(weight: Tensor, dtype: torch.dtype, name: str) -> Tensor:
    """Rounds each value up or down, with the chances that leave its mean as it is. `name` seeds the draws.

    An update is often less than half the gap between two 16-bit numbers, so rounding to the nearest would undo it.
    A value that `dtype` can hold stays as it is.
    """
    if weight.itemsize <= dtype.itemsize:
        return weight.to(dtype)
    limits = torch.finfo(dtype)
    generator = torch.Generator(weight.device).manual_seed(zlib.crc32(name.encode()))
    rounded = torch.empty(weight.shape, dtype=dtype, device=weight.device)
    for values, result in zip(weight.flatten().split(_CHUNK), rounded.view(-1).split(_CHUNK), strict=True):
        values = values.float()
        power_of_two = (values.view(torch.int32) & _EXPONENT_BITS).view(torch.float32)
        gap = power_of_two.clamp_(min=limits.smallest_normal).mul_(limits.eps)
        in_gaps = values / gap
        lower = in_gaps.floor()
        goes_up = torch.rand(len(values), generator=generator, device=weight.device) < in_gaps - lower
        result.copy_(torch.where(in_gaps > lower, (lower + goes_up) * gap, values))
    return rounded
