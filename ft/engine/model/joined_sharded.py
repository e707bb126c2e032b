"""Joined products for fully trained layers whose weights are not in a flat buffer, because they are sharded.

Such a layer's weights exist only while it runs. So each product joins them anew, and adds to their own `grad`.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ft.engine.model.joined import Block
from ft.kernels.dispatch import Implementation
from ft.kernels.joined import Joined, Trained
from ft.kernels.products import multiply


class ShardedBlocks:
    """`layers` gives each block's input projections and its output projection."""

    def __init__(
        self, layers: Mapping[nn.Module, tuple[Sequence[Any], Any]], dtype: torch.dtype, implementation: Implementation
    ) -> None:
        self.dtype, self.implementation = dtype, implementation
        self.blocks = {block: own for block, own in layers.items() if all(map(_is_trained, (*own[0], own[1])))}

    def block_of(self, module: nn.Module) -> Block | None:
        """Call it while the module's weights are gathered."""
        if module not in self.blocks:
            return None
        out, back = self.blocks[module]
        return Block(self._join(out), self._join([back]))

    def _join(self, layers: Sequence[Any]) -> Joined:
        nothing, bias = layers[0].weight.new_zeros(0, dtype=self.dtype), None
        if any(layer.bias is not None for layer in layers):
            parts = (nothing.new_zeros(x.out_features) if x.bias is None else x.bias.detach() for x in layers)
            bias = torch.cat([part.to(self.dtype) for part in parts])
        trained = Trained(nothing, lambda: None, add=partial(self._add_gradients, layers))
        outputs = sum(layer.out_features for layer in layers)
        return Joined(layers[0].in_features, outputs, 0, partial(self._matrix, layers), nothing, bias, trained)

    def _matrix(self, layers: Sequence[Any]) -> Tensor:
        weights = [layer.weight.detach() for layer in layers]
        if len(weights) == 1:
            return weights[0].to(self.dtype)
        rows = list(map(len, weights))
        matrix = weights[0].new_empty(sum(rows), weights[0].shape[1], dtype=self.dtype)
        for part, weight in zip(matrix.split(rows), weights, strict=True):
            part.copy_(weight)
        return matrix

    def _add_gradients(self, layers: Sequence[Any], x: Tensor, grad: Tensor) -> None:
        for layer, own in zip(layers, grad.split([layer.out_features for layer in layers], dim=1), strict=True):
            multiply(own.T, x, self.implementation, into=_gradient_of(layer.weight))
            if layer.bias is not None:
                _gradient_of(layer.bias).add_(own.sum(0, dtype=torch.float32))


def _is_trained(layer: nn.Module) -> bool:
    return type(layer) is nn.Linear and all(weight.requires_grad for weight in layer.parameters())


def _gradient_of(weight: Tensor) -> Tensor:
    if weight.grad is None:
        weight.grad = torch.zeros_like(weight)
    return weight.grad
