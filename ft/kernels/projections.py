"""Frozen linear layers that read one input, each with its LoRA, as one autograd function.

These are plain matrix products, so there is no Triton kernel: the gain is that every sum happens inside a product.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ft.kernels.dispatch import Implementation, no_autocast, product_dtype
from ft.kernels.packed import PackedMatrix
from ft.kernels.products import linear, multiply


@dataclass(frozen=True)
class Projection:
    """`x @ weight().T + bias + scale * x @ down.T @ up.T`. Only `down` and `up` get gradients."""

    weight: Callable[[], Tensor]  # called in each pass, so that a quantized weight is never kept unpacked
    bias: Tensor | None = None
    down: Tensor | None = None
    up: Tensor | None = None
    scale: float = 1.0
    packed: PackedMatrix | None = None  # the same weight, if the kernels unpack it

    def frozen_part(self, x: Tensor, implementation: Implementation) -> Tensor:
        bias = None if self.bias is None else self.bias.to(x.dtype)
        if self.packed and self.packed.serves(x, implementation):
            return self.packed.linear(x, bias, implementation)
        return linear(x, self.weight().to(x.dtype), bias, implementation)


@dataclass(frozen=True)
class Recompute:
    """How to get the input back in the backward pass from tensors that are kept anyway."""

    function: Callable[..., Tensor]
    tensors: tuple[Tensor, ...]


def project(
    x: Tensor, projections: Sequence[Projection], implementation: Implementation, recompute: Recompute | None = None
) -> list[Tensor]:
    adapters = [matrix for each in projections if each.down is not None for matrix in (each.down, each.up)]
    rows = x.reshape(-1, x.shape[-1])
    if torch.is_grad_enabled():
        outputs = _Projections.apply(rows, projections, implementation, recompute, *adapters)
    else:
        outputs = _products(rows.to(product_dtype(x)), projections, adapters, implementation)[0]
    return [output.view(*x.shape[:-1], output.shape[-1]) for output in outputs]


def _products(
    x: Tensor, projections: Sequence[Projection], adapters: Sequence[Any], implementation: Implementation
) -> tuple[list[Tensor], Any]:
    """The outputs, and `x` times every adapter's `down`."""
    dtype = x.dtype
    outputs = [each.frozen_part(x, implementation) for each in projections]
    if not adapters:
        return outputs, None
    downs = adapters[::2]
    low = multiply(x, _joined(downs).to(dtype).T, implementation)
    adapted = (pair for pair in zip(outputs, projections, strict=True) if pair[1].down is not None)
    for (output, each), up, part in zip(adapted, adapters[1::2], _by_adapter(low, downs), strict=True):
        multiply(part, up.to(dtype).T, implementation, into=output, scale=each.scale)
    return outputs, low


class _Projections(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        projections: Sequence[Projection],
        implementation: Implementation,
        recompute: Recompute | None,
        *adapters: Tensor,
    ) -> tuple[Tensor, ...]:
        ctx.projections, ctx.input_dtype = projections, x.dtype
        ctx.recompute = recompute.function if recompute else None
        ctx.adapted = [index for index, each in enumerate(projections) if each.down is not None]
        ctx.implementation = implementation
        x = x.to(product_dtype(x))
        with no_autocast(x):
            outputs, low = _products(x, projections, adapters, implementation)
        if adapters:
            ctx.save_for_backward(low, *adapters, *(recompute.tensors if recompute else (x,)))
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        dtype, grad_x, grad_adapters = grads[0].dtype, None, []
        times = partial(multiply, implementation=ctx.implementation)
        if ctx.adapted:
            low, *saved = ctx.saved_tensors
            adapters, sources = saved[: 2 * len(ctx.adapted)], saved[2 * len(ctx.adapted) :]
            downs, ups = adapters[::2], adapters[1::2]
            x = ctx.recompute(*sources).reshape(len(low), -1).to(dtype) if ctx.recompute else sources[0]
            adapted = [(grads[index], ctx.projections[index].scale) for index in ctx.adapted]
            parts = [times(grad, up.to(dtype), scale=scale) for (grad, scale), up in zip(adapted, ups, strict=True)]
            grad_low = _joined(parts, dim=1)
            # With the wide matrix on the left, a CPU takes these in little over half the time.
            grad_downs = _by_adapter(times(x.T, grad_low), downs)
            for (grad, scale), part, grad_down in zip(adapted, _by_adapter(low, downs), grad_downs, strict=True):
                grad_adapters += [grad_down.T, times(grad.T, part, scale=scale)]
            if ctx.needs_input_grad[0]:
                grad_x = times(grad_low, _joined(downs).to(dtype))
        if ctx.needs_input_grad[0]:
            for grad, each in zip(grads, ctx.projections, strict=True):
                grad_x = times(grad, each.weight().to(dtype), into=grad_x)
        return None if grad_x is None else grad_x.to(ctx.input_dtype), None, None, None, *grad_adapters


def _joined(parts: Sequence[Tensor], dim: int = 0) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(list(parts), dim=dim)


def _by_adapter(low: Tensor, downs: Sequence[Tensor]) -> tuple[Tensor, ...]:
    return low.split([len(down) for down in downs], dim=1)
