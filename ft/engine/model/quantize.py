"""`model.quantize`: bitsandbytes for the linear layers, and the same rounding for fused expert weights.

transformers leaves those out, although they are nearly all of a mixture of experts. Here each is packed as soon as it
is loaded, and a parametrization unpacks it whenever its attribute is read.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from transformers import BitsAndBytesConfig
from transformers.core_model_loading import ConversionOps
from transformers.quantizers.auto import register_quantizer
from transformers.quantizers.quantizer_bnb_4bit import Bnb4BitHfQuantizer
from transformers.quantizers.quantizer_bnb_8bit import Bnb8BitHfQuantizer
from transformers.utils.quantization_config import QuantizationMethod

from ft.engine.model.codes import Decode
from ft.engine.model.targets import expert_weights

FOUR_BIT_TYPE, COMPRESSES_SCALES = "nf4", True
_BLOCK = 64


def quantization_config(
    bits: str, dtype: torch.dtype | str, *, with_experts: bool, made_on: str | None = None
) -> BitsAndBytesConfig:
    """`made_on` is a GPU that quantizes weights which are loaded onto the host, and stay there."""
    storage = {"bnb_4bit_quant_type": FOUR_BIT_TYPE, "bnb_4bit_use_double_quant": COMPRESSES_SCALES}
    four_bits = {"load_in_4bit": True, "bnb_4bit_compute_dtype": dtype, **storage}
    config = BitsAndBytesConfig(**four_bits if bits == "4bit" else {"load_in_8bit": True})
    if with_experts or made_on:
        config.quant_method = f"ft_{bits}"
        config.ft_settings = with_experts, made_on
    return config


class Unpack(nn.Module):
    """Gives an expert weight's values from what `pack` made of it. `state` holds the scales."""

    def __init__(self, weight: Tensor, state: Any) -> None:
        super().__init__()
        self.shape, self.dtype, self.state = weight.shape, weight.dtype, state

    def forward(self, packed: Tensor) -> Tensor:
        if packed.dtype == torch.int8:
            return torch.mul(packed, self.state, out=packed.new_empty(self.shape, dtype=self.dtype))
        from bitsandbytes.functional import dequantize_4bit

        return dequantize_4bit(packed, self.state).reshape(self.shape)

    def shape_of(self, packed: Tensor) -> tuple[int, ...]:
        return self.shape


def move_packed(weight: Any, values: Tensor) -> None:
    """Gives a weight another place. bitsandbytes holds 8-bit values under a second name, which would keep the old."""
    weight.data = values
    if getattr(weight, "CB", None) is not None:
        weight.CB = weight.data


def pack(weight: Tensor, bits: str) -> tuple[Tensor, Unpack]:
    """Quantizes a fused expert weight: to NF4 in blocks of 64, or to 8 bits with a scale for each row."""
    from bitsandbytes import functional

    if bits == "4bit":
        blocks = weight.reshape(-1, math.gcd(weight.numel(), _BLOCK))
        options = {"blocksize": _BLOCK, "compress_statistics": COMPRESSES_SCALES, "quant_type": FOUR_BIT_TYPE}
        packed, state = functional.quantize_4bit(blocks, **options)
        return packed, Unpack(weight, state)
    packed, maxima, _ = functional.int8_vectorwise_quant(weight.flatten(0, 1).half())
    return packed.view(weight.shape), Unpack(weight, (maxima / 127).view(*weight.shape[:2], 1))


@contextmanager
def packed_as_parameters(model: Any, *, with_linears: bool) -> Iterator[None]:
    """Shows packed weights as plain parameters that take no memory, for adding an adapter.

    PEFT would find parametrized experts only by their full names, and would nest their wrappers in another order, which
    changes the names in the saved adapter. It would unpack a linear layer's weight to learn its device.
    """
    packed = [
        (module, name, chain.original, chain[0])
        for module in model.modules()
        for name, chain in getattr(module, "parametrizations", {}).items()
        if isinstance(chain[0], Unpack | Decode) and (with_linears or not isinstance(module, nn.Linear))
    ]
    for module, name, values, unpack in packed:
        parametrize.remove_parametrizations(module, name, leave_parametrized=False)
        empty = torch.zeros((), dtype=unpack.dtype, device=values.device).expand(unpack.shape_of(values))
        setattr(module, name, nn.Parameter(empty, requires_grad=False))
    yield
    for module, name, values, unpack in packed:
        setattr(module, name, values)
        parametrize.register_parametrization(module, name, unpack, unsafe=True)
    for layer in model.modules() if packed else ():
        if (name := getattr(layer, "parameter_name", None)) and parametrize.is_parametrized(
            layer.get_base_layer(), name
        ):
            layer.forward = partial(_adapted_forward, layer)


