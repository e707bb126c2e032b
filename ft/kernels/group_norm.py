"""RMSNorm over groups of a row's columns, with a SiLU gate before or after it, as recurrent layers have."""

from typing import NamedTuple

import torch
from torch import Tensor

from ft.kernels.dispatch import Implementation
from ft.kernels.gated import gated
from ft.kernels.rms_norm import Norm, rms_norm


class GroupNorm(NamedTuple):
    """`weight` has a value for each column, or for each column of a group. A number is the weight of them all."""

    size: int
    eps: float
    weight: Tensor | float
    gates_first: bool = False


def group_norm(x: Tensor, gate: Tensor | None, norm: GroupNorm, parts: Implementation = "torch") -> Tensor:
    """`x` and `gate` are [tokens, columns]. `parts` implements the norm and the gate."""
    if gate is not None and norm.gates_first:
        x = gated(gate, x, "silu", parts)
    groups = x.unflatten(1, (-1, norm.size))
    if isinstance(norm.weight, Tensor) and len(norm.weight) == norm.size:
        x = rms_norm(groups, Norm(norm.weight, norm.eps), parts).flatten(1)
    elif isinstance(norm.weight, Tensor):
        normed = rms_norm(groups, _even(x, norm, 1.0), parts)
        x = (normed.flatten(1) * norm.weight).to(x.dtype)
    else:
        x = rms_norm(groups, _even(x, norm, norm.weight), parts).flatten(1)
    return x if gate is None or norm.gates_first else gated(gate, x, "silu", parts)


def _even(x: Tensor, norm: GroupNorm, weight: float) -> Norm:
    return Norm(x.new_full((norm.size,), weight, dtype=torch.float32), norm.eps)
