"""The weights that a quantized run computed with, as ordinary numbers. An adapter has learned to fit those."""

from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D
from transformers.quantizers.base import HfQuantizer
from transformers.quantizers.quantizers_utils import should_convert_module

from ft.engine.model.base import Base
from ft.engine.model.dequantize import PlainWeights
from ft.engine.model.quantize import COMPRESSES_SCALES, FOUR_BIT_TYPE, pack
from ft.engine.model.source import SourceModel
from ft.engine.model.targets import expert_weights
from ft.errors import UserError

_SCALES_8BIT = ("SCB", "weight_format")
_NAME_THE_ORIGINAL = "name the model that it was quantized from with `--base MODEL`"


class Dequantizer:
    """Reads a checkpoint's tensors, and dequantizes those of bitsandbytes, FP8, MXFP4 and NVFP4."""

    def __init__(self, source: SourceModel, config: Any, published: dict[str, Any] | None, skeleton: Any) -> None:
        self.source, self._plain = source, PlainWeights(source, published)
        stored = getattr(config, "quantization_config", None)
        if stored and (method := stored.get("quant_method", "bitsandbytes")) != "bitsandbytes":
            raise UserError(source.settings.name, f"ft cannot merge into `{method}` weights", _NAME_THE_ORIGINAL)
        if stored:
            _require_bitsandbytes(source.settings.name)
        self._is_bitsandbytes = bool(stored)
        self._transposed = {f"{name}.weight" for name, layer in skeleton.named_modules() if isinstance(layer, Conv1D)}

    def keys(self) -> list[str]:
        """The checkpoint's keys without those that only describe a quantized weight."""
        keys = self._plain.keys()
        if not self._is_bitsandbytes:
            return keys
        return [key for key in keys if ".weight." not in key and key.rpartition(".")[2] not in _SCALES_8BIT]

    def read(self, key: str, name: str = "") -> Tensor:
        """`name` is the model's own for the checkpoint's `key`."""
        tensor = self._plain.read(key)
        is_packed = self._is_bitsandbytes and key.endswith(".weight")
        return self._stored(key, tensor, name in self._transposed) if is_packed else tensor

    def _stored(self, key: str, packed: Tensor, is_transposed: bool) -> Tensor:
        from bitsandbytes import functional

        source, scales = self.source, key.removesuffix("weight") + "SCB"
        if scales in source.files:
            weight = packed.float() * source.read(scales)[:, None] / 127
        elif parts := {each: source.read(each) for each in source.files if each.startswith(f"{key}.")}:
            state = functional.QuantState.from_dict(parts, torch.device("cpu"))
            weight = functional.dequantize_4bit(packed, state).reshape(state.shape)
        else:  # this layer was left as it was
            return packed
        return weight.T if is_transposed else weight


class Rounding:
    """Rounds a weight as loading it under `model.quantize` does."""

    def __init__(self, base: Base, run_dtype: torch.dtype, device: str) -> None:
        self.run_dtype, self.device = run_dtype, device if device == "cuda" else "cpu"
        self.bits = None if base.is_quantized else base.settings.quantize
        if self.bits:
            _require_bitsandbytes(base.settings.name)
        self._layers = _linear_layers(base.skeleton, base.unquantized_layers) if self.bits else {}
        self._experts = expert_weights(base.skeleton) if base.quantizes_experts else {}

    def __call__(self, name: str, tensor: Tensor) -> Tensor:
        if self.bits and name in self._experts:
            packed, unpack = pack(tensor.to(self.device, self.run_dtype), self.bits)
            return unpack(packed).cpu()
        if (is_transposed := self._layers.get(name)) is None:
            return tensor
        weight = (tensor.T if is_transposed else tensor).to(self.device, self.run_dtype).contiguous()
        tensor = (_through_4_bits if self.bits == "4bit" else _through_8_bits)(weight).cpu()
        return tensor.T if is_transposed else tensor


def _require_bitsandbytes(model: str) -> None:
    if not find_spec("bitsandbytes"):
        fix = f"run `pip install bitsandbytes`, or {_NAME_THE_ORIGINAL}"
        raise UserError(model, "the run's quantized weights need bitsandbytes", fix)


def _linear_layers(skeleton: Any, unquantized: list[str] | None) -> dict[str, bool]:
    """The weights that transformers quantizes, and whether each is stored transposed."""
    kept = HfQuantizer.get_modules_to_not_convert(skeleton, unquantized, skeleton._keep_in_fp32_modules)
    return {
        f"{name}.weight": isinstance(layer, Conv1D)
        for name, layer in skeleton.named_modules()
        if (type(layer) is nn.Linear or isinstance(layer, Conv1D)) and should_convert_module(name, kept)
    }


def _through_4_bits(weight: Tensor) -> Tensor:
    from bitsandbytes import functional

    packed, state = functional.quantize_4bit(weight, compress_statistics=COMPRESSES_SCALES, quant_type=FOUR_BIT_TYPE)
    return functional.dequantize_4bit(packed, state).reshape(weight.shape)


def _through_8_bits(weight: Tensor) -> Tensor:
    from bitsandbytes import functional

    rounded, scales, _ = functional.int8_vectorwise_quant(weight.half())
    return rounded.float() * scales[:, None] / 127
