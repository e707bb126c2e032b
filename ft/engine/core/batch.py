"""The types that carry examples to the model: `Step`, `Segments` and `Batch`."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ft.engine.core.example import Example
from ft.kernels.sample import unpacked

Group = tuple[Example, ...]


def to_device(values: Tensor | np.ndarray | Sequence[Any], device: torch.device | str, dtype: Any = None) -> Tensor:
    """Copies to the device through pinned memory, so that the host does not wait for the GPU's queue."""
    tensor = torch.as_tensor(values, dtype=dtype)
    is_upload = tensor.is_cpu and torch.device(device).type == "cuda"
    return tensor.pin_memory().to(device, non_blocking=True) if is_upload else tensor.to(device)


def rows_at(x: Tensor, places: Tensor) -> Tensor:
    """`x[places]`, in the form whose backward pass sums a repeated place in a fixed order on this device."""
    return x[places] if x.is_cuda else x.index_select(0, places)


@dataclass(frozen=True)
class StepRow:
    """A row of the data. `original` has its `prompt` and `columns` as the file had them, if rewards need those."""

    index: int
    where: str
    original: dict[str, Any]


@dataclass(frozen=True)
class Step:
    """What one optimizer step learns from. The examples of a group stay in one micro-batch."""

    number: int
    rows: tuple[StepRow, ...]
    groups: tuple[Group, ...]

    @classmethod
    def of(cls, examples: Iterable[Example], number: int = 0, rows: tuple[StepRow, ...] = ()) -> "Step":
        """A step whose examples need not stay together."""
        return cls(number, rows, tuple((example,) for example in examples))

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

    @cached_property
    def reach(self) -> np.ndarray:
        """For each token, the end of the run of tokens that see it: the rest of its segment and all below that.

        This describes the whole tree, because a segment's descendants follow it without a gap.
        """
        ends = [start + length for start, length in zip(self.starts, self.lengths, strict=True)]
        sizes = list(self.lengths)
        for index, parent in reversed(list(enumerate(self.parents))):
            if parent >= 0:
                ends[parent], sizes[parent] = max(ends[parent], ends[index]), sizes[parent] + sizes[index]
        if any(end - start != size for start, end, size in zip(self.starts, ends, sizes, strict=True)):
            raise ValueError("the segments are not in depth-first order")
        return np.repeat(ends, self.lengths)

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
    groups: tuple[Group, ...]
    places: tuple[np.ndarray, ...] = ()  # for each example, the flat place of each of its tokens
    taken: np.ndarray | None = None  # if it is one process's slice of a batch: which of that one's targets it has

    @cached_property
    def examples(self) -> tuple[Example, ...]:
        return tuple(example for group in self.groups for example in group)

    def sum_by_side(self, values: Tensor) -> Tensor:
        """Sums a value for each target into [side, group]. Side 1 is the rejected or bad answer."""
        slots = [each.side * len(self.groups) + index for index, group in enumerate(self.groups) for each in group]
        sums = torch.stack([part.sum() for part in values.split([each.supervised_tokens for each in self.examples])])
        return values.new_zeros(2 * len(self.groups)).index_add(0, to_device(slots, values.device), sums).view(2, -1)

    def of_own_targets(self, values: Tensor) -> Tensor:
        """From a value for each of the examples' targets, those for `targets`."""
        return values if self.taken is None else values[to_device(self.taken, values.device)]

    def keep_mask(self, rows: slice, vocabulary: int) -> Tensor | None:
        """The candidates that these targets were drawn from, as a boolean [targets, vocabulary]. None if all were."""
        if not (kept := self._kept[rows]):
            return None
        bits = np.zeros((len(kept), -(-vocabulary // 8)), np.uint8)
        for row, own in zip(bits, kept, strict=True):
            if own.dtype == np.uint8:
                row[: len(own)] = own[: len(row)]
            else:
                np.bitwise_or.at(row, own >> 3, (1 << (own & 7)).astype(np.uint8))
        return unpacked(to_device(bits, self.targets.device), vocabulary)

    @property
    def has_keep_mask(self) -> bool:
        return bool(self._kept)

    @cached_property
    def _kept(self) -> list[np.ndarray]:
        kept = [ids for example in self.examples for ids in example.kept or ()]
        return [kept[index] for index in self.taken] if kept and self.taken is not None else kept

    @property
    def computed_tokens(self) -> int:
        return self.input_ids.numel()

    def to(self, device: torch.device) -> "Batch":
        tensors: dict[str, Any] = {
            name: to_device(x, device) for name, x in vars(self).items() if isinstance(x, Tensor)
        }
        return replace(self, **tensors)
