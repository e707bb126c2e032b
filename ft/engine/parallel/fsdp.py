"""`fsdp` for weights that have gradients or are split already. PyTorch's FSDP2 gathers a layer when it runs."""

from collections.abc import Callable
from typing import Any, TypeVar

from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

T = TypeVar("T")


def shard(module: nn.Module, mesh: DeviceMesh, left_alone: set[nn.Parameter]) -> None:
    """Shards the module's weights with their gradients. Its inner units must have been sharded already."""
    fully_shard(module, mesh=mesh, reshard_after_forward=True, ignored_params=left_alone)


def shard_rest(module: nn.Module, mesh: DeviceMesh, left_alone: set[nn.Parameter]) -> Callable[..., Any]:
    """Shards what lies outside the layers. Returns a function that runs another with those weights gathered."""
    shard(root := _Root(module), mesh, left_alone)
    return root


class _Root(nn.Module):
    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, work: Callable[[], T]) -> T:
        return work()
