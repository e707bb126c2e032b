"""The few places where a step depends on how processes divide the work. `Parallelism` itself is one process."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ft.engine.core.batch import Batch, Group
from ft.engine.core.mesh import ONE_PROCESS, MeshSizes
from ft.engine.core.process_group import SINGLE_PROCESS, ProcessGroup
from ft.engine.data.assign import assign_rows
from ft.engine.model.row_slice import WHOLE_ROW, RowSlice

T = TypeVar("T")


class Parallelism:
    sizes: MeshSizes = ONE_PROCESS
    process_group: ProcessGroup = SINGLE_PROCESS
    row_group: ProcessGroup = SINGLE_PROCESS  # the processes that have the same rows as this one

    @property
    def is_sharded(self) -> bool:
        return self.sizes.is_sharded

    @property
    def shares_passes(self) -> bool:
        return self.sizes.shares_passes

    @property
    def data_parallel_size(self) -> int:
        return self.sizes.data

    @property
    def data_parallel_rank(self) -> int:
        return self.process_group.rank // self.row_group.size

    @property
    def token_rank(self) -> int:
        """Equal in processes that compute the same tokens."""
        return self.process_group.rank // self.sizes.tensor

    def local_indices(self, groups: Sequence[Group], share_prefixes: bool) -> Sequence[int]:
        size = self.data_parallel_size
        return assign_rows(groups, size, share_prefixes)[self.data_parallel_rank] if size > 1 else range(len(groups))

    def slice_of(self, batch: Batch) -> RowSlice:
        """This process's tokens of a batch, which must be on the host."""
        return WHOLE_ROW

    def gather(self, own: T) -> list[T]:
        """Gathers a value from each data-parallel rank. Call `finish_passes` first."""
        return self.process_group.gather(own)[:: self.row_group.size]

    def sum(self, own: Tensor) -> Tensor:
        """Sums a tensor over the data-parallel ranks, in place and on the device. Call `finish_passes` first."""
        return own

    def run(self, forward: Callable[[], T]) -> T:
        """Runs a forward pass. Every use of the weights goes through here, so that all processes can join it."""
        return forward()

    def finish_passes(self) -> None:
        """Says that this rank has no more passes to run. It then joins those of the others that need it."""

    def repeatable(self, layer: nn.Module) -> AbstractContextManager[None]:
        """Inside the block, a layer that is recomputed exchanges what it did the first time."""
        return nullcontext()

    def reduce_gradients(self, weights: Sequence[nn.Parameter]) -> None:
        """Averages gradients across ranks. Call it once a step, after all its passes."""

    def norm(self, gradients: Sequence[Tensor]) -> Tensor:
        # On a CPU, float32 norms of large tensors lose digits, because their sum is not pairwise.
        parts = [part for x in gradients for part in (x.flatten().split(1 << 16) if x.is_cpu else [x])]
        return torch.nn.utils.get_total_norm(parts, foreach=None if parts[0].device.type == "mps" else True)

    @contextmanager
    def swapped_weights(self, weights: Sequence[Any], kept: Sequence[Tensor]) -> Iterator[None]:
        """Gives this rank's part of the weights the `kept` values inside the block."""
        own = [weight.data for weight in weights]
        try:
            for weight, values in zip(weights, kept, strict=True):
                weight.data = values
            yield
        finally:
            for weight, data in zip(weights, own, strict=True):
                weight.data = data
