"""The load-balancing loss of a mixture of experts, which any method's loss may have added.

It is `experts * sum(share * probability)` over the experts. `share` is how often an expert is chosen for a token, and
`probability` is the router's mean probability for it, each over all layers and all tokens of the step. The shares have
no gradient, so once a first pass has counted them, the loss is a sum over micro-batches like any other.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ft.engine.core.batch import Batch, to_device
from ft.engine.methods.method import MicroBatchLoss, Objective, local_batches
from ft.engine.model.model import Model
from ft.engine.model.score import through_head


def with_router_loss(model: Model, objective: Objective, weight: float) -> Objective:
    """Adds `weight` times the loss. It runs the model over the step once, without a gradient."""
    if not objective.scored.groups:
        return objective
    shares = _count_choices(model, objective) / objective.scored.tokens
    factors = len(shares) * shares / objective.scored.tokens

    def micro_batch_loss(batch: Batch) -> MicroBatchLoss:
        with _recording(model) as logits:
            own = objective.micro_batch_loss(batch)
        balance = (_sum_over_tokens(model, batch, _probabilities(model, logits, batch)) * factors).sum()
        return MicroBatchLoss(own.loss + weight * balance, own.metrics | {"router_loss": balance})

    return replace(objective, micro_batch_loss=micro_batch_loss)


@torch.no_grad()
def _count_choices(model: Model, objective: Objective) -> Tensor:
    """How many of the step's tokens choose each expert, as a mean over the layers."""
    chosen = model.network.config.get_text_config().num_experts_per_tok
    counts = []
    for batch in local_batches(model, objective.scored):
        with _recording(model) as logits:
            through_head(model, replace(batch, sources=batch.sources[:1]), lambda features, _: features)
        probabilities = _probabilities(model, logits, batch)
        choices = torch.zeros_like(probabilities).scatter_(2, probabilities.topk(chosen).indices, 1.0)
        counts.append(_sum_over_tokens(model, batch, choices))
    model.parallelism.finish_passes()
    experts = max(model.parallelism.gather(len(counts[0]) if counts else 0))  # a process may have had no rows
    return model.parallelism.sum(sum(counts, torch.zeros(experts, device=model.device)))


@contextmanager
def _recording(model: Model) -> Iterator[list[Tensor]]:
    """Collects the logits of every router at every token, in each pass but the reference's."""
    logits: list[Tensor] = []

    def ask(module: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        if not model.is_reference:
            kwargs.pop("ft_wanted", None)
            kwargs["output_router_logits"] = True
        return args, kwargs

    def collect(module: Any, args: Any, output: Any) -> None:
        if not model.is_reference:
            logits.extend(output.router_logits)

    body = model.network.base_model
    with body.register_forward_pre_hook(ask, with_kwargs=True), body.register_forward_hook(collect):
        yield logits


def _probabilities(model: Model, logits: list[Tensor], batch: Batch) -> Tensor:
    """As [layers, this process's tokens, experts]. A router may have taken a layer's tokens in several chunks."""
    joined = torch.cat([x.flatten(0, -2) for x in logits])
    tokens = model.parallelism.slice_of(batch).cut(batch.input_ids).numel()
    return joined.float().softmax(dim=1).unflatten(0, (-1, tokens))


def _sum_over_tokens(model: Model, batch: Batch, values: Tensor) -> Tensor:
    """For each expert, as a mean over the layers. A token counts once for each row that has it: several times under a
    shared prefix, and never as padding."""
    row_slice = model.parallelism.slice_of(batch)
    counts = np.bincount(np.concatenate(batch.places), minlength=batch.computed_tokens)
    rows = row_slice.cut(to_device(counts, model.device, torch.float32))
    return row_slice.sum((values.mean(dim=0) * rows[:, None]).sum(dim=0))
