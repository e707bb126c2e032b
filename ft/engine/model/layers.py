"""Fused forwards for the layers of known families. They are set on one model's modules, and can be taken off.

Modules, weights and their names stay as they are, so saving and PEFT need to know nothing of this.
"""

import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from ft.engine.model.linear import apply_linears, is_lora_linear, linear_forward
from ft.kernels.dispatch import Implementation
from ft.kernels.gated import Activation, gated
from ft.kernels.projections import Remake
from ft.kernels.rms_norm import rms_norm
from ft.kernels.rope import rope

# By name and not by shape: a look-alike may clamp or scale in a way that a short comparison would miss.
_KNOWN_LAYER = re.compile(
    r"(Llama|Mistral|Mixtral|Qwen2|Qwen3|Qwen3Moe|Gemma|Gemma2|Gemma3|Granite)(RMSNorm|MLP|Attention)"
)
_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
}
Forward = Callable[..., Any]


@contextmanager
def replaced_forward(module: nn.Module, forward: Forward) -> Iterator[None]:
    previous = vars(module).get("forward")
    module.forward = forward
    try:
        yield
    finally:
        del module.forward
        if previous is not None:
            module.forward = previous


def fused_forward(module: Any, implementation: Implementation) -> Forward | None:
    """A faster forward for this module, if we have one."""
    if is_lora_linear(module):
        return partial(linear_forward, module, module.forward)
    known = _KNOWN_LAYER.fullmatch(type(module).__name__)
    if not known or not type(module).__module__.startswith("transformers.models."):
        return None
    family, part = known.groups()
    if part == "RMSNorm":
        eps, offset = (module.eps, 1.0) if family.startswith("Gemma") else (module.variance_epsilon, 0.0)
        return lambda x: rms_norm(x, module.weight, eps, offset, implementation)
    if part == "MLP":
        name = getattr(module.config, "hidden_activation", None) or module.config.hidden_act
        return partial(_mlp, module, _ACTIVATIONS[name], implementation) if name in _ACTIVATIONS else None
    window = hasattr(module, "sliding_window") or family in ("Mistral", "Mixtral")
    return partial(_attention, module, module.forward, window, implementation)


def recomputed_forward(layer: nn.Module) -> Forward:
    own_forward = layer.forward

    def forward(*args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return own_forward(*args, **kwargs)
        return checkpoint(partial(own_forward, **kwargs), *args, use_reentrant=False)

    return forward


def _mlp(module: Any, activation: Activation, implementation: Implementation, x: Tensor) -> Tensor:
    gate, up = apply_linears(x, (module.gate_proj, module.up_proj))
    combine = partial(gated, activation=activation, implementation=implementation)
    return apply_linears(combine(gate, up), (module.down_proj,), Remake(combine, (gate, up)))[0]


def _attention(
    module: Any,
    own_forward: Forward,
    has_window: bool,
    implementation: Implementation,
    hidden_states: Tensor,
    position_embeddings: tuple[Tensor, Tensor],
    attention_mask: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    if any(kwargs.get(name) is not None for name in ("cache", "past_key_values")):  # its name differs by version
        return own_forward(
            hidden_states, position_embeddings=position_embeddings, attention_mask=attention_mask, **kwargs
        )
    rows, length, _ = hidden_states.shape
    size = module.head_dim
    projected = apply_linears(hidden_states, (module.q_proj, module.k_proj, module.v_proj))
    query, key, value = (x.view(rows * length, -1, size) for x in projected)
    if hasattr(module, "q_norm"):
        query, key = module.q_norm(query), module.k_norm(key)
    cos, sin = (x.expand(rows, length, size).reshape(-1, size)[:, : size // 2] for x in position_embeddings)
    query, key = rope(query, cos, sin, implementation), rope(key, cos, sin, implementation)
    if has_window:
        kwargs["sliding_window"] = getattr(module, "sliding_window", module.config.sliding_window)
    if getattr(module, "attn_logit_softcapping", None) and type(module).__name__ == "Gemma2Attention":
        kwargs["softcap"] = module.attn_logit_softcapping
    name = module.config._attn_implementation
    attend = (
        sys.modules[type(module).__module__].eager_attention_forward
        if name == "eager"
        else ALL_ATTENTION_FUNCTIONS[name]
    )
    heads_first = (x.view(rows, length, -1, size).transpose(1, 2) for x in (query, key, value))
    output, weights = attend(module, *heads_first, attention_mask, scaling=module.scaling, **kwargs)
    return module.o_proj(output.reshape(rows, length, -1)), weights
