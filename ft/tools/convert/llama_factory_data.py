"""The data of a LLaMA-Factory file: its names through dataset_info.json, and the chat template."""

import json
import re
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from ft.errors import UserError, brief
from ft.recipes.methods import ANSWERS, PAIRS, RATED, MethodSpec
from ft.tools.convert import prompts, training
from ft.tools.convert.conversion import Conversion
from ft.tools.convert.sources import Source, check_ignored_columns, put_sources
from ft.tools.convert.templates import put_named_template
from ft.tools.init.files import path_from

_INDEX = "dataset_info.json"
_ALPACA = {"prompt": "instruction", "query": "input", "response": "output"}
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
    columns: dict[str, str | None] = _ALPACA  # type: ignore[assignment]
    tags: dict[str, str | None] = {}


def put_data(conversion: Conversion, method: MethodSpec, *, is_plain_text: bool) -> bool:
    """Gives whether some source has pictures."""
    folder = conversion.get("dataset_dir", str, "data")
    index = conversion.find(f"{folder}/{_INDEX}") or conversion.find(_INDEX)
    entries = _read_index(index) if index else {}

    def sources(key: str) -> list[Source]:
        return [_source(conversion, name, index, entries, method, is_plain_text) for name in conversion.names(key)]

    train = sources("dataset")
    held_out = sources("eval_dataset")
    put_sources(conversion, train, held_out)
    if not held_out:
        training.put_held_out_share(conversion, "val_size")
    if not is_plain_text:
        _put_template(conversion)
    if method.rows is ANSWERS:
        _put_supervised(conversion, has_history=any("history" in each.get("columns", ()) for each in train + held_out))
    conversion.copy("data.max_rows", int)
    conversion.copy("data.max_length", int, 2048)
    training.put_overflow(conversion, "balance")
    return any("images" in each.get("columns", ()) for each in train)


def _put_supervised(conversion: Conversion, *, has_history: bool) -> None:
    if conversion.flag("train_on_prompt"):
        conversion.put("data.train_on", "all")
    elif conversion.flag("mask_history"):
        conversion.put("data.train_on", "last_turn")
    elif has_history:
        conversion.put("data.train_on", "with_history")


def _put_template(conversion: Conversion) -> None:
    name = conversion.get("template", str)
    model = conversion.get("model_name_or_path", str, "")
    found = put_named_template(conversion, "template", name, model) if name and name != "empty" else None
    if name:  # so that a model without a template is refused
        conversion.put("data.chat", name != "empty", also=("template",))
    if (system := conversion.first("data.system", str)) is not None:
        conversion.put("data.system", system or None)
    elif found:
        conversion.put("data.system", found.system, "the template's own")
    if conversion.get("enable_thinking", bool) is False and (not found or found.thinks):
        conversion.put("model.template_args", {"enable_thinking": False})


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
        source = {"path": entry.hf_hub_url, "subset": entry.subset, "files": entry.folder and [f"{entry.folder}/**"]}
    elif entry.file_name and index:
        source = {"path": path_from(conversion.out, str(index.parent / entry.file_name))}
        if (index.parent / entry.file_name).is_dir():  # all its files are one split
            source["files"] = ["*"]
    else:
        why = f"{index} has no file or Hub name for" if index else f"there is no {_INDEX} here to look up"
        placeholder = f"FILL_IN_{re.sub(r'[^A-Za-z0-9_-]', '_', name)}.jsonl"
        conversion.to_fill_in.append(f"Put your data in place of {placeholder}: {why} `{name}`.")
        return {"path": placeholder}
    lacking = ["tags"] * bool(set(entry.tags.values()) - _USUAL_TAGS - {None})
    lacking += [f"columns.{key}" for key in ("videos", "audios") if entry.columns.get(key)]
    for key in lacking:
        conversion.leave_open(f"{index}: `{name}.{key}` is not supported", "see the rows with `ft check --show 2`")
    source |= {
        "split": entry.split != "train" and entry.split,
        "sample": entry.num_samples and min(entry.num_samples, conversion.get("max_samples", int) or entry.num_samples),
        "columns": _columns(entry, method, is_plain_text=is_plain_text),
    }
    source = {key: value for key, value in source.items() if value}
    if not is_plain_text:
        check_ignored_columns(conversion, source, ("system", "tools"))
    return source


def _columns(entry: _Entry, method: MethodSpec, *, is_plain_text: bool) -> dict[str, str]:
    named = {key: name for key, name in entry.columns.items() if name}
    prompt = named.get("prompt", _ALPACA["prompt"])
    prompt = prompts.on_two_lines(prompt, named["query"]) if "query" in named else prompt
    if is_plain_text:
        return {"text": prompt}
    roles = {"system": "system", "tools": "tools", "images": "images"}
    roles |= {"chosen": "chosen", "rejected": "rejected"} if method.rows is PAIRS else {}
    roles |= {"kto_tag": "label"} if method.rows is RATED else {}
    if entry.formatting != "alpaca":
        columns = {"messages": named.get("messages", "conversations")}
    else:
        columns = {"prompt": prompt}
        roles |= {"history": "history"} | ({} if method.rows is PAIRS else {"response": "completion"})
    return columns | {role: named[key] for key, role in roles.items() if key in named}
