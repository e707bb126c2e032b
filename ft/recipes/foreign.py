"""Recognises other tools' files, keys and values, for the message that refuses one."""

from collections.abc import Collection

from ft.errors import UserError
from ft.recipes.foreign_keys import AXOLOTL, KEYS, LLAMA_FACTORY, TRL, top_level_keys

_OURS = {
    **{
        ours: " ".join(name.partition(".")[2] or name for name in " ".join(names).split())
        for ours, names in KEYS.items()
    },
    "data.train": "datasets dataset train_dataset dataset_name train_file dataset_dir",
    "engine.packing": "sample_packing padding_free neat_packing",
    "engine.attention": "attn_implementation flash_attention flash_attn",
    "engine.kernels": "use_liger_kernel enable_liger_kernel",
    "engine.recompute": "gradient_checkpointing use_gradient_checkpointing",
    "engine.offload": "activation_offloading layer_offloading use_unsloth_gc cpu_offload offload_params",
}
_ADVICE = {
    "remove it: `train.batch_size` is the whole step, and ft splits it to fit": "gradient_accumulation_steps",
    "use `train.batch_size`, the rows in a whole step": "per_device_train_batch_size micro_batch_size",
    "remove it: `ft run` always trains, and evaluates if `data.eval` is set": "do_train do_eval",
    "remove it: every step is logged": "logging_steps plot_loss",
    "remove it: the same command resumes, and `--overwrite` starts anew": "resume_from_checkpoint overwrite_output_dir",
    "use `stream: true` in a source under `data.train`": "streaming dataset_streaming",
}
_FIRST_OF_OURS = {name: ours for ours, theirs in reversed(_OURS.items()) for name in theirs.split()}
_KEYS = {name: f"use `{ours}`" for name, ours in _FIRST_OF_OURS.items() if name != ours.rpartition(".")[2]}
_KEYS |= {name: advice for advice, names in _ADVICE.items() for name in names.split()}
_VALUES = {
    **dict.fromkeys(("method=lora", "method=qlora", "method=full"), "use `sft`; `lora` says which weights train"),
    **dict.fromkeys(("method=pt", "method=pretrain", "method=cpt"), "use `sft` on plain text"),
    **dict.fromkeys(("method=gkd", "method=kd", "method=distillation"), "use `distill`"),
    **dict.fromkeys(("method=rm", "method=reward_model"), "use `reward`"),
    "method=ipo": "use `dpo`, with `dpo.loss: ipo`",
    **dict.fromkeys(
        ("loss=aot", "loss=aot_unpaired", "loss=aot_pair"),
        "it sorts across a batch, so its result would depend on how a step is split; choose another loss",
    ),
    "dtype=bf16": "use `bfloat16`",
    "dtype=fp16": "use `float16`",
    "dtype=fp32": "use `float32`",
    **dict.fromkeys(("optimizer=adamw_torch", "optimizer=adamw_torch_fused"), "use `adamw`"),
    **dict.fromkeys(("optimizer=adamw_bnb_8bit", "optimizer=paged_adamw_8bit"), "use `adamw_8bit`"),
    "scheduler=constant_with_warmup": "use `constant`, which has `train.warmup` too",
    "scheduler=cosine_with_min_lr": "use `cosine`, with `train.min_learning_rate`",
}
_LLAMA_FACTORY_V1 = {
    "model_class",
    "peft_config",
    "dist_config",
    "kernel_config",
    "init_config",
    "quant_config",
    "sample_backend",
}
# One letter from a word of ours, and no slip of the finger.
OTHER_METHODS = ("orpo", "ppo", "cpo", "bco", "rso", "xpo", "gspo", "dapo", "dft", "rft")


def refuse_unconvertible(keys: Collection[str], file: str) -> None:
    """Names the files that lie among other tools' recipes, and that `ft init --from` does not take."""
    if "data" in keys:
        return
    has_their_pair = "train_dataset" in keys and ("template" in keys or "cutoff_len" in keys)
    if "model" in keys and (has_their_pair or _LLAMA_FACTORY_V1.intersection(keys)):
        cause = "this is a file for LLaMA-Factory's v1 trainer, which ft does not convert"
        raise UserError(file, cause, "convert its file with `model_name_or_path`, or start anew with `ft init DATA`")
    if "compute_environment" in keys:
        cause = "this is a file for Accelerate's launcher, and describes no training"
        raise UserError(file, cause, "name the training file; ft starts its processes by itself")


def tool_of(keys: Collection[str]) -> str | None:
    """The tool that a file with these top-level keys is for. None for ft's own, and if nothing tells."""
    if "model" in keys:
        return None
    if "base_model" in keys:
        return AXOLOTL
    own = {tool: len(top_level_keys(tool).intersection(keys)) for tool in (TRL, LLAMA_FACTORY, AXOLOTL)}
    likeliest = max(own, key=own.__getitem__)
    return likeliest if "model_name_or_path" in keys or (own[likeliest] >= 3 and "data" not in keys) else None


def advice_for_key(name: str) -> str | None:
    return _KEYS.get(name.lower().replace("-", "_"))


def advice_for_value(name: str, value: str) -> str | None:
    return _VALUES.get(f"{name}={value.lower()}")
