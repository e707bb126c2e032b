"""The settings of DPO, KTO, GRPO and distillation. All three tools train them with TRL's trainers or with copies."""

import re
from collections.abc import Callable
from typing import Any, get_args

from ft.recipes.foreign_keys import KEYS
from ft.recipes.methods import Dpo
from ft.recipes.schema import Trl
from ft.tools.convert.conversion import Conversion

DPO_LOSSES = get_args(Dpo.model_fields["loss"].annotation)
_SMOOTHED = ("robust", "udpo", "exo_pair")
# The keys that only one of TRL's commands takes, and its default learning rate.
TRL_COMMANDS = {
    "distill": ("teacher_model_name_or_path lmbda", 1e-6),
    "grpo": ("reward_funcs reward_model_name_or_path num_generations max_completion_length scale_rewards", 1e-6),
    "kto": ("desirable_weight undesirable_weight", 1e-6),
    "reward": ("center_rewards_coefficient", 1e-4),
    "dpo": ("label_smoothing discopop_tau f_divergence_type ld_alpha", 1e-6),
    "sft": ("packing assistant_only_loss completion_only_loss dataset_text_field", 2e-5),
}
# What `trl grpo` knows by name, as Python.
_TRL_REWARDS = {
    "accuracy_reward": "rewards.accuracy_reward",
    "reasoning_accuracy_reward": "rewards.reasoning_accuracy_reward",
    "think_format_reward": "rewards.think_format_reward",
    "get_soft_overlong_punishment": "rewards.get_soft_overlong_punishment(1280, 256)",
}


def put_method_settings(conversion: Conversion, dpo_loss: str = "sigmoid") -> None:
    writers: dict[str, Callable[[], None]] = {
        "dpo": lambda: _dpo(conversion, dpo_loss),
        "kto": lambda: _kto(conversion),
        "grpo": lambda: _grpo(conversion),
        "distill": lambda: _distill(conversion),
    }
    writers.get(conversion.value("method"), lambda: None)()


def _their(conversion: Conversion, ours: str) -> str:
    return KEYS[ours].of(conversion.tool)[0]


def _dpo(conversion: Conversion, usual: str) -> None:
    conversion.copy("dpo.beta", float, 0.1)
    losses = conversion.names(name := _their(conversion, "dpo.loss")) or [usual]
    loss = losses[0] if losses[0] in DPO_LOSSES else "sigmoid"
    if losses != [loss] and name not in conversion.sources["method"]:  # else `--method` has replaced it
        conversion.lacks(name, f"the loss is `{loss}` alone")
    conversion.put("dpo.loss", loss)
    if loss in _SMOOTHED:
        conversion.copy("trl.label_smoothing", float)
    elif conversion.first("trl.label_smoothing", float):
        conversion.lacks(_their(conversion, "trl.label_smoothing"), f"only {', '.join(_SMOOTHED)} take it")
    if loss == "discopop":
        conversion.copy("trl.discopop_tau", float)


def _kto(conversion: Conversion) -> None:
    conversion.copy("kto.beta", float, 0.1)
    conversion.copy("kto.desirable_weight", float)
    conversion.copy("kto.undesirable_weight", float)


def _grpo(conversion: Conversion) -> None:
    conversion.put("grpo.rewards", _rewards(conversion))
    conversion.copy("grpo.generations", int, 8)
    conversion.copy("grpo.max_new_tokens", int, 512)
    for key in ("grpo.temperature", "grpo.top_p", "grpo.beta"):
        conversion.copy(key, float)
    conversion.copy("trl.mask_truncated_completions", bool)
    scale = conversion.first("trl.scale_rewards", bool | str)
    conversion.put("trl.scale_rewards", {True: "group", False: "none"}.get(scale, scale))
    if conversion.first("trl.loss_type", str, "dapo") in get_args(Trl.model_fields["loss_type"].annotation):
        conversion.copy("trl.loss_type", str)
    else:
        conversion.lacks(_their(conversion, "trl.loss_type"), "the loss is `dapo`")


def _rewards(conversion: Conversion) -> list[Any]:
    functions, weights_key, *_ = KEYS["grpo.rewards"].of(conversion.tool) or ("reward_funcs", "reward_weights")
    rewards: list[dict[str, Any]] = []
    if model := conversion.get("reward_model_name_or_path", str):
        rewards.append({"name": "model", "args": {"run": conversion.path(model)}})
    names = conversion.names(functions)
    own = {name: x for name in names if (x := name.removeprefix("trl.rewards.")) in _TRL_REWARDS}
    lines = "".join(f"{name} = {_TRL_REWARDS[name]}\n" for name in own.values())
    file = conversion.beside("rewards.py", f"from trl import rewards\n\n{lines}") if own else ""
    for name in names:
        module, _, function = name.rpartition(".")
        if name in own:
            rewards.append({"name": f"{file}:{own[name]}"})
        elif re.fullmatch(r"[\w.]+", module) and function.isidentifier():
            rewards.append({"name": f"{conversion.path(module.replace('.', '/') + '.py')}:{function}"})
        else:
            rewards.append({"name": "model", "args": {"run": conversion.path(name)}})
    if not rewards:
        conversion.leave_open("The file names no reward", "add yours under `grpo.rewards`")
    if weights := conversion.get(weights_key, list[float]):
        if len(weights) != len(rewards):
            raise conversion.error(
                weights_key, f"these are {len(weights)} weights for {len(rewards)} rewards", "give one each"
            )
        rewards = [reward | {"weight": weight} for reward, weight in zip(rewards, weights, strict=True)]
    return [reward["name"] if len(reward) == 1 else reward for reward in rewards]


def _distill(conversion: Conversion) -> None:
    """As `trl distillation`. A file with `lmbda` is for GKDTrainer, which has other defaults."""
    if not (teacher := conversion.first("distill.teacher", str)):
        conversion.to_fill_in.append("The file names no teacher. Put yours in place of `distill.teacher`.")
    conversion.put("distill.teacher", conversion.path(teacher) if teacher else "./FILL_IN")
    is_gkd = (share := conversion.first("distill.on_policy", float)) is not None
    if is_on_policy := not is_gkd or share >= 0.5:
        conversion.copy("distill.max_new_tokens", int, 128 if is_gkd else 512)
    if is_gkd and 0 < share < 1:
        conversion.lacks("lmbda", f"all answers are {'sampled' if is_on_policy else 'taken from the rows'}")
    conversion.put("distill.on_policy", is_on_policy)
    conversion.copy("distill.beta", float, 0.5 if is_gkd else 1.0)
    if not is_gkd:
        conversion.copy("distill.temperature", float)
    elif conversion.first("distill.temperature", float, 1) != 1 and is_on_policy:
        conversion.lacks("temperature", "ft's would also soften the loss, so it stays 1")
