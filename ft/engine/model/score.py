"""`score`: the one forward pass that every loss and every evaluation is built on."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ft.engine.attention.hook import SegmentAttention
from ft.engine.batch import Batch
from ft.engine.model.model import Model
from ft.engine.plan.memory import head_chunk_tokens
from ft.kernels.head import LogitTransform, head_log_probs


@dataclass(frozen=True)
class Scores:
    """A float32 value for each of the batch's targets."""

    log_probs: Tensor


def score(model: Model, batch: Batch) -> Scores:
    """The log-probability of each supervised token. The full logits never exist, unless only the model's own
    forward pass gives the right ones."""
    batch = batch.to(model.device)
    inputs: dict[str, Any] = {"input_ids": batch.input_ids, "use_cache": False}
    attention = SegmentAttention(model.route.attention, batch.segments) if batch.segments else None
    if attention:
        inputs |= {"position_ids": batch.position_ids, "ft_attention": attention}
    else:
        inputs["attention_mask"] = batch.attention_mask
    with model.autocast():
        if model.route.chunked_head:
            hidden = model.network.base_model(**inputs).last_hidden_state
            log_probs = _head(model, hidden.flatten(0, 1).index_select(0, batch.sources), batch.targets)
        else:
            logits = model.network(**inputs).logits
            log_probs = _picked(logits.flatten(0, 1).index_select(0, batch.sources), batch.targets)
    if attention and not attention.calls:
        raise NotImplementedError("the model has no attention that ft can replace")
    return Scores(log_probs)


def logit_transform(config: Any) -> LogitTransform:
    """What the model does to its logits, by the names that families use. The start-of-run comparison checks it."""

    def setting(*names: str) -> float | None:
        return next((getattr(config, name) for name in names if getattr(config, name, None)), None)

    scale = (setting("logit_scale", "lm_head_multiplier", "output_multiplier") or 1.0) / (
        setting("logits_scaling") or 1.0
    )
    return LogitTransform(scale, setting("final_logit_softcapping", "logits_soft_cap") or 0.0)


def _head(model: Model, hidden: Tensor, targets: Tensor) -> Tensor:
    head, config = model.network.get_output_embeddings(), model.network.config.get_text_config()
    transform, chunk = logit_transform(config), head_chunk_tokens(model.device.type, config.vocab_size)
    if model.route.kernels != "off" and type(head) is nn.Linear:
        return head_log_probs(hidden, head.weight, head.bias, targets, transform, chunk, model.route.kernels)

    # An adapter, trained tokens or quantization wrap the head, so call it as it is.
    def through_module(part: Tensor, part_targets: Tensor) -> Tensor:
        return _picked(transform(head(part).float()), part_targets)

    parts = zip(hidden.split(chunk), targets.split(chunk), strict=True)
    return torch.cat([checkpoint(through_module, *part, use_reentrant=False) for part in parts])


def _picked(logits: Tensor, targets: Tensor) -> Tensor:
    return -nn.functional.cross_entropy(logits.float(), targets, reduction="none")
