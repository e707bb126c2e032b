from torch import Tensor

from ft.kernels.c.dequantize import dequantize
from ft.kernels.grouped import groups_with_rows
from ft.kernels.packed import Packed
from ft.kernels.products import multiply


def multiply_packed_groups(rows: Tensor, weight: Packed, ends: Tensor) -> Tensor:
    """Unpacks only the groups that have rows, each into the same memory."""
    stored = rows.new_empty(weight.shape[1:])
    matrix = stored if weight.is_transposed else stored.T
    out = rows.new_empty(len(rows), matrix.shape[1])
    for group, own in groups_with_rows(ends):
        codes = weight.state.of_rows(slice(group * len(stored), (group + 1) * len(stored)))
        dequantize(weight.values[group], codes, stored)
        multiply(rows[own], matrix, "c", out=out[own])
    return out
