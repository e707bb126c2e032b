"""The log-probabilities of a prompt's own tokens."""

from contextlib import nullcontext

import numpy as np
import torch
from torch import Tensor

from ft.engine.core.batch import Batch, Step
from ft.engine.core.example import Example
from ft.engine.data.pack import micro_batches
from ft.engine.generation.requests import Completion
from ft.engine.model.heads.tokens import head_logits
from ft.engine.model.model import Model
from ft.engine.model.score import through_head

_PLACES_AT_ONCE = 128


def scored_prompt(model: Model, prompt: np.ndarray, adapter: int, alternatives: int) -> Completion:
    """`log_probs` and `alternatives` begin at its second token."""
    scored = Completion(prompt.tolist())
    if len(prompt) < 2:
        return scored
    targets = torch.tensor(scored.tokens[1:], device=model.device)

    def head(features: Tensor, batch: Batch) -> Tensor:
        for part, wanted in zip(features.split(_PLACES_AT_ONCE), targets.split(_PLACES_AT_ONCE), strict=True):
            log_probs = head_logits(model.network, model.route, part).float().log_softmax(dim=1)
            scored.log_probs += log_probs.gather(1, wanted[:, None])[:, 0].tolist()
            values, tokens = (each.tolist() for each in log_probs.topk(min(alternatives, log_probs.shape[1])))
            scored.alternatives += [list(zip(*own, strict=True)) for own in zip(tokens, values, strict=True)]
        return features

    (batch,) = micro_batches(Step.of([Example(prompt, np.arange(len(prompt)) > 0)]), model.route)
    chosen = torch.tensor([adapter], device=model.device)
    with model.row_adapters.choosing(chosen) if model.row_adapters else nullcontext():
        through_head(model, batch, head)
    return scored
