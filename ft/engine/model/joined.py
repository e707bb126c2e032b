"""Lays the linear layers of attention and MLP blocks out for `kernels/joined.py`.

A frozen weight moves into its joined matrix, and its module keeps a view. A packed or streamed one is joined anew for
each product. Trained weights stay in the flat buffer, and `refresh` copies them to where the products read them.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, partial
from itertools import accumulate
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from ft.engine.device.resident import release_old_place
from ft.engine.model.flat import FlatWeights
from ft.engine.model.linear import as_projection, is_lora_linear, packed_weight
from ft.kernels.adapter_gradients import Slot
from ft.kernels.dequantize import dequantize
from ft.kernels.dispatch import Implementation, pick
from ft.kernels.joined import Joined, Trained
from ft.kernels.packed import PackedMatrix
from ft.kernels.projections import Projection
from ft.kernels.refresh import Copy, copier

_RANK_MULTIPLE = 8
# A GPU's products are fastest over a depth that is a multiple of 64, and with rows that begin on 32 bytes.
_SPARE_MULTIPLE = {"out": 64, "back": 16}


class Block(NamedTuple):
    out: Joined
    back: Joined


class Blocks(Protocol):
    def block_of(self, module: nn.Module) -> Block | None:
        """The joined products of an attention or an MLP, if it has any."""


class SeveralAdapters(Protocol):
    """Adapters that lie side by side in the products, each for its own tokens."""

    def of(self, layer: nn.Module) -> Sequence[Projection]:
        """What each of them makes of this layer."""

    def foreign(self, owners: tuple[int, ...], tokens: int) -> Tensor:
        """[tokens, spare columns]: whether the column belongs to another adapter than the token does."""


class JoinedBlocks:
    """The joined products of each block. `layers` gives its input projections and its output projection."""

    def __init__(
        self,
        layers: Mapping[nn.Module, tuple[Sequence[Any], Any]],
        flat: FlatWeights,
        dtype: torch.dtype,
        implementation: Implementation,
        several: SeveralAdapters | None = None,
        *,
        is_streamed: bool = False,
    ) -> None:
        self.flat, self.dtype, self.implementation, self.several = flat, dtype, implementation, several
        self._is_streamed = is_streamed
        self.adapters: list[Tensor] = []
        self._values = flat.values
        self._copies: list[Copy] = []
        self._mirrors: list[tuple[slice, Tensor]] = []
        self.blocks = {
            block: Block(self._join(out, "out"), self._join([back], "back"))
            for block, (out, back) in layers.items()
            if self._can_join(out) and self._can_join([back])
        }
        self._copier = cache(lambda implementation: pick(copier, implementation)(self._copies))
        self._bare = {block: Block(*(each.without_adapters() for each in own)) for block, own in self.blocks.items()}

    def block_of(self, module: nn.Module) -> Block | None:
        return self.blocks.get(module)

    def refresh(self, values: Tensor) -> None:
        """Copies trained weights into the products. `values` is the flat buffer, or a snapshot of it."""
        self._values = values
        self._copier(self.implementation)(values)
        if self._mirrors:
            spans, mirrors = zip(*self._mirrors, strict=True)
            torch._foreach_copy_(mirrors, [values[span] for span in spans])

    @contextmanager
    def reading(self, values: Tensor | None) -> Iterator[None]:
        """Inside the block the products use `values`, or with None no adapters."""
        blocks, before = self.blocks, self._values
        if values is None:
            self.blocks = self._bare
        else:
            self.refresh(values)
        try:
            yield
        finally:
            self.blocks = blocks
            if values is not None:
                self.refresh(before)

    def _can_join(self, layers: Sequence[Any]) -> bool:
        if all(type(layer) is nn.Linear and layer.weight in self.flat.starts for layer in layers):
            weights = [layer.weight for layer in layers]
            span = self.flat.span(weights)
            return span.stop - span.start == sum(x.numel() for x in weights) and len(self.flat.runs(weights)) == 1
        if any(type(layer) is nn.Linear and layer.weight.dtype != self.dtype for layer in layers):
            return False  # it is frozen beside trained ones, and is saved with them: joining would round it
        projections = list(map(as_projection, layers))
        return all(each and (each.down is None or each.down in self.flat.starts) for each in projections)

    def _join(self, layers: Sequence[Any], way: str) -> Joined:
        if projections := [found for found in map(as_projection, layers) if found]:
            return self._frozen(layers, projections, way)
        return self._trained(layers)

    def _frozen(self, layers: Sequence[Any], projections: Sequence[Projection], way: str) -> Joined:
        bases = [layer.base_layer if is_lora_linear(layer) else layer for layer in layers]
        rows, inputs, several = _rows(bases), bases[0].in_features, self.several
        slots, adapters, owners = [], [], list[int]()
        for own, layer, projection in zip(rows, layers, projections, strict=True):
            for owner, each in enumerate(several.of(layer) if several else [projection]):
                if each.down is not None and each.up is not None:
                    places, rank = (self.flat.starts[each.down], self.flat.starts[each.up]), len(each.down)
                    slots.append(Slot(own.start, own.stop - own.start, len(owners), rank, *places, each.scale))
                    adapters += [each.down, each.up]
                    owners += [owner] * _rounded_up(rank, _RANK_MULTIPLE)
        is_for_gpu = self.implementation == "triton" or self.flat.values.is_cuda
        outputs, spare = rows[-1].stop, _rounded_up(len(owners), _SPARE_MULTIPLE[way] if is_for_gpu else 1)
        matrix, riding = self._matrix(bases, projections, spare, way)
        thin = self._zeros(spare, inputs) if way == "out" else self._zeros(outputs, spare)
        downs, ups = (thin, riding) if way == "out" else (riding, thin)
        for slot in slots:
            up = ups.narrow(0, slot.first_output, slot.outputs).narrow(1, slot.first_rank, slot.rank)
            down = downs.narrow(0, slot.first_rank, slot.rank)
            self._copies += [Copy(slot.down_at, down), Copy(slot.up_at, up, slot.scale)]
        self.adapters += adapters
        trained = Trained(self.flat.gradients, partial(self.flat.mark_used, adapters), tuple(slots)) if slots else None
        foreign = partial(several.foreign, (*owners, *[-1] * (spare - len(owners)))) if several else None
        bias = self._bias(bases, spare * (way == "back"))
        return Joined(inputs, outputs, spare, matrix, thin, bias, trained, foreign, _packed(projections, riding, way))

    def _matrix(
        self, bases: Sequence[Any], projections: Sequence[Projection], spare: int, way: str
    ) -> tuple[Callable[[], Tensor], Tensor]:
        """Returns a function that gives the joined matrix, and the part of it that holds the adapters."""
        rows, inputs = _rows(bases), bases[0].in_features
        outputs = rows[-1].stop
        shape = (outputs, inputs + spare) if way == "out" else (outputs + spare, inputs)

        def riding_in(matrix: Tensor) -> Tensor:
            return matrix[:, inputs:] if way == "out" else matrix[outputs:]

        if not self._is_streamed and all(type(base) is nn.Linear for base in bases):
            kept = self._zeros(*shape)
            for base, own in zip(bases, rows, strict=True):
                base.weight.data = kept[own, :inputs].copy_(base.weight.data)
            if kept.is_cpu:
                release_old_place(kept.nbytes)
            return lambda: kept, riding_in(kept)
        riding = self._zeros(*riding_in(torch.empty(shape, device="meta")).shape)

        def unpacked() -> Tensor:
            matrix = riding.new_empty(shape)
            for base, each, own in zip(bases, projections, rows, strict=True):
                if packed := packed_weight(base):
                    pick(dequantize, self.implementation)(packed.values, packed.state, matrix[own, :inputs])
                else:
                    matrix[own, :inputs].copy_(each.weight())
            riding_in(matrix).copy_(riding)
            return matrix

        return unpacked, riding

    def _trained(self, layers: Sequence[Any]) -> Joined:
        """Joins fully trained layers, whose weights are contiguous in the flat buffer already."""
        flat, rows, first = self.flat, _rows(layers), layers[0].weight
        weights, shape = [layer.weight for layer in layers], (rows[-1].stop, first.shape[1])
        span, bias, mirror = flat.span(weights), self._bias(layers, 0), None
        if self.dtype != flat.values.dtype:
            mirror = self._zeros(*shape)
            self._mirrors.append((span, mirror.view(-1)))
        biases = []
        for layer, own in zip(layers, rows, strict=True):
            if bias is not None and layer.bias in flat.starts:
                self._copies.append(Copy(flat.starts[layer.bias], bias[None, own]))
                biases.append((own, flat.gradients[flat.span([layer.bias])]))
                weights.append(layer.bias)

        def matrix() -> Tensor:
            # From the module's weight, which `as_reference` points elsewhere.
            return first.data.as_strided(shape, first.stride()) if mirror is None else mirror

        gradient = flat.gradients[span].view(shape)
        trained = Trained(flat.gradients, partial(flat.mark_used, weights), (), gradient, tuple(biases))
        return Joined(shape[1], shape[0], 0, matrix, self._zeros(0), bias, trained)

    def _bias(self, layers: Sequence[Any], spare: int) -> Tensor | None:
        if all(layer.bias is None for layer in layers):
            return None
        parts = [self._zeros(layer.out_features) if layer.bias is None else layer.bias.data for layer in layers]
        return torch.cat([*parts, self._zeros(spare)]).to(self.dtype)

    def _zeros(self, *shape: int) -> Tensor:
        return self.flat.values.new_zeros(shape, dtype=self.dtype)


def _packed(projections: Sequence[Projection], riding: Tensor, way: str) -> PackedMatrix | None:
    weights = tuple(weight for each in projections if each.packed for weight in each.packed.weights)
    if len(weights) < len(projections):
        return None
    adapters = riding if riding.numel() else None
    return PackedMatrix(weights, beside=adapters) if way == "out" else PackedMatrix(weights, below=adapters)


def _rows(layers: Sequence[Any]) -> list[slice]:
    ends = accumulate(layer.out_features for layer in layers)
    return [slice(end - layer.out_features, end) for layer, end in zip(layers, ends, strict=True)]


def _rounded_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple
