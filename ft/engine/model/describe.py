"""Reads one decoder layer's facts: from its modules where those tell, and else by the usual names in a config."""

from dataclasses import replace
from typing import Any

from torch import nn

from ft.engine.core.facts import LayerFacts
from ft.engine.model.experts import describe_experts, experts_in
from ft.engine.model.families.lookup import linears_of, whole_layer
from ft.engine.model.mixers import mixer_of

_MLP_ENDS = ("down_proj", "w2", "output_linear")
_MIXERS = {
    "full_attention": "attention",
    "sliding_attention": "attention",
    "hybrid": "attention",
    "mlp": "none",
    "moe": "none",
}


def describe_layer(config: Any, hidden: int, index: int, layer: nn.Module) -> LayerFacts:
    kinds = getattr(config, "layer_types", None) or getattr(config, "layers_block_type", None) or ()
    kind, modules = dict(enumerate(kinds)).get(index, "attention"), list(layer.modules())
    config = config.per_layer_config[index] if getattr(config, "is_heterogeneous", False) else config

    def size(*names: str) -> int:
        return next((value for name in names if isinstance(value := getattr(config, name, None), int)), 0)

    chosen = size("num_experts_per_tok", "top_k_experts")
    experts = next((describe_experts(x, chosen) for x in modules if experts_in(x)), None)
    recurrence = next((mixer.describe(x) for x in modules if (mixer := mixer_of(x))), None)
    attention = next((x for x in modules if "num_key_value_groups" in vars(x)), None)
    heads, own = size("num_attention_heads"), vars(attention) if attention else {}
    head_size = own.get("qk_head_dim") or own.get("head_dim") or size("head_dim") or (hidden // heads if heads else 64)
    key_heads = heads // own["num_key_value_groups"] if attention else size("num_key_value_heads")
    ends = [x for name, x in layer.named_modules() if name.endswith(_MLP_ENDS) and isinstance(x, nn.Linear)]
    inner = sum(x.in_features for x in ends) + (experts.chosen * experts.inner if experts else 0)
    if not experts and chosen:  # experts that are modules of their own
        inner = (
            min(inner, size("intermediate_size"))
            if len(ends) == 1
            else chosen * size("moe_intermediate_size", "intermediate_size")
        )
    weights = [(type(module), x) for module in modules for x in module.parameters(recurse=False)]
    if experts:  # which, like their router, have a row for each
        weights = [(owner, x) for owner, x in weights if x.shape[:1] != (experts.count,)]
    facts = LayerFacts(
        intermediate=inner or size("intermediate_size") or 4 * hidden,
        head_size=head_size,
        key_size=key_heads * head_size or hidden,
        query_size=heads * head_size or hidden,
        mixer=_MIXERS.get(kind, kind),
        sliding_window=bool(getattr(config, "sliding_window", None)) and kind != "full_attention",
        softcap=bool(getattr(config, "attn_logit_softcapping", None)),
        sinks=hasattr(attention, "sinks"),
        value_head_size=0 if own.get("v_head_dim", head_size) == head_size else own["v_head_dim"],
        norms_heads=any(name.endswith(("q_norm", "q_layernorm")) for name, _ in layer.named_modules()),
        has_only_linears=all(owner is nn.Linear or weight.ndim < 2 for owner, weight in weights),
        has_known_blocks=any(map(linears_of, modules)),
        is_fused_whole=whole_layer(layer) is not None,
        experts=experts,
        recurrence=recurrence,
        window=0 if kind == "full_attention" else size("sliding_window"),
    )
    if recurrence and not attention:
        return replace(facts, mixer="recurrent" if facts.has_attention else facts.mixer, intermediate=inner)
    return replace(facts, intermediate=inner) if attention and not inner and len(list(layer.children())) == 2 else facts
