"""Segments in the form that variable-length kernels take.

Each segment is one sequence whose keys are its ancestors' and then its own. These kernels align the causal mask
to the bottom right, so the ancestors are all visible.
"""

from collections.abc import Callable
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ft.engine.attention.tables import Attend, Tables
from ft.engine.core.batch import Segments, rows_at, to_device

Kernel = Callable[..., Tensor]


class Sequences(NamedTuple):
    query_offsets: Tensor
    key_offsets: Tensor
    most_queries: int
    most_keys: int
    window: int | None
    key_index: Tensor | None = None

    @classmethod
    def of(cls, segments: Segments, window: int | None, device: torch.device) -> "Sequences":
        counts = segments.lengths, [len(keys) for keys in segments.keys]
        queries, keys = (to_device(list(accumulate(each, initial=0)), device, torch.int32) for each in counts)
        index = to_device(np.concatenate(segments.keys), device) if segments.shares_prefixes else None
        return cls(queries, keys, max(counts[0]), max(counts[1]), window, index)

    @classmethod
    def prepare(cls, kernel: Kernel, segments: Segments, _: Any, window: int | None, device: Any, dtype: Any) -> Attend:
        """A backend's `prepare`, for a kernel that takes the sequences as its first argument."""
        return partial(library_call, partial(kernel, cls.of(segments, window, device)))

    @classmethod
    def prepare_static(cls, kernel: Kernel, tables: Tables, window: int | None) -> Attend:
        assert tables.offsets is not None
        offsets, longest = tables.offsets.int(), tables.layout.longest
        return partial(library_call, partial(kernel, cls(offsets, offsets, longest, longest, window)))

    @property
    def keys_before(self) -> int:
        """How many keys before its own a query sees. -1 is all."""
        return self.window - 1 if self.window and self.window < self.most_keys else -1

    def gather(self, x: Tensor, heads: int | None = None) -> Tensor:
        """Puts keys or values in the order that the kernel reads them, repeated to `heads` if that is given."""
        x = x if self.key_index is None else rows_at(x, self.key_index)
        return x if heads in (None, x.shape[1]) else x.repeat_interleave((heads or 0) // x.shape[1], dim=1)


def library_call(
    kernel: Kernel, query: Tensor, key: Tensor, value: Tensor, scale: float, cap: float | None, sinks: Tensor | None
) -> Tensor:
    """Calls a kernel that has no sinks, and needs keys and values of one size. Zeros fill up the narrower."""
    if sinks is not None:
        raise NotImplementedError("this backend has no sinks")
    if key.shape[2] == value.shape[2]:
        return kernel(query, key, value, scale, cap)
    size = max(key.shape[2], value.shape[2])
    widened = (x if x.shape[2] == size else F.pad(x, (0, size - x.shape[2])) for x in (query, key, value))
    return kernel(*widened, scale, cap)[..., : value.shape[2]]
