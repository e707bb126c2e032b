from typing import Any

from ft.engine.model.families.family import Family
from ft.kernels.gated import Activation


class GraniteMoeHybrid(Family):
    norm = "GraniteMoeHybridRMSNorm"
    attention = "GraniteMoeHybridAttention"
    mlp = "GraniteMoeHybridMLP"
    layer = "GraniteMoeHybridDecoderLayer"
    mlp_linears = "input_linear", "output_linear"
    layer_parts = "input_layernorm", "self_attn", "mamba", "post_attention_layernorm", "shared_mlp"
    splits_by_heads = False

    def fuses(self, module: Any) -> bool:
        return not getattr(module, "has_experts", False)  # such a layer adds its experts to its MLP

    def activation(self, mlp: Any) -> Activation | None:
        return "silu" if type(mlp.activation).__name__ in ("SiLU", "SiLUActivation") else None

    def is_rotated(self, module: Any) -> bool:
        return module.config.position_embedding_type == "rope"

    def residual_scale(self, layer: Any) -> float:
        return layer.residual_multiplier
