"""Host memory that a GPU can copy to and from while it computes. PyTorch's own rounds sizes up to powers of two."""

import mmap
import weakref
from typing import Any

import torch
from torch import Tensor

from ft.engine.device.detect import host_memory
from ft.errors import RunError
from ft.recipes.units import fitting_size

_HOST_RESERVE = 1 << 28  # pinned pages cannot be swapped, so a host without any others would end the process


def pinned_bytes(count: int) -> Tensor:
    """So many bytes of zeros."""
    if (free := host_memory()[1]) < count + _HOST_RESERVE:
        raise _host_is_full(count, f"it has {fitting_size(max(0, free))} free")
    try:
        memory = mmap.mmap(-1, count, access=mmap.ACCESS_COPY)
    except OSError as error:
        raise _host_is_full(count, str(error.strerror)) from None
    values, runtime = torch.frombuffer(memory, dtype=torch.uint8), torch.cuda.cudart()
    if code := int(runtime.cudaHostRegister(values.data_ptr(), count, 0)):
        raise _host_is_full(count, f"CUDA could not pin it, and gave error {code}")
    weakref.finalize(values.untyped_storage(), _unpin, runtime, values.data_ptr(), memory).atexit = False
    return values


def _unpin(runtime: Any, address: int, memory: mmap.mmap) -> None:
    """`memory` stays mapped until then. CUDA first lets the copies that are under way finish."""
    runtime.cudaHostUnregister(address)


def _host_is_full(count: int, cause: str) -> RunError:
    return RunError(
        f"Could not offload another {fitting_size(count)} to the host: {cause}.\n"
        "  fix: free some of the host's memory; or offload less, with shorter rows or `model.quantize: 4bit`"
    )
