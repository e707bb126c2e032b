"""Cuts a batch's segments into the tree of chunks that the scans go through."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from ft.engine.core.batch import Segments, to_device
from ft.kernels.scan import CHUNK, Levels


class Chunks:
    """For the PyTorch and C scans. A chunk ends with its segment, or after `CHUNK` tokens."""

    def __init__(self, segments: Segments, device: torch.device) -> None:
        self.device = device
        ends = np.cumsum(segments.lengths)
        regular = [np.arange(start, end, CHUNK) for start, end in zip(segments.starts, ends, strict=True)]
        self.starts = np.concatenate(regular)
        self.lengths = np.diff(self.starts, append=ends[-1])
        self.parents = np.arange(len(self.starts)) - 1
        last_chunks = np.append(np.searchsorted(self.starts, ends) - 1, -1)
        self.parents[np.searchsorted(self.starts, segments.starts)] = last_chunks[list(segments.parents)]

    @cached_property
    def table(self) -> Tensor:
        return torch.from_numpy(np.stack([self.starts, self.lengths, self.parents], axis=1)).int()

    @cached_property
    def levels(self) -> Levels:
        order, counts = np.argsort(self._ranks), np.bincount(self._depths)
        offsets, tokens = np.arange(self.lengths.max()), self.lengths.sum()
        places = np.where(offsets < self.lengths[order, None], self.starts[order, None] + offsets, tokens)
        entries = np.argsort(places, axis=None, kind="stable")[:tokens]
        within_level = self._ranks - (np.cumsum(counts) - counts)[self._depths]
        parents = to_device(within_level[self.parents[order]], self.device).split(counts.tolist())
        return Levels(to_device(places, self.device), to_device(entries, self.device), counts.tolist(), parents)

    def ranks_at(self, places: Sequence[int]) -> list[int]:
        """Where in `levels` the chunks are that hold these flat places."""
        return self._ranks[np.searchsorted(self.starts, places, side="right") - 1].tolist()

    @cached_property
    def _depths(self) -> np.ndarray:
        depths = np.zeros(len(self.starts), np.int64)
        for index, parent in enumerate(self.parents):
            depths[index] = 0 if parent < 0 else depths[parent] + 1
        return depths

    @cached_property
    def _ranks(self) -> np.ndarray:
        return np.argsort(np.argsort(self._depths, kind="stable"))
