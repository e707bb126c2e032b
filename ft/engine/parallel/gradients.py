"""Makes each process's gradients those of the whole step.

A process's gradient is scaled so that the mean over all processes that hold the weight is the step's.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ft.engine.core.process_group import ProcessGroup
from ft.engine.core.sharding import axes_of, local
from ft.engine.model.flat import FlatWeights
from ft.engine.parallel.mesh import Mesh


@dataclass(frozen=True)
class Gradients:
    mesh: Mesh
    process_group: ProcessGroup
    partial: Collection[nn.Parameter]  # whole weights, of whose gradient each process along `tensor` has a part

    def reduce_flat(self, weights: Sequence[nn.Parameter], flat: FlatWeights) -> None:
        """One exchange, for weights that every process holds whole."""
        self._scale_partial()
        dist.all_reduce(flat.gradients.div_(self.process_group.size))
        flat.mark_used(self._used_anywhere(weights, [x in flat.used and x.grad is not None for x in weights]))

    def reduce_each(self, weights: Sequence[nn.Parameter]) -> None:
        """Equal gradients are averaged too, so that copies never drift."""
        self._scale_partial()
        pending = []
        for weight in self._used_anywhere(weights, [weight.grad is not None for weight in weights]):
            gradient = weight.grad = _placed_like(weight)
            if "expert" in axes_of(weight):
                local(gradient).div_(self.process_group.size)
            elif (group := self._left_to_average(weight)) and group.size() > 1:
                pending.append(dist.all_reduce(local(gradient).div_(group.size()), group=group, async_op=True))
        for work in pending:
            work.wait()

    def _scale_partial(self) -> None:
        if gradients := [local(weight.grad) for weight in self.partial if weight.grad is not None]:
            torch._foreach_mul_(gradients, self.mesh.sizes.tensor)

    def _used_anywhere(self, weights: Sequence[nn.Parameter], is_used: list[bool]) -> list[nn.Parameter]:
        by_weight = zip(*self.process_group.gather(is_used), strict=True)
        return [weight for weight, by_rank in zip(weights, by_weight, strict=True) if any(by_rank)]

    def _left_to_average(self, weight: nn.Parameter) -> Any:
        """FSDP has averaged over all but `tensor`. A weight that is split along that axis has no copies there."""
        axes = axes_of(weight)
        if "shards" in axes:
            return None if "tensor" in axes else self.mesh.tensor.get_group()
        return self.mesh.weights.get_group("copies") if "tensor" in axes else dist.group.WORLD


def _placed_like(weight: Any) -> Tensor:
    """An embedding's gradient comes whole, and an expert's is yet to be summed over its copies."""
    if weight.grad is None:
        return torch.zeros_like(weight)
    return weight.grad.redistribute(placements=weight.placements) if axes_of(weight) else weight.grad
