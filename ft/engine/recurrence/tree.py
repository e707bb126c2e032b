"""What convolutional and recurrent layers call in place of attention, so that no row leaks into the next."""

from collections.abc import Hashable
from functools import cached_property
from typing import Protocol

from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ft.engine.core.batch import Segments, to_device
from ft.engine.recurrence.chunks import Chunks
from ft.engine.recurrence.lanes import chunk_table
from ft.kernels.c import scan as in_c
from ft.kernels.convolution import Taps, convolve
from ft.kernels.dispatch import Implementation
from ft.kernels.scan import ScanInputs, scan


class Recurrence(Protocol):
    """One forward pass's convolutions and scans. `name` is the same in each pass, for keeping a state."""

    calls: int

    def convolve(self, name: Hashable, x: Tensor, weight: Tensor, bias: Tensor | None, silu: bool) -> Tensor: ...

    def scan(self, name: Hashable, inputs: ScanInputs) -> Tensor: ...


class TreeRecurrence:
    """For a flat row. In a CUDA graph, `tree` is the segments' `static_table`, which only the Triton scan reads."""

    def __init__(self, positions: Tensor, tree: Segments | Tensor, kernels: Implementation, scanner: str) -> None:
        self.positions = positions
        self.tree = tree
        self.scanner = scanner
        self.kernels = "torch" if kernels == "off" else kernels
        self.calls = 0
        self._taps: dict[int, Taps] = {}

    def convolve(self, name: Hashable, x: Tensor, weight: Tensor, bias: Tensor | None, silu: bool) -> Tensor:
        self.calls += 1
        return convolve(x, weight, bias, self.taps(weight.shape[1]), silu, self.kernels)

    def scan(self, name: Hashable, inputs: ScanInputs) -> Tensor:
        if self.scanner == "triton":
            from ft.kernels.triton.scan import scan_table

            return scan_table(inputs, self._table)
        if self.scanner == "c":
            return in_c.scan(inputs, self._chunks.table)

        def twin(*tensors: Tensor) -> Tensor:
            return scan(ScanInputs(*tensors), self._chunks.levels)[0]

        # Its intermediate results are several times its inputs, so they are made again.
        return checkpoint(twin, *inputs, use_reentrant=False, preserve_rng_state=False)

    def taps(self, width: int) -> Taps:
        if width not in self._taps:
            self._taps[width] = Taps(self.positions, width)
        return self._taps[width]

    @cached_property
    def _chunks(self) -> Chunks:
        assert isinstance(self.tree, Segments)
        return Chunks(self.tree, self.positions.device)

    @cached_property
    def _table(self) -> Tensor:
        if isinstance(self.tree, Tensor):
            return self.tree
        return to_device(chunk_table(self.tree).values, self.positions.device)
