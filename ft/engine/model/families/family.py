"""What ft knows about a family of models. `Family` itself stands for one that ft has never seen."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from torch import Tensor

from ft.kernels.dispatch import Implementation
from ft.kernels.gated import Activation
from ft.kernels.rms_norm import Norm
from ft.kernels.rope import rope

_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
}


@dataclass(frozen=True)
class Projected:
    """An attention module's call, after its first products."""

    parts: Sequence[Tensor]  # [tokens, width] from each linear layer, or one that has them side by side
    shape: Sequence[int]  # rows, and their length
    arguments: dict[str, Any]
    implementation: Implementation

    def apart(self, *widths: int) -> Sequence[Tensor]:
        return self.parts[0].split(list(widths), dim=1) if len(self.parts) < len(widths) else self.parts

    def with_parts(self, *parts: Tensor) -> "Projected":
        return replace(self, parts=parts)

    def by_token(self, x: Tensor) -> Tensor:
        """Flattens [rows, length, width], whose rows may be broadcast."""
        return x.expand(*self.shape, -1).flatten(0, 1)


class Heads(NamedTuple):
    """Each is [tokens, heads, size]. The output of attention is multiplied by the sigmoid of `gate`."""

    query: Tensor
    key: Tensor
    value: Tensor
    gate: Tensor | None = None


class Family:
    """Names the classes that can be fused, and says where they differ from Llama's.

    They go by name and not by shape: a look-alike may clamp or scale in a way that a short comparison would miss.
    """

    norm = attention = mlp = ""
    layer = ""  # only if it is two norms and two sums, with nothing between
    # The names of their parts. Those that a module lacks are skipped, and the last linear layer makes the output.
    attention_linears: tuple[str, ...] = "q_proj", "k_proj", "v_proj", "o_proj"
    mlp_linears: tuple[str, ...] = "gate_proj", "up_proj", "down_proj"
    layer_parts: tuple[str, ...] = "input_layernorm", "self_attn", "linear_attn", "post_attention_layernorm", "mlp"
    head_norms: tuple[str, ...] = "q_norm", "k_norm"
    norm_offset = 0.0
    rotates_neighbours = False  # else the two halves of a head are rotated into each other
    splits_by_heads = True  # tensor parallelism may give each process some of the heads
    overflows_in_float16 = False
    # Of a multimodal class whose pictures can take flat rows: where its parts are, under the base model.
    tower = ""
    projector: tuple[str, ...] = ()
    has_grid_positions = False  # a picture's tokens have positions in three dimensions

    def sees_both_ways(self, text_config: Any, window: int | None) -> bool:
        """Whether, in a layer with this sliding window, a picture's tokens see all of one another."""
        return False

    def fuses(self, module: Any) -> bool:
        """Whether one of the named classes is set up in a way that the fused forward covers."""
        return True

    def read_norm(self, module: Any) -> Norm:
        eps = module.variance_epsilon if "variance_epsilon" in vars(module) else module.eps
        return Norm(module.weight, eps, self.norm_offset)

    def activation(self, mlp: Any) -> Activation | None:
        settings = vars(mlp.config)
        return _ACTIVATIONS.get(settings.get("hidden_activation") or settings.get("hidden_act") or "")

    def residual_scale(self, layer: Any) -> float:
        """What a layer multiplies its two updates by."""
        return 1.0

    def attention_options(self, module: Any) -> dict[str, Any]:
        """The keyword arguments that the module passes to its attention function."""
        return {"sliding_window": module.sliding_window} if "sliding_window" in vars(module) else {}

    def angles(self, position_embeddings: Any) -> Sequence[Tensor]:
        """The cosines and sines from the model's rotary module, with one for each pair that is rotated."""
        return [x[..., : x.shape[-1] // 2] for x in position_embeddings]

    def is_rotated(self, module: Any) -> bool:
        return True

    def heads(self, module: Any, projected: Projected) -> Heads:
        """Splits the products' outputs into heads, and norms and rotates those."""
        size, groups = module.head_dim, module.num_key_value_groups
        keys = sum(x.shape[1] for x in projected.parts) // size // (groups + 2)  # this process's, if they are split
        counts, widths = (groups * keys, keys, keys), (groups * keys * size, keys * size, keys * size)
        norms = [module._modules[name] for name in self.head_norms if name in module._modules]
        is_rotated = self.is_rotated(module)
        if is_rotated and all(type(norm).__name__ == self.norm for norm in norms):
            return self.rotate(projected, counts, list(map(self.read_norm, norms)))
        parts = [x.unflatten(1, (-1, size)) for x in projected.apart(*widths)]
        parts[: len(norms)] = [norm(x) for norm, x in zip(norms, parts, strict=False)]
        return (
            self.rotate(projected.with_parts(*(x.flatten(1) for x in parts)), counts) if is_rotated else Heads(*parts)
        )

    def rotate(self, projected: Projected, counts: Sequence[int], norms: Sequence[Norm] = ()) -> Heads:
        cos, sin = map(projected.by_token, self.angles(projected.arguments["position_embeddings"]))
        arguments = projected.parts, counts, cos, sin, norms, projected.implementation
        return Heads(*rope(*arguments, interleaved=self.rotates_neighbours))
