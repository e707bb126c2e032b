"""For a template that another tool names: the model's own if that writes the same text, or else one that does."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from ft.recipes.foreign_keys import AXOLOTL, LLAMA_FACTORY
from ft.tools.convert.conversion import Conversion
from ft.tools.convert.prompts import ALPACA_WITHOUT_INPUT

_CHATML = "chatml"
_NOTHING = "(?!)"


@dataclass(frozen=True)
class Format:
    """A model in a folder is known by its files, and any other by its name."""

    names: str = _NOTHING  # of the models whose own template it is
    sign: str = _NOTHING  # what the source of such a template has
    contrary: str = _NOTHING  # and what it has not
    system: str | None = None  # the prompt of rows that have none
    written: str | None = None  # a template of ours that writes it, by its name or as its source
    kin: str = ""  # the names of the models that have its tokens
    token: str = ""  # one of those
    thinks: bool = False


def _source(turns: dict[str, str], generation_prompt: str, *, opening: str = "", content: str = "m.content") -> str:
    """A template from the text of each role's turn, in which CONTENT and EOS are filled in."""

    def expression(text: str) -> str:
        parts = filter(None, re.split("(CONTENT|EOS)", text))
        return " + ".join({"CONTENT": content, "EOS": "eos_token"}.get(part) or json.dumps(part) for part in parts)

    lines = [f"{{{{- {opening} -}}}}"] * bool(opening) + ["{%- for m in messages -%}"]
    lines += [f'  {{{{- {expression(text)} if m.role == "{role}" else "" -}}}}' for role, text in turns.items()]
    lines += ["{%- endfor -%}", f'{{{{- {json.dumps(generation_prompt)} if add_generation_prompt else "" -}}}}']
    return "\n".join(lines) + "\n"


def _llama3(content: str) -> Format:
    """From Llama 3.1 on, the model's own template adds a system turn with dates."""
    header = "<|start_header_id|>{}<|end_header_id|>\n\n".format
    turns = {role: f"{header(role)}CONTENT<|eot_id|>" for role in ("system", "user", "assistant")}
    written = _source(turns, header("assistant"), opening="bos_token", content=content)
    own = Format(r"llama-3-\d+b-instruct", "start_header_id", "Cutting Knowledge")
    return replace(own, written=written, kin="llama-?3", token="<|start_header_id|>")


