"""Frozen weights that pass through the device a layer at a time.

Hooks on the layers bring each one's weights in, for its forward and for its backward pass. So every way to run the
model streams, and none needs to know of it.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import accumulate, chain
from typing import Any

import torch
from torch import Tensor, nn

from ft.engine.core.sharding import is_sharded
from ft.engine.device.disk import drop_pages, is_on_disk, to_disk
from ft.engine.device.pinned import pinned_bytes
from ft.engine.model.quantize import Unpack, move_packed

SLOTS = 2
ALIGNMENT = 256  # bytes
NAN_BYTE = 255


def stream_weights(network: nn.Module, layers: Sequence[nn.Module], device: torch.device) -> "WeightStream":
    """`network` has its adapter already, and the frozen weights of its layers are on the host."""
    stream = _MappedLayers(network, layers) if device.type == "cpu" else _SlotRing(layers, device)
    upload_unstreamed(network, layers, device)
    return stream


def upload_unstreamed(network: nn.Module, layers: Sequence[nn.Module], device: torch.device | str) -> None:
    streamed = set(chain(*streamed_by_layer(layers)))
    for tensor in _tensors_of(network):
        if tensor not in streamed and not is_sharded(tensor):
            tensor.data = tensor.data.to(device)


def is_worth_moving(tensor: Tensor) -> bool:
    """Vectors stay on the device, apart from the scales of packed weights."""
    return tensor.numel() > 1 and (tensor.ndim > 1 or not tensor.is_floating_point())


class WeightStream:
    """Unless it `prefetches`, it relies on nothing that it did before. That is the plain side of the comparison."""

    def __init__(self, layers: Sequence[nn.Module]) -> None:
        self.prefetches = False
        for index, layer in enumerate(layers):
            layer.register_forward_pre_hook(partial(self._before_forward, index))
            layer.register_forward_hook(partial(self._after_forward, index))

    def enter(self, index: int, following: int) -> None:
        """Makes a layer's weights readable. The `following` layer is likely to be next, if there is one."""
        raise NotImplementedError

    def leave(self, index: int) -> None:
        """Called after a layer's forward pass."""

    def _before_forward(self, index: int, *unused: Any) -> None:
        self.enter(index, index + 1)

    def _after_forward(self, index: int, layer: nn.Module, inputs: Any, outputs: Any) -> None:
        self.leave(index)
        # Autograd runs its nodes last to first, so the layer's follow this hook with no others between.
        for output in outputs if isinstance(outputs, tuple) else (outputs,):
            if isinstance(output, Tensor) and output.requires_grad:
                output.register_hook(lambda grad: self.enter(index, index - 1))


class _MappedLayers(WeightStream):
    """On a CPU every frozen matrix is mapped from disk, and can always be read. Its pages go once it has been."""

    def __init__(self, network: nn.Module, layers: Sequence[nn.Module]) -> None:
        super().__init__(layers)
        self._by_layer = streamed_by_layer(layers)
        frozen = {weight for weight in network.parameters() if not weight.requires_grad and is_worth_moving(weight)}
        self._tables = frozen.difference(*self._by_layer)
        self._resident: list[Tensor] = []
        for tensor in chain(self._tables, *self._by_layer):
            if not is_on_disk(tensor):
                move_packed(tensor, to_disk(tensor.data))
            drop_pages(tensor)

    def enter(self, index: int, following: int) -> None:
        for tensor in chain(self._resident, self._tables):
            drop_pages(tensor)
        self._resident = self._by_layer[index]


