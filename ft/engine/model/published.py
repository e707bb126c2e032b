"""Checkpoints that are published in fewer bits: which ft unpacks, which their own library does, and which nobody."""

import re
from fnmatch import fnmatchcase
from importlib.util import find_spec
from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D
from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING

from ft.engine.model.source import SourceModel
from ft.engine.model.targets import expert_weights
from ft.errors import UserError
from ft.recipes.schema import Model

_NO_TRAINING = ("fp8", "mxfp8", "modelopt", "nvfp4", "fouroversix", "fp_quant", "fbgemm_fp8")
_BITSANDBYTES_BITS = {"load_in_4bit": 4.16, "load_in_8bit": 8.08}  # with their scales
_GROUP_BITS = 20  # a 16-bit scale and a 4-bit zero point
# The formats that ft unpacks, as each library names them, and their bits with the scales.
_FP8 = ("fp8", "mxfp8", "float-quantized", "mxfp8-quantized", "fp8_per_channel_per_token")
_PACKED_BITS = {
    **dict.fromkeys(_FP8, 8.25),
    **dict.fromkeys(("mxfp4", "mxfp4-pack-quantized"), 4.26),
    **dict.fromkeys(("nvfp4", "w4a16_nvfp4", "nvfp4-pack-quantized"), 4.51),
}
_SKIPPED = ("llm_int8_skip_modules", "modules_to_not_convert", "ignore", "exclude_modules")


def take_published_format(config: Any, settings: Model) -> dict[str, Any] | None:
    """If ft unpacks the checkpoint itself, takes its `quantization_config` off `config` and returns that.

    Refuses a format that can be neither unpacked nor trained on.
    """
    holders = [each for each in (config, config.get_text_config()) if getattr(each, "quantization_config", None)]
    stored = holders[0].quantization_config if holders else _model_optimizers_format(settings)
    if not stored:
        return None
    if packed_bits(stored):
        for holder in holders:
            vars(holder).pop("quantization_config", None)
        return stored
    config.quantization_config = stored
    method, kinds = _method(stored), " ".join(_kinds(stored))
    is_known = method == "bitsandbytes" or method in AUTO_QUANTIZER_MAPPING
    if not is_known or method in _NO_TRAINING or "fp4" in kinds:
        name = " ".join(dict.fromkeys([method or "unknown", *_kinds(stored)]))
        cause = f"{settings.name} is quantized as `{name}`, which can be neither trained on nor unpacked here"
        fix = "name the model that it was made from; `model.quantize: 4bit` saves as much"
        raise UserError("model.name", cause, fix)
    if method == "compressed-tensors" and not find_spec("compressed_tensors"):
        cause = f"{settings.name} is stored in a format that needs a library which is not installed"
        raise UserError("model.name", cause, "run: pip install compressed-tensors")
    return None


def format_name(stored: dict[str, Any]) -> str:
    """Of a format that ft unpacks."""
    names = ("FP8" if kind in _FP8 else "MXFP4" if "mxfp4" in kind else "NVFP4" for kind in _kinds(stored))
    return " and ".join(sorted(set(names)))


def packed_bits(stored: dict[str, Any]) -> float | None:
    """The bits of a weight with its scales, at most. None unless ft unpacks the format."""
    kinds = _kinds(stored)
    # Rotations that run with the model, and sparse storage, are more than an encoding.
    is_sparse = (stored.get("sparsity_config") or {}).get("format", "dense") != "dense"
    if not kinds or set(kinds) - set(_PACKED_BITS) or stored.get("transform_config") or is_sparse:
        return None
    return max(_PACKED_BITS[kind] for kind in kinds)


def stored_bits(stored: dict[str, Any]) -> float | None:
    """The bits that a quantized weight takes in memory, with its scales. None if the config does not say."""
    if bits := next((bits for key, bits in _BITSANDBYTES_BITS.items() if stored.get(key)), packed_bits(stored)):
        return bits
    groups = [group.get("weights") or {} for group in (stored.get("config_groups") or {}).values()]
    settings = groups[0] if groups else stored
    bits = settings.get("bits") or settings.get("num_bits") or settings.get("w_bit")
    size = settings.get("group_size") or settings.get("q_group_size") or 0
    return bits + (_GROUP_BITS / size if size > 0 else 0) if bits else None


def unquantized_share(
    stored: dict[str, Any], skeleton: Any, own_paths: dict[str, str], *, quantizes_experts: bool
) -> float:
    """The share of the weights, apart from the embeddings and the head, that quantization leaves as they are.

    `own_paths` leads from the skeleton's paths to those that the checkpoint's config names.
    """
    skipped = [pattern for key in _SKIPPED for pattern in stored.get(key) or ()]
    method = _method(stored)
    linears = ((name, layer) for name, layer in skeleton.named_modules() if isinstance(layer, nn.Linear | Conv1D))
    candidates = {} if method == "mxfp4" else {name: layer.weight for name, layer in linears}
    if method != "bitsandbytes" if stored else quantizes_experts:  # transformers' own leaves fused experts out
        candidates |= expert_weights(skeleton)
    quantized = {weight for name, weight in candidates.items() if not _is_skipped(name, skipped, own_paths)}
    ends = {end.weight for end in (skeleton.get_input_embeddings(), skeleton.get_output_embeddings()) if end}
    weights = set(skeleton.parameters()) - ends
    return sum(x.numel() for x in weights - quantized) / max(1, sum(x.numel() for x in weights))


def _is_skipped(name: str, patterns: list[str], own_paths: dict[str, str]) -> bool:
    """A pattern is a regular expression after `re:`, and else a path or a part of one, with wildcards."""
    names = {name, *(own + name.removeprefix(path) for path, own in own_paths.items() if name.startswith(f"{path}."))}
    for pattern in patterns:
        if pattern.startswith("re:"):
            is_match = any(re.match(pattern.removeprefix("re:"), each) for each in names)
        elif "*" in pattern:
            is_match = any(fnmatchcase(f".{each}.", f"*.{pattern}.*") for each in names)
        else:
            is_match = any(f".{pattern}." in f".{each}." for each in names)
        if is_match:
            return True
    return False


def _model_optimizers_format(settings: Model) -> dict[str, Any] | None:
    """NVIDIA's older checkpoints say only in a file of their own that they are quantized."""
    stored = SourceModel(settings).json("hf_quant_config.json")
    stored = stored.get("quantization", stored)
    return {"quant_method": "modelopt", **stored} if stored.get("quant_algo") else None


def is_bitsandbytes(stored: dict[str, Any]) -> bool:
    return _method(stored) == "bitsandbytes"


def _method(stored: dict[str, Any]) -> str | None:
    return "bitsandbytes" if any(map(stored.get, _BITSANDBYTES_BITS)) else stored.get("quant_method")


def _kinds(stored: dict[str, Any]) -> list[str]:
    """The format of each group of layers."""
    method = _method(stored)
    if stored.get("quant_algo"):
        kinds = [layer.get("quant_algo") for layer in (stored.get("quantized_layers") or {}).values()]
        kinds = kinds or [stored["quant_algo"]]
    elif method == "compressed-tensors":
        groups = (stored.get("config_groups") or {}).values()
        kinds = [group.get("format") or stored.get("format") for group in groups] or [stored.get("format")]
    elif method in ("fp8", "mxfp8", "mxfp4"):
        kinds = [method, stored.get("expert_dtype", method)]
    else:
        kinds = []
    return list(dict.fromkeys(str(kind).lower() for kind in kinds))
