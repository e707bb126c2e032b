"""Tensor parallelism: each process holds a part of every layer and of the vocabulary, and computes every row.

Weights are DTensors, and DTensor moves the activations between processes. The products themselves run on the local
parts: as operations on DTensors they would cost milliseconds for each new shape, and every micro-batch has one.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import RowwiseParallel, parallelize_module

from ft.engine.core.sharding import axes_of, is_sharded, nth_part, shared_input
from ft.engine.model.families.lookup import family_of, linears_of, part_of
from ft.engine.model.linear import is_lora_linear


class TensorSplit:
    """In a known block whose heads or width divide evenly, each process computes its own and the results are summed
    once. Any other linear layer is split by its outputs, which are gathered at once.

    Whatever an adapter trains stays whole, and each process reads its part of that.
    """

    def __init__(self, mesh: DeviceMesh, has_adapter: bool) -> None:
        self._mesh, self._has_adapter = mesh, has_adapter
        self._partial: list[nn.Module] = []

    def partial_weights(self) -> list[nn.Parameter]:
        """The trained weights that are not split, and of whose gradient each process has only a part."""
        weights = dict.fromkeys(weight for module in self._partial for weight in module.parameters())
        return [weight for weight in weights if weight.requires_grad and "tensor" not in axes_of(weight)]

    def split_layer(self, module: Any) -> None:
        if is_lora_linear(module) or type(module) is nn.Linear:
            if module.out_features >= self._mesh.size():
                self._split_outputs(module)
        elif (linears := linears_of(module)) and self._divides(module, [*linears[0], linears[1]]):
            readers, writer = linears
            hook = _SharedInputHook(self._mesh, len(readers))
            for layer in readers:
                self._shard(layer, axis=0)
                layer.register_forward_pre_hook(hook)
            self._shard(writer, axis=1)
            writer.register_forward_hook(partial(_summed, self._mesh))
            # A norm over each head sees only this process's heads.
            self._partial += [child for name, child in module.named_children() if "norm" in name]
        elif not isinstance(module, LoraLayer):  # an adapter on experts has linear layers that are never called
            for child in module.children():
                self.split_layer(child)

    def _divides(self, module: Any, layers: Sequence[Any]) -> bool:
        if len(layers) < 3 or not (part_of(module) == "mlp" or family_of(module).splits_by_heads):
            return False
        if not all(is_lora_linear(layer) or type(layer) is nn.Linear for layer in layers):
            return False
        return layers[1].out_features // getattr(module, "head_dim", 1) % self._mesh.size() == 0

    def _split_outputs(self, layer: Any) -> None:
        self._shard(layer, axis=0)
        layer.register_forward_pre_hook(_SharedInputHook(self._mesh, readers=1))
        layer.register_forward_hook(partial(_gathered, self._mesh))

    def _shard(self, layer: Any, axis: int) -> None:
        """Splits a linear layer, and the adapter matrix that has this axis."""
        side = "lora_A" if axis else "lora_B"
        for matrix in [layer.base_layer, *getattr(layer, side).values()] if is_lora_linear(layer) else [layer]:
            for name, weight in list(matrix.named_parameters()):
                stays_whole = weight.ndim <= axis or (self._has_adapter and weight.requires_grad)
                if not (stays_whole or is_sharded(weight)):
                    # Every process has the same values, so none are sent.
                    shard = distribute_tensor(weight.data, self._mesh, [Shard(axis)], src_data_rank=None)
                    setattr(matrix, name, nn.Parameter(shard, weight.requires_grad))
            matrix.forward = partial(_local_linear, matrix, self._mesh, axis)
        self._partial.append(layer)

    def split_vocabulary(self, network: Any) -> None:
        """Shards the embeddings and the head, unless an adapter or trained tokens wrap them."""
        embeddings, head = network.get_input_embeddings(), network.get_output_embeddings()
        if isinstance(embeddings, nn.Embedding) and type(head) is nn.Linear:
            is_tied, is_trained = embeddings.weight is head.weight, embeddings.weight.requires_grad
            parallelize_module(embeddings, self._mesh, RowwiseParallel(input_layouts=Replicate()), src_data_rank=None)
            embeddings.weight.requires_grad_(is_trained)
            # Its output stands for a sum that is under way, and has no memory that a Triton or C kernel could read.
            embeddings.register_forward_hook(lambda module, inputs, output: output.clone())
            if is_tied:
                head.weight = embeddings.weight
            self._split_outputs(head)


class _SharedInputHook:
    """Hands the layers that read one input the same tensor, so that its gradient is summed over the processes once."""

    def __init__(self, mesh: DeviceMesh, readers: int) -> None:
        self.mesh, self.readers = mesh, readers
        self._waiting: list[tuple[Tensor, Tensor]] = []

    def __call__(self, layer: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
        if not self._waiting or self._waiting[0][0] is not inputs[0]:
            self._waiting = [(inputs[0], shared_input(inputs[0], self.mesh))] * self.readers
        return self._waiting.pop()[1]


def _local_linear(matrix: Any, mesh: DeviceMesh, axis: int, x: Tensor) -> Tensor:
    def own(weight: Any) -> Tensor:
        return weight.to_local() if is_sharded(weight) else nth_part(weight, axis, mesh.get_local_rank(), mesh.size())

    bias = matrix.bias
    if bias is not None:  # one that is not split goes into a sum over the processes, so only the first adds it
        bias = bias * (mesh.get_local_rank() == 0) if axis else own(bias)
    return F.linear(x, own(matrix.weight), bias)


def _gathered(mesh: DeviceMesh, layer: Any, inputs: object, own: Tensor) -> Tensor:
    like = torch.empty(*own.shape[:-1], layer.out_features, device="meta")
    return DTensor.from_local(own, mesh, [Shard(own.ndim - 1)], shape=like.shape, stride=like.stride()).full_tensor()


def _summed(mesh: DeviceMesh, layer: Any, inputs: object, own: Tensor) -> Tensor:
    return DTensor.from_local(own, mesh, [Partial()]).full_tensor()
