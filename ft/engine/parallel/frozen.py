"""`fsdp` for frozen weights. They have no gradient, so a layer is just a block of bytes, whatever its format.

Each process keeps one run of every block. Layers take turns in a few slots, as streamed weights do, and an all-gather
fills a slot.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from ft.engine.device.disk import drop_pages, to_disk
from ft.engine.device.pinned import pinned_bytes
from ft.engine.device.resident import release_old_place
from ft.engine.model.quantize import move_packed
from ft.engine.model.streaming import ALIGNMENT, NAN_BYTE, SLOTS, WeightStream, byte_starts, streamed_by_layer


class GatheredLayers(WeightStream):
    """`sources` has the values of weights that are empty so far. With `offloads`, the shards stay off the device.

    All processes must enter the same layers in the same order.
    """

    def __init__(
        self,
        layers: Sequence[nn.Module],
        mesh: DeviceMesh,
        device: torch.device,
        sources: Mapping[Tensor, Tensor],
        *,
        offloads: bool,
    ) -> None:
        super().__init__(layers)
        self._group, self._rank, self._processes = mesh.get_group(), mesh.get_local_rank(), mesh.size()
        by_layer, unit = streamed_by_layer(layers), ALIGNMENT * self._processes
        sizes = [-(-max(1, byte_starts(tensors)[-1]) // unit) * unit for tensors in by_layer]
        slots = [torch.empty(max(sizes[at::SLOTS], default=0), dtype=torch.uint8, device=device) for at in range(SLOTS)]
        self._places = [slots[index % SLOTS][:size] for index, size in enumerate(sizes)]
        self.shards = []
        for tensors, place in zip(by_layer, self._places, strict=True):
            shard = self._take_shard(tensors, place, sources)
            self.shards.append(_offloaded(shard, device) if offloads else shard.to(device))
        self._side = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._held: list[int | None] = [None] * SLOTS  # the layer in each slot
        self._filling: list[Any] = [None] * SLOTS  # the all-gather that is under way

    def enter(self, index: int, following: int) -> None:
        self._gather(index)
        self._wait(index % SLOTS)
        if self.prefetches and 0 <= following < len(self.shards):
            self._gather(following)

    def leave(self, index: int) -> None:
        if not self.prefetches:  # the plain side of the comparison must not find what an earlier gather left
            self._places[index].fill_(NAN_BYTE)
            self._held[index % SLOTS] = None

    def _gather(self, index: int) -> None:
        slot, place, shard = index % SLOTS, self._places[index], self.shards[index]
        if self._held[slot] == index:
            return
        self._wait(slot)
        with self._beside_the_pass():
            own = place.chunk(self._processes)[self._rank].copy_(shard, non_blocking=True)
            self._filling[slot] = dist.all_gather_into_tensor(place, own, self._group, async_op=True)
        self._held[slot] = index
        drop_pages(shard)

    def _wait(self, slot: int) -> None:
        if self._filling[slot] is not None:
            self._filling[slot].wait()
            self._filling[slot] = None

    @contextmanager
    def _beside_the_pass(self) -> Iterator[None]:
        if self._side is None:
            yield
            return
        self._side.wait_stream(torch.cuda.current_stream())  # which has all the work of the slot's last layer
        with torch.cuda.stream(self._side):
            yield

    def _take_shard(self, tensors: Sequence[Tensor], place: Tensor, sources: Mapping[Tensor, Tensor]) -> Tensor:
        """Returns this process's run of the tensors' bytes, and leaves each tensor a view of `place`."""
        shard = torch.zeros(len(place) // self._processes, dtype=torch.uint8)
        begin = self._rank * len(shard)
        for tensor, start in zip(tensors, byte_starts(tensors), strict=False):
            first, end = max(start, begin), min(start + tensor.nbytes, begin + len(shard))
            if first < end:
                own = shard[first - begin : end - begin].view(tensor.dtype)
                values = sources.get(tensor, tensor.data).reshape(-1)
                own.copy_(values.narrow(0, (first - start) // tensor.itemsize, len(own)))
            move_packed(tensor, place[start : start + tensor.nbytes].view(tensor.dtype).view(tensor.shape))
        release_old_place(len(place))
        return shard


def _offloaded(shard: Tensor, device: torch.device) -> Tensor:
    return to_disk(shard) if device.type == "cpu" else pinned_bytes(len(shard)).copy_(shard)
