"""Where activations wait between the forward and the backward pass: on a GPU's host, or on a CPU's disk."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from ft.engine.core.facts import STASH_BLOCK_BYTES
from ft.engine.device.disk import to_disk
from ft.engine.device.pinned import pinned_bytes

Take = Callable[[], list[Tensor]]  # gives the tensors back, once


class Stash(Protocol):
    def put(self, tensors: Sequence[Tensor]) -> Take:
        """What is put last should be taken first."""


def stash_for(device: torch.device) -> Stash:
    return DiskStash() if device.type == "cpu" else HostStash(device)


class DiskStash:
    def put(self, tensors: Sequence[Tensor]) -> Take:
        return [list(map(to_disk, tensors))].pop


class HostStash:
    """Copies run on a side stream. One entry leaves the device while the next is computed, and comes back likewise.

    The host's memory is a pool of equal blocks. All copies are on one stream, so a block can be reused at once.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.main_stream = torch.cuda.current_stream(device)
        self.stream = torch.cuda.Stream(device)
        self.free_blocks: list[Tensor] = []
        self._last: Callable[[], _Entry | None] = lambda: None

    def put(self, tensors: Sequence[Tensor]) -> Take:
        if previous := self._last():
            previous.leave_device()
        entry = _Entry(self, tensors, self._last)
        self._last = weakref.ref(entry)
        return entry.take

    def blocks_for(self, tensor: Tensor) -> list[Tensor]:
        count = -(-tensor.nbytes // STASH_BLOCK_BYTES)
        return [self.free_blocks.pop() if self.free_blocks else pinned_bytes(STASH_BLOCK_BYTES) for _ in range(count)]


class _Entry:
    def __init__(self, stash: HostStash, tensors: Sequence[Tensor], previous: Callable[[], "_Entry | None"]) -> None:
        self._stash, self._previous = stash, previous
        self._copied: Any = None
        self._blocks: list[list[Tensor]] = []
        self._layouts = [(each.shape, each.dtype) for each in tensors]
        self._on_device = [each.detach().contiguous() for each in tensors]
        self._blocks = list(map(stash.blocks_for, tensors))
        self._copy(to_host=True)

    def leave_device(self) -> None:
        self._wait()
        self._on_device = []

    def take(self) -> list[Tensor]:
        self._fetch()
        tensors = self._on_device
        self._release()
        if previous := self._previous():
            previous._fetch()
        return tensors

    def _fetch(self) -> None:
        if self._blocks and not self._on_device:
            device = self._stash.device
            self._on_device = [torch.empty(shape, dtype=dtype, device=device) for shape, dtype in self._layouts]
            self._copy(to_host=False)

    def _copy(self, *, to_host: bool) -> None:
        stream = self._stash.stream
        stream.wait_stream(self._stash.main_stream)
        with torch.cuda.stream(stream):
            for tensor, blocks in zip(self._on_device, self._blocks, strict=True):
                parts = tensor.view(-1).view(torch.uint8).split(STASH_BLOCK_BYTES)
                for part, block in zip(parts, blocks, strict=True):
                    target, source = (block[: len(part)], part) if to_host else (part, block[: len(part)])
                    target.copy_(source, non_blocking=True)
        self._copied = stream.record_event()

    def _wait(self) -> None:
        """The device's memory belongs to the main stream, which must neither read nor reuse it during a copy."""
        if self._copied is not None:
            self._stash.main_stream.wait_event(self._copied)
            self._copied = None

    def _release(self) -> None:
        self.leave_device()
        self._stash.free_blocks += [block for blocks in self._blocks for block in blocks]
        self._blocks = []

    __del__ = _release
