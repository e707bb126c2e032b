"""It takes any dtype, and computes in float32. No state is kept for the backward pass."""

from typing import Any

import torch
from torch import Tensor

from ft.kernels.c.library import call
from ft.kernels.scan import ScanInputs, scan_one_token, with_skip

__all__ = ["scan", "scan_one_token"]

_WIDEST_BLOCK = 64  # the kernel rounds a state's sides up to its block


def scan(inputs: ScanInputs, table: Tensor) -> Tensor:
    """`table` has the start, length and parent of each chunk."""
    is_delta = inputs.skip is None
    value = inputs.value if is_delta else inputs.value * inputs.beta[..., None]
    tensors = inputs.query, inputs.key, value, inputs.log_decay, inputs.beta if is_delta else None
    wide = [None if x is None else x.float().contiguous() for x in tensors]
    (tokens, heads, _), (_, key_heads, size) = inputs.value.shape, inputs.key.shape
    expected = [(tokens, key_heads, size)] * 2 + [inputs.value.shape] + [(tokens, heads)] * 2
    fits = all(x is None or x.shape == shape for x, shape in zip(wide, expected, strict=True))
    if not fits or heads % key_heads or tokens != table[:, 1].sum():
        raise NotImplementedError(f"it has keys of {tuple(inputs.key.shape)} and values of {tuple(inputs.value.shape)}")
    return with_skip(_Scan.apply(*wide, table.flatten()), inputs)


def _run(table: Tensor, key: Tensor, value: Tensor, *tensors: Tensor | None) -> None:
    (_, heads, value_size), (_, key_heads, size), count = value.shape, key.shape, len(table) // 3
    # For each thread, one block of a state for each chunk.
    scratch = key.new_empty(min(heads, torch.get_num_threads()), count + 1, max(size, value_size) * _WIDEST_BLOCK)
    arrays = (None if x is None else x.view(-1) for x in (key, value, *tensors, scratch))
    call("scan", *arrays, table, count, len(scratch), heads, key_heads, size, value_size)


class _Scan(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor | None, table: Tensor
    ) -> Tensor:
        output, errors = torch.empty_like(value), value if beta is None else torch.empty_like(value)
        _run(table, key, value, query, log_decay, beta, errors, output, *[None] * 6)
        ctx.save_for_backward(query, key, errors, log_decay, beta, table)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, errors, log_decay, beta, table = ctx.saved_tensors
        by_head = key.new_empty(2, *errors.shape[:2], key.shape[2])
        grad_value, (grad_decay, grad_beta) = torch.empty_like(errors), key.new_zeros(2, *log_decay.shape)
        grads = grad.contiguous(), *by_head, grad_value, grad_decay, grad_beta
        _run(table, key, errors, query, log_decay, beta, errors, None, *grads)
        is_grouped = key.shape[1] < errors.shape[1]
        grad_query, grad_key = by_head.unflatten(2, (key.shape[1], -1)).sum(dim=3) if is_grouped else by_head
        return grad_query, grad_key, grad_value, grad_decay, None if beta is None else grad_beta, None
