"""The job's processes as one grid, ddp x fsdp x context x tensor, and the views of it that each split needs.

Neighbours in rank share a machine, so the axes that exchange the most come last. Making a view is a collective.
"""

from functools import cached_property

import torch
from torch.distributed.device_mesh import DeviceMesh

from ft.engine.core.mesh import MeshSizes


class Mesh:
    def __init__(self, sizes: MeshSizes, device_type: str) -> None:
        self.sizes, self._device_type = sizes, device_type
        self._ranks = torch.arange(sizes.processes).view(sizes.data, sizes.context, sizes.tensor)

    @cached_property
    def weights(self) -> DeviceMesh:
        """Where the layers' weights lie. The processes that split a row also share the shards of `fsdp`."""
        ranks = self._ranks.view(-1, self.sizes.shards, self.sizes.tensor)
        return DeviceMesh(self._device_type, ranks, mesh_dim_names=("copies", "shards", "tensor"))

    @cached_property
    def tensor(self) -> DeviceMesh:
        return self.weights["tensor"]

    @cached_property
    def shards(self) -> DeviceMesh:
        return self.weights["copies", "shards"] if self.sizes.ddp > 1 else self.weights["shards"]

    @cached_property
    def context(self) -> DeviceMesh:
        return DeviceMesh(self._device_type, self._ranks, mesh_dim_names=("data", "context", "tensor"))["context"]

    @cached_property
    def experts(self) -> DeviceMesh:
        """Where the routed experts lie. Processes along `expert` have different rows."""
        size = self.sizes.expert
        ranks = self._ranks.view(self.sizes.data // size, size, -1).transpose(1, 2).reshape(-1, size)
        return DeviceMesh(self._device_type, ranks, mesh_dim_names=("copies", "expert"))
