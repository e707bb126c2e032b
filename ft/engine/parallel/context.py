"""Each process computes a slice of one flat row.

Wherever tokens meet, an all-to-all trades a slice of the tokens for a slice of the heads or channels. So attention,
convolutions and scans get the whole tree of segments, and run unchanged.
"""

from collections.abc import Hashable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from ft.engine.attention.segments import Attention
from ft.engine.core.batch import Batch, to_device
from ft.engine.core.mesh import key_repeats
from ft.engine.model.row_slice import RowSlice
from ft.engine.parallel.exchange import all_sum, all_to_all
from ft.engine.recurrence.tree import Recurrence
from ft.kernels.dispatch import product_dtype
from ft.kernels.scan import ScanInputs


class ContextSlice(RowSlice):
    """All slices have one length. What lies past the row's end is padding, which no other token sees."""

    def __init__(self, batch: Batch, mesh: DeviceMesh) -> None:
        self.mesh, self.tokens = mesh, batch.computed_tokens
        self.length = -(-self.tokens // mesh.size())
        self.start = self.length * mesh.get_local_rank()
        self._sources = batch.sources.numpy() - self.start
        self._own_targets = np.flatnonzero((self._sources >= 0) & (self._sources < self.length))

    def cut(self, by_token: Tensor) -> Tensor:
        return _padded(by_token[..., self.start : self.start + self.length], self.length, dim=-1)

    def among(self, places: np.ndarray) -> slice:
        return slice(*np.searchsorted(places, [self.start, self.start + self.length]))

    def own_batch(self, batch: Batch) -> Batch:
        """A slice without targets borrows the first, so that it too has a backward pass."""
        taken = self._own_targets if len(self._own_targets) else np.zeros(1, np.int64)
        device = batch.targets.device
        return replace(
            batch,
            input_ids=self.cut(batch.input_ids),
            position_ids=self.cut(batch.position_ids),
            sources=to_device(self._sources[taken].clip(0, self.length - 1), device),
            targets=batch.targets[to_device(taken, device)],
            taken=taken,
        )

    def attention(self, whole: Attention) -> Attention:
        return _SplitAttention(self, whole)

    def recurrence(self, whole: Recurrence) -> Recurrence:
        return _SplitRecurrence(self, whole)

    def for_all_targets(self, values: Tensor) -> Tensor:
        own = to_device(self._own_targets, values.device)
        return self.sum(values.new_zeros(len(self._sources), *values.shape[1:]).index_copy(0, own, values[: len(own)]))

    def sum(self, own: Tensor) -> Tensor:
        return all_sum(own, self.mesh)


class _Heads:
    """Deals out `count` heads, which share `keys` key heads. Where those do not divide among the processes, they are
    repeated, and then heads of zeros are added."""

    def __init__(self, row: ContextSlice, count: int, keys: int) -> None:
        self.row, self.count, self.processes = row, count, row.mesh.size()
        self.repeats = key_repeats(count, keys, self.processes)
        self.own_keys = -(-keys * self.repeats // self.processes)
        self.own = self.own_keys * count // (keys * self.repeats)

    def of_whole_row(self, x: Tensor) -> Tensor:
        """From [own tokens, heads, ...] to [tokens, own heads, ...]."""
        return self._exchanged(x, self.own)

    def keys_of_whole_row(self, x: Tensor) -> Tensor:
        return self._exchanged(x.repeat_interleave(self.repeats, dim=1) if self.repeats > 1 else x, self.own_keys)

    def of_own_tokens(self, x: Tensor) -> Tensor:
        """The way back."""
        by_process = _padded(x, self.processes * self.row.length, dim=0).unflatten(0, (self.processes, -1))
        return all_to_all(by_process, self.row.mesh).transpose(0, 1).flatten(1, 2)[:, : self.count].contiguous()

    def own_weights(self, by_head: Tensor | None) -> Tensor | None:
        if by_head is None:
            return None
        return _padded(by_head, self.processes * self.own, dim=0).split(self.own)[self.row.mesh.get_local_rank()]

    def _exchanged(self, x: Tensor, own: int) -> Tensor:
        by_process = _padded(x, self.processes * own, dim=1).unflatten(1, (self.processes, own)).transpose(0, 1)
        return all_to_all(by_process, self.row.mesh).flatten(0, 1)[: self.row.tokens]


@dataclass
class _SplitAttention:
    row: ContextSlice
    whole: Attention
    calls: int = 0

    def __call__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float,
        window: int | None,
        softcap: float | None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        self.calls += 1
        heads, dtype = _Heads(self.row, query.shape[1], key.shape[1]), product_dtype(query)
        query = heads.of_whole_row(query.to(dtype))
        key, value = (heads.keys_of_whole_row(x.to(dtype)) for x in (key, value))
        return heads.of_own_tokens(self.whole(query, key, value, scale, window, softcap, heads.own_weights(sinks)))


@dataclass
class _SplitRecurrence:
    row: ContextSlice
    whole: Recurrence
    calls: int = 0

    def convolve(self, name: Hashable, x: Tensor, weight: Tensor, bias: Tensor | None, silu: bool) -> Tensor:
        self.calls += 1
        channels = _Heads(self.row, len(weight), len(weight))
        own_weight = channels.own_weights(weight)
        assert own_weight is not None
        output = self.whole.convolve(name, channels.of_whole_row(x), own_weight, channels.own_weights(bias), silu)
        return channels.of_own_tokens(output)

    def scan(self, name: Hashable, inputs: ScanInputs) -> Tensor:
        heads = _Heads(self.row, inputs.value.shape[1], inputs.key.shape[1])
        query, key = map(heads.keys_of_whole_row, (inputs.query, inputs.key))
        value, log_decay, beta = map(heads.of_whole_row, (inputs.value, inputs.log_decay, inputs.beta))
        own = ScanInputs(query, key, value, log_decay, beta, heads.own_weights(inputs.skip))
        return heads.of_own_tokens(self.whole.scan(name, own))


def _padded(x: Tensor, size: int, dim: int) -> Tensor:
    """With zeros at the end of one dimension."""
    missing = list(x.shape)
    missing[dim] = size - x.shape[dim]
    return torch.cat([x, x.new_zeros(missing)], dim) if missing[dim] else x
