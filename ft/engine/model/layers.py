"""Fused forwards for the layers of known families. They are set on one model's modules, and can be taken off.

Modules, weights and their names stay as they are, so saving and PEFT need to know nothing of this.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from ft.engine.core.plan import Route
from ft.engine.device.stash import Stash
from ft.engine.model.experts import ExpertAdapters, experts_forward, experts_in
from ft.engine.model.families.family import Projected
from ft.engine.model.families.lookup import LayerParts, family_of, linears_of, norm_of, part_of, whole_layer
from ft.engine.model.joined import Block, Blocks
from ft.engine.model.linear import apply_linears, is_lora_linear, linear_forward
from ft.engine.model.mixers import mixer_of
from ft.engine.model.tiles import TiledLayer
from ft.engine.model.trained_tokens import embedding_forward, has_trained_tokens
from ft.kernels.dispatch import Implementation
from ft.kernels.gated import Activation, gated
from ft.kernels.joined import project_back, project_out
from ft.kernels.projections import Recompute
from ft.kernels.rms_norm import add_rms_norm, rms_norm

Forward = Callable[..., Any]


@contextmanager
def replaced_forward(module: nn.Module, forward: Forward) -> Iterator[None]:
    previous = vars(module).get("forward")
    module.forward = forward
    try:
        yield
    finally:
        vars(module).pop("forward", None)  # the collector ends open blocks in any order
        if previous is not None:
            module.forward = previous


def mixer_forward(module: Any) -> Forward | None:
    """What a convolutional or recurrent layer needs to take flat rows, on a route with no fused layers."""
    if not (mixer := mixer_of(module)):
        return None
    *inputs, output = (getattr(module, name) for name in mixer.linears)
    own_forward = module.forward

    def forward(hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if _needs_own_forward(module, kwargs):
            return own_forward(hidden_states, *args, **kwargs)
        mixed = mixer.mix(module, [layer(hidden_states[0]) for layer in inputs], kwargs["ft_recurrence"], "torch")
        return output(mixed[None])

    return forward


@dataclass(frozen=True)
class Fused:
    """Makes the fused forwards. `route` and `stash` are functions because running out of memory changes them."""

    implementation: Implementation
    route: Callable[[], Route]
    stash: Callable[[], Stash | None]
    has_dropout: bool
    joined: Blocks | None
    expert_adapters: ExpertAdapters | None

    def forward_for(self, module: Any, last_layer: nn.Module | None) -> Forward | None:
        """A faster forward for this module, if we have one."""
        if is_lora_linear(module):
            return partial(linear_forward, module, module.forward, self.implementation)
        if has_trained_tokens(module):
            return partial(embedding_forward, module, module.forward)
        if experts_in(module):
            forward = partial(experts_forward, module, module.forward, self.implementation, self.expert_adapters)
            return partial(self._in_chunks, forward)
        part = part_of(module)
        if part == "norm":
            return lambda x: rms_norm(x, norm_of(module), self.implementation)
        if part == "mlp":
            return partial(self._mlp, module)
        if part in ("attention", "mixer"):
            return partial(self._attention, module, module.forward)
        parts = whole_layer(module)
        return partial(self._layer, module, parts, module.forward, module is last_layer) if parts else None

    def _block(self, module: nn.Module) -> Block | None:
        return self.joined.block_of(module) if self.joined else None

    def _linears(
        self, x: Tensor, layers: tuple[nn.Module, ...], recompute: Recompute | None = None
    ) -> Sequence[Tensor]:
        return apply_linears(x, layers, self.implementation, recompute)

    def _in_chunks(self, function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        limit = self.route().mlp_tokens
        if not limit or inputs[0].shape[-2] <= limit:
            return function(*inputs)
        if self.route().tiled and torch.is_grad_enabled():  # each chunk keeps only its inputs
            function = partial(checkpoint, function, use_reentrant=False, preserve_rng_state=self.has_dropout)
        chunks = zip(*(x.split(limit, dim=-2) for x in inputs), strict=True)
        return torch.cat([function(*chunk) for chunk in chunks], dim=-2)

    def _layer(
        self,
        layer: nn.Module,
        parts: LayerParts,
        own_forward: Forward,
        is_last: bool,
        hidden_states: Tensor,
        *args: Any,
        **kwargs: Any,
    ) -> Tensor:
        if not is_fused_call(parts, args, kwargs):
            return own_forward(hidden_states, *args, **kwargs)
        route = self.route()
        is_long = hidden_states.shape[:2].numel() > (route.mlp_tokens or 0)
        if route.tiled and (is_long or torch.is_grad_enabled()):
            return self._tiled_layer(layer, parts, hidden_states, kwargs)
        projected, hidden = self._before_attention(parts, hidden_states)
        mixed = self._mix(parts.mixer, projected, hidden.shape[:2], **kwargs)[0]
        if is_last and (wanted := kwargs.get("ft_wanted")):  # nothing reads the last layer's other places
            hidden, mixed = wanted.take(hidden), wanted.take(mixed)
        return self._in_chunks(partial(self._after_attention, parts), hidden, mixed)

    def _tiled_layer(self, layer: nn.Module, parts: LayerParts, x: Tensor, kwargs: dict[str, Any]) -> Tensor:
        route, shape = self.route(), x.shape
        tiled = TiledLayer(
            before=lambda rows: [each.flatten(0, -2) for each in self._before_attention(parts, rows[None])[0]],
            mix=lambda projected: self._mix(parts.mixer, projected, shape[:2], **kwargs)[0].flatten(0, 1),
            after=lambda rows, mixed: [self._after_attention(parts, rows[None], mixed[None]).flatten(0, 1)],
            tile=route.mlp_tokens or shape[:2].numel(),
            is_trained=any(weight.requires_grad for weight in layer.parameters()),
            has_dropout=self.has_dropout,
            stash=self.stash(),
            keeps_attention=route.keeps_attention,
        )
        return tiled(x.flatten(0, 1)).view(shape)

    def _before_attention(self, parts: LayerParts, x: Tensor) -> tuple[list[Tensor], Tensor]:
        """The first products' outputs, and `x` with its gradient routed through the norm."""
        first = parts.first_norm
        if block := self._block(parts.mixer):
            wide, hidden = project_out(x.flatten(0, 1), None, norm_of(first), block.out, self.implementation)
            return [wide], hidden.view(x.shape)
        normed, hidden = add_rms_norm(x, None, norm_of(first), self.implementation)
        return list(self._linears(normed, _inputs(parts.mixer), Recompute(first.forward, (hidden,)))), hidden

    def _after_attention(self, parts: LayerParts, x: Tensor, mixed: Tensor) -> Tensor:
        how = self.implementation
        second = parts.second_norm
        attention = self._block(parts.mixer)
        mlp = self._block(parts.mlp)
        if attention and mlp:
            update = project_back(mixed.flatten(0, 1), None, attention.back, how, spare=True)
            wide, hidden = project_out(x.flatten(0, 1), _scaled(update, parts), norm_of(second), mlp.out, how)
            update = project_back(wide, _activation(parts.mlp), mlp.back, how)
            return hidden.add(update, alpha=parts.residual_scale).view(x.shape)
        normed, hidden = add_rms_norm(x, _scaled(self._output(parts.mixer, mixed), parts), norm_of(second), how)
        if part_of(parts.mlp) and not mlp:
            update = self._separate_mlp(parts.mlp, normed, Recompute(second.forward, (hidden,)))
        else:
            update = parts.mlp(normed)
        # Some mixtures of experts also return their routing.
        return hidden.add(update[0] if isinstance(update, tuple) else update, alpha=parts.residual_scale)

    def _output(self, module: Any, mixed: Tensor) -> Tensor:
        if not (block := self._block(module)):
            return self._linears(mixed, (_last_linear(module),))[0]
        return project_back(mixed.flatten(0, 1), None, block.back, self.implementation).unflatten(0, mixed.shape[:2])

    def _mlp(self, module: Any, x: Tensor) -> Tensor:
        block = self._block(module)
        mlp = partial(self._joined_mlp, module, block) if block else partial(self._separate_mlp, module)
        return self._in_chunks(mlp, x)

    def _separate_mlp(self, module: Any, x: Tensor, recompute: Recompute | None = None) -> Tensor:
        outputs = self._linears(x, _inputs(module), recompute)
        gate, up = outputs if outputs[1:] else outputs[0].chunk(2, dim=-1)
        combine = partial(gated, activation=_activation(module), implementation=self.implementation)
        return self._linears(combine(gate, up), (_last_linear(module),), Recompute(combine, (gate, up)))[0]

    def _joined_mlp(self, module: Any, block: Block, x: Tensor) -> Tensor:
        wide = project_out(x.flatten(0, -2), None, None, block.out, self.implementation)[0]
        return project_back(wide, _activation(module), block.back, self.implementation).view(x.shape)

    def _attention(self, module: Any, own_forward: Forward, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        """Also serves the layers that take attention's place, which return only their output."""
        if _needs_own_forward(module, kwargs):
            return own_forward(hidden_states, *args, **kwargs)
        if block := self._block(module):
            projected = project_out(hidden_states.flatten(0, 1), None, None, block.out, self.implementation)[:1]
        else:
            projected = self._linears(hidden_states, _inputs(module))  # type: ignore[assignment]
        mixed, weights = self._mix(module, projected, hidden_states.shape[:2], *args, **kwargs)
        output = self._output(module, mixed)
        return output if mixer_of(module) else (output, weights)

    def _mix(
        self,
        module: Any,
        projected: Sequence[Tensor],
        shape: Sequence[int],
        position_embeddings: Any = None,
        attention_mask: Tensor | None = None,
        **kwargs: Any,
    ) -> tuple[Tensor, Tensor | None]:
        """What happens between a block's projections. `projected` has the first ones, apart or side by side."""
        how, projected = self.implementation, [x.flatten(0, -2) for x in projected]
        if mixer := mixer_of(module):
            return mixer.mix(module, projected, kwargs["ft_recurrence"], how)[None], None
        family, name = family_of(module), module.config._attn_implementation
        heads = family.heads(
            module, Projected(projected, shape, kwargs | {"position_embeddings": position_embeddings}, how)
        )
        eager = sys.modules[type(module).__module__].eager_attention_forward
        attend = eager if name == "eager" else ALL_ATTENTION_FUNCTIONS[name]
        heads_first = (x.unflatten(0, shape).transpose(1, 2) for x in heads[:3] if x is not None)
        options = kwargs | family.attention_options(module)
        output, weights = attend(module, *heads_first, attention_mask, scaling=module.scaling, **options)
        if heads.gate is not None:
            output = gated(heads.gate, output, "sigmoid", how)
        return output.reshape(*shape, -1), weights


def is_fused_call(parts: LayerParts, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Whether a layer that can be fused whole is so in a call with these arguments after its input."""
    return not (args or _needs_own_forward(parts.mixer, kwargs))


def _scaled(update: Tensor, parts: LayerParts) -> Tensor:
    return update if parts.residual_scale == 1 else update * parts.residual_scale


def _inputs(block: nn.Module) -> tuple[nn.Module, ...]:
    linears: Any = linears_of(block)
    return linears[0]


def _last_linear(block: nn.Module) -> nn.Module:
    linears: Any = linears_of(block)
    return linears[1]


def _activation(mlp: nn.Module) -> Activation:
    return family_of(mlp).activation(mlp) or "silu"


def _needs_own_forward(module: nn.Module, arguments: dict[str, Any]) -> bool:
    """With one of transformers' caches, whose name differs by version, and for a recurrent layer on padded rows."""
    has_cache = any(arguments.get(name) is not None for name in ("cache", "past_key_values", "cache_params"))
    return has_cache or (arguments.get("ft_recurrence") is None and mixer_of(module) is not None)
