"""Collectives that have a backward pass."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh


def all_to_all(x: Tensor, mesh: DeviceMesh, sent: list[int] | None = None, received: list[int] | None = None) -> Tensor:
    """Sends a run of rows to each process, and joins those that come. Without counts, all runs are equally long."""
    return _AllToAll.apply(x, mesh.get_group(), sent, received)


def all_sum(x: Tensor, mesh: DeviceMesh) -> Tensor:
    """The sum over processes that all go on to compute the same loss from it. Their gradients are to be averaged."""
    return _AllSum.apply(x, mesh.get_group())


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Any, sent: list[int] | None, received: list[int] | None) -> Tensor:
        ctx.way_back = group, received, sent
        output = x.new_empty(len(x) if received is None else sum(received), *x.shape[1:])
        dist.all_to_all_single(output, x.contiguous(), received, sent, group)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _AllToAll.apply(grad, *ctx.way_back), None, None, None


class _AllSum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Any) -> Tensor:
        ctx.processes = group.size()
        total = x.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad * ctx.processes, None
