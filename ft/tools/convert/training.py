"""The keys that all three tools hand to transformers' Trainer."""

import math
from typing import Any, get_args

from ft.recipes.foreign_keys import KEYS
from ft.recipes.methods import METHODS
from ft.recipes.schema import POLORA_STEP, Tracker
from ft.tools.convert.conversion import Conversion

_OPTIMIZERS = {
    "adamw": "adamw_torch adamw_torch_fused adamw_hf adamw_apex_fused paged_adamw_32bit",
    "polora": "polora",
    "adamw_8bit": "adamw_bnb_8bit adamw_8bit adamw_torch_8bit paged_adamw_8bit",
    "adafactor": "adafactor",
    "sgd": "sgd",
}
_WITHOUT_BETAS = ("polora", "adafactor", "sgd")
_SCHEDULERS = {"constant_with_warmup": "constant", "cosine_with_min_lr": "cosine", "polynomial": "linear"}


def put_method(conversion: Conversion, stated: str | None, asked: str | None, key: str) -> str:
    """`stated` is the file's method, by our name if we have it. `asked` is `--method`."""
    if stated not in METHODS and not asked:
        fix = f"add `--method NAME` to convert it for one of: {', '.join(METHODS)}"
        raise conversion.error(key, f"ft has no method `{stated}`", fix)
    if asked and stated and asked != stated:
        conversion.warn(f"The file is for `{stated}`", f"the recipe is for `{asked}`, as `--method` says")
    conversion.put("method", method := asked or str(stated), "as `--method` says" * bool(asked), also=(key,))
    return method


def put_precision(conversion: Conversion, *, is_bf16: bool, is_fp16: bool, otherwise: str) -> None:
    conversion.put("model.dtype", "bfloat16" if is_bf16 else "float16" if is_fp16 else otherwise)


def put_overflow(conversion: Conversion, way: str) -> None:
    if way in ("truncate", "balance") and not METHODS[conversion.value("method")].writes_text:
        conversion.put("data.overflow", "error", f"{conversion.tool} cuts long rows, whose ends a reward model needs")
    else:
        conversion.put("data.overflow", way)