_OTHER_SYSTEM = "You are (Qwen|a helpful)"
_PLAIN = Format(
    r"qwen3-.*instruct",
    "im_start",
    f"<think>|{_OTHER_SYSTEM}",
    written=_CHATML,
    kin="qwen|smollm",
    token="<|im_start|>",
)
_WITH_SYSTEM = replace(_PLAIN, contrary="<think>|im_sep")
_QWEN2 = replace(
    _WITH_SYSTEM, names=r"qwen2", system="You are Qwen, created by Alibaba Cloud. You are a helpful assistant."
)
_QWEN2_VL = replace(_QWEN2, system="You are a helpful assistant.")
_SMOLLM2 = replace(
    _WITH_SYSTEM,
    names="smollm2.*instruct",
    system="You are a helpful AI assistant named SmolLM, trained by Hugging Face.",
)
_QWEN3 = Format(r"qwen3-(?!.*(instruct|coder))|qwen3\.[56]", "im_start.*<think>", thinks=True)
_GEMMA = Format(r"gemma-([\d.]+n?-)?\w+-it", "<start_of_turn>")
_GEMMA4 = Format(r"gemma-4-.*-it", r"<\|turn>", thinks=True)
_DEEPSEEK3 = Format("deepseek-v3(-|$)", "\uff5cAssistant\uff5c", "thinking")
_SHARED = {
    **dict.fromkeys(("gemma", "gemma3", "gemma3n"), _GEMMA),
    **dict.fromkeys(("qwen3", "qwen3_5"), _QWEN3),
    "chatml": Format(written=_CHATML),
    "falcon_h1": Format("falcon-h1.*instruct", "bos_token.*im_start", "<think>"),
    "llama4": Format("llama-4.*instruct", r"<\|header_start\|>"),
    "qwen2_vl": _QWEN2_VL,
}
FORMATS = {
    AXOLOTL: _SHARED
    | {
        "deepseek_v3": _DEEPSEEK3,
        "gemma4": _GEMMA4,
        "gemma4_unified": _GEMMA4,
        "jamba": Format(r"jamba-1\.5", r"<\|bom\|>"),
        "llama3": _llama3("(m.content | trim)"),
        "llama3_2_vision": Format(r"llama-3\.2.*vision-instruct", "Cutting Knowledge"),
        "llava": Format(r"llava-1\.5", r"'ASSISTANT:'"),
        "phi_35": Format(r"phi-3\.5-mini", r"<\|user\|>.*<\|end\|>", "bos_token"),
        "pixtral": Format("pixtral-12b", r"\[IMG\]", "SYSTEM_PROMPT"),
        "qwen_25": _QWEN2,
    },
    LLAMA_FACTORY: _SHARED
    | dict.fromkeys(("qwen3_nothink", "qwen3_vl_nothink", "qwen3_5_nothink", "smollm"), _PLAIN)
    | dict.fromkeys(("qwen3_vl", "qwen3_6"), _QWEN3)
    | {
        "alpaca": Format(
            system=f"{ALPACA_WITHOUT_INPUT}\n\n",
            written=_source(
                {
                    "system": "CONTENT",
                    "user": "### Instruction:\nCONTENT\n\n",
                    "assistant": "### Response:\nCONTENTEOS\n\n",
                },
                "### Response:\n",
            ),
        ),
        "default": Format(
            written=_source(
                {
                    "system": "System: CONTENTEOS\n",
                    "user": "Human: CONTENTEOS\n",
                    "assistant": "Assistant:CONTENTEOS\n",
                },
                "Assistant:",
            )
        ),
        "deepseek3": _DEEPSEEK3,
        "gemma2": _GEMMA,
        "llama3": _llama3("m.content"),
        "phi4": Format("phi-4$", "im_sep", "You are Phi"),
        "qwen": _QWEN2,
        "smollm2": _SMOLLM2,
    },
}


def put_named_template(conversion: Conversion, key: str, name: str, model: str) -> Format | None:
    """`model` is as their file has it. Gives the format, unless ft cannot write it for that model."""
    folder = conversion.find(model)
    found = FORMATS[conversion.tool].get(name)
    if found and _is_own(found, model, folder):
        conversion.skip(key, "it is the model's own template")
        return found
    if found and found.written and _has_tokens(found, model, folder):
        template = _CHATML if found.written == _CHATML else conversion.beside("chat.jinja", found.written)
        conversion.put("model.chat_template", template, also=(key,))
        return found
    conversion.lacks(
        key, "this may not be the model's own template, which ft takes; `model.chat_template` sets another"
    )
    return None


def _is_own(found: Format, model: str, folder: Path | None) -> bool:
    if not folder:
        return bool(re.search(found.names, model.rpartition("/")[2], re.IGNORECASE))
    source = _text(folder, "chat_template.jinja") or _text(folder, "chat_template.json")
    with suppress(ValueError, AttributeError):
        source = source or str(json.loads(_text(folder, "tokenizer_config.json")).get("chat_template"))
    return bool(re.search(found.sign, source, re.DOTALL)) and not re.search(found.contrary, source)


def _has_tokens(found: Format, model: str, folder: Path | None) -> bool:
    if not folder:
        return bool(re.search(found.kin, model, re.IGNORECASE))
    return any(found.token in _text(folder, name) for name in ("tokenizer_config.json", "tokenizer.json"))


def _text(folder: Path, name: str) -> str:
    with suppress(OSError, ValueError):
        return (folder / name).read_text(encoding="utf-8")
    return ""
