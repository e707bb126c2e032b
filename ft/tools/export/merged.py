"""A plain transformers folder: the merged weights, the config, the generation config and the tokenizer."""

import json
import math
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from ft.engine.core.events import Working
from ft.engine.data.media import PROCESSOR_FILES
from ft.engine.model.base import GENERATION_CONFIG
from ft.engine.model.libraries import keep_bitsandbytes_off_the_hub
from ft.engine.model.new_tokens import vocabulary_sizes
from ft.engine.model.source import SourceModel
from ft.errors import UserError
from ft.recipes.units import fitting_size
from ft.tools.export.layout import Layout
from ft.tools.export.links import refuse_linked_files
from ft.tools.export.merge import Merge
from ft.tools.export.original import original_tensors
from ft.tools.export.precision import Precision
from ft.tools.export.quantized import Dequantizer, Rounding
from ft.tools.export.shards import write_shards
from ft.tools.export.tokenizer_files import write_tokenizer_files
from ft.tools.trained import Trained

_LICENCES = ("LICENSE", "LICENSE.txt", "LICENSE.md", "NOTICE")


def write_merged(trained: Trained, precision: Precision, folder: Path) -> None:
    keep_bitsandbytes_off_the_hub()
    base = trained.base
    dtype = precision.written
    tensors = Dequantizer(SourceModel(base.settings), base.config, base.published, base.skeleton)
    values = Layout(base.skeleton, tensors)
    original = Layout(base.skeleton, found) if (found := original_tensors(trained)) else values
    rounding = Rounding(base, getattr(torch, precision.computed), trained.hardware.device)
    source = original.tensors.source
    merge = Merge(base, values, original, rounding, getattr(torch, precision.loaded))
    stored = sum(math.prod(source.header(key)[1]) for key in source.files)
    _check_room(folder, max(base.facts().parameters, stored) * getattr(torch, dtype).itemsize)
    trained.report(Working("Merging the weights" if trained.spec.adapter else "Writing the weights"))
    write_shards(merge, getattr(torch, dtype), folder, merge.kept_in_float32, precision.draw)
    write_json(folder / "config.json", settings := _config(source.json("config.json"), merge, dtype))
    if base.head.writes_text:
        write_json(folder / GENERATION_CONFIG, {**base.generation_config, "eos_token_id": trained.task.stop_tokens})
    base.save_preprocessing(folder)
    write_tokenizer_files(source, base.tokenizer, folder)
    if trained.template and trained.task.uses_tools:
        _prepend_text(folder, trained.template.prelude)
    set_template_defaults(folder, trained.spec.weights.template_args)
    if trained.template and trained.task.is_chat and trained.task.system:
        _set_default_system(folder, trained.template.content(trained.task.system))
    is_multimodal = base.text_config is not base.config or "text_config" in settings
    files = [source.file(name) for name in (*_LICENCES, *PROCESSOR_FILES * (is_multimodal and not base.media))]
    if base.settings.trust_remote_code and (config := source.file("config.json")):
        files += config.parent.glob("*.py")
    for file in filter(None, files):
        shutil.copyfile(file, folder / file.name)
    refuse_linked_files(folder, [source.settings.name, trained.spec.tokenizer])


def set_template_defaults(folder: Path, values: Mapping[str, Any], *, forced: bool = False) -> None:
    """Writes values into the saved chat templates, so that a server which is given none renders as training did."""
    settings = [(name, f"{{%- set {name} = {_jinja(value)} -%}}") for name, value in values.items()]
    lines = [line if forced else f"{{%- if {name} is not defined -%}}{line}{{%- endif -%}}" for name, line in settings]
    _prepend(folder, lines)


def _set_default_system(folder: Path, content: Any) -> None:
    """Makes the run's system prompt the one for a conversation that has none."""
    has_none = 'not messages or messages[0]["role"] not in ["system", "developer"]'
    message = _jinja({"role": "system", "content": content})
    _prepend(folder, [f"{{%- if {has_none} -%}}{{%- set messages = [{message}] + messages -%}}{{%- endif -%}}"])


def _prepend(folder: Path, lines: list[str]) -> None:
    # The last tag must not take the white space that the template itself begins with.
    if lines:
        _prepend_text(folder, "".join(lines).removesuffix("-%}") + "%}\n")


def _prepend_text(folder: Path, opening: str) -> None:
    for file in [*folder.glob("chat_template.jinja"), *folder.glob("additional_chat_templates/*.jinja")]:
        file.write_text(opening + file.read_text(encoding="utf-8"), encoding="utf-8")


def write_json(path: Path, value: Any) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")


def _jinja(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_jinja(name)}: {_jinja(entry)}" for name, entry in value.items()) + " }"
    if isinstance(value, list):
        return "[" + ", ".join(map(_jinja, value)) + "]"
    return "none" if value is None else json.dumps(value, ensure_ascii=False)


def _config(config: dict[str, Any], merge: Merge, dtype: str) -> dict[str, Any]:
    """The base's own file with few changes, so that whatever could read the base can read this."""
    text = config.get("text_config") or config
    for block in (config, text):
        for name in ("quantization_config", "_name_or_path"):
            block.pop(name, None)
        block |= dict.fromkeys({"dtype", "torch_dtype"} & set(block) or {"dtype"}, dtype)
        if not merge.is_tied and (merge.was_tied or block.get("tie_word_embeddings")):
            block["tie_word_embeddings"] = False
    if merge.base.new_token_ids or merge.original is not merge.values:
        text |= vocabulary_sizes(merge.base.text_config, merge.base.vocabulary)
    settings = merge.base.head.saved_settings(merge.base.config, merge.base.tokenizer)
    config |= settings.top
    text |= settings.text
    return config


def _check_room(folder: Path, needed: int) -> None:
    if (free := shutil.disk_usage(folder).free) < needed:
        cause = f"the weights need {fitting_size(needed)}, and its disk has {fitting_size(free)} free"
        raise UserError("--out", cause, "free some space, or choose a place on another disk")
