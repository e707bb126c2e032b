import triton
import triton.language as tl
from torch import Tensor


def unit_stride(x: Tensor) -> Tensor:
    """`x`, copied only if its last axis is not contiguous. Kernels take the other strides as arguments."""
    return x if x.stride(-1) == 1 else x.contiguous()


def warps_for(elements: int) -> int:
    return min(16, max(1, elements // 512))


@triton.jit
def tanh(x):
    # libdevice's tanh does not run in the interpreter. Near 0 the exponential form cancels, so use the series.
    square = x * x
    series = x * (1.0 + square * (-1.0 / 3 + square * (2.0 / 15 + square * (-17.0 / 315 + square * (62.0 / 2835)))))
    decay = tl.exp(-2.0 * tl.abs(x))
    magnitude = (1.0 - decay) / (1.0 + decay)
    return tl.where(square < 0.0625, series, tl.where(x < 0, -magnitude, magnitude))
