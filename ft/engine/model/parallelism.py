"""The few places where a step depends on how processes divide the work. `Parallelism` itself is one process."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ft.engine.core.batch import Group
from ft.engine.core.process_group import SINGLE_PROCESS, ProcessGroup
from ft.engine.core.sharding import is_sharded, local
from ft.engine.data.assign import assign_rows

T = TypeVar("T")


class Parallelism:
    is_data_parallel = False  # else every process computes every row
    is_sharded = False  # then a pass involves all processes, and one of them cannot redo it alone

    def __init__(self, process_group: ProcessGroup = SINGLE_PROCESS) -> None:
        self.process_group = process_group

    @property
    def data_parallel_size(self) -> int:
        """How many processes' gradients are averaged."""
        return self.process_group.size if self.is_data_parallel else 1

    @property
    def data_parallel_rank(self) -> int:
        return self.process_group.rank % self.data_parallel_size

    def local_indices(self, groups: Sequence[Group], share_prefixes: bool) -> Sequence[int]:
        size = self.data_parallel_size
        return assign_rows(groups, size, share_prefixes)[self.data_parallel_rank] if size > 1 else range(len(groups))

    def gather(self, own: T) -> list[T]:
        """Gathers a value from each data-parallel rank. Call `finish_passes` first."""
        return self.process_group.gather(own) if self.is_data_parallel else [own]

    def sum(self, own: Tensor) -> Tensor:
        """Sums a tensor over the data-parallel ranks, in place and on the device. Call `finish_passes` first."""
        if self.data_parallel_size > 1:
            dist.all_reduce(own)
        return own

    def run(self, forward: Callable[[], T]) -> T:
        """Runs a forward pass. Every use of the weights goes through here, so that FSDP can gather them."""
        return forward()

    def finish_passes(self) -> None:
        """Says that this rank has no more passes to run. FSDP then joins the other ranks' remaining ones."""

    def reduce_gradients(self, weights: Sequence[nn.Parameter]) -> None:
        """Averages gradients across ranks. Call it once a step, after all its passes."""

    def norm(self, gradients: Sequence[Tensor]) -> Tensor:
        copies, shards = ([local(x) for x in gradients if is_sharded(x) == side] for side in (False, True))
        if not shards:
            return _norm(copies)
        square = _norm(shards).square()
        dist.all_reduce(square)
        return (square + _norm(copies).square()).sqrt() if copies else square.sqrt()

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


class ShardedParallelism(Parallelism):
    is_sharded = True

    @contextmanager
    def swapped_weights(self, weights: Sequence[Any], kept: Sequence[Tensor]) -> Iterator[None]:
        """Swaps the values and not the tensors, because FSDP and DTensor hold on to a shard's memory."""

        def exchange() -> None:
            for own, values in zip(map(local, weights), kept, strict=True):
                before = own.clone()
                own.copy_(values)
                values.copy_(before)

        exchange()
        try:
            yield
        finally:
            exchange()


def _norm(gradients: list[Tensor]) -> Tensor:
    # On a CPU, float32 norms of large tensors lose digits, because their sum is not pairwise.
    parts = [part for x in gradients for part in (x.flatten().split(1 << 16) if x.is_cpu else [x])]
    return torch.nn.utils.get_total_norm(parts, foreach=None if parts[0].device.type == "mps" else True)
