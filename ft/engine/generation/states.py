"""What the engine keeps of convolutional and recurrent layers, in place of keys and values.

A state is in float32: a convolution's last inputs, or a scan's matrix for each head.
"""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from itertools import accumulate

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ft.engine.core.batch import Segments, to_device
from ft.engine.generation.prefixes import Node
from ft.engine.recurrence.chunks import Chunks
from ft.engine.recurrence.lanes import chunk_table
from ft.kernels.convolution import convolve_one_token
from ft.kernels.dispatch import Implementation, pick
from ft.kernels.scan import ScanInputs, scan, scan_one_token


class RecurrentExtend:
    """A pass over new nodes. Each starts from its parent's states, and stores its own."""

    def __init__(self, nodes: Sequence[Node], device: torch.device, scanner: str) -> None:
        self.nodes = nodes
        self.device = device
        self.scanner = scanner
        self.calls = 0
        index_of: dict[Node | None, int] = {node: index for index, node in enumerate(nodes)}
        self.segments = Segments(tuple(len(x.tokens) for x in nodes), tuple(index_of.get(x.parent, -1) for x in nodes))
        self.lasts = [end - 1 for end in accumulate(self.segments.lengths)]
        self._sources: dict[int, Tensor] = {}

    def convolve(self, name: Hashable, x: Tensor, weight: Tensor, bias: Tensor | None, silu: bool) -> Tensor:
        self.calls += 1
        before = self._initial(name, x, weight.T.shape).flatten(0, 1)
        inputs, sources = torch.cat([x.float(), before]), self._sources_for(weight.shape[1])
        self._store(name, inputs[sources[self._last_places]])
        total = inputs.new_zeros(x.shape) if bias is None else bias.float().repeat(len(x), 1)
        for tap, own in zip(weight.float().T, sources.T, strict=True):
            total.addcmul_(inputs[own], tap)
        return (F.silu(total) if silu else total).to(x.dtype)

    def scan(self, name: Hashable, inputs: ScanInputs) -> Tensor:
        _, heads, size = inputs.value.shape
        initial = self._initial(name, inputs.value, (heads, inputs.key.shape[2], size))
        if self.scanner == "triton":
            from ft.kernels.triton.scan import scan_from

            table, last_chunks = self._table
            output, by_chunk = scan_from(inputs, table, initial)
            self._store(name, by_chunk.index_select(0, last_chunks).float())
            return output
        output, states = scan(inputs, self._chunks.levels, self._chunks.ranks_at(self.lasts), initial)
        assert states is not None
        self._store(name, states)
        return output

    @cached_property
    def _table(self) -> list[Tensor]:
        return [to_device(part, self.device) for part in chunk_table(self.segments, has_initial_states=True)]

    @cached_property
    def _last_places(self) -> Tensor:
        return to_device(self.lasts, self.device)

    @cached_property
    def _chunks(self) -> Chunks:
        return Chunks(self.segments, self.device)

    def _initial(self, name: Hashable, like: Tensor, shape: Sequence[int]) -> Tensor:
        """The states before each node whose parent is not in this pass."""
        zeros = like.new_zeros(tuple(shape), dtype=torch.float32)
        parents = [x.parent for x, parent in zip(self.nodes, self.segments.parents, strict=True) if parent < 0]
        return torch.stack([parent.states.get(name, zeros) for parent in parents if parent is not None])

    def _store(self, name: Hashable, states: Tensor) -> None:
        for node, own in zip(self.nodes, states, strict=True):
            node.states[name] = own.clone()

    def _sources_for(self, width: int) -> Tensor:
        """Each token's last inputs, as indices into the pass's own followed by the initial ones."""
        if width not in self._sources:
            windows: list[np.ndarray] = []
            initial = self.lasts[-1] + 1
            for start, last, parent in zip(self.segments.starts, self.lasts, self.segments.parents, strict=True):
                before = windows[parent][-1] if parent >= 0 else np.arange(initial, initial := initial + width)
                line = np.concatenate([before[1:], np.arange(start, last + 1)])
                windows.append(np.lib.stride_tricks.sliding_window_view(line, width))
            self._sources[width] = to_device(np.concatenate(windows), self.device)
        return self._sources[width]


class LaneStates:
    """The states of the running rows. As a `Recurrence` it takes one token of each, and a graph can hold that."""

    def __init__(self, lanes: int, kernels: Implementation) -> None:
        self.lanes = lanes
        self.kernels = kernels
        self.calls = 0
        self.stored: dict[Hashable, Tensor] = {}

    def load(self, first: int, nodes: Sequence[Node]) -> None:
        for name, state in nodes[0].states.items():
            own = self._of(name, state, state.shape)[first : first + len(nodes)]
            torch.stack([node.states[name] for node in nodes], out=own)

    @contextmanager
    def extended(self, tokens: Sequence[np.ndarray], device: torch.device, scanner: str) -> Iterator[RecurrentExtend]:
        """For a pass over several tokens of each of the first lanes, after which they have its states."""
        nodes = []
        for lane, own in enumerate(tokens):
            before = Node(None, own[:0], own[:0], 0, states={name: x[lane] for name, x in self.stored.items()})
            nodes.append(Node(before, own, own[:0], 0))
        yield RecurrentExtend(nodes, device, scanner)
        self.load(0, nodes)

    def of_lane(self, lane: int) -> dict[Hashable, Tensor]:
        return {name: stored[lane].clone() for name, stored in self.stored.items()}

    def convolve(self, name: Hashable, x: Tensor, weight: Tensor, bias: Tensor | None, silu: bool) -> Tensor:
        self.calls += 1
        window = self._of(name, x, weight.T.shape)[: len(x)]
        return pick(convolve_one_token, self.kernels)(x, weight, bias, window, silu)

    def scan(self, name: Hashable, inputs: ScanInputs) -> Tensor:
        rows, heads, size = inputs.value.shape
        states = self._of(name, inputs.value, (heads, inputs.key.shape[2], size))
        return pick(scan_one_token, self.kernels)(inputs, states[:rows])

    def _of(self, name: Hashable, like: Tensor, shape: Sequence[int]) -> Tensor:
        if name not in self.stored:
            self.stored[name] = like.new_zeros(self.lanes, *shape, dtype=torch.float32)
        return self.stored[name]
