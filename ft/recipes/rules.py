"""Rules that span keys, and the keys that are reserved but not built."""

from ft.recipes.draft import Draft
from ft.recipes.shape import Key, dotted

METHOD_BLOCKS = ("dpo", "kto", "grpo")
# Reserved names. They are not in the schema, so that no value of theirs can be accepted and ignored.
UNBUILT_KEYS: tuple[Key, ...] = (
    *((block,) for block in METHOD_BLOCKS),
    ("report_to",),
    ("train", "save_every"),
    ("train", "keep_checkpoints"),
)
# Keys in the schema of which only some values work.
BUILT_VALUES: dict[Key, tuple[object, ...]] = {
    ("method",): ("sft",),
    ("engine", "attention"): ("auto", "flash", "varlen", "xformers", "sdpa"),
    ("engine", "cuda_graphs"): ("auto", False),
    ("engine", "memory_limit"): ("auto",),
    ("engine", "processes"): ("auto", 1),
    ("engine", "parallel"): ("auto",),
}


def spelled(value: object) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


def refuse_unbuilt_keys(draft: Draft) -> None:
    """Refuse reserved keys, and take them out so that the schema does not also call them unknown."""
    method = draft.get("method") or "sft"
    for key in UNBUILT_KEYS:
        block = draft.get(*key[:-1])
        if not isinstance(block, dict) or key[-1] not in block:
            continue
        value = block.pop(key[-1])
        if key[0] in METHOD_BLOCKS and key[0] != method:
            fix = f"remove the block, or set `method: {key[0]}`"
            draft.refuse(key, f"this block would have no effect under `method: {method}`", fix)
        elif value != []:  # an empty list asks for nothing
            draft.refuse(key, "this key is not built yet", "remove it")


def refuse_unbuilt_values(draft: Draft, invalid: set[Key], *, training: bool) -> None:
    for key, built in BUILT_VALUES.items():
        value = draft.get(*key)
        if value is not None and value not in built and key not in invalid and (training or key != ("method",)):
            fix = "use " + " or ".join(f"`{spelled(choice)}`" for choice in built)
            draft.refuse(key, f"`{spelled(value)}` is not built yet", fix)


def refuse_conflicts(draft: Draft) -> None:
    if draft.get("lora") is False and draft.get("model", "quantize"):
        fix = "remove `model.quantize`, or remove `lora: false`"
        draft.refuse(("model", "quantize"), "quantized weights are frozen, so `lora: false` cannot train them", fix)
    if draft.get("train", "eval_every") and not draft.get("data", "eval"):
        draft.refuse(("train", "eval_every"), "there is no data to evaluate on", "set `data.eval`, for example to 0.05")
    if draft.get("engine", "packing") == "padded":
        fix = "set it or `engine.packing` to `auto`"
        if draft.get("engine", "share_prefixes") is True:
            draft.refuse(("engine", "share_prefixes"), "`padded` rows cannot share a prefix", fix)
        if (backend := draft.get("engine", "attention")) in ("flash", "varlen", "xformers"):
            draft.refuse(("engine", "attention"), f"`{backend}` serves flat rows, not `padded` ones", fix)
    if draft.get("train", "optimizer") in ("adafactor", "sgd") and isinstance(draft.get("trl"), dict):
        for name in draft.get("trl"):
            if str(name).startswith("adam_"):
                draft.refuse(("trl", name), "this optimizer has no such setting", "remove it, or use `adamw`")
    if isinstance(sources := draft.get("data", "eval"), list | dict):
        for index, source in enumerate(sources if isinstance(sources, list) else [sources]):
            if isinstance(source, dict) and source.get("weight", 1) != 1:
                key: Key = ("data", "eval", index, "weight")
                draft.refuse(key, "an evaluation takes each row once", f"remove `{dotted(key)}`")
