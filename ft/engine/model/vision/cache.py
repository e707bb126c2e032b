"""Keeps what a frozen tower has made of each picture: the latest in memory, and in a run all that fit on disk."""

import os
import shutil
import tempfile
import weakref
from collections import deque
from collections.abc import Hashable
from concurrent.futures import Future, ThreadPoolExecutor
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

_LIMIT_VARIABLE = "FT_FEATURE_CACHE"
_USUAL_LIMIT = 20 * 10**9
_MOST_PENDING_WRITES = 32
_Stored = range | bytes  # a place in the file, or the bytes that could not be written there
Tensors = dict[str, Tensor]


class FeatureCache:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._recent: dict[Hashable, Tensors] = {}
        self._stored: dict[Hashable, Future[_Stored]] = {}
        self._latest_writes: deque[Future[_Stored]] = deque()
        self._disk = ThreadPoolExecutor(1, "feature-cache")  # the only thread that touches the file
        self._has_failed = False
        self._file: IO[bytes] | None = None
        self._room = 0

    def keep_on_disk(self, processes: int) -> None:
        """The file has no name, so it goes with the process however that ends. `processes` share the limit."""
        stated = os.environ.get(_LIMIT_VARIABLE)
        limit = 0 if stated == "0" else size_in_bytes(stated) if stated else _USUAL_LIMIT
        if limit is None:
            raise UserError(_LIMIT_VARIABLE, f"{quoted(stated)} is not a size", "give one such as `5GB`, or 0")
        with suppress(OSError):  # then they are computed each time
            folder = cache_folder("features")
            self._file = tempfile.TemporaryFile(dir=folder, buffering=0)  # noqa: SIM115
            weakref.finalize(self, self._file.close)
            self._room = min(limit, shutil.disk_usage(folder).free // 2) // processes

    def __contains__(self, key: Hashable) -> bool:
        return key in self._recent or key in self._stored

    def __getitem__(self, key: Hashable) -> Tensors:
        if (tensors := self._recent.pop(key, None)) is None:
            data = self._disk.submit(self._read, self._stored[key]).result()
            tensors = {name: to_device(x, self._device) for name, x in load(data).items()}
        self._remember(key, tensors)
        return tensors

    def __setitem__(self, key: Hashable, tensors: Tensors) -> None:
        """The host waits for neither the device nor the disk, unless it is far ahead of them."""
        self._remember(key, tensors)
        if not self._file or self._has_failed or _size(tensors) > self._room:
            return
        self._room -= _size(tensors)
        is_on_gpu = self._device.type == "cuda"
        on_host = {name: x.to("cpu", non_blocking=is_on_gpu) for name, x in tensors.items()}
        arrival = torch.cuda.current_stream().record_event() if is_on_gpu else None
        self._stored[key] = self._disk.submit(self._write, on_host, arrival)
        self._latest_writes.append(self._stored[key])
        if len(self._latest_writes) > _MOST_PENDING_WRITES:
            self._latest_writes.popleft().result()

    def _write(self, tensors: Tensors, arrival: torch.cuda.Event | None) -> _Stored:
        assert self._file is not None
        if arrival:
            arrival.synchronize()
        data = save(tensors)
        with suppress(OSError):
            start = self._file.seek(0, os.SEEK_END)
            if self._file.write(data) == len(data):
                return range(start, start + len(data))
        self._has_failed = True
        return data

    def _read(self, written: Future[_Stored]) -> bytes:
        assert self._file is not None
        if isinstance(stored := written.result(), bytes):
            return stored
        self._file.seek(stored.start)
        return self._file.read(len(stored))

    def _remember(self, key: Hashable, tensors: Tensors) -> None:
        self._recent[key] = tensors
        excess = sum(map(_size, self._recent.values())) - RECENT_FEATURE_BYTES
        while excess > 0 or len(self._recent) > 256:
            excess -= _size(self._recent.pop(next(iter(self._recent))))


def _size(tensors: Tensors) -> int:
    return sum(x.nbytes for x in tensors.values())
