"""The types that carry tokens to the model: `Example`, `Step` and `Batch`."""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ft.engine.data.example import Example

Group = tuple[Example, ...]


@dataclass(frozen=True)
class Step:
    """What one optimizer step learns from. The examples of a group stay in one micro-batch."""

    number: int
    rows: tuple[int, ...]  # their indices in the data
    groups: tuple[Group, ...]

    @cached_property
    def examples(self) -> list[Example]:
        return [example for group in self.groups for example in group]

    @cached_property
    def tokens(self) -> int:
        return sum(map(len, self.examples))

    @cached_property
    def supervised_tokens(self) -> int:
        return sum(example.supervised_tokens for example in self.examples)


@dataclass(frozen=True)
class Segments:
    """How a flat row is cut. A segment attends causally to itself and its ancestors, which come before it."""

    lengths: tuple[int, ...]
    parents: tuple[int, ...]  # -1: none

    @cached_property
    def starts(self) -> tuple[int, ...]:
        return tuple(accumulate(self.lengths, initial=0))[:-1]

    @cached_property
    def keys(self) -> tuple[np.ndarray, ...]:
        """For each segment, the flat places that it can see, in order: its ancestors' and then its own."""
        keys: list[np.ndarray] = []
        for start, length, parent in zip(self.starts, self.lengths, self.parents, strict=True):
            own = np.arange(start, start + length)
            keys.append(own if parent < 0 else np.concatenate([keys[parent], own]))
        return tuple(keys)

    @cached_property
    def positions(self) -> np.ndarray:
        spans = zip(self.keys, self.lengths, strict=True)
        return np.concatenate([np.arange(len(keys) - length, len(keys)) for keys, length in spans])

    @property
    def shares_prefixes(self) -> bool:
        return max(self.parents) >= 0


@dataclass(frozen=True)
class Batch:
    """One forward pass: a flat row with `segments`, or a rectangle with `attention_mask`.

    The hidden state at flat place `sources[i]` predicts `targets[i]`. Targets are listed example by example.
    """

    input_ids: Tensor
    position_ids: Tensor
    segments: Segments | None
    attention_mask: Tensor | None
    sources: Tensor
    targets: Tensor
    examples: tuple[Example, ...]

    @property
    def computed_tokens(self) -> int:
        return self.input_ids.numel()

    def to(self, device: torch.device) -> "Batch":
        tensors: dict[str, Any] = {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}
        return replace(self, **{name: value.to(device, non_blocking=True) for name, value in tensors.items()})
