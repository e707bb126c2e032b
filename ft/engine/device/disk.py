"""Tensors that a CPU keeps on disk. Their files have no name, so none is left behind however the process ends."""

import ctypes
import os
import shutil
import sys
from functools import cache
from pathlib import Path
from tempfile import TemporaryFile
from typing import TYPE_CHECKING

import psutil

from ft.cache import cache_root
from ft.errors import RunError
from ft.recipes.units import fitting_size

if TYPE_CHECKING:
    from torch import Tensor

_IN_MEMORY = ("tmpfs", "ramfs")
_OPEN_FILES = "/proc/self/fd"
_MADV_DONTNEED = 4


def offload_folder() -> Path | None:
    """The cache folder or else /var/tmp, if one of them is on a disk. /tmp often is not."""
    for candidate in (cache_root().resolve(), Path("/var/tmp")) if sys.platform == "linux" else ():
        places = (candidate, *candidate.parents)
        folder = next(filter(os.path.isdir, places))
        kind = next(filter(None, map(_file_systems().get, places)), None)
        if kind not in _IN_MEMORY and os.access(folder, os.W_OK):
            return folder
    return None


def free_disk() -> int:
    return shutil.disk_usage(folder).free if (folder := offload_folder()) else 0


def to_disk(tensor: "Tensor") -> "Tensor":
    """A copy that is mapped from a file. Its pages are resident only from their use until `drop_pages`."""
    import torch

    folder = offload_folder()
    values = tensor.detach().contiguous().view(-1).view(torch.uint8)
    try:
        with TemporaryFile(dir=folder) as file:
            file.write(values.numpy().data)  # a write to the mapping would end the process if the disk is full
            file.flush()
            mapped = torch.from_file(f"{_OPEN_FILES}/{file.fileno()}", True, len(values), dtype=torch.uint8)
    except OSError as error:
        raise RunError(
            f"Could not offload {fitting_size(len(values))} to {folder}: {error.strerror}.\n"
            "  fix: free some space there, or set FT_CACHE_DIR to a folder on another disk"
        ) from None
    return mapped.view(tensor.dtype).view(tensor.shape)


def is_on_disk(tensor: "Tensor") -> bool:
    return tensor.is_cpu and (tensor.untyped_storage().filename or "").startswith(_OPEN_FILES)


def drop_pages(tensor: "Tensor") -> None:
    """Takes a tensor of `to_disk` out of resident memory. It keeps its values. Any other is left alone."""
    if is_on_disk(tensor):
        storage = tensor.untyped_storage()
        _libc().madvise(ctypes.c_void_p(storage.data_ptr()), ctypes.c_size_t(storage.nbytes()), _MADV_DONTNEED)


@cache
def _file_systems() -> dict[Path, str]:
    return {Path(each.mountpoint): each.fstype for each in psutil.disk_partitions(all=True)}


@cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)
