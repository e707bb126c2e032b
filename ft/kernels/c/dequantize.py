from ctypes import c_void_p
from typing import Any

from torch import Tensor

from ft.kernels import dequantize as twin
from ft.kernels.c.library import call, typed


def dequantize(packed: Tensor, state: Any, out: Tensor) -> None:
    if not isinstance(state, twin.Codes):
        twin.dequantize(packed, state, out)
        return
    tensors = packed.contiguous(), state.table, state.scales.contiguous(), state.scale_table, state.factors
    pointers = (None if each is None else c_void_p(each.data_ptr()) for each in tensors)
    call("decode", *pointers, typed(out), *out.shape, state.blocksize, state.in_a_byte)
