"""Log-probability and entropy from one pass over the logits. The fused head uses the same two kernels."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ft.kernels.dispatch import Implementation, no_autocast, pick

LOWEST = torch.finfo(torch.float32).min  # stands for minus infinity wherever two of them could be subtracted


@dataclass(frozen=True)
class LogitTransform:
    """`cap * tanh(logits * scale / cap)`, or just `logits * scale` where `cap` is 0."""

    scale: float = 1.0
    cap: float = 0.0

    def __call__(self, logits: Tensor) -> Tensor:
        scaled = logits if self.scale == 1 else logits * self.scale
        return torch.tanh(scaled / self.cap) * self.cap if self.cap else scaled

    def at_temperature(self, temperature: float) -> "LogitTransform":
        return LogitTransform(self.scale / temperature, self.cap / temperature)


class Sums(NamedTuple):
    """What one pass learns of each row of scores. Kernels hold it as a float32 tensor of shape [6, tokens]."""

    top: Tensor
    total: Tensor  # of exp(score - top)
    weighted: Tensor  # of exp(score - top) * (score - top), if the entropy is wanted
    kept_top: Tensor
    kept_total: Tensor
    picked: Tensor  # the target's score, or 0 if the target is in another rank's slice

    @property
    def log_probs(self) -> Tensor:
        return (self.picked - self.kept_top) - self.kept_total.log()

    @property
    def entropy(self) -> Tensor:
        return self.total.log() - self.weighted / self.total


def token_logprobs(
    logits: Tensor,
    targets: Tensor,
    keep_mask: Tensor | None = None,
    with_entropy: bool = False,
    chunk_size: int = -1,
    group: Any = None,
) -> tuple[Tensor, Tensor | None]:
    """Each target's log-probability, and each token's entropy if asked for: `[tokens]`, float32, differentiable.

    `logits` is `[tokens, vocab]` and is left as it was. `keep_mask`, boolean and of the same shape, renormalises the
    log-probability over the kept tokens and the target; the entropy ignores it. `chunk_size` is how many tokens are
    worked on at once, or -1 for all. With a process `group`, `logits` is this rank's slice of the vocabulary, slices
    are contiguous in rank order, `targets` are global ids, and every rank gets the full result.
    """
    if logits.ndim != 2 or targets.shape != logits.shape[:1] or targets.is_floating_point():
        raise ValueError(
            f"expected logits [tokens, vocab] and integer targets [tokens], got {logits.shape} and {targets.shape}"
        )
    if keep_mask is not None and (keep_mask.shape != logits.shape or keep_mask.dtype != torch.bool):
        raise ValueError(f"keep_mask must be boolean and of the logits' shape, got {keep_mask.dtype} {keep_mask.shape}")
    if chunk_size < 1 and chunk_size != -1:
        raise ValueError(f"chunk_size must be positive or -1, got {chunk_size}")
    return fused_logprobs(
        logits, targets, keep_mask, with_entropy, chunk_size, group, _implementation_on(logits.device)
    )


def fused_logprobs(
    logits: Tensor,
    targets: Tensor,
    keep: Tensor | None,
    with_entropy: bool,
    chunk_size: int,
    group: Any,
    implementation: Implementation,
) -> tuple[Tensor, Tensor | None]:
    widths = torch.full((1,), logits.shape[1], device=logits.device)
    if group is not None:
        widths = _gathered(widths, group).flatten()
    torch._assert_async(((targets >= 0) & (targets < widths.sum())).all(), "a target is outside the vocabulary")
    own_targets = targets.long() - widths[: 0 if group is None else dist.get_rank(group)].sum()
    log_probs, entropy = _LogProbs.apply(logits, own_targets, keep, with_entropy, chunk_size, group, implementation)
    return log_probs, entropy if with_entropy else None


def row_sums(
    logits: Tensor, targets: Tensor, keep: Tensor | None, transform: LogitTransform, with_entropy: bool
) -> Tensor:
    scores = transform(logits.float())
    is_own, index = _own(targets, scores)
    top = scores.amax(dim=1, keepdim=True).clamp_(min=LOWEST)
    shifted = (scores - top).clamp_(min=LOWEST)
    exps = shifted.exp() if with_entropy else shifted.exp_()
    total = exps.sum(dim=1)
    weighted = shifted.mul_(exps).sum(dim=1) if with_entropy else torch.zeros_like(total)
    kept_top, kept_total = top, total
    if keep is not None:
        kept = kept_scores(scores, keep, targets)
        kept_top = kept.amax(dim=1, keepdim=True).clamp_(min=LOWEST)
        kept_total = kept.sub_(kept_top).exp_().sum(dim=1)
    picked = torch.where(is_own, scores.gather(1, index), 0.0)
    return torch.stack([top[:, 0], total, weighted, kept_top[:, 0], kept_total, picked[:, 0]])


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
    """Writes the logits' gradient to `out`, which may be `logits` itself."""
    scores, row = transform(logits.float()), Sums(*sums[:, :, None])
    is_own, index = _own(targets, scores)
    slope = ((scores if keep is None else kept_scores(scores, keep, targets)) - row.kept_top).exp_()
    slope.mul_(-grad[:, None] / row.kept_total).scatter_add_(1, index, torch.where(is_own, grad[:, None], 0.0))
    if grad_entropy is not None:
        shifted = (scores - row.top).clamp_(min=LOWEST)
        slope.addcmul_(shifted.exp().mul_(shifted.sub_(row.weighted / row.total)), -grad_entropy[:, None] / row.total)
    if transform.cap:
        slope.mul_((scores / transform.cap).square_().neg_().add_(1))
    out.copy_(slope if transform.scale == 1 else slope.mul_(transform.scale))


