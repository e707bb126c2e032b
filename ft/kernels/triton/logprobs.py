import torch
import triton
import triton.language as tl
from torch import Tensor

from ft.kernels.logprobs import LOWEST, LogitTransform, Sums
from ft.kernels.triton.common import load_part, store_part, tanh, unit_stride, warps_for

_MAX_BLOCK = 4096
LOWEST_SCORE = tl.constexpr(LOWEST)


def row_sums(
    logits: Tensor, targets: Tensor, keep: Tensor | None, transform: LogitTransform, with_entropy: bool
) -> Tensor:
    sums = logits.new_empty(len(Sums._fields), len(logits), dtype=torch.float32)
    arguments, constants = _row_arguments(logits, targets, keep, transform)
    _sums[(len(logits),)](*arguments, sums, sums.stride(0), WITH_ENTROPY=with_entropy, **constants)
    return sums


def row_gradient(
    logits: Tensor,
    targets: Tensor,
    keep: Tensor | None,
    transform: LogitTransform,
    sums: Tensor,
    grad: Tensor,
    grad_entropy: Tensor | None,
    out: Tensor,
) -> None:
    arguments, constants = _row_arguments(logits, targets, keep, transform)
    grads = grad.contiguous(), (grad if grad_entropy is None else grad_entropy).contiguous()
    _gradient[(len(logits),)](
        *arguments, sums, sums.stride(0), *grads, out, out.stride(0), WITH_ENTROPY=grad_entropy is not None, **constants
    )


def _row_arguments(
    logits: Tensor, targets: Tensor, keep: Tensor | None, transform: LogitTransform
) -> tuple[tuple, dict]:
    logits = unit_stride(logits)
    mask = logits if keep is None else unit_stride(keep).view(torch.uint8)
    block = min(_MAX_BLOCK, triton.next_power_of_2(logits.shape[1]))
    arguments = (
        logits,
        logits.stride(0),
        targets.contiguous(),
        mask,
        mask.stride(0),
        float(transform.scale),
        float(transform.cap),
    )
    flags = {"CAPPED": bool(transform.cap), "MASKED": keep is not None}
    return arguments, {"VOCAB": logits.shape[1], "BLOCK": block, **flags, "num_warps": warps_for(block)}


@triton.jit
def _transformed(logits, scale, cap, CAPPED: tl.constexpr):
    scores = logits.to(tl.float32) * scale
    if CAPPED:
        scores = tanh(scores / cap) * cap
    return scores


@triton.jit
def load_scores(row_ptr, start, scale, cap, CAPPED: tl.constexpr, VOCAB: tl.constexpr, BLOCK: tl.constexpr):
    return _transformed(load_part(row_ptr, start, tl.arange(0, BLOCK), VOCAB), scale, cap, CAPPED)


@triton.jit
def _below(scores, top):
    """`scores - top`, finite so that its product with its own exponential is 0 and not NaN."""
    shifted = scores - top
    return tl.where(shifted < LOWEST_SCORE, LOWEST_SCORE, shifted)


@triton.jit
def _sums(
    logits_ptr, stride, targets_ptr, keep_ptr, keep_stride, scale, cap, sums_ptr, sums_stride,
    WITH_ENTROPY: tl.constexpr, VOCAB: tl.constexpr, BLOCK: tl.constexpr, CAPPED: tl.constexpr, MASKED: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    row_ptr = logits_ptr + token * stride
    target = tl.load(targets_ptr + token)
    picked = _transformed(tl.load(row_ptr + target, (target >= 0) & (target < VOCAB), 0.0), scale, cap, CAPPED)
    total = tl.zeros_like(picked)
    top = total + LOWEST_SCORE
    weighted, kept_top, kept_total = total, top, total
    for start in range(0, VOCAB, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        inside = columns < VOCAB
        scores = tl.where(inside, load_scores(row_ptr, start, scale, cap, CAPPED, VOCAB, BLOCK), float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, axis=0))
        drop, shifted = _below(top, new_top), _below(scores, new_top)
        exps, earlier = tl.exp(shifted), total * tl.exp(drop)
        if WITH_ENTROPY:
            weighted = weighted * tl.exp(drop) + earlier * drop + tl.sum(exps * shifted, axis=0)
        top, total = new_top, earlier + tl.sum(exps, axis=0)
        if MASKED:
            is_kept = (tl.load(keep_ptr + token * keep_stride + columns, inside, 0) != 0) | (columns == target)
            kept = tl.where(is_kept, scores, float("-inf"))
            new_kept_top = tl.maximum(kept_top, tl.max(kept, axis=0))
            kept_total = kept_total * tl.exp(kept_top - new_kept_top) + tl.sum(tl.exp(kept - new_kept_top), axis=0)
            kept_top = new_kept_top
    if not MASKED:
        kept_top, kept_total = top, total
    tl.store(sums_ptr + token, top)
    tl.store(sums_ptr + token + sums_stride, total)
    tl.store(sums_ptr + token + 2 * sums_stride, weighted)
    tl.store(sums_ptr + token + 3 * sums_stride, kept_top)
    tl.store(sums_ptr + token + 4 * sums_stride, kept_total)
    tl.store(sums_ptr + token + 5 * sums_stride, picked)


@triton.jit
def _gradient(
    logits_ptr, stride, targets_ptr, keep_ptr, keep_stride, scale, cap, sums_ptr, sums_stride,
    grad_ptr, grad_entropy_ptr, out_ptr, out_stride,
    WITH_ENTROPY: tl.constexpr, VOCAB: tl.constexpr, BLOCK: tl.constexpr, CAPPED: tl.constexpr, MASKED: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    target, grad = tl.load(targets_ptr + token), tl.load(grad_ptr + token)
    top, total = tl.load(sums_ptr + token), tl.load(sums_ptr + token + sums_stride)
    mean_shift = tl.load(sums_ptr + token + 2 * sums_stride) / total
    kept_top, kept_total = tl.load(sums_ptr + token + 3 * sums_stride), tl.load(sums_ptr + token + 4 * sums_stride)
    for start in range(0, VOCAB, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        inside = columns < VOCAB
        scores = load_scores(logits_ptr + token * stride, start, scale, cap, CAPPED, VOCAB, BLOCK)
        is_kept = inside
        if MASKED:
            is_kept = inside & (
                (tl.load(keep_ptr + token * keep_stride + columns, inside, 0) != 0) | (columns == target)
            )
        share = tl.exp(tl.where(is_kept, scores, float("-inf")) - kept_top) / kept_total
        slope = grad * (tl.where(columns == target, 1.0, 0.0) - share)
        if WITH_ENTROPY:
            shifted = _below(tl.where(inside, scores, top), top)
            slope -= tl.exp(shifted) * (shifted - mean_shift) * (tl.load(grad_entropy_ptr + token) / total)
        if CAPPED:
            slope *= 1.0 - (scores / cap) * (scores / cap)
        tl.debug_barrier()  # `out` may be the logits, and in a small block several threads read the same one
        store_part(out_ptr + token * out_stride, start, tl.arange(0, BLOCK), slope * scale, VOCAB)