def put_steps(conversion: Conversion, rows: int, epochs: float, *, is_packed: bool = False) -> None:
    """`rows` is what one device takes in a step."""
    if (steps := conversion.first("train.max_steps", int, -1)) > 0:
        conversion.put("train.max_steps", steps)
    else:
        conversion.copy("train.epochs", int | float, epochs)
    if generations := conversion.value("grpo.generations"):
        if rows % generations:
            cause = f"On one device, the step's {rows} completions are not whole groups of {generations}"
            conversion.leave_open(cause, "set `train.batch_size` to the prompts that all your devices took together")
        rows = max(1, rows // generations)
    unit = "prompts" if generations else "rows"
    conversion.put("train.batch_size", rows, f"{unit} on one device: multiply by your number of GPUs")
    if is_packed and (length := conversion.value("data.max_length")):
        remark = f"{rows} packed sequences on one device; this wins over `batch_size`"
        conversion.put("train.batch_tokens", rows * length, remark)


def put_schedule(conversion: Conversion, rate: float | None, scheduler: str, warmup: float) -> None:
    """The arguments are the tool's defaults."""
    if (rate := conversion.copy("train.learning_rate", float, rate)) is None:
        conversion.warn("The file has no `learning_rate`", "ft's default applies")
    name = conversion.first("train.scheduler", str, scheduler)
    if (kind := _SCHEDULERS.get(name, name)) not in ("constant", "linear", "cosine"):
        kind = "cosine"
        conversion.lacks(KEYS["train.scheduler"].of(conversion.tool)[0], "the schedule is `cosine`")
    conversion.put("train.scheduler", kind)
    if kind == "cosine" and rate:
        share = conversion.get("lr_scheduler_kwargs.min_lr_rate", float) or conversion.get("cosine_min_lr_ratio", float)
        floor = conversion.get("lr_scheduler_kwargs.min_lr", float) or (share and float(f"{share * rate:.12g}"))
        conversion.put("train.min_learning_rate", floor or None)
    steps, share = conversion.get("warmup_steps", float), conversion.get("warmup_ratio", float)
    given = steps or share or (warmup if steps is None and share is None else 0)
    if name == "constant":
        conversion.put("train.warmup", 0, "the Trainer's `constant` has no warm-up")
    else:
        conversion.put("train.warmup", given if 0 < given < 1 else int(given))


def put_optimizer(conversion: Conversion) -> None:
    name = conversion.first("train.optimizer", str, "adamw_torch_fused")
    if name == "polora":
        _rescale_for_polora(conversion)
    if (kind := next((ours for ours, theirs in _OPTIMIZERS.items() if name in theirs.split()), None)) is None:
        conversion.lacks(KEYS["train.optimizer"].of(conversion.tool)[0], "the optimizer is AdamW")
    conversion.put("train.optimizer", kind if kind != "adamw" or conversion.first("train.optimizer") else None)
    for key in ("trl.adam_beta1", "trl.adam_beta2", "trl.adam_epsilon") if kind not in _WITHOUT_BETAS else ():
        conversion.copy(key, float)
    conversion.copy("train.weight_decay", int | float)
    conversion.copy("train.max_grad_norm", int | float)
    conversion.copy("train.seed", int, 42)


def _rescale_for_polora(conversion: Conversion) -> None:
    for key in ("train.learning_rate", "train.min_learning_rate"):
        if rate := conversion.value(key):
            conversion.put(key, float(f"{rate / POLORA_STEP:.3g}"), f"divided by {POLORA_STEP}, to AdamW's scale")
    conversion.leave_open("ft's PoLoRA is its own, and may step otherwise at this rate", "check it with `ft sweep`")


def put_supervision(conversion: Conversion, *, evaluates: bool) -> None:
    """Evaluations, checkpoints and the output. `evaluates` is whether the tool would do so between steps."""
    if evaluates and conversion.value("data.eval"):
        conversion.put("train.eval_every", _interval(conversion, "eval", "`train.eval_every`"))
    conversion.put("train.save_every", _interval(conversion, "save", "`train.save_every`"))
    conversion.put("train.keep_checkpoints", conversion.first("train.keep_checkpoints", int) or None)
    wishes: dict[str, Any] = {"train.ship": conversion.first("train.ship", bool) and "best"}
    wishes["train.patience"] = conversion.first("train.patience", int)
    for ours, value in wishes.items():
        if value and conversion.value("train.eval_every"):
            conversion.put(ours, value)
        elif value:
            conversion.lacks(KEYS[ours].of(conversion.tool)[0], f"set `train.eval_every` and `{ours}` for that")
    if conversion.value("data.eval") and not conversion.value("train.ship"):
        conversion.put("train.ship", "last")
    if folder := conversion.first("output", str):
        conversion.put("output", conversion.new_path(folder))


def put_trackers(conversion: Conversion, names: list[str], key: str = "report_to") -> None:
    if [name for name in names if name not in (*get_args(Tracker), "none")]:
        conversion.lacks(key, f"ft reports to: {', '.join(get_args(Tracker))}", changes_learning=False)
    conversion.put("report_to", [name for name in names if name in get_args(Tracker)] or None)


def put_held_out_share(conversion: Conversion, name: str) -> None:
    if (size := conversion.get(name, float, 0)) >= 1:
        conversion.lacks(name, "ft holds out a share and not a count, so `data.eval` is 0.05: adjust it")
    if size:
        conversion.put("data.eval", size if size < 1 else 0.05)


def _interval(conversion: Conversion, what: str, ours: str) -> int | None:
    strategy, every = conversion.get(f"{what}_strategy", str | bool), conversion.get(f"{what}_steps", float)
    total = conversion.value("train.max_steps")
    if strategy in ("steps", None) and every and (every >= 1 or total):
        return int(every) if every >= 1 else math.ceil(every * total)
    if every or strategy == "epoch":
        name = f"{what}_strategy" if strategy not in ("steps", None) else f"{what}_steps"
        conversion.lacks(name, f"give {ours} in steps", changes_learning=False)
    return None
