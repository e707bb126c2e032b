"""What a model makes of a stretch of tokens: its hidden states there, at several depths."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ft.engine.core.batch import Batch, Step
from ft.engine.core.example import Example
from ft.engine.data.pack import micro_batches
from ft.engine.model.base import decoder_layers
from ft.engine.model.model import Model
from ft.engine.model.score import score

_DEPTHS = 6


@dataclass(frozen=True)
class Stretch:
    example: Example
    start: int
    end: int


@dataclass(frozen=True)
class Features:
    views: Tensor  # [stretch, view, hidden]: for each depth, the mean of its tokens' states and the last one's
    totals: Tensor  # of the head's values for each example's supervised tokens


@torch.no_grad()
def read_features(model: Model, stretches: Sequence[Stretch], advance: Callable[[int], None]) -> Features:
    """`advance` is told how many more are done."""
    by_example = {each.example: each for each in stretches}
    views: dict[Example, Tensor] = {}
    totals: dict[Example, Tensor] = {}
    for batch in micro_batches(Step.of(by_example), model.route):
        values, found = _pass(model, batch, [by_example[each] for each in batch.examples])
        parts = values.split([each.supervised_tokens for each in batch.examples])
        totals |= zip(batch.examples, map(torch.sum, parts), strict=True)
        views |= zip(batch.examples, found, strict=True)
        advance(len(batch.examples))
    return Features(torch.stack([views[x] for x in by_example]), torch.stack([totals[x] for x in by_example]))


def _pass(model: Model, batch: Batch, stretches: list[Stretch]) -> tuple[Tensor, Tensor]:
    """Takes the layers' inputs, because the last layer's output exists only at supervised places."""
    places = [
        torch.as_tensor(own[each.start : each.end], dtype=torch.long, device=model.device)
        for own, each in zip(batch.places, stretches, strict=True)
    ]
    views: list[Tensor] = []

    def pool(layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        states = args[0] if args else kwargs["hidden_states"]
        if states.shape[:2] != batch.input_ids.shape:  # Gemma 3n has several streams
            states = states[0]
        states = states.reshape(batch.input_ids.numel(), -1)
        views.append(torch.stack([states[own].float().mean(dim=0) for own in places]))
        views.append(torch.stack([states[own[-1]].float() for own in places]))

    layers = decoder_layers(model.network)
    depths = np.unique(np.linspace(0, len(layers) - 1, _DEPTHS + 1)[1:].astype(int))
    with ExitStack() as hooks:
        for depth in depths:
            hooks.enter_context(layers[depth].register_forward_pre_hook(pool, with_kwargs=True))
        values = score(model, batch)
    return values.cpu(), torch.stack(views, dim=1).cpu()
