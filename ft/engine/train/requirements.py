"""Refuses, before the weights load, what this model, device or set of libraries cannot do."""

from importlib.util import find_spec
from pathlib import Path

from packaging.version import Version

from ft.backends.hardware import Hardware
from ft.engine.generation.vllm import untransferable_tokens
from ft.engine.model.base import Base
from ft.engine.model.targets import expert_weights
from ft.engine.store.adapter import Outline
from ft.engine.store.cache import installed_version
from ft.errors import UserError
from ft.recipes.schema import Recipe

_INSTALL_BITSANDBYTES = "install ft's `quantize` extra, or run: pip install --upgrade bitsandbytes"
_FIRST_8BIT_STATE_ON_A_CPU = "0.50"


def check_requirements(recipe: Recipe, base: Base, hardware: Hardware) -> None:
    if (recipe.data.max_length or 0) > base.context:
        cause = f"this is more than the model's context of {base.context:,} tokens"
        raise UserError("data.max_length", cause, "lower it")
    if base.is_quantized and not recipe.lora:
        raise UserError("lora", "this model's weights are quantized, so they cannot be trained", "remove `lora: false`")
    quantize = recipe.model.quantize
    if base.is_quantized and quantize and not base.config.quantization_config.get(f"load_in_{quantize}"):
        raise UserError("model.quantize", "this model is already quantized in another way", "remove `model.quantize`")
    base.modality.check(base.skeleton)
    if recipe.trl.use_vllm:
        _check_vllm(recipe, base)
    for tracker in recipe.report_to:
        if not find_spec(tracker):
            raise UserError("report_to", f"`{tracker}` is not installed", f"run: pip install {tracker}")
    has_8bit_state = recipe.train.optimizer == "adamw_8bit"
    needs_bitsandbytes = {"model.quantize": recipe.model.quantize, "train.optimizer": has_8bit_state}
    needs_bitsandbytes["distill.quantize"] = recipe.distill.quantize
    for key, needed in needs_bitsandbytes.items():
        if needed and "bitsandbytes" not in hardware.installed:
            raise UserError(key, "this needs bitsandbytes, which is not installed", _INSTALL_BITSANDBYTES)
    if has_8bit_state and hardware.device == "mps":
        raise UserError("train.optimizer", "bitsandbytes has no 8-bit optimizer for MPS", "use `adamw` or `adafactor`")
    version = Version(installed_version("bitsandbytes") or _FIRST_8BIT_STATE_ON_A_CPU).release
    if has_8bit_state and hardware.device == "cpu" and version < Version(_FIRST_8BIT_STATE_ON_A_CPU).release:
        cause = f"on a CPU this needs bitsandbytes {_FIRST_8BIT_STATE_ON_A_CPU} or later"
        raise UserError("train.optimizer", cause, _INSTALL_BITSANDBYTES)


def _check_vllm(recipe: Recipe, base: Base) -> None:
    lora, fix = recipe.lora, "remove `trl.use_vllm` or `model.quantize`"
    if base.media:
        kinds = " and ".join(base.media.kinds)
        raise UserError("trl.use_vllm", f"this cannot be combined with {kinds}", f"remove it, or the {kinds}")
    if base.quantizes_experts and expert_weights(base.skeleton):
        raise UserError("trl.use_vllm", "TRL cannot send quantized experts to vLLM", fix)
    if recipe.model.quantize == "8bit" or (base.is_quantized and base.config.quantization_config.get("load_in_8bit")):
        raise UserError("trl.use_vllm", "TRL cannot send 8-bit weights to vLLM", fix)
    if base.new_token_ids:
        fix = "add them in a run of their own, and name its merged export as the model; or remove `trl.use_vllm`"
        raise UserError("trl.use_vllm", "vLLM loads the model without the tokens that this run adds", fix)
    stored = lora and lora.start_from and Outline.of(Path(lora.start_from)).config.get("trainable_token_indices")
    if stored or (lora and not lora.start_from and lora.train_tokens not in ("auto", [])):
        raise untransferable_tokens()
    if not find_spec("vllm"):
        raise UserError("trl.use_vllm", "this needs vLLM, which is not installed", 'run: pip install "trl[vllm]"')
