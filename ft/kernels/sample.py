"""From logits to the next token. A row's token depends on its own logits and random numbers, never on the batch."""

import torch
import torch.nn.functional as F
from torch import Tensor

BLOCK = 256
HUGE = 1e30
_LIKELY_NUCLEUS = 512  # top-p seldom keeps more, and finding these is far cheaper than sorting the vocabulary


def sample(logits: Tensor, settings: Tensor, tokens: Tensor, allowed: Tensor | None = None) -> Tensor:
    """Writes a token for each row to `tokens`, and returns it with its log-probability and the entropy, in float32.

    `settings` has each row's temperature, of which 0 is greedy, and two uniform numbers. `allowed` has a bit for each
    token in whole words of four bytes, and the distribution is then that among the allowed tokens.
    """
    return sample_nucleus(logits, settings, tokens, None, allowed)[0]


def sample_nucleus(
    logits: Tensor, settings: Tensor, tokens: Tensor, top_p: Tensor | None, allowed: Tensor | None = None
) -> tuple[Tensor, Tensor | None]:
    """The same among the likeliest tokens that make up each row's `top_p`. Also returns which those were."""
    scores = scaled(logits, settings[:, :1], allowed)
    log_probs, keep = scores.log_softmax(dim=1), None
    probs = log_probs.exp()
    entropies = -(probs * log_probs).sum(dim=1, keepdim=True)
    if top_p is not None:
        keep = probs >= _nucleus_threshold(probs, top_p[:, None])
        if allowed is not None:
            keep &= scores >= -HUGE
        log_probs -= probs.mul_(keep).sum(dim=1, keepdim=True).log()
    chosen = torch.where(settings[:, :1] > 0, _draw(probs, settings[:, 1:]), scores.argmax(dim=1, keepdim=True))
    tokens.copy_(chosen[:, 0])
    return torch.cat([chosen.float(), log_probs.gather(1, chosen), entropies], dim=1), keep


def scaled(logits: Tensor, temperatures: Tensor, allowed: Tensor | None = None) -> Tensor:
    """Finite scores in float32. A token that is not allowed is below all others."""
    scores = logits.float() / torch.where(temperatures > 0, temperatures, 1.0)
    scores.nan_to_num_(-HUGE, HUGE, -HUGE).clamp_(-HUGE, HUGE)
    return scores if allowed is None else scores.masked_fill_(~unpacked(allowed, scores.shape[1]), -2 * HUGE)


def unpacked(bits: Tensor, width: int) -> Tensor:
    """Rows of uint8, the lowest bit first, as rows of so many booleans."""
    shifts = torch.arange(8, dtype=torch.uint8, device=bits.device)
    return ((bits[:, :, None] >> shifts) & 1).flatten(1)[:, :width].bool()


def _nucleus_threshold(probs: Tensor, top_p: Tensor) -> Tensor:
    """The probability of the last token of the smallest set of likeliest ones that reaches `top_p`."""
    ranked = probs.topk(min(_LIKELY_NUCLEUS, probs.shape[1]), dim=1).values
    if ((ranked.sum(dim=1, keepdim=True) < top_p) & (top_p < 1)).any():
        ranked = probs.sort(dim=1, descending=True).values
    last = (ranked.cumsum(dim=1) < top_p).sum(dim=1, keepdim=True)
    return ranked.gather(1, last.clamp_(max=ranked.shape[1] - 1)) * (top_p < 1)


def _draw(probs: Tensor, uniforms: Tensor) -> Tensor:
    """Samples a block of the vocabulary, then a token in it. Two short sums round less than one long one, so a
    change of device or batch seldom flips a token."""
    blocks = F.pad(probs, (0, -probs.shape[1] % BLOCK)).view(len(probs), -1, BLOCK)
    block = _invert(blocks.sum(dim=2), uniforms[:, :1])
    return block * BLOCK + _invert(blocks.take_along_dim(block[:, :, None], dim=1)[:, 0], uniforms[:, 1:])


def _invert(weights: Tensor, uniforms: Tensor) -> Tensor:
    totals = weights.cumsum(dim=1)
    reached = (totals >= uniforms * totals.amax(dim=1, keepdim=True)) & (weights > 0)
    return torch.where(reached, 2.0, weights.clamp(max=1)).argmax(dim=1, keepdim=True)  # the first, or the likeliest
