"""What the scan's kernels share: their constants, and how they read a chunk.

In a chunk that starts from the state `S`, with `D[i, j]` the decay from token j to token i:

    written = inverse @ (beta * (value - since_start * (key @ S)))      without the delta rule: beta * value
    output = since_start * (query @ S) + (query @ key' * D) @ written
    next S = since_start[-1] * S + key' @ (to_end * written)

where `inverse` is that of `I + beta * (key @ key' * D)` below the diagonal. No kernel transposes the result of a
product, because Triton before 3.7.1 is reported to compile that wrongly for sm_90.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ft.kernels import scan
from ft.kernels.triton.common import operand, rounded, store

CHUNK = tl.constexpr(scan.CHUNK)
LANES = tl.constexpr(scan.LANES)
_FIELDS = tl.constexpr(len(scan.ChunkRow._fields))
START, REST, PARENT, FIRST, CHILD, SIBLING = map(tl.constexpr, range(_FIELDS.value))


class Operands(NamedTuple):
    """A scan's inputs as the kernels read them. The first three are [tokens, heads * size]."""

    query: Tensor
    key: Tensor
    value: Tensor
    log_decay: Tensor
    beta: Tensor
    skip: Tensor | None
    table: Tensor
    key_size: int

    @property
    def heads(self) -> int:
        return self.beta.shape[1]

    @property
    def value_size(self) -> int:
        return self.value.shape[1] // self.heads

    @property
    def chunks(self) -> int:
        return (len(self.table) - 2 * scan.LANES - 1) // _FIELDS.value

    @property
    def constants(self) -> dict[str, Any]:
        return {
            "HEADS": self.heads,
            "SHARING": self.heads * self.key_size // self.key.shape[1],
            "KEY": self.key_size,
            "VALUE": self.value_size,
            "DELTA": self.skip is None,
            "num_warps": 4,
            "num_stages": 1 if self.value.dtype == torch.float32 else 2,
        }

    def block(self, size: int, most: int) -> int:
        """How many of `size` columns a program takes at a time. Float32 takes twice the room."""
        return max(16, min(most * 2 // self.value.element_size(), triton.next_power_of_2(size)))

    @property
    def walk_blocks(self) -> dict[str, int]:
        """A walk holds all rows of a few columns of a state."""
        return {"KEYS": max(16, triton.next_power_of_2(self.key_size)), "VALUES": self.block(self.value_size, 32)}

    @property
    def walk_grid(self) -> tuple[int, int, int]:
        return triton.cdiv(self.value_size, self.walk_blocks["VALUES"]), self.heads, min(scan.LANES, self.chunks)


@triton.jit
def field(table_ptr, chunk, FIELD: tl.constexpr):
    return tl.load(table_ptr + 2 * LANES + 1 + chunk * _FIELDS + FIELD)


@triton.jit
def chunk_length(rest):
    return tl.minimum(rest, CHUNK).to(tl.int32)


@triton.jit
def _tile(stride, rows, first, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    down = tl.arange(0, ROWS)[:, None]
    across = first + tl.arange(0, COLUMNS)[None, :]
    return down * stride + across, (down < rows) & (across < WIDTH)


@triton.jit
def load_tile(pointer, stride, rows, first, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """The columns from `first` on of a matrix of `rows` by `WIDTH`, with zeros beyond it."""
    offsets, inside = _tile(stride, rows, first, WIDTH, ROWS, COLUMNS)
    return operand(tl.load(pointer + offsets, inside, 0.0))


@triton.jit
def store_tile(pointer, tile, stride, rows, first, WIDTH: tl.constexpr):
    offsets, inside = _tile(stride, rows, first, WIDTH, tile.shape[0], tile.shape[1])
    store(pointer + offsets, tile, inside)


@triton.jit
def load_numbers(pointer, stride, length):
    """One number for each token of a chunk."""
    tokens = tl.arange(0, CHUNK)
    return tl.load(pointer + tokens * stride, tokens < length, 0.0)


@triton.jit
def store_numbers(pointer, numbers, stride, length):
    tokens = tl.arange(0, CHUNK)
    tl.store(pointer + tokens * stride, numbers, tokens < length)


@triton.jit
def rows_if_any(chunk, rows):
    """How many rows of this chunk's state to read. The chunk -1 has a state of zeros."""
    return tl.where(chunk >= 0, rows, 0)


@triton.jit
def narrowed(x, dtype: tl.constexpr):
    return operand(rounded(x, dtype))


@triton.jit
def running_log_decay(pointer, stride, length, dtype: tl.constexpr):
    """Differences of these sums lose digits, so a run in float32 makes them in float64."""
    steps = load_numbers(pointer, stride, length)
    if dtype == tl.float32:
        steps = steps.to(tl.float64)
    return tl.cumsum(steps, axis=0)


@triton.jit
def decays(running, LEAST_DISTANCE: tl.constexpr, TRANSPOSED: tl.constexpr):
    """`D` or its transpose, with zeros for tokens that are closer than `LEAST_DISTANCE`."""
    tokens = tl.arange(0, CHUNK)
    if TRANSPOSED:
        distance = tokens[None, :] - tokens[:, None]
        between = running[None, :] - running[:, None]
    else:
        distance = tokens[:, None] - tokens[None, :]
        between = running[:, None] - running[None, :]
    return tl.exp(tl.where(distance >= LEAST_DISTANCE, between.to(tl.float32), float("-inf")))
