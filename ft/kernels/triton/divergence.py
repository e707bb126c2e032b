import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from ft.kernels.divergence import Divergence
from ft.kernels.triton.common import store_part, unit_stride, warps_for
from ft.kernels.triton.logprobs import LOWEST_SCORE, load_scores

_MAX_BLOCK = 4096


def divergence_(logits: Tensor, teacher: Tensor, divergence: Divergence, grad: Tensor | None) -> Tensor:
    values, teacher, beta = logits.new_empty(len(logits), dtype=torch.float32), unit_stride(teacher), divergence.beta
    block = min(_MAX_BLOCK, triton.next_power_of_2(logits.shape[1]))
    own, taught = divergence.student, divergence.teacher
    weights = (beta, math.log(beta), math.log1p(-beta)) if 0 < beta < 1 else (0.0, 0.0, 0.0)
    _divergence[(len(logits),)](
        *(logits, logits.stride(0), float(own.scale), float(own.cap)),
        *(teacher, teacher.stride(0), float(taught.scale), float(taught.cap)),
        *(values, values if grad is None else grad.contiguous(), *weights),
        KIND="forward" if beta == 0 else "reverse" if beta == 1 else "mixed",
        WITH_GRADIENT=grad is not None,
        CAPPED=bool(own.cap),
        TEACHER_CAPPED=bool(taught.cap),
        VOCAB=logits.shape[1],
        BLOCK=block,
        num_warps=warps_for(block),
    )
    return values


@triton.jit
def _normaliser(row_ptr, scale, cap, CAPPED: tl.constexpr, VOCAB: tl.constexpr, BLOCK: tl.constexpr):
    """The highest score, and the logarithm of the sum of `exp(score - highest)`."""
    total = tl.sum(tl.zeros([BLOCK], tl.float32), axis=0)
    top = total + LOWEST_SCORE
    for start in range(0, VOCAB, BLOCK):
        inside = start + tl.arange(0, BLOCK) < VOCAB
        scores = tl.where(inside, load_scores(row_ptr, start, scale, cap, CAPPED, VOCAB, BLOCK), float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, axis=0))
        total = total * tl.exp(top - new_top) + tl.sum(tl.exp(scores - new_top), axis=0)
        top = new_top
    return top, tl.log(total)


@triton.jit
def _mixture(own, taught, log_beta, log_rest, KIND: tl.constexpr):
    """The log-probabilities that each side's are held against."""
    if KIND == "forward":
        mixture = own
    elif KIND == "reverse":
        mixture = taught
    else:
        one, other = own + log_rest, taught + log_beta
        mixture = tl.maximum(one, other) + tl.log(1.0 + tl.exp(-tl.abs(one - other)))
    return mixture


@triton.jit
def _divergence(
    logits_ptr, stride, scale, cap, teacher_ptr, teacher_stride, teacher_scale, teacher_cap,
    values_ptr, grad_ptr, beta, log_beta, log_rest,
    KIND: tl.constexpr, WITH_GRADIENT: tl.constexpr, CAPPED: tl.constexpr, TEACHER_CAPPED: tl.constexpr,
    VOCAB: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    logits_ptr += token * stride
    teacher_ptr += token * teacher_stride
    top, log_total = _normaliser(logits_ptr, scale, cap, CAPPED, VOCAB, BLOCK)
    teacher_top, teacher_log_total = _normaliser(teacher_ptr, teacher_scale, teacher_cap, TEACHER_CAPPED, VOCAB, BLOCK)
    own_sum, taught_sum = tl.zeros_like(top), tl.zeros_like(top)
    for start in range(0, VOCAB, BLOCK):
        inside = start + tl.arange(0, BLOCK) < VOCAB
        own = load_scores(logits_ptr, start, scale, cap, CAPPED, VOCAB, BLOCK) - top - log_total
        taught = load_scores(teacher_ptr, start, teacher_scale, teacher_cap, TEACHER_CAPPED, VOCAB, BLOCK)
        taught -= teacher_top
        own, taught = tl.where(inside, own, 0.0), tl.where(inside, taught - teacher_log_total, 0.0)
        mixture = _mixture(own, taught, log_beta, log_rest, KIND)
        own_sum += tl.sum(tl.where(inside, tl.exp(own) * (own - mixture), 0.0), axis=0)
        taught_sum += tl.sum(tl.where(inside, tl.exp(taught) * (taught - mixture), 0.0), axis=0)
    if KIND == "mixed":
        tl.store(values_ptr + token, (1.0 - beta) * own_sum + beta * taught_sum)
    else:
        tl.store(values_ptr + token, own_sum + taught_sum)  # one of them is 0
    if WITH_GRADIENT:
        factor = tl.load(grad_ptr + token) * scale * (1.0 - beta)
        for start in range(0, VOCAB, BLOCK):
            inside = start + tl.arange(0, BLOCK) < VOCAB
            scores = load_scores(logits_ptr, start, scale, cap, CAPPED, VOCAB, BLOCK)
            taught = load_scores(teacher_ptr, start, teacher_scale, teacher_cap, TEACHER_CAPPED, VOCAB, BLOCK)
            taught -= teacher_top
            own, taught = (
                tl.where(inside, scores - top - log_total, 0.0),
                tl.where(inside, taught - teacher_log_total, 0.0),
            )
            if KIND == "forward":
                slope = tl.exp(own) - tl.exp(taught)
            else:
                slope = tl.exp(own) * (own - _mixture(own, taught, log_beta, log_rest, KIND) - own_sum)
            if CAPPED:
                slope *= 1.0 - (scores / cap) * (scores / cap)
            tl.debug_barrier()  # in a small block several threads read the logit that one overwrites
            store_part(logits_ptr, start, tl.arange(0, BLOCK), slope * factor, VOCAB)
