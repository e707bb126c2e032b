from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ft.kernels.scan_gates import Decay
from ft.kernels.triton.common import sigmoid, store, unit_stride

_BLOCK = 512


def scan_gates(step: Tensor, strength: Tensor | None, decay: Decay) -> tuple[Tensor, Tensor]:
    return _Gates.apply(step, strength, *decay)


def _launch(step: Tensor, strength: Tensor | None, decay: Decay) -> tuple[tuple[Any, ...], dict[str, Any]]:
    step = unit_stride(step)
    strengths = step if strength is None else unit_stride(strength)
    tensors = step, strengths, decay.log_rate.contiguous(), decay.bias.contiguous()
    numbers = step.stride(0), strengths.stride(0), step.numel(), *map(float, decay.limits)
    constants = {"HEADS": step.shape[1], "HAS_STRENGTH": strength is not None, "BLOCK": _BLOCK, "num_warps": 4}
    return (*tensors, *numbers), constants


class _Gates(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, step: Tensor, strength: Tensor | None, log_rate: Tensor, bias: Tensor, limits: tuple[float, float]
    ) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(step, strength, log_rate, bias)
        ctx.limits = limits
        arguments, constants = _launch(step, strength, Decay(log_rate, bias, limits))
        log_decay, beta = (step.new_empty(step.shape, dtype=torch.float32) for _ in range(2))
        _forward[(triton.cdiv(step.numel(), _BLOCK),)](log_decay, beta, *arguments, **constants)
        return log_decay, beta

    @staticmethod
    def backward(ctx: Any, grad_log_decay: Tensor, grad_beta: Tensor) -> tuple[Tensor | None, ...]:
        step, strength, log_rate, bias = ctx.saved_tensors
        arguments, constants = _launch(step, strength, Decay(log_rate, bias, ctx.limits))
        grad_step, grad_strength = (step.new_empty(step.shape) for _ in range(2))
        shares = step.new_empty(*step.shape, 2, dtype=torch.float32)
        _backward[(triton.cdiv(step.numel(), _BLOCK),)](
            grad_log_decay.contiguous(), grad_beta.contiguous(), grad_step, grad_strength, shares, *arguments,
            **constants,
        )  # fmt: skip
        grad_rate, grad_bias = shares.sum(0).unbind(1) if any(ctx.needs_input_grad[2:4]) else (None, None)
        return grad_step, None if strength is None else grad_strength, grad_rate, grad_bias, None


@triton.jit
def _softplus(x):
    """`log(1 + small)` would lose the digits of a small number, so there it takes the series."""
    small = tl.exp(-tl.abs(x))
    series = small * (1.0 - small * (1.0 / 2 - small * (1.0 / 3 - small * (1.0 / 4 - small * (1.0 / 5 - small / 6)))))
    return tl.where(x < 0, 0.0, x) + tl.where(small < 0.1, series, tl.log(1.0 + small))


@triton.jit
def _limited(x, low, high):
    return tl.where(x < low, low, tl.where(x > high, high, x))


@triton.jit(do_not_specialize=["count"])
def _forward(
    log_decay_ptr, beta_ptr, step_ptr, strength_ptr, log_rate_ptr, bias_ptr, step_stride, strength_stride, count,
    low, high, HEADS: tl.constexpr, HAS_STRENGTH: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    places = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = places < count
    rows = places // HEADS
    heads = places % HEADS
    step = tl.load(step_ptr + rows * step_stride + heads, inside, 0.0).to(tl.float32)
    time_step = _limited(_softplus(step + tl.load(bias_ptr + heads).to(tl.float32)), low, high)
    tl.store(log_decay_ptr + places, -tl.exp(tl.load(log_rate_ptr + heads).to(tl.float32)) * time_step, inside)
    beta = time_step
    if HAS_STRENGTH:
        beta = sigmoid(tl.load(strength_ptr + rows * strength_stride + heads, inside, 0.0).to(tl.float32))
    tl.store(beta_ptr + places, beta, inside)


@triton.jit(do_not_specialize=["count"])
def _backward(
    grad_log_decay_ptr, grad_beta_ptr, grad_step_ptr, grad_strength_ptr, shares_ptr,
    step_ptr, strength_ptr, log_rate_ptr, bias_ptr, step_stride, strength_stride, count, low, high,
    HEADS: tl.constexpr, HAS_STRENGTH: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    places = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = places < count
    rows = places // HEADS
    heads = places % HEADS
    step = tl.load(step_ptr + rows * step_stride + heads, inside, 0.0).to(tl.float32)
    step += tl.load(bias_ptr + heads).to(tl.float32)
    unlimited = _softplus(step)
    grad = -tl.exp(tl.load(log_rate_ptr + heads).to(tl.float32)) * tl.load(grad_log_decay_ptr + places, inside, 0.0)
    tl.store(shares_ptr + 2 * places, grad * _limited(unlimited, low, high), inside)
    grad_beta = tl.load(grad_beta_ptr + places, inside, 0.0)
    if HAS_STRENGTH:
        beta = sigmoid(tl.load(strength_ptr + rows * strength_stride + heads, inside, 0.0).to(tl.float32))
        store(grad_strength_ptr + places, grad_beta * beta * (1.0 - beta), inside)
    else:
        grad += grad_beta
    grad = tl.where((unlimited < low) | (unlimited > high), 0.0, grad * sigmoid(step))
    tl.store(shares_ptr + 2 * places + 1, grad, inside)
    store(grad_step_ptr + places, grad, inside)
