"""Spreads a plain model over the mesh, one split after another, and gives it the `Parallelism` that goes with that."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from ft.engine.core.batch import Batch
from ft.engine.core.mesh import MeshSizes
from ft.engine.core.process_group import ProcessGroup
from ft.engine.core.sharding import copy_into, count_parts, local
from ft.engine.model.base import decoder_layers
from ft.engine.model.flat import FlatWeights
from ft.engine.model.model import Model
from ft.engine.model.parallelism import Parallelism
from ft.engine.model.row_slice import WHOLE_ROW, RowSlice
from ft.engine.model.streaming import streamed_by_layer, upload_unstreamed
from ft.engine.parallel import expert, fsdp
from ft.engine.parallel.context import ContextSlice
from ft.engine.parallel.frozen import GatheredLayers
from ft.engine.parallel.gradients import Gradients
from ft.engine.parallel.join import neighbours
from ft.engine.parallel.lockstep import Lockstep
from ft.engine.parallel.mesh import Mesh
from ft.engine.parallel.tensor import TensorSplit

T = TypeVar("T")
Sources = Mapping[tuple[nn.Module, str], Tensor]  # by a weight's module and its name there


@dataclass(frozen=True)
class Layout:
    """How a model lies on the mesh, beyond its sizes."""

    shards_trained: bool  # else every process holds the trained weights whole, in one flat buffer
    gathers_frozen: bool  # `fsdp` shards only the layers' frozen weights, as bytes
    offloads_shards: bool


def distribute(model: Model, sizes: MeshSizes, layout: Layout, process_group: ProcessGroup, sources: Sources) -> None:
    """`sources` has the values of weights that are empty so far, so that each process reads only its part."""
    mesh, root = Mesh(sizes, model.device.type), None
    tensor = TensorSplit(mesh.tensor, model.has_adapter) if sizes.tensor > 1 else None
    layers, has_units = decoder_layers(model.network), sizes.fsdp > 1 and not layout.gathers_frozen

    def left_alone(module: nn.Module) -> set[nn.Parameter]:
        whole = {weight for weight in module.parameters() if weight.requires_grad and not layout.shards_trained}
        return whole | expert.split_weights(module)

    # A layer at a time, so that no device ever holds more than its share.
    for layer in layers:
        if tensor:
            tensor.split_layer(layer)
        if sizes.expert > 1:
            expert.split_experts(layer, mesh.experts, shards_copies=sizes.fsdp > 1, has_adapter=model.has_adapter)
        if has_units:
            fsdp.shard(layer, mesh.shards, left_alone(layer))
    if tensor:
        tensor.split_vocabulary(model.network)
    if has_units:
        root = fsdp.shard_rest(model.module, mesh.shards, left_alone(model.module))
    if sizes.is_sharded:
        _fill(model, mesh, layout, sources)
    if not layout.shards_trained:
        model.flat = model.flat or FlatWeights(model.trainable.values(), model.device)
        dist.broadcast(model.flat.values, 0)
    gradients = Gradients(mesh, process_group, tensor.partial_weights() if tensor else ())
    lockstep = Lockstep(process_group, model, root) if sizes.fsdp * sizes.expert > 1 else None
    row_group = neighbours(process_group, sizes.tensor * sizes.context)
    context = mesh.context if sizes.context > 1 else None
    model.parallelism = MeshParallelism(sizes, process_group, row_group, gradients, model.flat, lockstep, context)


def _fill(model: Model, mesh: Mesh, layout: Layout, sources: Sources) -> None:
    """Gives the weights their values, and moves what this process holds to its device."""
    layers = decoder_layers(model.network)
    values = {getattr(owner, name): source for (owner, name), source in sources.items()}
    gathered = set(chain(*streamed_by_layer(layers))) if layout.gathers_frozen else set()
    for weight in (each for each in values if each not in gathered):
        copy_into(weight, values[weight])
    if layout.gathers_frozen:
        shards = mesh.weights["shards"]
        model.stream = GatheredLayers(layers, shards, model.device, values, offloads=layout.offloads_shards)
        upload_unstreamed(model.module, layers, model.device)
    else:
        model.module.to(model.device)


@dataclass(eq=False)
class MeshParallelism(Parallelism):
    """Under `ddp` alone nothing is exchanged during a pass. So a rank may then run any number of them, replay them as
    graphs, and redo its own after running out of memory."""

    sizes: MeshSizes = field()
    process_group: ProcessGroup = field()
    row_group: ProcessGroup = field()
    gradients: Gradients
    flat: FlatWeights | None
    lockstep: Lockstep | None
    context: DeviceMesh | None

    def slice_of(self, batch: Batch) -> RowSlice:
        return ContextSlice(batch, self.context) if self.context and batch.segments else WHOLE_ROW

    def sum(self, own: Tensor) -> Tensor:
        dist.all_reduce(own)
        return own.div_(self.row_group.size)

    def run(self, forward: Callable[[], T]) -> T:
        return self.lockstep.run(forward) if self.lockstep else forward()

    def finish_passes(self) -> None:
        if self.lockstep:
            self.lockstep.finish_passes()

    def repeatable(self, layer: nn.Module) -> AbstractContextManager[None]:
        return expert.keeping_choices(layer) if self.sizes.expert > 1 else nullcontext()

    def reduce_gradients(self, weights: Sequence[nn.Parameter]) -> None:
        if self.flat:
            self.gradients.reduce_flat(weights, self.flat)
        else:
            self.gradients.reduce_each(weights)

    def norm(self, gradients: Sequence[Tensor]) -> Tensor:
        if self.flat:
            return super().norm(gradients)
        by_copies = defaultdict(list)
        for gradient in gradients:
            by_copies[self.sizes.processes // count_parts(gradient)].append(local(gradient))
        norm = super().norm
        square = torch.stack([norm(own).square() / copies for copies, own in by_copies.items()]).sum()
        dist.all_reduce(square)
        return square.sqrt()

    def swapped_weights(self, weights: Sequence[Any], kept: Sequence[Tensor]) -> Any:
        return super().swapped_weights(weights, kept) if self.flat else _swapped_values(weights, kept)


@contextmanager
def _swapped_values(weights: Sequence[Any], kept: Sequence[Tensor]) -> Iterator[None]:
    """Swaps the values and not the tensors, because FSDP and DTensor hold on to a shard's memory."""

    def exchange() -> None:
        for own, values in zip(map(local, weights), kept, strict=True):
            before = own.clone()
            own.copy_(values)
            values.copy_(before)

    exchange()
    try:
        yield
    finally:
        exchange()