class _Add(nn.Module):
    def __init__(self, update: Tensor) -> None:
        super().__init__()
        self.update = update

    def forward(self, weight: Tensor) -> Tensor:
        return weight + self.update.to(weight.dtype)


def _adapted_forward(wrapper: Any, *args: Any, **kwargs: Any) -> Any:
    """The forward of PEFT's `ParamWrapper` on a quantized weight, where its own never takes the update off again."""
    chain = wrapper.get_base_layer().parametrizations[wrapper.parameter_name]
    names = [] if wrapper.disable_adapters else wrapper.active_adapters
    chain.extend([_Add(wrapper.get_delta_weight(name)) for name in names])
    try:
        # A loop over the experts reads the attribute for each. An inner wrapper reads it before adding its update.
        with nullcontext() if hasattr(wrapper.base_layer, "base_layer") else parametrize.cached():
            return wrapper.base_layer(*args, **kwargs)
    finally:
        del chain[1:]


class _PackExperts(ConversionOps):
    def __init__(self, quantizer: Any, for_linears: Any) -> None:
        self.quantizer, self.for_linears = quantizer, for_linears

    def convert(self, input_dict: dict[str, Any], **options: Any) -> dict[str, Tensor]:
        if not (device := self.quantizer.made_on):
            return self._convert(input_dict, options)
        uploaded = {name: (x[0] if isinstance(x, list) else x).to(device) for name, x in input_dict.items()}
        converted = self._convert(uploaded, options)
        for weight in converted.values():
            move_packed(weight, weight.data.cpu())
        return converted

    def _convert(self, input_dict: dict[str, Any], options: dict[str, Any]) -> dict[str, Tensor]:
        experts = self.quantizer.experts
        linears = {name: value for name, value in input_dict.items() if name not in experts}
        converted = self.for_linears.convert(linears, **options) if linears else {}
        for name in input_dict.keys() - linears.keys():
            weight = input_dict[name][0] if isinstance(input_dict[name], list) else input_dict[name]
            packed, experts[name] = pack(weight, self.quantizer.bits)
            converted[name] = nn.Parameter(packed, requires_grad=False)
        return converted


def _register(bits: str, parent: Any) -> None:
    @register_quantizer(f"ft_{bits}")
    class WithExperts(parent):
        """transformers' quantizer for bitsandbytes, which also packs the experts."""

        def _process_model_before_weight_loading(self, model: Any, **options: Any) -> None:
            self.bits = bits
            with_experts, self.made_on = self.quantization_config.ft_settings
            del self.quantization_config.ft_settings  # so that it is not saved with the model
            self.experts: dict[str, Unpack | None] = dict.fromkeys(expert_weights(model) if with_experts else ())
            super()._process_model_before_weight_loading(model, **options)

        def param_needs_quantization(self, model: Any, param_name: str, **options: Any) -> bool:
            return param_name in self.experts or super().param_needs_quantization(model, param_name, **options)

        def get_quantize_ops(self) -> ConversionOps:
            return _PackExperts(self, super().get_quantize_ops())

        def _process_model_after_weight_loading(self, model: Any, **options: Any) -> Any:
            for name, unpack in self.experts.items():
                if unpack:  # else the checkpoint lacks it, which the loader reports
                    owner, _, attribute = name.rpartition(".")
                    parametrize.register_parametrization(model.get_submodule(owner), attribute, unpack, unsafe=True)
            model.quantization_method = self.quantization_config.quant_method = QuantizationMethod.BITS_AND_BYTES
            return super()._process_model_after_weight_loading(model, **options)


_register("4bit", Bnb4BitHfQuantizer)
_register("8bit", Bnb8BitHfQuantizer)
