"""The recipe as TRL's config."""

import math
from pathlib import Path
from typing import Any

from transformers import TrainingArguments

from ft.recipes.schema import Recipe, learning_rate

# Renamed in transformers 5.23.
RECOMPUTE_ARGUMENT = (
    "activation_checkpointing" if hasattr(TrainingArguments, "activation_checkpointing") else "gradient_checkpointing"
)
_OPTIMIZERS = {
    "adamw": "adamw_torch_fused",
    "polora": "adamw_torch_fused",  # for the weights that `OptimizerWrapper` does not hand to PoLoRA
    "adamw_8bit": "adamw_bnb_8bit",
    "adafactor": "adafactor",
    "sgd": "sgd",
}


def warmup_steps(recipe: Recipe, steps: int) -> int:
    warmup = recipe.train.warmup
    # The first warm-up step has a rate of 0, so a share never takes up the whole run.
    return warmup if isinstance(warmup, int) else min(math.ceil(round(warmup * steps, 6)), steps - 1)


def learning_arguments(recipe: Recipe, steps: int) -> dict[str, Any]:
    """The settings that decide what is learned. The benchmark gives the same ones to plain TRL."""
    train = recipe.train
    return {
        "max_steps": steps,
        "learning_rate": learning_rate(recipe),
        **_schedule(recipe, steps),
        "warmup_steps": warmup_steps(recipe, steps),
        "weight_decay": train.weight_decay,
        "optim": _OPTIMIZERS[train.optimizer],
        "seed": train.seed,
        **recipe.trl.model_dump(include={"adam_beta1", "adam_beta2", "adam_epsilon"}),
    }


def _schedule(recipe: Recipe, steps: int) -> dict[str, Any]:
    kind, floor = recipe.train.scheduler, recipe.train.min_learning_rate
    if kind == "constant" or floor == learning_rate(recipe):
        return {"lr_scheduler_type": "constant_with_warmup"}
    if not floor or warmup_steps(recipe, steps) >= steps:
        return {"lr_scheduler_type": kind}
    if kind == "cosine":
        return {"lr_scheduler_type": "cosine_with_min_lr", "lr_scheduler_kwargs": {"min_lr": floor}}
    return {"lr_scheduler_type": "polynomial", "lr_scheduler_kwargs": {"lr_end": floor, "power": 1.0}}


def step_arguments(recipe: Recipe, steps: int, device: str) -> dict[str, Any]:
    """The Trainer's config: it sees one `Step` as one batch. Precision, clipping and saving are ours."""
    return {
        **learning_arguments(recipe, steps),
        "output_dir": recipe.output,
        "run_name": Path(str(recipe.output)).name,
        "use_cpu": device == "cpu",
        "per_device_train_batch_size": 1,
        "max_grad_norm": 0.0,
        "bf16": False,
        RECOMPUTE_ARGUMENT: False,
        "save_strategy": "no",
        "logging_strategy": "no",
        "logging_nan_inf_filter": False,
        "report_to": [],
        "disable_tqdm": True,
    }
