"""Functions of many small positive semidefinite matrices at once. They are only products, so no device waits."""

import math

import torch
from torch import Tensor

TINY = 1e-30
_POWER_ROUNDS = 3  # each raises the matrix to the fourth power
_CLOSE_TO_ONE = 0.999


def largest_eigenvalues(matrices: Tensor) -> Tensor:
    """By power iteration, to about a percent. The result has the shape (count, 1, 1)."""
    power = _with_unit_trace(matrices)
    for _ in range(_POWER_ROUNDS):
        power = _with_unit_trace(torch.linalg.matrix_power(power, 4))
    return (power * matrices).sum((1, 2), keepdim=True).clamp_(min=TINY)


def inverse_roots(matrices: Tensor, damping: float) -> Tensor:
    """(M + damping * I)^(-1/2) by Newton-Schulz iteration, for matrices whose largest eigenvalue is 0 or about 1."""
    identity = torch.eye(matrices.shape[-1], device=matrices.device)
    headroom = 1.2  # the iteration needs every eigenvalue below 1
    root = (matrices + damping * identity) / headroom
    inverse = identity.expand_as(root)
    lowest = math.sqrt(damping / headroom)
    while lowest < _CLOSE_TO_ONE:
        # The cubic that lifts the interval from `lowest` to 1 the furthest.
        stretch = math.sqrt(3 / (1 + lowest + lowest**2))
        factor = torch.baddbmm(identity, inverse, root, beta=1.5 * stretch, alpha=-0.5 * stretch**3)
        root = root @ factor
        inverse = factor @ inverse
        lowest = 1.5 * stretch * lowest - 0.5 * (stretch * lowest) ** 3
    return inverse / math.sqrt(headroom)


def _with_unit_trace(matrices: Tensor) -> Tensor:
    traces = matrices.diagonal(dim1=1, dim2=2).sum(1).clamp_(min=TINY)
    return matrices / traces[:, None, None]
