import struct
from collections.abc import Callable, Sequence

from torch import Tensor

from ft.kernels.c.library import call, typed
from ft.kernels.refresh import Copy


def copier(copies: Sequence[Copy]) -> Callable[[Tensor], None]:
    table = b"".join(
        bytes(typed(target)) + struct.pack("3qd", start, *target.shape, scale) for start, target, scale in copies
    )
    return lambda values: call("refresh", table, values, len(copies))