def kept_scores(scores: Tensor, keep: Tensor, targets: Tensor) -> Tensor:
    """A copy with minus infinity wherever a token is neither kept nor the target."""
    is_own, index = _own(targets, scores)
    kept = scores.masked_fill(~keep, -torch.inf)
    return kept.scatter_(1, index, torch.where(is_own, scores.gather(1, index), kept.gather(1, index)))


def _own(targets: Tensor, scores: Tensor) -> tuple[Tensor, Tensor]:
    index = targets.clamp(0, scores.shape[1] - 1)[:, None]
    return index == targets[:, None], index


class _LogProbs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        logits: Tensor,
        targets: Tensor,
        keep: Tensor | None,
        with_entropy: bool,
        chunk_size: int,
        group: Any,
        implementation: Implementation,
    ) -> tuple[Tensor, Tensor]:
        sums = logits.new_zeros(len(Sums._fields), len(logits), dtype=torch.float32)
        Sums(*sums).top.fill_(LOWEST), Sums(*sums).kept_top.fill_(LOWEST)  # what an empty slice of the vocabulary gives
        with no_autocast(logits):
            for rows in _chunks(logits, chunk_size):
                part = logits[rows], targets[rows], None if keep is None else keep[rows]
                sums[:, rows] = pick(row_sums, implementation)(*part, LogitTransform(), with_entropy)
        if group is not None:
            sums = _merged(_gathered(sums, group))
        ctx.save_for_backward(logits, targets, keep, sums)
        ctx.settings = with_entropy, chunk_size, implementation
        return Sums(*sums).log_probs, Sums(*sums).entropy

    @staticmethod
    def backward(ctx: Any, grad: Tensor, grad_entropy: Tensor) -> tuple[Tensor | None, ...]:
        logits, targets, keep, sums = ctx.saved_tensors
        with_entropy, chunk_size, implementation = ctx.settings
        out = logits.new_empty(logits.shape)
        for rows in _chunks(logits, chunk_size):
            part = logits[rows], targets[rows], None if keep is None else keep[rows]
            grads = grad[rows], grad_entropy[rows] if with_entropy else None
            pick(row_gradient, implementation)(*part, LogitTransform(), sums[:, rows], *grads, out[rows])
        return out, *(None,) * 6


def _chunks(logits: Tensor, size: int) -> Iterator[slice]:
    size = len(logits) if size == -1 else size
    return (slice(start, start + size) for start in (range(0, len(logits), size) if logits.numel() else ()))


def _gathered(own: Tensor, group: Any) -> Tensor:
    parts = [torch.empty_like(own) for _ in range(dist.get_world_size(group))]
    dist.all_gather(parts, own, group=group)
    return torch.stack(parts)


def _merged(by_rank: Tensor) -> Tensor:
    """The sums of the whole vocabulary, from those of its slices."""
    parts = Sums(*by_rank.unbind(1))
    top, kept_top = parts.top.amax(dim=0), parts.kept_top.amax(dim=0)
    drop = (parts.top - top).clamp(min=LOWEST)
    total = drop.exp() * parts.total
    weighted = drop.exp() * parts.weighted + drop * total
    kept_total = (parts.kept_top - kept_top).exp() * parts.kept_total
    return torch.stack([top, total.sum(0), weighted.sum(0), kept_top, kept_total.sum(0), parts.picked.sum(0)])


@cache
def _implementation_on(device: torch.device) -> Implementation:
    """Triton wherever a tiny call of it works: it may be missing, or lack a compiler."""
    if device.type != "cuda" and os.environ.get("TRITON_INTERPRET") != "1":
        return "torch"
    try:
        logits, targets = torch.zeros(1, 2, device=device), torch.zeros(1, dtype=torch.long, device=device)
        pick(row_sums, "triton")(logits, targets, None, LogitTransform(), False)
    except Exception:
        return "torch"
    return "triton"
