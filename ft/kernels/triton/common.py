import torch
import triton
import triton.language as tl
from torch import Tensor

IS_INTERPRETED = tl.constexpr(bool(triton.knobs.runtime.interpret))
FLOAT32_PRODUCT = tl.constexpr("ieee" if torch.version.hip else "tf32x3")  # AMD's compiler has no tf32x3


def unit_stride(x: Tensor) -> Tensor:
    """`x`, copied only if its last axis is not contiguous. Kernels take the other strides as arguments."""
    return x if x.stride(-1) == 1 else x.contiguous()


def warps_for(elements: int) -> int:
    return min(16, max(1, elements // 512))


@triton.jit
def rounded(x, dtype: tl.constexpr):
    """From float32, to the nearest. A GPU does that by itself, but the interpreter would cut bfloat16 short."""
    if IS_INTERPRETED and dtype == tl.bfloat16:
        bits = x.to(tl.uint32, bitcast=True)
        nearest = (bits + 0x7FFF + ((bits >> 16) & 1)).to(tl.float32, bitcast=True)
        x = tl.where(tl.abs(x) < float("inf"), nearest, x)
    return x.to(dtype)


@triton.jit
def operand(x):
    """`x` for `tl.dot`. The interpreter has no bfloat16 arithmetic."""
    if IS_INTERPRETED:
        x = x.to(tl.float32)
    return x


@triton.jit
def dot(left, right, total=None):
    """Float32 goes through the tensor cores as three products, which together keep nearly all of its digits."""
    if left.dtype == tl.float32:
        return tl.dot(left, right, total, input_precision=FLOAT32_PRODUCT)
    else:  # noqa: RET505 - Triton compiles only one branch
        return tl.dot(left, right, total)


@triton.jit
def store(pointer, x, inside):
    tl.store(pointer, rounded(x, pointer.dtype.element_ty), inside)


@triton.jit
def load_part(row_ptr, start, offsets, LENGTH: tl.constexpr):
    """A row's values at `start + offsets`, with zeros past its end.

    Under a mask that may end anywhere each value is a load of its own, so of an odd length only the last part gets one.
    """
    if LENGTH % 16 == 0:
        part = tl.load(row_ptr + start + offsets, start + offsets < LENGTH, 0.0)
    elif start + offsets.numel <= LENGTH:
        part = tl.load(row_ptr + start + offsets)
    else:
        part = tl.load(row_ptr + start + offsets, start + offsets < LENGTH, 0.0)
    return part


@triton.jit
def store_part(row_ptr, start, offsets, x, LENGTH: tl.constexpr):
    """The counterpart of `load_part`."""
    part = rounded(x, row_ptr.dtype.element_ty)
    if LENGTH % 16 == 0:
        tl.store(row_ptr + start + offsets, part, start + offsets < LENGTH)
    elif start + offsets.numel <= LENGTH:
        tl.store(row_ptr + start + offsets, part)
    else:
        tl.store(row_ptr + start + offsets, part, start + offsets < LENGTH)


@triton.jit
def sigmoid(x):
    decay = tl.exp(-tl.abs(x))
    return tl.where(x < 0, decay, 1.0) / (1.0 + decay)


@triton.jit
def tanh(x):
    # libdevice's tanh does not run in the interpreter. Near 0 the exponential form cancels, so use the series.
    square = x * x
    series = x * (1.0 + square * (-1.0 / 3 + square * (2.0 / 15 + square * (-17.0 / 315 + square * (62.0 / 2835)))))
    decay = tl.exp(-2.0 * tl.abs(x))
    magnitude = (1.0 - decay) / (1.0 + decay)
    return tl.where(square < 0.0625, series, tl.where(x < 0, -magnitude, magnitude))
