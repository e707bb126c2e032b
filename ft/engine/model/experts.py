"""Runs a layer's routed experts through `kernels/experts.py`. They are known by transformers' flags, in any family."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from peft.tuners.lora.layer import ParamWrapper
from torch import Tensor, nn
from torch.nn.utils import parametrize

from ft.engine.core.facts import ExpertFacts
from ft.engine.core.sharding import is_sharded
from ft.engine.model.codes import decoder_of
from ft.engine.model.flat import FlatWeights
from ft.kernels.dispatch import Implementation
from ft.kernels.experts import ExpertProjection, apply_experts, as_operand
from ft.kernels.gated import Activation, gated
from ft.kernels.packed import Packed

_FLAGS = ("has_gate", "has_bias", "is_transposed")
_ACTIVATIONS: dict[str, Activation] = {"SiLU": "silu", "SiLUActivation": "silu", "GELUTanh": "gelu_tanh"}
ApplyExperts = Callable[[Tensor, Tensor, Tensor, int], Tensor]  # to tokens, with their choices and weights, of so many


class ExpertExchange(Protocol):
    """The attribute `exchange` of experts that are split among processes."""

    own: slice

    def own_part(self, weight: Tensor) -> Tensor:
        """The weights of this process's experts."""

    def __call__(self, apply: ApplyExperts, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        """Sends the tokens to their experts' processes, which `apply` those."""


def experts_in(module: nn.Module) -> Any:
    """The routed experts that the module is, or that it wraps with adapters. Else None."""
    base = module.get_base_layer() if isinstance(module, ParamWrapper) else module
    return base if all(flag in vars(base) for flag in _FLAGS) else None


def describe_experts(experts: Any, chosen: int) -> ExpertFacts:
    first, second = (getattr(experts, name) for name in _weight_names(experts))
    inputs, outputs = (1, 2) if experts.is_transposed else (2, 1)
    sizes = first.shape[inputs], first.shape[outputs], second.shape[inputs]
    return ExpertFacts(len(first), chosen, *sizes)


class ExpertAdapters:
    """Copies of the experts' adapters as the products read them, so that no pass casts or transposes one."""

    def __init__(self, network: nn.Module, flat: FlatWeights, dtype: torch.dtype) -> None:
        self.flat = flat
        self.operands: dict[tuple[Any, str], tuple[Tensor, ...]] = {}
        for wrapper in network.modules():
            for key in wrapper.lora_A if isinstance(wrapper, ParamWrapper) and experts_in(wrapper) else ():
                if all(weight in flat.starts for weight in _weights(wrapper, key)):
                    views = _by_expert(wrapper, *(weight.data for weight in _weights(wrapper, key)))
                    self.operands[wrapper, key] = tuple(torch.empty_like(as_operand(x, dtype)) for x in views)

    def refresh(self, values: Tensor) -> None:
        """`values` is the flat buffer, or a snapshot of it. No pass reads an adapter with a scale of 0."""
        for (wrapper, key), operands in self.operands.items():
            if wrapper.scaling[key]:
                weights = (values[self.flat.span([x])].view(x.shape) for x in _weights(wrapper, key))
                for operand, view in zip(operands, _by_expert(wrapper, *weights), strict=True):
                    operand.copy_(view)

    @contextmanager
    def reading(self, values: Tensor) -> Iterator[None]:
        self.refresh(values)
        try:
            yield
        finally:
            self.refresh(self.flat.values)


def experts_forward(
    module: Any,
    own_forward: Callable[..., Tensor],
    how: Implementation,
    copies: ExpertAdapters | None,
    x: Tensor,
    chosen: Tensor,
    weights: Tensor,
) -> Tensor:
    experts = experts_in(module)
    first, second = (_projection(module, experts, name, copies) for name in _weight_names(experts))
    if not (first and second) or getattr(experts, "has_post_expert_norm", False):
        return own_forward(x, chosen, weights)
    apply = partial(apply_experts, first=first, activate=_activation(experts, how), second=second, implementation=how)
    exchange = _exchange_of(experts)
    return exchange(apply, x, chosen, weights) if exchange else apply(x, chosen, weights, experts.num_experts)


def _exchange_of(experts: Any) -> ExpertExchange | None:
    """None also while split weights are gathered."""
    return experts.exchange if is_sharded(experts._parameters.get("down_proj")) else None


def _weight_names(experts: Any) -> tuple[str, str]:
    return "gate_up_proj" if experts.has_gate else "up_proj", "down_proj"


def _projection(module: Any, experts: Any, name: str, copies: ExpertAdapters | None) -> ExpertProjection | None:
    """None if the weight has more than one plain adapter."""
    stored = experts._parameters.get(name)  # a quantized weight is not among them
    wrappers = [x for x in module.modules() if isinstance(x, ParamWrapper) and x.parameter_name == name]
    adapters = [(x, key) for x in wrappers if not x.disable_adapters for key in x.active_adapters if x.scaling.get(key)]
    if len(adapters) > 1 or any(x.merged for x in wrappers):
        return None
    exchange = _exchange_of(experts)

    def held(attribute: str) -> Tensor:
        return exchange.own_part(getattr(experts, attribute)) if exchange else getattr(experts, attribute)

    def weight() -> Tensor:
        return held(name) if experts.is_transposed else held(name).mT

    bias = held(f"{name}_bias") if experts.has_bias else None
    base = ExpertProjection(weight, stored is not None and stored.requires_grad, bias, packed=_packed(experts, name))
    if not adapters:
        return base
    wrapper, key = adapters[0]
    down, up = _by_expert(wrapper, *_weights(wrapper, key))
    operands = copies.operands.get((wrapper, key), ()) if copies else ()
    if exchange:
        down, up, operands = down[exchange.own], up[exchange.own], tuple(each[exchange.own] for each in operands)
    return replace(base, down=down, up=up, scale=wrapper.scaling[key], operands=operands)


def _packed(experts: Any, name: str) -> Packed | None:
    """The weight as it was published, or as `quantize.pack` left it if that is in 4 bits."""
    if decode := decoder_of(experts, name):
        is_transposed = experts.is_transposed != decode.encoding.is_transposed
        return decode.packed(experts.parametrizations[name].original)._replace(is_transposed=is_transposed)
    chain = experts.parametrizations[name] if parametrize.is_parametrized(experts, name) else None
    if chain is None or len(chain) > 1 or chain.original.dtype != torch.uint8:
        return None
    return Packed(chain.original.data, chain[0].state, tuple(chain[0].shape), experts.is_transposed)


def _weights(wrapper: Any, key: str) -> tuple[Tensor, Tensor]:
    return wrapper.lora_A[key].weight, wrapper.lora_B[key].weight


def _by_expert(wrapper: Any, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """The matrices down and up. PEFT's A has each expert's rows together, and its B the experts' columns in turn."""
    experts = experts_in(wrapper)
    down = a.unflatten(0, (experts.num_experts, -1)).mT
    up = b.unflatten(1, (-1, experts.num_experts)).permute(2, 1, 0)
    a_reads_input = experts.is_transposed or getattr(wrapper, "_did_swap_in_out_features", False)
    return (down, up) if a_reads_input else (up.mT, down.mT)


def _activation(experts: Any, how: Implementation) -> Callable[[Tensor], Tensor]:
    if not experts.has_gate:
        return experts.act_fn
    function = getattr(experts, "act_fn", None)
    known = "silu" if function is F.silu else _ACTIVATIONS.get(type(function).__name__)
    is_usual = experts._apply_gate.__name__ == "_default_apply_gate"
    return partial(_gated_halves, known, how) if known and is_usual else experts._apply_gate


def _gated_halves(activation: Activation, how: Implementation, both: Tensor) -> Tensor:
    gate, up = both.chunk(2, dim=1)
    return gated(gate, up, activation, how)
