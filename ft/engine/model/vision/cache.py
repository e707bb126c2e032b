"""Keeps what a frozen tower has made of each picture: the latest in memory, and in a run all that fit on disk."""

import os
import shutil
import tempfile
import weakref
from collections.abc import Hashable
from contextlib import suppress
from typing import IO

import torch
from safetensors.torch import load, save
from torch import Tensor

from ft.cache import cache_folder
from ft.engine.core.batch import to_device
from ft.engine.core.facts import RECENT_FEATURE_BYTES
from ft.errors import UserError, quoted
from ft.recipes.units import size_in_bytes

_LIMIT_VARIABLE, _USUAL_LIMIT = "FT_FEATURE_CACHE", 20 * 10**9
Tensors = dict[str, Tensor]


class FeatureCache:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._recent: dict[Hashable, Tensors] = {}
        self._stored: dict[Hashable, tuple[int, int]] = {}
        self._file: IO[bytes] | None = None
        self._room = 0

    def keep_on_disk(self, processes: int) -> None:
        """The file has no name, so it goes with the process however that ends. `processes` share the limit."""
        stated = os.environ.get(_LIMIT_VARIABLE)
        limit = 0 if stated == "0" else size_in_bytes(stated) if stated else _USUAL_LIMIT
        if limit is None:
            raise UserError(_LIMIT_VARIABLE, f"{quoted(stated)} is not a size", "give one such as `5GB`, or 0")
        with suppress(OSError):  # then they are computed each time
            (folder := cache_folder("features")).mkdir(parents=True, exist_ok=True)
            self._file = tempfile.TemporaryFile(dir=folder, buffering=0)  # noqa: SIM115
            weakref.finalize(self, self._file.close)
            self._room = min(limit, shutil.disk_usage(folder).free // 2) // processes

    def __contains__(self, key: Hashable) -> bool:
        return key in self._recent or key in self._stored

    def __getitem__(self, key: Hashable) -> Tensors:
        if (tensors := self._recent.pop(key, None)) is None:
            assert self._file is not None
            start, size = self._stored[key]
            self._file.seek(start)
            tensors = {name: to_device(x, self._device) for name, x in load(self._file.read(size)).items()}
        self._remember(key, tensors)
        return tensors

    def __setitem__(self, key: Hashable, tensors: Tensors) -> None:
        self._remember(key, tensors)
        if self._file and _size(tensors) <= self._room:
            data, start = save({name: x.cpu() for name, x in tensors.items()}), self._file.seek(0, os.SEEK_END)
            room, self._room = self._room, 0
            with suppress(OSError):
                if self._file.write(data) == len(data):
                    self._stored[key], self._room = (start, len(data)), room - len(data)

    def _remember(self, key: Hashable, tensors: Tensors) -> None:
        self._recent[key] = tensors
        excess = sum(map(_size, self._recent.values())) - RECENT_FEATURE_BYTES
        while excess > 0 or len(self._recent) > 256:
            excess -= _size(self._recent.pop(next(iter(self._recent))))


def _size(tensors: Tensors) -> int:
    return sum(x.nbytes for x in tensors.values())
