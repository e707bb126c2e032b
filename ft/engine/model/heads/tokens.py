"""A language model's head: the log-probability of each supervised token."""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
)

from ft.engine.core.batch import Batch
from ft.engine.core.plan import Route
from ft.engine.core.sharding import is_sharded, local_part, shared_input
from ft.engine.model.heads.head import Head
from ft.engine.model.trained_tokens import unwrapped
from ft.errors import UserError
from ft.kernels.head import Replaced, all_logits, head_log_probs
from ft.kernels.logprobs import LogitTransform, token_logprobs
from ft.recipes.schema import Model as ModelSettings


class PlainHead(NamedTuple):
    """An output layer that the fused head can run."""

    weight: Tensor
    bias: Tensor | None
    replaced: Replaced | None

    def logits(self, features: Tensor, transform: LogitTransform, route: Route) -> Tensor:
        return all_logits(features, self.weight, self.bias, transform, route.kernels, self.replaced)


def plain_head(network: Any, route: Route) -> PlainHead | None:
    """None on a route without the fused head, and if the layer is split, or an adapter or quantization wraps it."""
    head, replaced = unwrapped(network.get_output_embeddings())
    is_plain = route.chunked_head and route.kernels != "off" and type(head) is nn.Linear and not is_sharded(head.weight)
    return PlainHead(head.weight, head.bias, replaced) if is_plain else None


class TokensHead(Head):
    """The full logits never exist, unless only the model's own forward pass gives the right ones."""

    name = "tokens"
    description = "a language model"
    peft_task = "CAUSAL_LM"
    hub_task = "text-generation"
    writes_text = True

    def layer(self, network: Any) -> Any:
        return network.get_output_embeddings()

    def auto_class(self, config: Any, *, with_towers: bool = False) -> Any:
        is_multimodal = type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        if is_multimodal and with_towers and config.get_text_config() is not config:
            return AutoModelForImageTextToText
        has_own_code = "AutoModelForCausalLM" in getattr(config, "auto_map", ())
        is_causal = has_own_code or type(config) in MODEL_FOR_CAUSAL_LM_MAPPING
        return AutoModelForImageTextToText if is_multimodal and not is_causal else AutoModelForCausalLM

    def skeleton(self, config: Any, settings: ModelSettings) -> Any:
        try:
            if config.is_encoder_decoder:
                raise ValueError("it has an encoder")
            with torch.device("meta"):
                return self.auto_class(config).from_config(config, trust_remote_code=settings.trust_remote_code)
        except ValueError:
            cause = f"{settings.name} is a `{config.model_type}` model, not a causal language model"
            raise UserError("model.name", cause, "choose a model that generates text from left to right") from None

    def features(self, network: Any, route: Route, inputs: dict[str, Any]) -> Tensor:
        return super().features(network, route, inputs) if route.chunked_head else network(**inputs).logits

    def values(self, network: Any, route: Route, features: Tensor, batch: Batch, temperature: float) -> Tensor:
        head = self.layer(network)
        targets = batch.targets
        keep_mask = batch.keep_mask if batch.has_keep_mask else None
        chunk = route.head_tokens
        transform = logit_transform(network.config.get_text_config()).at_temperature(temperature)
        is_split = route.chunked_head and type(head) is nn.Linear and is_sharded(head.weight)
        if plain := plain_head(network, route):
            keep = partial(keep_mask, vocabulary=len(plain.weight)) if keep_mask else None
            settings = transform, chunk, route.kernels, keep, plain.replaced
            return head_log_probs(features, plain.weight, plain.bias, targets, *settings)

        def through_module(part: Tensor, rows: slice) -> Tensor:
            if is_split:
                kept = keep_mask(rows, len(head.weight)) if keep_mask else None
                return _split_log_probs(head, part, targets[rows], kept, transform)
            logits = head_logits(network, route, part).float() / temperature
            if keep_mask and (keep := keep_mask(rows, logits.shape[1])) is not None:
                logits = logits.masked_fill(~keep, -torch.inf)
            return -cross_entropy(logits, targets[rows], reduction="none")

        runs = (slice(start, start + chunk) for start in range(0, len(features), chunk))
        parts = zip(features.split(chunk), runs, strict=True)
        return torch.cat([checkpoint(through_module, *part, use_reentrant=False) for part in parts])

    def plain_outputs(self, network: Any, inputs: dict[str, Tensor]) -> Tensor:
        return network(**inputs, use_cache=False).logits

    def plain_values(self, outputs: Tensor, ids: Tensor, is_supervised: Tensor) -> Tensor:
        logits = outputs[:, :-1][is_supervised[:, 1:]]
        return -cross_entropy(logits.float(), ids[is_supervised], reduction="none")


def head_logits(network: Any, route: Route, features: Tensor) -> Tensor:
    """The logits for what `TokensHead.features` gives, with the model's own scale and soft cap."""
    if not route.chunked_head:
        return features
    transform = logit_transform(network.config.get_text_config())
    if not torch.is_grad_enabled() and (plain := plain_head(network, route)):
        return plain.logits(features, transform, route)
    logits = network.get_output_embeddings()(features)
    return logits if transform == LogitTransform() else transform(logits.float())


def logit_transform(config: Any) -> LogitTransform:
    """What the model does to its logits, by the names that families use. The start-of-run comparison checks it."""

    def setting(*names: str) -> float | None:
        return next((getattr(config, name) for name in names if getattr(config, name, None)), None)

    multiplier = setting("logit_scale", "lm_head_multiplier", "output_multiplier") or 1.0
    scale = multiplier / (setting("logits_scaling") or 1.0)
    return LogitTransform(scale, setting("final_logit_softcapping", "logits_soft_cap") or 0.0)


def _split_log_probs(head: Any, x: Tensor, targets: Tensor, keep: Tensor | None, transform: LogitTransform) -> Tensor:
    """Log-probabilities from a head that is sharded by vocabulary. The logits are never gathered."""
    mesh = head.weight.device_mesh
    x = shared_input(x, mesh)
    logits = nn.functional.linear(x, head.weight.to_local(), None if head.bias is None else head.bias.to_local())
    keep = None if keep is None else local_part(keep.T, head.weight).T
    return token_logprobs(transform(logits.float()), targets, keep, group=mesh.get_group())[0]
