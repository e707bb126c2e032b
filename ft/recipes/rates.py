"""The learning rate that `ft init` writes, and that a new run gets if its recipe names none."""

import math
from dataclasses import dataclass

from ft.recipes.methods import MethodSpec
from ft.recipes.schema import Lora

_WIDE_MODEL = 4096
_WIDE_MODEL_RATE = 2e-4  # the usual LoRA rate for a model of 7 to 8B
_HIGHEST_RATE = 2e-3
_WITHOUT_LORA = 0.1
# From the SFT sweeps in Thinking Machines' tinker-cookbook, at rank 16 where they tried it, and alpha 32.
# By `model_type`, each rate is for up to so many parameters. 7e-4 stands where 1e-3 and 3e-4 were nearly level.
# The first, for SmolLM2, is from our own runs of the 135M model.
_CALIBRATED_ALPHA = 32
_CALIBRATED = {
    ("llama",): {0.4e9: 2e-3, 4e9: 7e-4, math.inf: 3e-4},
    ("qwen3", "qwen3_moe", "qwen3_vl_text", "qwen3_vl_moe_text"): {32e9: 7e-4, math.inf: 3e-4},
    ("qwen3_5_text", "qwen3_5_moe_text", "gpt_oss", "deepseek_v3", "kimi_k2"): {math.inf: 3e-4},
    ("nemotron_h",): {math.inf: 4e-4},
}


@dataclass(frozen=True)
class ModelSize:
    """`family` is the `model_type` of the text model's config."""

    family: str
    parameters: float
    hidden: int


def usual_rate(method: MethodSpec, model: ModelSize, lora: Lora | None) -> float:
    """It is the same for every optimizer. A narrow model needs a higher rate to move as far."""
    rate = min(_HIGHEST_RATE, _WIDE_MODEL_RATE * (_WIDE_MODEL / model.hidden) ** 0.8)
    if lora and method.writes_text and method.rate_share == 1:  # as in the calibrations
        # A larger alpha makes the same step change the layer more.
        rate = max(rate, _calibrated(model) * min(1, math.sqrt(_CALIBRATED_ALPHA / effective_alpha(lora))))
    return float(f"{rate * method.rate_share * (1 if lora else _WITHOUT_LORA):.1g}")


def effective_alpha(lora: Lora) -> float:
    """The alpha with which plain LoRA would have this adapter's scale."""
    return lora.alpha * math.sqrt(lora.r) if lora.rslora else lora.alpha


def _calibrated(model: ModelSize) -> float:
    """0 for a family without a calibration."""
    rates = next((rates for families, rates in _CALIBRATED.items() if model.family in families), {math.inf: 0.0})
    return next(rate for most, rate in rates.items() if model.parameters <= most)
