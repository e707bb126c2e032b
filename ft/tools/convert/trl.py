"""A YAML file for `trl sft --config` and its siblings, as TRL 1.20 reads it."""

import re
from pathlib import Path
from typing import Any

from ft.recipes.methods import ANSWERS, METHODS, RATED, SCORING_METHOD, MethodSpec
from ft.tools.convert import training
from ft.tools.convert.adapter import put_adapter, put_targets, turn_off_dropout
from ft.tools.convert.conversion import Conversion
from ft.tools.convert.methods import DPO_LOSSES, TRL_COMMANDS, put_method_settings
from ft.tools.convert.sources import Source, entries, first_row, listed_sources, one_source, put_sources, splits

_PLAIN_LOSSES = ("nll", "chunked_nll", "kto")


def convert_trl(conversion: Conversion, asked: str | None) -> None:
    _model(conversion)
    method = METHODS[training.put_method(conversion, asked or _likeliest_method(conversion), asked, "")]
    if not asked:
        conversion.put("method", method.name, "the file does not say; `--method` sets it")
    evaluates = conversion.get("eval_strategy") not in (None, "no", False)
    _data(conversion, method, evaluates=evaluates)
    _adapter(conversion)
    if conversion.flag("disable_dropout", default=bool(method.rows.sides)):
        turn_off_dropout(conversion, "disable_dropout")
    else:
        conversion.skip("disable_dropout", "the adapter keeps its dropout")
    put_method_settings(conversion)
    if (
        not (conversion.value("dpo.loss") or method.needs_rewards)
        and conversion.get("loss_type", Any, "nll") not in _PLAIN_LOSSES
    ):
        conversion.lacks("loss_type", "the loss is the method's usual one")
    rows = conversion.get("per_device_train_batch_size", int, 8) * conversion.get("gradient_accumulation_steps", int, 1)
    rows = conversion.get("generation_batch_size", int) or rows
    training.put_steps(conversion, rows, 3, is_packed=method.rows is ANSWERS and conversion.flag("packing"))
    training.put_schedule(conversion, TRL_COMMANDS[method.name][1], "linear", 0)
    training.put_optimizer(conversion)
    _order(conversion, method)
    conversion.put("train.router_loss", conversion.first("train.router_loss", float) or None)
    training.put_supervision(conversion, evaluates=evaluates)
    training.put_trackers(conversion, conversion.names("report_to"))


def _likeliest_method(conversion: Conversion) -> str:
    """TRL takes the method from its command line, so the keys and the file's name have to tell."""
    values = conversion.draft.values
    by_keys = [name for name, (keys, _) in TRL_COMMANDS.items() if values.keys() & keys.split()]
    by_keys += [SCORING_METHOD.name] * (values.get("lora_task_type") == "SEQ_CLS")
    by_name = [
        word for word in re.split(r"[\W_]+", Path(conversion.draft.root.name).stem.lower()) if word in TRL_COMMANDS
    ]
    loss = (conversion.names("loss_type") or [""])[0]
    by_loss = [loss] * (loss in TRL_COMMANDS and loss not in DPO_LOSSES) + ["dpo"] * (loss in DPO_LOSSES)
    if found := by_keys or by_loss or by_name:
        return found[0]
    guess = "dpo" if "beta" in values else "sft"
    conversion.warn(
        "Nothing in the file says which of TRL's commands it is for", f"`{guess}` is taken; `--method` sets another"
    )
    return guess


def _model(conversion: Conversion) -> None:
    conversion.put("model.name", conversion.path(conversion.get("model_name_or_path", str, "./FILL_IN")))
    conversion.copy("model.revision", str)
    conversion.put("model.trust_remote_code", conversion.flag("trust_remote_code") or None)
    stored, is_fp16 = (
        conversion.get("dtype", str) or conversion.get("torch_dtype", str, "float32"),
        conversion.flag("fp16"),
    )
    is_bf16 = conversion.flag("bf16", default=not is_fp16)
    training.put_precision(conversion, is_bf16=is_bf16, is_fp16=is_fp16, otherwise=stored)
    conversion.copy("model.template_args", dict[str, Any])
    if token := conversion.get("eos_token", str):
        conversion.put("model.special_tokens", {"eos_token": token})
    if (template := conversion.get("chat_template_path", str)) and template.endswith((".jinja", ".j2")):
        conversion.put("model.chat_template", conversion.path(template))
    elif template:
        conversion.lacks("chat_template_path", "save that model's template as a file, and set `model.chat_template`")


