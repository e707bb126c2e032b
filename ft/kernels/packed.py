"""Products of a few rows with weights in 4 bits or FP8, which Triton reads as they are packed.

For a sampled token, unpacking a weight first would move nine times the bytes.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ft.kernels.dequantize import Codes, dequantize
from ft.kernels.dispatch import Implementation, pick
from ft.kernels.grouped import multiply_groups

_FEW_ROWS = 128
_FEW_ROWS_OF_A_GROUP = 16
_BLOCKS = (16, 32, 64, 128)
_is_sampling = ContextVar("is_sampling", default=False)


@contextmanager
def sampling() -> Iterator[None]:
    """Packed weights are read only inside this block. The kernel differs with the count of rows, and unlike the
    sampler's graphs, those of training are not each warmed up."""
    token = _is_sampling.set(True)
    try:
        yield
    finally:
        _is_sampling.reset(token)


class Packed(NamedTuple):
    """A weight of `shape`, which is [outputs, inputs] for each group unless it is transposed."""

    values: Tensor
    state: Any  # `Codes`, or bitsandbytes' `QuantState`
    shape: tuple[int, ...]
    is_transposed: bool = False

    def serves(self, rows: Tensor, implementation: Implementation) -> bool:
        most = _FEW_ROWS if len(self.shape) == 2 else _FEW_ROWS_OF_A_GROUP * self.shape[0]
        has_whole_blocks = self.shape[-1] % self.state.blocksize == 0 and self.state.blocksize in _BLOCKS
        if implementation == "c":  # it spares the experts that have no rows
            return _is_sampling.get() and len(self.shape) == 3 and isinstance(self.state, Codes)
        return implementation == "triton" and _is_sampling.get() and len(rows) <= most and has_whole_blocks

    def unpacked(self, dtype: torch.dtype, implementation: Implementation = "torch") -> Tensor:
        """As [..., inputs, outputs]."""
        if isinstance(self.state, Codes):
            weight = self.values.new_empty(self.shape, dtype=dtype)
            pick(dequantize, implementation)(self.values, self.state, weight.flatten(0, -2))
        else:
            from bitsandbytes.functional import dequantize_4bit

            weight = dequantize_4bit(self.values, self.state).reshape(self.shape).to(dtype)
        return weight if self.is_transposed else weight.mT


@dataclass(frozen=True)
class PackedMatrix:
    """Weights one above the other. As in a joined matrix, `beside` has further columns, or `below` further rows."""

    weights: tuple[Packed, ...]
    beside: Tensor | None = None
    below: Tensor | None = None

    def serves(self, x: Tensor, implementation: Implementation) -> bool:
        return all(weight.serves(x, implementation) for weight in self.weights)

    def linear(self, x: Tensor, bias: Tensor | None, implementation: Implementation) -> Tensor:
        """`F.linear` with this matrix. The rows `below` have no bias. Not for autograd."""
        outputs = sum(weight.shape[0] for weight in self.weights)
        out = x.new_empty(len(x), outputs + (0 if self.below is None else len(self.below)))
        end = 0
        for weight in self.weights:
            own = slice(end, end := end + weight.shape[0])
            beside = None if self.beside is None else self.beside[own]
            pick(multiply_packed, implementation)(x, weight, beside, None if bias is None else bias[own], out[:, own])
        if self.below is not None:
            torch.mm(x, self.below.T, out=out[:, outputs:])
        return out


def multiply_packed(x: Tensor, weight: Packed, beside: Tensor | None, bias: Tensor | None, out: Tensor) -> None:
    """Writes `x @ [weight | beside].T + bias` to `out`."""
    matrix = weight.unpacked(x.dtype)
    product = x.float() @ (matrix if beside is None else torch.cat([matrix, beside.T])).float()
    out.copy_(product if bias is None else product + bias)


def multiply_packed_groups(rows: Tensor, weight: Packed, ends: Tensor) -> Tensor:
    """`multiply_groups` with a packed matrix for each group."""
    return multiply_groups(rows, weight.unpacked(rows.dtype), ends)
