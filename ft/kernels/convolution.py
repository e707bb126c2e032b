"""A short causal convolution of each channel, over a tree of segments: a token reads its own predecessors."""

from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ft.kernels.dispatch import Implementation, no_autocast, pick


class Taps:
    """Which places each token reads. It is made on the device from positions alone, so a CUDA graph can hold it."""

    def __init__(self, positions: Tensor, width: int) -> None:
        count = len(positions)
        places = torch.arange(count, device=positions.device)
        keys, order = (positions * count + places).sort()
        wanted = positions[:, None] + torch.arange(1 - width, 1, device=positions.device)
        # Segments lie in depth-first order, so the ancestor at a position is the latest token that has that position.
        latest = torch.searchsorted(keys, wanted * count + places[:, None], right=True) - 1
        self.sources = torch.where(wanted < 0, -1, order[latest]).int()  # oldest first; -1 is before the row's start

    @cached_property
    def readers(self) -> tuple[Tensor, Tensor]:
        """The flat indices into `sources`, sorted by the place that they read, and where each place's run begins."""
        sources, readers = self.sources.flatten().sort(stable=True)
        places = torch.arange(len(self.sources) + 1, dtype=torch.int32, device=sources.device)
        return readers.int(), torch.searchsorted(sources, places, out_int32=True)

    def read(self, x: Tensor, tap: int) -> Tensor:
        sources = self.sources[:, tap]
        return x.index_select(0, sources.clamp(min=0)).float().mul_((sources >= 0)[:, None])


def convolve(
    x: Tensor, weight: Tensor, bias: Tensor | None, taps: Taps, silu: bool, implementation: Implementation
) -> Tensor:
    """`x` is [tokens, channels] and `weight` [channels, width]. Only `x` is kept for the backward pass."""
    bias = weight.new_zeros(len(weight), dtype=torch.float32) if bias is None else bias
    return _Convolve.apply(x, weight.T.float().contiguous(), bias.float(), taps, silu, implementation)


def forward(x: Tensor, weight: Tensor, bias: Tensor, taps: Taps, silu: bool, grad: Tensor | None = None) -> Tensor:
    """The output. Given that output's `grad`, the gradient of the sum before the SiLU instead."""
    total = torch.addcmul(bias, x, weight[-1])
    for tap in range(len(weight) - 1):
        total.addcmul_(taps.read(x, tap), weight[tap])
    if grad is not None:
        return torch.ops.aten.silu_backward(grad.float(), total).to(x.dtype)
    return (F.silu(total) if silu else total).to(x.dtype)


def backward(grad: Tensor, weight: Tensor, taps: Taps) -> Tensor:
    """The gradient of `x`, from that of the sum."""
    result = weight.new_zeros(len(grad) + 1, grad.shape[1])  # the first row takes what was read before a row's start
    for places, factor in zip((taps.sources.T + 1).long(), weight, strict=True):
        if grad.is_cpu:
            result.index_add_(0, places, grad * factor)
        else:  # there `index_add_` adds in no fixed order
            result.index_put_((places,), grad * factor, accumulate=True)
    return result[1:].to(grad.dtype)


def weight_gradient(grad: Tensor, x: Tensor, taps: Taps) -> Tensor:
    """The gradient of the [width, channels] weight, from that of the sum."""
    return torch.stack([taps.read(x, tap).mul_(grad).sum(dim=0) for tap in range(taps.sources.shape[1])])


def convolve_one_token(x: Tensor, weight: Tensor, bias: Tensor | None, window: Tensor, silu: bool) -> Tensor:
    """The output for one more token of each row. `window` has [rows, width, channels] last inputs, and is updated."""
    window.copy_(torch.cat([window[:, 1:], x[:, None].float()], dim=1))
    total = (window * weight.T).sum(dim=1) + (0 if bias is None else bias)
    return (F.silu(total) if silu else total).to(x.dtype)


class _Convolve(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, taps: Taps, silu: bool, implementation: Implementation
    ) -> Tensor:
        ctx.save_for_backward(x, weight, bias)
        ctx.settings = taps, silu, implementation
        with no_autocast(x):
            return pick(forward, implementation)(x, weight, bias, taps, silu)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight, bias), (taps, silu, implementation) = ctx.saved_tensors, ctx.settings
        grad = pick(forward, implementation)(x, weight, bias, taps, silu, grad) if silu else grad
        grad_weight = grad_bias = None
        if ctx.needs_input_grad[1]:
            grad_weight = pick(weight_gradient, implementation)(grad, x, taps)
        if ctx.needs_input_grad[2]:
            grad_bias = grad.sum(dim=0, dtype=torch.float32)
        return pick(backward, implementation)(grad, weight, taps), grad_weight, grad_bias, None, None, None
