"""From a merged folder to a GGUF file that starts and stops as the model did in training."""

import json
import shutil
from pathlib import Path

from ft.engine.core.events import Working
from ft.engine.data.encode import Encoder
from ft.tools.export.merged import set_template_defaults, write_json
from ft.tools.llama_cpp import AUTO, PROJECTOR_PREFIX, LlamaCpp
from ft.tools.trained import Trained


def write_gguf(trained: Trained, merged: Path, tools: LlamaCpp, name: str, file: Path) -> None:
    """`merged` is used up. Under `auto` the file is the f16 one, from which a type is still to be chosen."""
    _prepare_tokenizer(trained, merged)
    converted = merged.with_suffix(".gguf") if tools.quantizer and tools.kind != AUTO else file
    trained.report(Working("Converting with llama.cpp"))
    tools.convert(merged, name, converted)
    if trained.spec.media:
        tools.convert_projector(merged, name, file.with_name(PROJECTOR_PREFIX + file.name))
    shutil.rmtree(merged)
    if converted != file:
        trained.report(Working(f"Quantizing to {tools.kind}"))
        tools.quantize(converted, file)
        converted.unlink()


def added_opening(trained: Trained, *, is_chat: bool) -> str:
    """The BOS that llama.cpp should put before a prompt: the tokenizer's, unless the template does not write it."""
    tokenizer, template = trained.base.tokenizer, trained.template
    opening = tokenizer.decode(Encoder(tokenizer).opening_ids)
    if trained.spec.media:  # its processor adds one where the template does not
        return opening
    if is_chat and template and not template.render([{"role": "user", "content": "?"}], None).startswith(opening):
        return ""
    return opening


def _prepare_tokenizer(trained: Trained, merged: Path) -> None:
    """The converter reads these settings only from tokenizer_config.json."""
    tokenizer, file = trained.base.tokenizer, merged / "tokenizer_config.json"
    config = json.loads(file.read_text(encoding="utf-8"))
    is_chat = trained.task.is_chat
    config["add_bos_token"] = bool(added_opening(trained, is_chat=is_chat))
    config["add_eos_token"] = False
    end_of_turn = trained.template.end_of_turn_id if trained.template and is_chat else None
    if end_of_turn is not None and end_of_turn != tokenizer.eos_token_id:
        # A GGUF names one token to stop at. The template must still get the EOS that it was trained with.
        config["eos_token"] = tokenizer.convert_ids_to_tokens(end_of_turn)
        if "eos_token" in str(tokenizer.chat_template):
            set_template_defaults(merged, {"eos_token": tokenizer.eos_token}, forced=True)
    write_json(file, config)