class _SlotRing(WeightStream):
    """On a GPU each layer's weights are one block of pinned bytes, and layers take turns in a few slots.

    A weight is for ever a view of one place in one slot. So whatever holds on to it, as autograd and bitsandbytes do,
    finds it there again when its layer is next entered.
    """

    def __init__(self, layers: Sequence[nn.Module], device: torch.device) -> None:
        super().__init__(layers)
        by_layer = streamed_by_layer(layers)
        sizes = [byte_starts(tensors)[-1] for tensors in by_layer]
        slots = [torch.empty(max(sizes[at::SLOTS], default=0), dtype=torch.uint8, device=device) for at in range(SLOTS)]
        self._places = [slots[index % SLOTS][:size] for index, size in enumerate(sizes)]
        self._homes = list(map(_move_to_slot, by_layer, self._places))
        self._stream = torch.cuda.Stream(device)
        self._held: list[int | None] = [None] * SLOTS  # the layer in each slot
        self._filled: list[Any] = [None] * SLOTS  # the event of a copy on the side stream
        for slot in slots:
            slot.record_stream(self._stream)

    def enter(self, index: int, following: int) -> None:
        if self.prefetches:
            self._prefetch(index)
        if (filled := self._filled[index % SLOTS]) is not None:
            torch.cuda.current_stream().wait_event(filled)
        if not self.prefetches:
            self._held[index % SLOTS] = None
            self._places[index].copy_(self._homes[index], non_blocking=True)
        elif 0 <= following < len(self._homes):
            self._prefetch(following)

    def leave(self, index: int) -> None:
        if not self.prefetches:  # a model that reads a layer's weights outside the layer must not seem right
            self._places[index].fill_(NAN_BYTE)

    def _prefetch(self, index: int) -> None:
        slot = index % SLOTS
        if self._held[slot] == index:
            return
        self._stream.wait_stream(torch.cuda.current_stream())  # which has all the work of the slot's last layer
        with torch.cuda.stream(self._stream):
            self._places[index].copy_(self._homes[index], non_blocking=True)
        self._held[slot] = index
        self._filled[slot] = self._stream.record_event()


def _move_to_slot(tensors: Sequence[Tensor], place: Tensor) -> Tensor:
    """Returns the tensors' values as pinned bytes, and leaves each tensor a view of `place`."""
    home = pinned_bytes(max(1, len(place)))[: len(place)]
    for tensor, start in zip(tensors, byte_starts(tensors), strict=False):
        span = slice(start, start + tensor.nbytes)
        home[span].view(tensor.dtype).view(tensor.shape).copy_(tensor.data)
        move_packed(tensor, place[span].view(tensor.dtype).view(tensor.shape))
    return home


def byte_starts(tensors: Sequence[Tensor]) -> list[int]:
    """Where each begins in a block of bytes, and where the last ends."""
    return list(accumulate((-(-each.nbytes // ALIGNMENT) * ALIGNMENT for each in tensors), initial=0))


def streamed_by_layer(layers: Sequence[nn.Module]) -> list[list[Tensor]]:
    """What several layers share is not streamed."""
    by_layer = [dict.fromkeys(_large_frozen_tensors(layer)) for layer in layers]
    counts = Counter(chain(*by_layer))
    return [[tensor for tensor in tensors if counts[tensor] == 1] for tensors in by_layer]


def _large_frozen_tensors(layer: nn.Module) -> Iterator[Tensor]:
    for tensor in chain(layer.parameters(), layer.buffers()):
        if is_worth_moving(tensor) and not (tensor.requires_grad or is_sharded(tensor)):
            yield tensor
    yield from (state.absmax for state in _packing_states(layer) if hasattr(state, "absmax"))


def _tensors_of(network: nn.Module) -> Iterator[Tensor]:
    yield from chain(network.parameters(), network.buffers())
    for state in _packing_states(network):
        if isinstance(state, Tensor):
            yield state
        else:
            parts = chain(vars(state).values(), vars(state.state2).values() if state.nested else ())
            yield from (part for part in parts if isinstance(part, Tensor))


def _packing_states(module: nn.Module) -> Iterator[Any]:
    """What bitsandbytes keeps beside packed weights: a `QuantState` for 4 bits, and a tensor of scales for 8."""
    states = [getattr(weight, name, None) for weight in module.parameters() for name in ("quant_state", "SCB")]
    states += [each.state for each in module.modules() if isinstance(each, Unpack)]
    return (state for state in states if state is not None)
