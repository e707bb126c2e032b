"""LLaMA-Factory's YAML file and its dataset_info.json, as its version 0.9.5 reads them."""

import json
import re
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from ft.errors import UserError, brief
from ft.recipes.methods import ANSWERS, METHODS, PAIRS, RATED, SCORING_METHOD, MethodSpec
from ft.tools.convert import training
from ft.tools.convert.conversion import Conversion
from ft.tools.convert.methods import put_method_settings
from ft.tools.convert.sources import Source, put_sources
from ft.tools.init.files import path_from

_INDEX = "dataset_info.json"
_ALPACA = {"prompt": "instruction", "query": "input", "response": "output", "history": "history"}
_USUAL_TAGS = {"from", "value", "role", "content", "human", "user", "gpt", "assistant", "system", "observation"}
_USUAL_TAGS |= {"function_call", "tool"}


class _Entry(BaseModel):
    file_name: str | None = None
    hf_hub_url: str | None = None
    formatting: str = "alpaca"
    subset: str | None = None
    split: str = "train"
    folder: str | None = None
    num_samples: int | None = None
    columns: dict[str, str | None] = {}
    tags: dict[str, str | None] = {}


def convert_llama_factory(conversion: Conversion, asked: str | None) -> None:
    stage = conversion.get("stage", str, "sft")
    _model(conversion, is_plain_text=stage == "pt")
    method = METHODS[
        training.put_method(conversion, {"pt": "sft", "rm": SCORING_METHOD.name}.get(stage, stage), asked, "stage")
    ]
    _data(conversion, method, is_plain_text=stage == "pt")
    _adapter(conversion)
    if method.rows.sides and method.writes_text:
        training.turn_off_dropout(conversion)
    put_method_settings(conversion)
    rows = conversion.get("per_device_train_batch_size", int, 8) * conversion.get("gradient_accumulation_steps", int, 1)
    is_packed = conversion.flag("packing", default=stage == "pt") or conversion.flag("neat_packing")
    training.put_steps(conversion, rows, 3, is_packed=is_packed and method.rows is ANSWERS)
    training.put_schedule(conversion, 5e-5, "linear", 0)
    training.put_optimizer(conversion)
    conversion.put("train.shuffle", False if conversion.flag("disable_shuffling") else None)
    conversion.put("train.router_loss", conversion.first("train.router_loss", float) or None)
    training.put_supervision(conversion, evaluates=conversion.get("eval_strategy") not in (None, "no", False))
    training.put_trackers(conversion, conversion.names("report_to"))


def _model(conversion: Conversion, *, is_plain_text: bool) -> None:
    conversion.put("model.name", conversion.path(conversion.get("model_name_or_path", str, "./FILL_IN")))
    conversion.copy("model.revision", str)
    conversion.put("model.trust_remote_code", conversion.flag("trust_remote_code") or None)
    is_bf16 = conversion.flag("bf16") | conversion.flag("pure_bf16")
    training.put_precision(conversion, is_bf16=is_bf16, is_fp16=conversion.flag("fp16"), otherwise="auto")
    conversion.put("model.add_tokens", conversion.names("add_tokens") + conversion.names("add_special_tokens") or None)
    if (template := conversion.get("template", str)) == "chatml":
        conversion.put("model.chat_template", template)
    elif template and template != "empty" and not is_plain_text:
        conversion.lacks("template", "ft takes the model's own template; if that is another, set `model.chat_template`")
    if conversion.get("enable_thinking", bool) is False:
        conversion.put("model.template_args", {"enable_thinking": False})


def _data(conversion: Conversion, method: MethodSpec, *, is_plain_text: bool) -> None:
    folder = conversion.get("dataset_dir", str, "data")
    index = conversion.find(f"{folder}/{_INDEX}") or conversion.find(_INDEX)
    entries = _read_index(index) if index else {}

    def sources(key: str) -> list[Source]:
        return [_source(conversion, name, index, entries, method, is_plain_text) for name in conversion.names(key)]

    train, held_out = sources("dataset"), sources("eval_dataset")
    put_sources(conversion, train, held_out)
    if not held_out:
        training.put_held_out_share(conversion, "val_size")
    if conversion.get("template") == "empty":
        conversion.put("data.chat", False, also=("template",))
    conversion.copy("data.system", str)
    if method.rows is ANSWERS:
        is_all, is_last = conversion.flag("train_on_prompt"), conversion.flag("mask_history")
        conversion.put("data.train_on", "all" if is_all else "last_turn" if is_last else None)
    conversion.copy("data.max_rows", int)
    conversion.copy("data.max_length", int, 2048)
    training.put_overflow(conversion, "truncate", "cutoff_len")
    _pictures(conversion, is_used=any("images" in each.get("columns", ()) for each in train))


