"""The data of an Axolotl file: its sources, how their rows are read, and the chat template."""

from dataclasses import replace
from typing import Any

from ft.engine.data.read.structure import REASONING_KEYS
from ft.recipes.methods import METHODS, RATED
from ft.recipes.split import Split
from ft.tools.convert import prompts, training
from ft.tools.convert.conversion import Conversion
from ft.tools.convert.sources import (
    Source,
    check_ignored_columns,
    entries,
    listed_sources,
    one_source,
    put_sources,
    streamed,
)
from ft.tools.convert.templates import put_named_template

_PRETRAINING = "pretraining_dataset"
_ROLE_FIELDS = ("messages", "tools", "system", "chosen", "rejected", "prompt", "completion", "label")
_SPELLINGS = ({"role": "role", "content": "content"}, {"role": "from", "content": "value"})
_ROLES = {"user": {"user", "human"}, "assistant": {"assistant", "gpt"}, "system": {"system"}, "tool": {"tool"}}
_CHATS = ("chat_template", "chat_template.default", "chat_template.argilla_chat", "sharegpt")
_AS_THEY_ARE = ("", "input_output", "passthrough.default")


def put_data(conversion: Conversion, *, imitates: bool) -> None:
    def sources(listed: list[str], usual_split: str) -> dict[str, list[Source]]:
        return {entry: _sources(conversion, entry, usual_split, imitates=imitates) for entry in listed}

    is_pretraining = bool(conversion.draft.get(_PRETRAINING))
    train = _pretraining(conversion) if is_pretraining else sources(entries(conversion, "datasets"), "train")
    held_out = sources(entries(conversion, "test_datasets"), "test")
    by_entry = (train | held_out).items()
    chats = {entry: own for entry, own in by_entry if any(map(_takes_template, own))}
    system = _put_template(conversion, list(chats))
    for source in (source for own in chats.values() for source in own if system):
        source["system"] = system
    train_sources, held_out_sources = ([x for own in each.values() for x in own] for each in (train, held_out))
    put_sources(conversion, train_sources, held_out_sources, also=("datasets",))
    if not (held_out or is_pretraining):
        training.put_held_out_share(conversion, "val_set_size")
    if imitates and conversion.flag("train_on_inputs"):
        conversion.put("data.train_on", "all")
    conversion.copy("data.max_length", int, 512)
    way = conversion.first("data.overflow", str, "drop")
    training.put_overflow(conversion, "error" if way == "raise" else way)


def _pretraining(conversion: Conversion) -> dict[str, list[Source]]:
    """Axolotl streams the first entry, and reads no other training data."""
    conversion.skip("datasets", f"Axolotl does not read it beside `{_PRETRAINING}`")
    if isinstance(path := conversion.draft.get(_PRETRAINING), str):
        source = one_source(conversion, conversion.get(_PRETRAINING, str, path), "", Split())
        return {_PRETRAINING: [streamed(conversion, source) | {"columns": {"text": "text"}}]}
    first, *others = entries(conversion, _PRETRAINING)
    for entry in others:
        conversion.skip(entry, "Axolotl reads only the first entry")
    sources = _sources(conversion, first, "train", imitates=True)
    if skipped := conversion.get(f"{first}.skip", int):
        split = Split.parse(sources[0].get("split")) or Split()
        sources[0]["split"] = str(replace(split, start=str(skipped)))
    return {first: [streamed(conversion, source) for source in sources]}


def _sources(conversion: Conversion, entry: str, usual_split: str, *, imitates: bool) -> list[Source]:
    """Axolotl's `weight` takes a share of the rows once, and not another in each epoch."""
    if (weight := conversion.get(f"{entry}.weight", float, 1)) == 0:
        conversion.skip(entry, "its weight is 0")
        return []
    own = _reading(conversion, entry, imitates=imitates)
    if weight != 1:
        own["sample" if weight < 1 else "weight"] = weight
    sources = [source | own for source in listed_sources(conversion, entry, usual_split)]
    if str(conversion.draft.get(*conversion.key(f"{entry}.type"))).startswith("alpaca") and "columns" in own:
        check_ignored_columns(conversion, sources[0], ("system", "tools"))
    return sources


def _takes_template(source: Source) -> bool:
    return source.get("chat") is not False and "text" not in source.get("columns", ())


def _put_template(conversion: Conversion, chats: list[str]) -> str | None:
    """`chats` are the entries that go through it. Gives the system prompt of rows that have none."""
    conversion.put("model.template_args", conversion.first("model.template_args", dict[str, Any]) if chats else None)
    named = {}
    for entry in chats:
        at = f"{entry}." if conversion.get(f"{entry}.chat_template", str) else ""
        name = conversion.get(f"{at}chat_template", str, "tokenizer_default")
        jinja = conversion.get(f"{at}chat_template_jinja", str)
        named[at] = ("jinja", jinja) if jinja else (name, None)
    if not named:
        return None
    (at, (name, jinja)), *others = named.items()
    for other, template in others:
        if template != (name, jinja):
            conversion.lacks(f"{other or at}chat_template", "all sources of a run have one template")
    key = f"{at}chat_template"
    if jinja:
        is_file = jinja.endswith(".jinja") and "{" not in jinja
        file = conversion.path(jinja) if is_file else conversion.beside("chat.jinja", jinja)
        conversion.put("model.chat_template", file, also=(key, f"{key}_jinja"))
    elif name.startswith("tokenizer_default"):
        conversion.skip(key, "ft takes the model's own template")
    elif found := put_named_template(conversion, key, name, conversion.get("base_model", str, "")):
        return conversion.first("data.system", str) if name == "chatml" else found.system
    return None


