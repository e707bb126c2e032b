"""`score`: the one forward pass that every loss and every evaluation is built on."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from ft.engine.attention.both_ways import StoredKeys
from ft.engine.attention.segments import Attention, SegmentAttention
from ft.engine.core.batch import Batch, Segments, Step, rows_at
from ft.engine.core.example import Example
from ft.engine.data.pack import micro_batches
from ft.engine.model.heads.tokens import head_logits
from ft.engine.model.modality import RowEnd
from ft.engine.model.model import Model
from ft.engine.recurrence.tree import Recurrence, TreeRecurrence
from ft.kernels.packed import sampling


class _NeededPlaces:
    """The flat places whose last hidden state is needed. A fused last layer takes them, and computes no others."""

    def __init__(self, places: Tensor) -> None:
        self.places = places
        self.is_taken = False

    def take(self, x: Tensor) -> Tensor:
        self.is_taken = True
        return rows_at(x.flatten(0, 1), self.places)[None]


def score(model: Model, batch: Batch, temperature: float = 1.0) -> Tensor:
    """The head's float32 value for each supervised token, which for a language model is its log-probability."""
    if model.scores:
        return model.scores(batch)

    def values(features: Tensor, batch: Batch) -> Tensor:
        return model.head.values(model.network, model.route, features, batch, temperature)

    return through_head(model, model.head.with_sources(batch), values)


@torch.no_grad()
def totals(model: Model, examples: Sequence[Example], values: Callable[[Model, Batch], Tensor] = score) -> list[float]:
    """For each example, the sum of its supervised tokens' values."""
    found: dict[Example, Tensor] = {}
    for batch in micro_batches(Step.of(examples), model.route):
        parts = values(model, batch).cpu().split([example.supervised_tokens for example in batch.examples])
        found |= zip(batch.examples, parts, strict=True)
    return [float(found[example].double().sum()) for example in examples]


def through_head(model: Model, batch: Batch, head: Callable[[Tensor, Batch], Tensor]) -> Tensor:
    """Runs the layers, and calls `head` on the features at the batch's sources while the weights are at hand.

    `head` gives something for each target. Where processes split the row, it gets only this one's slice of the batch.
    """
    on_host = batch
    batch = batch.to(model.device)
    if model.replay and (states := model.replay(on_host, batch.sources)) is not None:
        with model.autocast():
            return head(states, batch)
    attention = SegmentAttention(model.route.attention, batch.segments, model.route.picks) if batch.segments else None
    recurrence = _recurrence(model, batch.position_ids, batch.segments) if batch.segments else None
    rows = [each.tokens for each in batch.examples]
    ids = batch.input_ids
    row_slice = model.parallelism.slice_of(on_host)
    own = row_slice.own_batch(batch)

    def features() -> Tensor:
        if not attention:
            inputs = {"attention_mask": batch.attention_mask} | model.tower.own_inputs(rows, ids)
            return _features(model, ids, inputs, batch.sources)
        ends = map(RowEnd, rows, batch.places, batch.places)
        with model.tower.flat_inputs(ids, ends, attention, row_slice=row_slice) as attached:
            flat = _flat_inputs(own.position_ids, attention, recurrence and row_slice.recurrence(recurrence)) | attached
            flat["ft_attention"] = row_slice.attention(flat["ft_attention"])
            return _features(model, own.input_ids, flat, own.sources)

    def forward() -> Tensor:
        with model.autocast(), model.tower.always_used() if model.parallelism.shares_passes else nullcontext():
            return row_slice.for_all_targets(head(features(), own))

    values = model.parallelism.run(forward)
    if recurrence and not recurrence.calls:
        raise NotImplementedError("the model does not hand extra arguments to its recurrent layers")
    if attention and not (attention.calls or recurrence):
        raise NotImplementedError("the model has no attention that ft can replace")
    return values


def score_reference(model: Model, batch: Batch, temperature: float = 1.0) -> Tensor:
    """`score` under the reference, which is the model as the run found it."""

    def compute() -> Tensor:
        with model.as_reference():
            return score(model, batch, temperature)

    return model.reference_scores.get(batch, compute) if model.reference_scores else compute()


def flat_states(model: Model, input_ids: Tensor, position_ids: Tensor, attention: Attention, chunks: Tensor) -> Tensor:
    """The last hidden state at every place of a flat row, from tensors alone, for graphs."""
    with model.autocast():
        inputs = _flat_inputs(position_ids, attention, _recurrence(model, position_ids, chunks))
        return _features(model, input_ids, inputs, None)


def flat_logits(
    model: Model,
    input_ids: Tensor,
    position_ids: Tensor,
    attention: Attention,
    recurrence: Recurrence,
    places: Tensor | None,
    adapters: Tensor,
    rows: Iterable[RowEnd] = (),
    stored: StoredKeys | None = None,
) -> Tensor:
    """The logits at some places of a flat row, or at all of them, for sampling. `adapters` has each token's.

    `rows` are those whose prompts the pass computes, and `stored` gives their cached keys.
    """
    with model.autocast(), sampling(), model.row_adapters.choosing(adapters) if model.row_adapters else nullcontext():
        inputs = _flat_inputs(position_ids, attention, recurrence if model.has_mixers else None)

        def forward() -> Tensor:
            with model.tower.flat_inputs(input_ids, rows, attention, stored) as attached:
                return head_logits(model.network, model.route, _features(model, input_ids, inputs | attached, places))

        return model.parallelism.run(forward)


def _recurrence(model: Model, position_ids: Tensor, tree: Segments | Tensor) -> Recurrence | None:
    route = model.route
    return TreeRecurrence(position_ids[0], tree, route.kernels, route.scan) if model.has_mixers else None


def _flat_inputs(position_ids: Tensor, attention: Attention, recurrence: Recurrence | None) -> dict[str, Any]:
    return {"position_ids": position_ids, "ft_attention": attention} | (
        {"ft_recurrence": recurrence} if recurrence else {}
    )


def _features(model: Model, input_ids: Tensor, inputs: dict[str, Any], places: Tensor | None) -> Tensor:
    """What the head takes at each of these flat places, or at all of them."""
    needed = None
    inputs = {"input_ids": input_ids, "use_cache": False, **inputs}
    if places is not None and len(places) < input_ids.numel() and "ft_attention" in inputs and not model.row_adapters:
        inputs["ft_wanted"] = needed = _NeededPlaces(places)
    features = model.head.features(model.network, model.route, inputs).flatten(0, 1)
    return features if places is None or (needed and needed.is_taken) else rows_at(features, places)