def _pictures(conversion: Conversion, *, is_used: bool) -> None:
    trains_tower = not conversion.flag("freeze_vision_tower", default=True)
    trains_projector = not conversion.flag("freeze_multi_modal_projector", default=True)
    if is_used:
        conversion.copy("model.max_image_pixels", int, 768 * 768)
        conversion.put("train.vision", "all" if trains_tower else "projector" if trains_projector else "frozen")
        return
    for key, is_set in {
        "image_max_pixels": conversion.get("image_max_pixels"),
        "freeze_vision_tower": trains_tower,
        "freeze_multi_modal_projector": trains_projector,
    }.items():
        if is_set:
            conversion.lacks(
                key, "ft finds no column of pictures; with one, set `model.max_image_pixels` and `train.vision`"
            )


def _read_index(file: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(file.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise UserError(str(file), f"this cannot be read ({brief(error)})", "mend its JSON") from None


def _source(
    conversion: Conversion,
    name: str,
    index: Path | None,
    entries: dict[str, Any],
    method: MethodSpec,
    is_plain_text: bool,
) -> Source:
    try:
        entry = _Entry.model_validate(entries.get(name, {}))
    except ValidationError as error:
        key = ".".join(map(str, (name, *error.errors()[0]["loc"])))
        raise UserError(str(index), f"`{key}` is not valid", error.errors()[0]["msg"]) from None
    source: Source
    if entry.hf_hub_url:
        source = {
            "path": entry.hf_hub_url,
            "subset": entry.subset,
            "split": entry.split if entry.split != "train" else None,
        }
    elif entry.file_name and index:
        source = {"path": path_from(conversion.out, str(index.parent / entry.file_name))}
    else:
        why = f"{index} has no file or Hub name for" if index else f"there is no {_INDEX} here to look up"
        placeholder = f"FILL_IN_{re.sub(r'[^A-Za-z0-9_-]', '_', name)}.jsonl"
        conversion.to_fill_in.append(f"Put your data in place of {placeholder}: {why} `{name}`.")
        return {"path": placeholder}
    lacking = ["folder"] * bool(entry.folder) + ["tags"] * bool(set(entry.tags.values()) - _USUAL_TAGS - {None})
    lacking += [f"columns.{key}" for key in ("videos", "audios") if entry.columns.get(key)]
    columns = _columns(entry, method, is_plain_text=is_plain_text)
    if "prompt" in columns and entry.columns.get("history"):
        lacking.append("columns.history")
    for key in lacking:
        conversion.warn(f"{index}: `{name}.{key}` is not supported", "see what is learned with `ft check --show 2`")
    return {key: x for key, x in (source | {"max_rows": entry.num_samples, "columns": columns}).items() if x}


def _columns(entry: _Entry, method: MethodSpec, *, is_plain_text: bool) -> dict[str, str]:
    """ft finds Alpaca's usual columns by itself, and only then takes `input` and `history` along."""
    named = {key: name for key, name in entry.columns.items() if name}
    if is_plain_text:
        return {"text": named.get("prompt", "instruction")}
    roles = {"system": "system", "tools": "tools", "images": "images"}
    if method.rows is PAIRS:
        roles |= {"chosen": "chosen", "rejected": "rejected"}
    roles |= {"kto_tag": "label"} if method.rows is RATED else {}
    columns = {role: named[key] for key, role in roles.items() if key in named}
    if entry.formatting != "alpaca":
        return {"messages": named.get("messages", "conversations"), **columns}
    if any(named.get(key, usual) != usual for key, usual in _ALPACA.items() if key != "response"):
        prompt = named.get("prompt", "instruction")
        columns["prompt"] = f"{{{prompt}}}\n{{{named['query']}}}" if "query" in named else prompt
    if "response" in named and method.rows is not PAIRS:
        columns["completion"] = named["response"]
    return columns


def _adapter(conversion: Conversion) -> None:
    if (kind := conversion.get("finetuning_type", str, "lora")) in ("full", "freeze"):
        if kind == "freeze":
            conversion.lacks("finetuning_type", "every weight is trained")
        conversion.put("lora", False)
        return
    if kind != "lora":
        conversion.lacks("finetuning_type", "the adapter is LoRA")
    if (bits := conversion.get("quantization_bit", int)) not in (None, 4, 8):
        conversion.lacks("quantization_bit", "the base has 4 bits")
    conversion.put("model.quantize", bits and ("8bit" if bits == 8 else "4bit"))
    targets = conversion.names("lora_target") or ["all"]
    alpha = 2 * conversion.get("lora_rank", int, 8)
    training.put_adapter(conversion, 8, alpha, 0, "all-linear" if targets == ["all"] else targets)
    if adapters := conversion.names("adapter_name_or_path"):
        if len(adapters) > 1 or conversion.flag("create_new_adapter"):
            conversion.lacks("adapter_name_or_path", "ft goes on with one adapter: merge those under it into the model")
        if not conversion.flag("create_new_adapter"):
            conversion.put("lora.start_from", conversion.path(adapters[-1]))
            if (method := METHODS[conversion.value("method")]).rows.sides and method.writes_text:
                conversion.warn(
                    "LLaMA-Factory's reference is the base alone", "ft's has the adapter that it starts from"
                )
