"""A loaded model, and the route that its forward passes take."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from peft import PeftModel
from torch import nn

from ft.engine.attention import hook
from ft.engine.model.base import decoder_layers
from ft.engine.model.layers import fused_forward, recomputed_forward, replaced_forward
from ft.engine.plan.plan import PLAIN_ROUTE, Route


def stop_tokens(network: Any) -> list[int]:
    stops = network.generation_config.eos_token_id
    return [] if stops is None else [stops] if isinstance(stops, int) else list(stops)


@dataclass
class Model:
    """`module` stays in evaluation mode, which turns off every kind of dropout that the base model has."""

    module: Any
    device: torch.device
    dtype: torch.dtype
    trained_tokens: list[str] = field(default_factory=list)
    has_own_embeddings: bool = False  # the adapter that the run starts from replaced those of the base
    route: Route = PLAIN_ROUTE

    def __post_init__(self) -> None:
        self.module.eval()
        self._reference: list[torch.Tensor] = []

    @property
    def has_adapter(self) -> bool:
        return isinstance(self.module, PeftModel)

    @property
    def network(self) -> Any:
        """The transformers model, with any adapter's layers inside it."""
        return self.module.get_base_model() if self.has_adapter else self.module

    @cached_property
    def trainable(self) -> dict[str, nn.Parameter]:
        return {name: weight for name, weight in self.module.named_parameters() if weight.requires_grad}

    @cached_property
    def stop_tokens(self) -> frozenset[int]:
        return frozenset(stop_tokens(self.network))

    def keep_reference(self) -> None:
        """Remember the trainable weights as they are now. With an adapter, that is no copy of the base."""
        self._reference = [weight.detach().clone() for weight in self.trainable.values()]

    @contextmanager
    def as_reference(self) -> Iterator[None]:
        """Inside the block, the model is as `keep_reference` found it, with no gradient and no dropout."""
        weights = list(self.trainable.values())
        own = [weight.data for weight in weights]
        try:
            for weight, kept in zip(weights, self._reference, strict=True):
                weight.data = kept
            with torch.no_grad(), self.adapter_dropout(active=False):
                yield
        finally:
            for weight, data in zip(weights, own, strict=True):
                weight.data = data

    def autocast(self) -> torch.autocast:
        is_narrow = self.dtype != torch.float32
        return torch.autocast(self.device.type, self.dtype if is_narrow else None, enabled=is_narrow)

    @contextmanager
    def taking(self, route: Route) -> Iterator[None]:
        """Run on `route` inside the block, backward passes included. Afterwards the model is as it was."""
        network = self.network
        with ExitStack() as undo:
            undo.callback(setattr, self, "route", self.route)
            undo.callback(self._set_attention, network.config.get_text_config()._attn_implementation)
            self.route = route
            self._set_attention(route.attention if route.packing == "padded" else hook.register())
            if route.kernels != "off":
                for module in network.modules():
                    if forward := fused_forward(module, route.kernels):
                        undo.enter_context(replaced_forward(module, forward))
            for layer in decoder_layers(network)[: route.recompute] if route.recompute else []:
                undo.enter_context(replaced_forward(layer, recomputed_forward(layer)))
            yield

    @contextmanager
    def adapter_dropout(self, *, active: bool = True) -> Iterator[None]:
        was_active = any(dropout.training for dropout in self._adapter_dropouts)
        for dropout in self._adapter_dropouts:
            dropout.train(active)
        try:
            yield
        finally:
            for dropout in self._adapter_dropouts:
                dropout.train(was_active)

    @cached_property
    def _adapter_dropouts(self) -> list[nn.Module]:
        modules = self.module.named_modules()
        return [module for name, module in modules if "lora_dropout" in name and isinstance(module, nn.Dropout)]

    def _set_attention(self, name: str) -> None:
        network = self.network
        is_multimodal = network.config.get_text_config() is not network.config
        (network.get_decoder() if is_multimodal else network).set_attn_implementation(name)
