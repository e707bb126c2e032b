"""A program writes some channels of some tokens. It only gathers, so the result does not depend on timing."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ft.kernels.convolution import Taps
from ft.kernels.triton.common import sigmoid, store, unit_stride

_TOKENS = tl.constexpr(16)
_MOST_CHANNELS = 128
_TILES_PER_WEIGHT_SUM = 16
_CHANNELS_OF_ONE_TOKEN = 512


def forward(x: Tensor, weight: Tensor, bias: Tensor, taps: Taps, silu: bool, grad: Tensor | None = None) -> Tensor:
    x = unit_stride(x)
    out = x.new_empty(x.shape)
    grads = x if grad is None else unit_stride(grad)
    grid, constants = _launch(x, taps)
    _forward[grid](
        x, grads, weight, bias.contiguous(), taps.sources, out, x.stride(0), grads.stride(0), len(x),
        SILU=silu, WITH_GRAD=grad is not None, **constants,
    )  # fmt: skip
    return out


def backward(grad: Tensor, weight: Tensor, taps: Taps) -> Tensor:
    grad = unit_stride(grad)
    out = grad.new_empty(grad.shape)
    grid, constants = _launch(grad, taps)
    _backward[grid](grad, weight, *taps.readers, out, grad.stride(0), len(grad), **constants)
    return out


def weight_gradient(grad: Tensor, x: Tensor, taps: Taps) -> Tensor:
    grad = unit_stride(grad)
    x = unit_stride(x)
    (tiles, blocks), constants = _launch(x, taps)
    spans = triton.cdiv(tiles, _TILES_PER_WEIGHT_SUM)
    shares = x.new_empty(spans, constants["TAPS"], x.shape[1], dtype=torch.float32)
    _weight_shares[(spans * constants["TAPS"], blocks)](
        x, grad, taps.sources, shares, x.stride(0), grad.stride(0), len(x), TILES=_TILES_PER_WEIGHT_SUM, **constants
    )
    return shares.sum(0)


def convolve_one_token(x: Tensor, weight: Tensor, bias: Tensor | None, window: Tensor, silu: bool) -> Tensor:
    x = unit_stride(x)
    out = x.new_empty(x.shape)
    _one_token[(len(x), triton.cdiv(x.shape[1], _CHANNELS_OF_ONE_TOKEN))](
        x, weight.contiguous(), weight if bias is None else bias.contiguous(), window, out, x.stride(0),
        SILU=silu, HAS_BIAS=bias is not None, CHANNELS=x.shape[1], TAPS=weight.shape[1],
        BLOCK=_CHANNELS_OF_ONE_TOKEN, num_warps=4,
    )  # fmt: skip
    return out


def _launch(x: Tensor, taps: Taps) -> tuple[tuple[int, int], dict[str, Any]]:
    block = min(_MOST_CHANNELS, triton.next_power_of_2(x.shape[1]))
    constants = {"CHANNELS": x.shape[1], "TAPS": taps.sources.shape[1], "BLOCK": block, "num_warps": 4}
    return (triton.cdiv(len(x), _TOKENS.value), triton.cdiv(x.shape[1], block)), constants


@triton.jit
def _read(x_ptr, x_stride, sources_ptr, tokens, count, channels, tap, CHANNELS: tl.constexpr, TAPS: tl.constexpr):
    sources = tl.load(sources_ptr + tokens * TAPS + tap, tokens < count, -1).to(tl.int64)
    return tl.load(x_ptr + sources * x_stride + channels, (sources >= 0) & (channels < CHANNELS), 0.0).to(tl.float32)


@triton.jit(do_not_specialize=["count"])
def _forward(
    x_ptr, grad_ptr, weight_ptr, bias_ptr, sources_ptr, out_ptr, x_stride, grad_stride, count,
    SILU: tl.constexpr, WITH_GRAD: tl.constexpr, CHANNELS: tl.constexpr, TAPS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    tokens = tl.program_id(0).to(tl.int64) * _TOKENS + tl.arange(0, _TOKENS)[:, None]
    channels = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    inside = (tokens < count) & (channels < CHANNELS)
    total = tl.zeros([_TOKENS, BLOCK], tl.float32) + tl.load(bias_ptr + channels, channels < CHANNELS, 0.0)
    for tap in tl.static_range(TAPS):
        x = _read(x_ptr, x_stride, sources_ptr, tokens, count, channels, tap, CHANNELS, TAPS)
        total += x * tl.load(weight_ptr + tap * CHANNELS + channels, channels < CHANNELS, 0.0)
    if SILU:
        share = sigmoid(total)
        if WITH_GRAD:
            grad = tl.load(grad_ptr + tokens * grad_stride + channels, inside, 0.0).to(tl.float32)
            total = grad * share * (1.0 + total * (1.0 - share))
        else:
            total *= share
    store(out_ptr + tokens * CHANNELS + channels, total, inside)


@triton.jit(do_not_specialize=["count"])
def _backward(
    grad_ptr, weight_ptr, readers_ptr, starts_ptr, out_ptr, grad_stride, count,
    CHANNELS: tl.constexpr, TAPS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    tokens = tl.program_id(0).to(tl.int64) * _TOKENS + tl.arange(0, _TOKENS)[:, None]
    channels = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    at = tl.load(starts_ptr + tokens, tokens < count, 0)
    end = tl.load(starts_ptr + tokens + 1, tokens < count, 0)
    left = tl.max(end - at)
    total = tl.zeros([_TOKENS, BLOCK], tl.float32)
    while left > 0:
        for _ in tl.static_range(TAPS):  # most tokens have this many readers, and their loads can overlap
            readers = tl.load(readers_ptr + at, at < end, 0).to(tl.int64)
            is_read = (at < end) & (channels < CHANNELS)
            grad = tl.load(grad_ptr + readers // TAPS * grad_stride + channels, is_read, 0.0).to(tl.float32)
            total += grad * tl.load(weight_ptr + readers % TAPS * CHANNELS + channels, is_read, 0.0)
            at += 1
        left -= TAPS
    store(out_ptr + tokens * CHANNELS + channels, total, (tokens < count) & (channels < CHANNELS))


@triton.jit(do_not_specialize=["count"])
def _weight_shares(
    x_ptr, grad_ptr, sources_ptr, shares_ptr, x_stride, grad_stride, count,
    TILES: tl.constexpr, CHANNELS: tl.constexpr, TAPS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    program = tl.program_id(0).to(tl.int64)
    channels = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    total = tl.zeros([_TOKENS, BLOCK], tl.float32)
    for tile in range(TILES):
        tokens = (program // TAPS * TILES + tile) * _TOKENS + tl.arange(0, _TOKENS)[:, None]
        grad = tl.load(grad_ptr + tokens * grad_stride + channels, (tokens < count) & (channels < CHANNELS), 0.0)
        x = _read(x_ptr, x_stride, sources_ptr, tokens, count, channels, program % TAPS, CHANNELS, TAPS)
        total += x * grad.to(tl.float32)
    tl.store(shares_ptr + program * CHANNELS + channels, tl.sum(total, axis=0)[None, :], channels < CHANNELS)


@triton.jit
def _one_token(
    x_ptr, weight_ptr, bias_ptr, window_ptr, out_ptr, x_stride,
    SILU: tl.constexpr, HAS_BIAS: tl.constexpr, CHANNELS: tl.constexpr, TAPS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    channels = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = channels < CHANNELS
    window_ptr += row * (TAPS * CHANNELS) + channels
    total = tl.zeros([BLOCK], tl.float32)
    if HAS_BIAS:
        total += tl.load(bias_ptr + channels, inside, 0.0).to(tl.float32)
    for tap in tl.static_range(TAPS):
        if tap == TAPS - 1:
            x = tl.load(x_ptr + row * x_stride + channels, inside, 0.0).to(tl.float32)
        else:
            x = tl.load(window_ptr + (tap + 1) * CHANNELS, inside, 0.0)
        tl.store(window_ptr + tap * CHANNELS, x, inside)
        total += x * tl.load(weight_ptr + channels * TAPS + tap, inside, 0.0).to(tl.float32)
        tl.debug_barrier()  # the next turn overwrites what this one has read
    if SILU:
        total *= sigmoid(total)
    store(out_ptr + row * CHANNELS + channels, total, inside)
