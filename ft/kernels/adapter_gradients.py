"""Adds the gradients of a joined product's adapters straight into the flat float32 buffer of gradients."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from ft.kernels.products import multiply


class Slot(NamedTuple):
    """One adapter in a joined product: its outputs, its spare columns, and where its two gradients begin."""

    first_output: int
    outputs: int
    first_rank: int
    rank: int
    down_at: int
    up_at: int
    scale: float


def add_gradients(
    gradients: Tensor,
    slots: Sequence[Slot],
    x: Tensor,
    low: Tensor,
    grad: Tensor,
    grad_low: Tensor,
) -> None:
    """`low` is `x @ A.T`, and `grad` is the gradient of the product's output."""
    width = x.shape[1]
    # With the wide matrix on the left, a CPU takes these in little over half the time.
    grad_downs = multiply(x.T, grad_low, "torch")
    for slot in slots:
        ranks = slice(slot.first_rank, slot.first_rank + slot.rank)
        gradients[slot.down_at :][: slot.rank * width].view(-1, width).add_(grad_downs[:, ranks].T)
        grad_up = gradients[slot.up_at :][: slot.outputs * slot.rank].view(-1, slot.rank)
        own = grad.narrow(1, slot.first_output, slot.outputs)
        multiply(own.T, low[:, ranks], "torch", into=grad_up, scale=slot.scale)
