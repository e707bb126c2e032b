"""Matrix products over groups of rows, with a matrix for each group. `ends` has the end of each group's rows.

These twins go through the groups one by one, so they read `ends` on the host. The Triton kernels do not.
"""

from collections.abc import Iterator
from itertools import pairwise

import torch
from torch import Tensor

from ft.kernels.dispatch import Implementation
from ft.kernels.products import multiply


def multiply_groups(
    rows: Tensor, matrices: Tensor, ends: Tensor, into: Tensor | None = None, parts: Implementation = "torch"
) -> Tensor:
    """Each group's rows times its matrix, added to `into` if that is given. `parts` implements the products."""
    result = rows.new_empty(len(rows), matrices.shape[2]) if into is None else into
    for group, own in groups_with_rows(ends):
        place = {"out" if into is None else "into": result[own]}
        multiply(rows[own], matrices[group], parts, scale=1.0, **place)
    return result


def sum_outer_products(left: Tensor, right: Tensor, ends: Tensor, parts: Implementation = "torch") -> Tensor:
    """`left.T @ right` over each group's rows, in float32. It is the gradient of the groups' matrices."""
    result = left.new_zeros(len(ends), left.shape[1], right.shape[1], dtype=torch.float32)
    for group, own in groups_with_rows(ends):
        multiply(left[own].T, right[own], parts, into=result[group])
    return result


def groups_with_rows(ends: Tensor) -> Iterator[tuple[int, slice]]:
    spans = enumerate(pairwise([0, *ends.tolist()]))
    return ((group, slice(start, end)) for group, (start, end) in spans if end > start)
