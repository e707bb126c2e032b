import struct
from collections.abc import Sequence
from functools import cache

from torch import Tensor

from ft.kernels.adapter_gradients import Slot
from ft.kernels.c.library import call, strided


def add_gradients(
    gradients: Tensor, slots: Sequence[Slot], x: Tensor, low: Tensor, grad: Tensor, grad_low: Tensor
) -> None:
    if not x.dtype == low.dtype == grad.dtype == grad_low.dtype:
        raise NotImplementedError(f"it has inputs of {x.dtype} and gradients of {grad.dtype}")
    matrices = map(strided, (x, low, grad, grad_low))
    call("add_adapter_gradients", gradients, _packed(tuple(slots)), *matrices, len(slots), *x.shape)


@cache
def _packed(slots: tuple[Slot, ...]) -> bytes:
    return b"".join(struct.pack("6qd", *slot) for slot in slots)
