"""A weight that stays in FP8, MXFP4 or NVFP4. Its parametrization unpacks it whenever its attribute is read."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from ft.kernels.dequantize import Codes
from ft.kernels.dispatch import Implementation
from ft.kernels.packed import Packed

_E2M1 = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0]
_FLOAT8 = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}


class Encoding(NamedTuple):
    values: str  # e2m1, e4m3 or e5m2
    scales: str  # e8m0, e4m3 or float32
    block: int  # the values of a row that share a scale
    is_transposed: bool = False  # the stored rows are the columns of the model's weight


class Decode(nn.Module):
    """Scales and factors are held as bytes for each row, so they are split and moved as the values are."""

    def __init__(self, encoding: Encoding, scales: Tensor, factors: Tensor, dtype: torch.dtype) -> None:
        super().__init__()
        self.encoding = encoding
        self.dtype = dtype
        self.implementation: Implementation = "torch"  # the route's
        self.scales = nn.Parameter(scales, requires_grad=False)
        self.factors = None if encoding.scales == "float32" else nn.Parameter(factors, requires_grad=False)
        self.table = nn.Buffer(_table(encoding.values), persistent=False)
        self.scale_table = None if self.factors is None else nn.Buffer(_table(encoding.scales), persistent=False)

    def forward(self, values: Tensor) -> Tensor:
        weight = self.packed(values).unpacked(self.dtype, self.implementation)
        return weight if self.encoding.is_transposed else weight.mT

    def packed(self, values: Tensor) -> Packed:
        scales = self.scales.data.flatten(0, -2)
        if self.factors is None:
            codes = Codes(self.table, self.encoding.block, scales.view(torch.float32))
        else:
            factors = self.factors.data.flatten(0, -2).view(torch.float32)
            codes = Codes(self.table, self.encoding.block, scales, self.scale_table, factors)
        return Packed(values.data, codes, (*values.shape[:-1], values.shape[-1] * codes.in_a_byte))

    def shape_of(self, values: Tensor) -> tuple[int, ...]:
        """The shape of the model's weight."""
        *groups, rows, columns = self.packed(values).shape
        return (*groups, columns, rows) if self.encoding.is_transposed else (*groups, rows, columns)


def decoder_of(module: Any, name: str = "weight") -> Decode | None:
    """The weight's `Decode`, unless it is stored in another way, or PEFT has an adapter on it for the moment."""
    if not parametrize.is_parametrized(module, name):
        return None
    first, *others = module.parametrizations[name]
    return first if isinstance(first, Decode) and not others else None


def _table(kind: str) -> Tensor:
    """The value of each code."""
    if kind == "e2m1":
        return torch.tensor(_E2M1 + [-value for value in _E2M1])
    codes = torch.arange(256, dtype=torch.uint8)
    return (codes.float() - 127).exp2() if kind == "e8m0" else codes.view(_FLOAT8[kind]).float()
