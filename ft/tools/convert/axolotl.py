"""Axolotl's YAML file, as its version 0.21 reads it."""

import re

from ft.recipes.methods import ANSWERS, METHODS, SCORING_METHOD
from ft.recipes.patterns import is_pattern
from ft.tools.convert import training
from ft.tools.convert.adapter import put_adapter, put_start, put_targets, turn_off_dropout
from ft.tools.convert.axolotl_data import put_data
from ft.tools.convert.conversion import Conversion
from ft.tools.convert.methods import put_method_settings

_TRACKERS = {"use_tensorboard": "tensorboard", "use_wandb": "wandb", "use_mlflow": "mlflow", "use_comet": "comet_ml"}
_TRACKERS |= {"use_trackio": "trackio", "use_swanlab": "swanlab", "wandb_project": "wandb"}
_IDLE_PLUGINS = re.compile("liger|cut_cross_entropy|kernels|_parallel|swanlab", re.IGNORECASE)
_TOWER = re.compile("vis(ion|ual)|projector")
_ROW_RANGE = re.compile(r"\[\d*(:\d*)?\]$")


def convert_axolotl(conversion: Conversion, asked: str | None) -> None:
    rl = conversion.get("rl", str | bool) or None
    _model(conversion)
    method = METHODS[_put_method(conversion, rl, asked)]
    put_data(conversion, imitates=method.rows is ANSWERS)
    if conversion.get("adapter", str):
        _adapter(conversion)
    else:
        _own_weights(conversion)
    if method.rows.sides:
        turn_off_dropout(conversion)
    put_method_settings(conversion, "ipo" if rl == "ipo" else "sigmoid")
    rows = conversion.get("micro_batch_size", int, 1) * conversion.get("gradient_accumulation_steps", int, 1)
    rows = conversion.get("trl.generation_batch_size", int) or conversion.get("batch_size", int) or rows
    training.put_steps(conversion, rows, 1, is_packed=method.rows is ANSWERS and conversion.flag("sample_packing"))
    training.put_schedule(conversion, None, "cosine", 0.03)
    _round_warmup(conversion)
    training.put_optimizer(conversion)
    training.put_supervision(conversion, evaluates=True)
    if not conversion.flag("shuffle_merged_datasets", default=True):
        conversion.skip("shuffle_merged_datasets", "the Trainer shuffles the rows all the same")
    training.put_trackers(conversion, list(dict.fromkeys(x for key, x in _TRACKERS.items() if conversion.get(key))))
    if all(map(_IDLE_PLUGINS.search, conversion.names("plugins"))):
        conversion.skip("plugins", "they do not change what is learned")


def _put_method(conversion: Conversion, rl: str | None, asked: str | None) -> str:
    if conversion.flag(key := "process_reward_model"):
        return training.put_method(conversion, key, asked, key)
    stated = SCORING_METHOD.name if conversion.flag("reward_model") else {None: "sft", "ipo": "dpo"}.get(rl, rl)
    return training.put_method(conversion, stated, asked, "rl")


def _model(conversion: Conversion) -> None:
    conversion.put("model.name", conversion.path(name := conversion.get("base_model", str, "./FILL_IN")))
    for key in ("base_model_config", "tokenizer_config"):
        if conversion.get(key) == name:
            conversion.skip(key, "it is the model's own")
    conversion.copy("model.revision", str)
    conversion.put("model.trust_remote_code", conversion.flag("trust_remote_code") or None)
    bf16 = conversion.get("bf16", bool | str, "auto")
    is_fp16 = conversion.flag("fp16") or conversion.flag("float16")
    is_bf16 = bf16 in (True, "full") or conversion.flag("bfloat16")
    usual = "auto" if bf16 == "auto" and not conversion.flag("float32") else "float32"
    training.put_precision(conversion, is_bf16=is_bf16, is_fp16=is_fp16, otherwise=usual)
    conversion.put("model.add_tokens", conversion.names("tokens") or None)
    conversion.put("model.add_special_tokens", conversion.names("special_tokens.additional_special_tokens") or None)
    roles = {role: conversion.get(f"special_tokens.{role}", str) for role in ("bos_token", "eos_token", "unk_token")}
    conversion.put("model.special_tokens", {role: token for role, token in roles.items() if token} or None)
    if conversion.get("model_quantization_config_kwargs") == {"dequantize": True}:
        for key in ("model_quantization_config", "model_quantization_config_kwargs"):
            conversion.skip(key, "ft dequantizes such a checkpoint by itself")


def _round_warmup(conversion: Conversion) -> None:
    """Axolotl rounds a share down, caps its default at 100 steps, and makes 2 steps of 1."""
    warmup = conversion.value("train.warmup")
    steps = conversion.value("train.max_steps")
    is_default = not conversion.sources["train.warmup"]
    if steps and 0 < warmup < 1:
        warmup = min(int(warmup * steps), 100) if is_default else int(warmup * steps) or warmup
    if warmup != conversion.value("train.warmup") or warmup == 1:
        conversion.put("train.warmup", 2 if warmup == 1 else warmup)
    elif is_default and warmup:
        conversion.put("train.warmup", warmup, "Axolotl's default, which it caps at 100 steps")


def _trains_on_pictures(conversion: Conversion) -> bool:
    """Whether the rows go through a processor, to a tower that nothing freezes."""
    if conversion.flag("freeze_mm_modules"):
        conversion.skip("freeze_mm_modules", "ft freezes towers by default")
        return False
    return bool(conversion.get("processor_type"))


def _own_weights(conversion: Conversion) -> None:
    conversion.put("lora", False)
    patterns = conversion.get(key := "unfrozen_parameters", list[str], [])
    if any(_ROW_RANGE.search(pattern) or _TOWER.search(pattern) for pattern in patterns):
        conversion.lacks(key, "`train.only_modules` takes whole weights of the text model; see also `train.vision`")
    conversion.put("train.only_modules", [_whole_name_pattern(_ROW_RANGE.sub("", x)) for x in patterns] or None)
    if _trains_on_pictures(conversion) and not patterns:
        conversion.put("train.vision", "all", "Axolotl freezes nothing")


def _whole_name_pattern(pattern: str) -> str:
    """Axolotl's match the start of a name, and their dots are dots, unless a `+` follows."""
    escaped = re.sub(r"\.(?!\+)", r"\\.", pattern)
    return f"({escaped}).*" if "|" in escaped else f"{escaped}.*"


def _adapter(conversion: Conversion) -> None:
    if conversion.get("adapter", str) not in ("lora", "qlora"):
        conversion.lacks("adapter", "the adapter is LoRA")
    if conversion.get("unfrozen_parameters"):
        conversion.lacks("unfrozen_parameters", "beside an adapter, `lora.modules_to_save` trains whole modules")
    bits = "4bit" if conversion.flag("load_in_4bit") else "8bit" if conversion.flag("load_in_8bit") else None
    conversion.put("model.quantize", bits)
    put_adapter(conversion, 8, 8, 0)
    targets = conversion.get("lora_target_modules", list[str] | str, [])
    adds_linear = conversion.flag("lora_target_linear")
    put_targets(conversion, targets, adds_linear=adds_linear)
    keeps_to_the_text = isinstance(targets, str) and is_pattern(targets) and not (adds_linear or _TOWER.search(targets))
    if _trains_on_pictures(conversion) and not keeps_to_the_text:
        cause = "With pictures, Axolotl also adapts the layers of the vision tower that the targets match"
        conversion.leave_open(cause, "ft leaves the tower frozen, unless you set `train.vision: all`")
    if folder := conversion.get("lora_model_dir", str):
        put_start(conversion, folder)