def _reading(conversion: Conversion, entry: str, *, imitates: bool) -> Source:
    """How one entry's rows are read."""
    key = f"{entry}.type"
    if isinstance(conversion.draft.get(*conversion.key(key)), dict):
        columns = _custom_answers(conversion, key) if imitates else _custom_sides(conversion, key)
        return {"chat": False, "columns": columns}
    kind = conversion.get(key, str, "pretrain" if entry.startswith(_PRETRAINING) else "")
    if kind in ("completion", "pretrain"):
        column = conversion.get(f"{entry}.field", str) or conversion.get(f"{entry}.text_column", str, "text")
        return {"columns": {"text": column}}
    name, _, style = kind.partition(":")
    if name == "alpaca" and (prompt := prompts.alpaca(style)):
        return {"chat": False, "columns": {"prompt": prompt, "completion": "output"}}
    columns = {role: x for role in _ROLE_FIELDS if (x := conversion.get(f"{entry}.field_{role}", str))}
    own: Source = {}
    if kind == "bradley_terry.chat_template":
        own["chat"] = True
        columns = {"prompt": "input", "chosen": "chosen", "rejected": "rejected"}
    elif kind in _AS_THEY_ARE:
        own = {"chat": False} if kind else {}
    elif kind not in _CHATS:
        conversion.lacks(key, "ft detects the rows' columns, and takes the model's template; set `data.columns`")
    _check_messages(conversion, entry)
    roles = set(conversion.names(f"{entry}.roles_to_train"))
    if imitates and roles >= {"user", "assistant"}:
        own["train_on"] = "all"
    elif roles - _ROLES["assistant"]:
        conversion.lacks(f"{entry}.roles_to_train", "the assistant's turns are learned")
    return own | ({"columns": columns} if columns else {})


def _custom_answers(conversion: Conversion, at: str) -> dict[str, str]:
    """A format of the user's own gives plain text, with no chat template around it."""
    fields = {name: conversion.get(f"{at}.field_{name}", str, name) for name in ("instruction", "input", "system")}
    with_input = _format(conversion, f"{at}.format", "{instruction} {input} ", fields)
    without = _format(conversion, f"{at}.no_input_format", "{instruction} ", fields)
    system = _format(conversion, f"{at}.system_format", "{system}", fields)
    usual = prompts.literal(conversion.get(f"{at}.system_prompt", str, ""))
    opening = prompts.when_filled(fields["system"], system, usual and system.replace(f"{{{fields['system']}}}", usual))
    question = without if with_input == without else prompts.when_filled(fields["input"], with_input, without)
    return {"prompt": opening + question, "completion": conversion.get(f"{at}.field_output", str, "output")}


def _custom_sides(conversion: Conversion, at: str) -> dict[str, str]:
    """The same for DPO and KTO."""
    answers = ("completion",) if METHODS[conversion.value("method")].rows is RATED else ("chosen", "rejected")
    fields = {name: conversion.get(f"{at}.field_{name}", str, name) for name in ("system", "prompt", *answers)}
    columns = {role: _format(conversion, f"{at}.{role}_format", f"{{{role}}}", fields) for role in ("prompt", *answers)}
    columns["prompt"] = prompts.when_filled(fields["system"], "") + columns["prompt"]  # else it would be put in front
    label = conversion.get(f"{at}.field_label", str)
    return columns | ({"label": label} if label else {})


def _format(conversion: Conversion, key: str, usual: str, fields: dict[str, str]) -> str:
    try:
        return prompts.from_python_format(conversion.get(key, str) or usual, fields)
    except (LookupError, ValueError, AttributeError, TypeError):
        fix = f"use only {', '.join(f'{{{name}}}' for name in fields)}, and double any other brace"
        raise conversion.error(key, "this format has a field that Axolotl does not fill", fix) from None


def _check_messages(conversion: Conversion, entry: str) -> None:
    """ft reads the two usual spellings of a message by itself, and the usual ones of reasoning."""
    keys = {f"{entry}.message_field_{part}": part for part in ("role", "content")}
    names = {part: name for key, part in keys.items() if (name := conversion.get(key, str))}
    names |= conversion.get(mappings := f"{entry}.message_property_mappings", dict[str, str], {})
    if not any(names.items() <= spelling.items() for spelling in _SPELLINGS):
        key = next(key for key in (mappings, *keys) if conversion.get(key))
        conversion.lacks(key, "ft reads `role` and `content`, or `from` and `value`")
    roles = conversion.get(f"{entry}.roles", dict[str, list[str]], {})
    if any(set(theirs) - _ROLES.get(role, set()) for role, theirs in roles.items()):
        conversion.lacks(f"{entry}.roles", "ft reads the usual names of roles, and refuses others")
    for key in (f"{entry}.field_thinking", f"{entry}.template_thinking_key"):
        if conversion.get(key, str, REASONING_KEYS[0]) not in REASONING_KEYS:
            conversion.lacks(key, f"ft reads reasoning under {', '.join(REASONING_KEYS)}")
