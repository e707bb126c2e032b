"""One program takes one row, and goes over its logits three times: for their sums, for the block, and for the token."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ft.kernels.sample import BLOCK, HUGE
from ft.kernels.triton.common import load_part, unit_stride

_BLOCKS = 32  # at a time
_HUGE = tl.constexpr(HUGE)


def sample(logits: Tensor, settings: Tensor, tokens: Tensor, allowed: Tensor | None = None) -> Tensor:
    logits, results = unit_stride(logits), settings.new_empty(len(logits), 3, dtype=torch.float32)
    blocks = min(_BLOCKS, triton.next_power_of_2(triton.cdiv(logits.shape[1], BLOCK)))
    _sample[(len(logits),)](
        logits, settings, tokens, results, tokens if allowed is None else allowed, logits.stride(0), settings.stride(0),
        VOCABULARY=logits.shape[1], BLOCK=BLOCK, BLOCKS=blocks, MASKS=allowed is not None, num_warps=8,
    )  # fmt: skip
    return results


@triton.jit
def _scaled(logits, temperature):
    x = logits.to(tl.float32) / temperature
    return tl.minimum(tl.maximum(tl.where(x == x, x, -_HUGE), -_HUGE), _HUGE)


@triton.jit
def _scores(logits_ptr, allowed_ptr, start, offsets, temperature, VOCABULARY: tl.constexpr, MASKS: tl.constexpr):
    x = _scaled(load_part(logits_ptr, start, offsets, VOCABULARY), temperature)
    ids = start + offsets
    is_allowed = ids < VOCABULARY
    if MASKS:
        bits = tl.load(allowed_ptr + ids // 8, is_allowed, 0).to(tl.int32)
        is_allowed = ((bits >> (ids % 8)) & 1) == 1
    return tl.where(is_allowed, x, -2 * _HUGE)


@triton.jit
def _sample(
    logits_ptr, settings_ptr, tokens_ptr, results_ptr, allowed_ptr, logits_stride, settings_stride,
    VOCABULARY: tl.constexpr, BLOCK: tl.constexpr, BLOCKS: tl.constexpr, MASKS: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    logits_ptr, settings_ptr = logits_ptr + row * logits_stride, settings_ptr + row * settings_stride
    allowed_ptr += row * ((VOCABULARY + 31) // 32 * 4)
    asked = tl.load(settings_ptr)
    temperature = tl.where(asked > 0, asked, 1.0)
    blocks, within = tl.arange(0, BLOCKS), tl.arange(0, BLOCK)
    offsets = blocks[:, None] * BLOCK + within[None, :]
    top, total, weighted, token = tl.full([], -1.5 * _HUGE, tl.float32), 0.0, 0.0, 0
    for start in range(0, VOCABULARY, BLOCKS * BLOCK):
        x = _scores(logits_ptr, allowed_ptr, start, offsets, temperature, VOCABULARY, MASKS)
        higher = tl.maximum(top, tl.max(x))
        token = tl.where(higher > top, tl.min(tl.where(x == higher, start + offsets, VOCABULARY)), token)
        decay, weights = tl.exp(top - higher), tl.exp(x - higher)
        weighted = decay * weighted + decay * (top - higher) * total + tl.sum(weights * (x - higher))
        total, top = decay * total + tl.sum(weights), higher
    if asked > 0:
        wanted, before, block = tl.load(settings_ptr + 1) * total, 0.0, VOCABULARY
        for start in range(0, VOCABULARY, BLOCKS * BLOCK):
            x = _scores(logits_ptr, allowed_ptr, start, offsets, temperature, VOCABULARY, MASKS)
            sums = tl.sum(tl.exp(x - top), axis=1)
            is_reached = (before + tl.cumsum(sums, axis=0) >= wanted) & (sums > 0)
            block = tl.minimum(block, tl.min(tl.where(is_reached, start // BLOCK + blocks, VOCABULARY)))
            before += tl.sum(sums)
        first = tl.where(block < VOCABULARY, block, token // BLOCK) * BLOCK  # rounding may reach none
        ids = first + within
        own = tl.exp(_scores(logits_ptr, allowed_ptr, first, within, temperature, VOCABULARY, MASKS) - top)
        running = tl.cumsum(own, axis=0)
        drawn = tl.min(tl.where((running >= tl.load(settings_ptr + 2) * tl.max(running)) & (own > 0), ids, VOCABULARY))
        token = tl.where(drawn < VOCABULARY, drawn, token)
    tl.store(tokens_ptr + row, token)
    tl.store(results_ptr + 3 * row, tl.cast(token, tl.float32))
    tl.store(results_ptr + 3 * row + 1, _scaled(tl.load(logits_ptr + token), temperature) - top - tl.log(total))
    tl.store(results_ptr + 3 * row + 2, tl.log(total) - weighted / total)
