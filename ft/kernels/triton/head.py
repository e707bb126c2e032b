import torch
import triton
import triton.language as tl
from torch import Tensor

from ft.kernels.head import LogitTransform
from ft.kernels.triton.common import tanh, warps_for

_MAX_BLOCK = 8192


def cross_entropy_(logits: Tensor, targets: Tensor, transform: LogitTransform, grad: Tensor | None) -> Tensor:
    tokens, vocab = logits.shape
    block = min(_MAX_BLOCK, triton.next_power_of_2(vocab))
    log_probs = logits.new_empty(tokens, dtype=torch.float32)
    _cross_entropy[(tokens,)](
        logits, targets.contiguous(), log_probs if grad is None else grad.contiguous(), log_probs, logits.stride(0),
        float(transform.scale), float(transform.cap),
        VOCAB=vocab, BLOCK=block, CAPPED=bool(transform.cap), WITH_GRAD=grad is not None, num_warps=warps_for(block),
    )  # fmt: skip
    return log_probs


@triton.jit
def _transformed(logits, scale, cap, CAPPED: tl.constexpr):
    scores = logits.to(tl.float32) * scale
    if CAPPED:
        scores = tanh(scores / cap) * cap
    return scores


@triton.jit
def _cross_entropy(
    logits_ptr, targets_ptr, grad_ptr, log_probs_ptr, stride, scale, cap,
    VOCAB: tl.constexpr, BLOCK: tl.constexpr, CAPPED: tl.constexpr, WITH_GRAD: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    row = logits_ptr + token * stride
    target = tl.load(targets_ptr + token)
    picked = _transformed(tl.load(row + target), scale, cap, CAPPED)
    top = picked
    total = tl.zeros_like(picked)
    for start in range(0, VOCAB, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        scores = _transformed(tl.load(row + columns, columns < VOCAB, 0.0), scale, cap, CAPPED)
        scores = tl.where(columns < VOCAB, scores, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, axis=0))
        total = total * tl.exp(top - new_top) + tl.sum(tl.exp(scores - new_top), axis=0)
        top = new_top
    tl.store(log_probs_ptr + token, picked - top - tl.log(total))
    if WITH_GRAD:
        tl.debug_barrier()  # every thread has read the target's logit before any overwrites it
        grad = tl.load(grad_ptr + token) * scale
        for start in range(0, VOCAB, BLOCK):
            columns = start + tl.arange(0, BLOCK)
            scores = _transformed(tl.load(row + columns, columns < VOCAB, 0.0), scale, cap, CAPPED)
            scores = tl.where(columns < VOCAB, scores, top)
            slope = grad * (tl.where(columns == target, 1.0, 0.0) - tl.exp(scores - top) / total)
            if CAPPED:
                slope *= 1.0 - (scores / cap) * (scores / cap)
            tl.store(row + columns, slope, columns < VOCAB)
