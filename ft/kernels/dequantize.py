"""Unpacks a weight into some of the columns of a wider matrix: one in bitsandbytes' 4 bits, or in FP8, MXFP4 or NVFP4.

bitsandbytes' own function writes only to contiguous memory, so it would cost a second pass over the weight.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

_VALUES_AT_ONCE = 1 << 22


class Codes(NamedTuple):
    """How to read a weight's bytes. A byte is an index into a `table` of 256 values, or two into one of 16, the first
    in its low half. Each block of a row has a scale: a number, or an index into `scale_table` times the row's factor.
    """

    table: Tensor
    blocksize: int
    scales: Tensor  # [rows, blocks]
    scale_table: Tensor | None = None
    factors: Tensor | None = None  # [rows, 1]

    @property
    def in_a_byte(self) -> int:
        return 2 if len(self.table) == 16 else 1

    def of_rows(self, rows: slice) -> "Codes":
        return self._replace(scales=self.scales[rows], factors=None if self.factors is None else self.factors[rows])


def dequantize(packed: Tensor, state: Any, out: Tensor) -> None:
    """`state` is the weight's `Codes`, or bitsandbytes' `QuantState`."""
    if not isinstance(state, Codes):
        from bitsandbytes.functional import dequantize_4bit

        out.copy_(dequantize_4bit(packed, state))
        return
    packed = packed.view(len(out), -1)
    at_once = max(1, _VALUES_AT_ONCE // out.shape[1])
    for start in range(0, len(out), at_once):
        rows = slice(start, start + at_once)
        out[rows] = _decoded(packed[rows], state.of_rows(rows))


def _decoded(packed: Tensor, codes: Codes) -> Tensor:
    table, scales = codes.table, codes.scales
    if codes.in_a_byte == 2:  # both values of each byte, as one number
        table = torch.stack([table.repeat(16), table.repeat_interleave(16, output_size=256)], dim=1).view(torch.int64)
    if codes.scale_table is not None and codes.factors is not None:
        scales = _looked_up(codes.scale_table, scales) * codes.factors
    blocks = _looked_up(table.flatten(), packed).view(torch.float32).view(*scales.shape, codes.blocksize)
    return blocks.mul_(scales[..., None]).flatten(1)


def _looked_up(table: Tensor, indices: Tensor) -> Tensor:
    return table.index_select(0, indices.flatten().int()).view(indices.shape)
