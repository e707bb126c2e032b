"""RMSNorm in float32 arithmetic. Only the input and one number per row are kept for the backward pass."""

from typing import Any

import torch
from torch import Tensor

from ft.kernels.dispatch import Implementation, pick


def rms_norm(x: Tensor, weight: Tensor, eps: float, offset: float, implementation: Implementation) -> Tensor:
    """`x / rms(x) * (weight + offset)` over the last axis. Gemma's offset is 1."""
    return _RMSNorm.apply(x.reshape(-1, x.shape[-1]), weight, eps, offset, implementation).view(x.shape)


def forward(x: Tensor, weight: Tensor, eps: float, offset: float) -> tuple[Tensor, Tensor]:
    wide = x.float()
    inverse_rms = torch.linalg.vector_norm(wide, dim=-1).square_().div_(x.shape[-1]).add_(eps).rsqrt_()
    return (wide * inverse_rms[:, None]).mul_(weight.float() + offset).to(x.dtype), inverse_rms


def backward(
    grad: Tensor, x: Tensor, weight: Tensor, inverse_rms: Tensor, offset: float, with_weight: bool
) -> tuple[Tensor, Tensor | None]:
    scale = weight.float() + offset
    normed = x * inverse_rms[:, None]
    grad_by_normed = grad * normed
    along = torch.mv(grad_by_normed, scale).div_(-x.shape[-1])
    grad_x = normed.mul_(along[:, None]).addcmul_(grad, scale).mul_(inverse_rms[:, None])
    return grad_x.to(x.dtype), grad_by_normed.sum(0).to(weight.dtype) if with_weight else None


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, eps: float, offset: float, implementation: Implementation
    ) -> Tensor:
        out, inverse_rms = pick(forward, implementation)(x, weight, eps, offset)
        ctx.save_for_backward(x, weight, inverse_rms)
        ctx.offset, ctx.implementation = offset, implementation
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grads = pick(backward, ctx.implementation)(grad, *ctx.saved_tensors, ctx.offset, ctx.needs_input_grad[1])
        return *grads, None, None, None
