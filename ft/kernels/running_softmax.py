"""A softmax over a vocabulary that goes by in blocks."""

from typing import NamedTuple

import torch
from torch import Tensor


class Running(NamedTuple):
    """For each token, in float32: the highest score so far, the sum of exp(score - top), and the target's score.

    `weighted`, [tokens, width], is a sum under the same exponentials. It shrinks with them when the top rises.
    """

    top: Tensor
    total: Tensor
    picked: Tensor
    weighted: Tensor | None


def advance(logits: Tensor, first_word: int, targets: Tensor, scale: float, running: Running) -> None:
    """Takes in one block, whose scores are `scale * logits`, and overwrites it with exp(score - top)."""
    scores = logits.float() if scale == 1 else logits.float().mul_(scale)
    wanted = targets - first_word
    place = wanted.clamp(0, scores.shape[1] - 1)
    torch.where(place == wanted, scores.gather(1, place[:, None])[:, 0], running.picked, out=running.picked)
    top = torch.maximum(running.top, scores.amax(dim=1))
    decay = (running.top - top).exp_()
    running.top.copy_(top)
    running.total.mul_(decay).add_(scores.sub_(top[:, None]).exp_().sum(dim=1))
    if running.weighted is not None:
        running.weighted.mul_(decay[:, None])
    if scores is not logits:
        logits.copy_(scores)
