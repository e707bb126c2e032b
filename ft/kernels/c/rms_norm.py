import torch
from torch import Tensor

from ft.kernels.c.library import as_rows, call, typed
from ft.kernels.rms_norm import Norm


def forward(x: Tensor, update: Tensor | None, norm: Norm, out: Tensor) -> tuple[Tensor, Tensor]:
    total, inverse_rms = x if update is None else x.new_empty(x.shape), x.new_empty(len(x), dtype=torch.float32)
    inputs = as_rows(x, out.shape), None if update is None else as_rows(update, x.shape)
    matrices = map(typed, (*inputs, out, total, as_rows(norm.weight, x.shape[1:])))
    call("rms_norm_forward", *matrices, inverse_rms, *x.shape, float(norm.eps), float(norm.offset))
    return total, inverse_rms


def backward(
    grad: Tensor,
    grad_total: Tensor | None,
    x: Tensor,
    norm: Norm,
    inverse_rms: Tensor,
    out: Tensor,
    normed: Tensor | None = None,
) -> Tensor | None:
    added = None if grad_total is None else as_rows(grad_total, x.shape)
    weight = as_rows(norm.weight, x.shape[1:])
    matrices = map(typed, (as_rows(x, out.shape), added, out, normed, as_rows(grad, x.shape), weight))
    call("rms_norm_backward", *matrices, inverse_rms, *x.shape, float(norm.offset))
    return (inverse_rms @ (grad.float() * x)).to(norm.weight.dtype) if norm.weight.requires_grad else None