def _data(conversion: Conversion, method: MethodSpec, *, evaluates: bool) -> None:
    train = [source for entry in entries(conversion, "datasets") for source in listed_sources(conversion, entry)]
    held_out: list[Source] = []
    if not train and (name := conversion.get("dataset_name", str)):
        train = _named_sources(conversion, name, "train")
        held_out = _named_sources(conversion, name, "test") if evaluates else []
        held_out = [source for source in held_out if source not in train]  # one file has no second split
    put_sources(conversion, train, held_out)
    training.put_held_out_share(conversion, "test_split_size")
    conversion.put("data.chat", False, "TRL puts no template around a prompt that is a string")
    if (column := conversion.get("dataset_text_field", str, "text")) != "text":
        conversion.put("data.columns", {"text": column})
    if method.rows is ANSWERS and not method.has_teacher:
        _supervised(conversion, first_row(conversion, train[0]) if train else None)
    if not (method.generates or method.has_teacher):
        is_unlimited = conversion.draft.values.get("max_length", 0) is None
        conversion.copy("data.max_length", int, None if is_unlimited else 1024)
        conversion.put("data.overflow", None if is_unlimited else "drop" if not method.writes_text else "truncate")
    elif conversion.copy("data.max_length", int):
        conversion.put("data.overflow", "truncate")


def _named_sources(conversion: Conversion, name: str, part: str) -> list[Source]:
    found = splits(conversion, f"dataset_{part}_split", part)
    return [one_source(conversion, name, "dataset_config", split) for split in found]


def _supervised(conversion: Conversion, row: dict[str, Any] | None) -> None:
    """Unless it is told, TRL learns only the completion of a row that has one, and all of any other."""
    only_completion, only_assistant = (
        conversion.get("completion_only_loss", bool),
        conversion.flag("assistant_only_loss"),
    )
    has_completion = None if row is None else {"prompt", "completion"} <= row.keys()
    if (
        only_assistant
        or (only_completion and has_completion is not False)
        or (only_completion is None and has_completion)
    ):
        conversion.put("data.train_on", "assistant")
        return
    conversion.put("data.train_on", "all", "TRL also learns the user's turns")
    if only_completion is None and row is None and not conversion.value("data.columns"):
        cause = "The data is not at hand, so `data.train_on` is `all`, as TRL treats chats and text"
        conversion.leave_open(cause, "if its columns are `prompt` and `completion`, make it `assistant`")


def _adapter(conversion: Conversion) -> None:
    if not conversion.flag("use_peft"):
        conversion.put("lora", False)
        return
    bits = "4bit" if conversion.flag("load_in_4bit") else "8bit" if conversion.flag("load_in_8bit") else None
    conversion.put("model.quantize", bits)
    put_adapter(conversion, 16, 32, 0.05)
    put_targets(conversion, conversion.get("lora_target_modules", list[str] | str, []))


def _order(conversion: Conversion, method: MethodSpec) -> None:
    """TRL's KTO shuffles the data whatever its sampler is."""
    strategy = conversion.get("train_sampling_strategy", str, "random")
    if strategy not in ("random", "sequential"):
        conversion.lacks("train_sampling_strategy", "the rows of a step are random, and cost no padding")
    has_own_sampler = method.generates or method.has_teacher
    is_shuffled = conversion.flag("shuffle_dataset", default=has_own_sampler) or method.rows is RATED
    conversion.put("train.shuffle", is_shuffled or (strategy != "sequential" and not has_own_sampler))
