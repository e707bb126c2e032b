"""Treats a sharded tensor (a DTensor) and an ordinary one alike."""

import math
from typing import Any

import torch
from torch import Tensor


def is_sharded(tensor: Any) -> bool:
    return hasattr(tensor, "placements")


def local(tensor: Any) -> Tensor:
    """Returns this rank's shard, detached and not copied."""
    return tensor._local_tensor.detach() if is_sharded(tensor) else tensor.detach()


def full_tensor(tensor: Any) -> Tensor:
    """Gathers the full tensor. It is a collective, so every rank must call it."""
    return tensor.detach().full_tensor() if is_sharded(tensor) else tensor.detach()


def axes_of(tensor: Any) -> tuple[str, ...]:
    """The names of the mesh's axes that a tensor lies on."""
    return tensor.device_mesh.mesh_dim_names if is_sharded(tensor) else ()


def count_parts(tensor: Any) -> int:
    return math.prod(count for _, _, count in _cuts(tensor))


def nth_part(values: Tensor, axis: int, index: int, count: int) -> Tensor:
    """One of `count` parts, as DTensor cuts them. The last may be shorter, or empty."""
    length = values.shape[axis]
    size = -(-length // count)
    start = min(index * size, length)
    return values.narrow(axis, start, min(size, length - start))


def local_part(values: Tensor, like: Any) -> Tensor:
    """Returns the view of `values` that corresponds to this rank's shard of `like`."""
    for cut in _cuts(like):
        values = nth_part(values, *cut)
    return values


def copy_into(tensor: Any, values: Tensor) -> None:
    local(tensor).copy_(local_part(values, tensor))


def sharded_like(like: Any, own: Tensor) -> Tensor:
    """A tensor that is sharded as `like` is, with `own` for this rank's shard. That may lie off the mesh's device."""
    if not is_sharded(like):
        return own
    tensor: Any = torch.empty_like(like, device=own.device)
    tensor._local_tensor.data = own
    return tensor


def shared_input(x: Tensor, mesh: Any) -> Tensor:
    """Returns `x` unchanged, with a gradient that is summed across ranks."""
    from torch.distributed.tensor import DTensor, Partial, Replicate

    return DTensor.from_local(x, mesh, [Replicate()]).to_local(grad_placements=[Partial()])


def _cuts(tensor: Any) -> list[tuple[int, int, int]]:
    """Each cut's axis, this rank's part and the count of parts. The mesh's last axis is cut first."""
    if not is_sharded(tensor):
        return []
    mesh = tensor.device_mesh
    cuts = zip(tensor.placements, mesh.get_coordinate(), mesh.shape, strict=True)
    return [(placement.dim, index, count) for placement, index, count in cuts if hasattr(placement, "dim")][::-1]
