"""Which of TRL's trainers does a method's work, and what it needs beside the model. Imports are late, for Unsloth."""

import json
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

_IN_ORDER = {"train_sampling_strategy": "sequential", "max_length": None}
Rows = dict[str, list[Any]]


@dataclass(frozen=True)
class Setup:
    """`arguments` are for the config, and `options` for the trainer."""

    trainer: Any
    config: Any
    rows: Rows
    arguments: dict[str, Any]
    options: dict[str, Any] = field(default_factory=dict)


def trainer_setup(task: dict[str, Any], tokenizer: Any, rows: Rows, settings: dict[str, Any]) -> Setup:
    import trl

    match task["method"]:
        case "sft" if task.get("vision"):
            return _with_pictures(task, tokenizer, rows)
        case "sft":
            return Setup(trl.SFTTrainer, trl.SFTConfig, rows, _IN_ORDER | {"padding_free": settings["padding_free"]})
        case "dpo":
            return Setup(_tokenized(trl.DPOTrainer), trl.DPOConfig, rows, _IN_ORDER)
        case "kto":
            rows = with_kl_completions(rows, settings["micro_batch"])
            return Setup(_tokenized(trl.KTOTrainer), trl.KTOConfig, rows, _IN_ORDER)
        case "reward":
            return Setup(trl.RewardTrainer, trl.RewardConfig, rows, _IN_ORDER)
        case "distill":
            return _distillation(task, tokenizer, rows)
    tokenizer.padding_side = "left"
    return Setup(trl.GRPOTrainer, trl.GRPOConfig, rows, {"shuffle_dataset": False}, _grpo_options(task, tokenizer))


def with_kl_completions(rows: dict[str, list[Any]], size: int) -> dict[str, list[Any]]:
    """As TRL prepares them: within each micro-batch, every row gets the completion of the row before."""
    own = rows["completion_ids"]
    return {**rows, "KL_completion_ids": [own[at - at % size + (at - 1) % size] for at in range(len(own))]}


def _tokenized(trainer: Any) -> Any:
    """Its rows are tokenized already, which it does not notice by itself."""
    return type("Tokenized", (trainer,), {"_prepare_dataset": lambda self, dataset, *_: dataset})


def _with_pictures(task: dict[str, Any], tokenizer: Any, rows: Rows) -> Setup:
    """TRL's own collator would supervise other tokens. This one, like it, runs the processor for each micro-batch."""
    import trl
    from transformers import AutoConfig

    from ft.engine.data.pictures.picture import decode
    from ft.engine.data.pictures.processor import TYPE_INPUTS
    from ft.engine.model.vision.processor import load_processor

    config = AutoConfig.from_pretrained(task["model"], **task["hub_options"])
    trusts = {"trust_remote_code": task["hub_options"]["trust_remote_code"]}
    processor = load_processor(task["tokenizer"], trusts, config, None)

    def collate(rows: list[dict[str, Any]]) -> dict[str, Any]:
        batch = _padded(tokenizer.pad_token_id or 0, rows)
        images = [decode(Path(file).read_bytes(), file) for row in rows for file in row["files"]]
        inputs = processor(images) if images else {}
        types = {name: (batch["input_ids"] == processor.token_id).long() for name in TYPE_INPUTS if name in inputs}
        return inputs | batch | types

    unprepared = {"dataset_kwargs": {"skip_prepare_dataset": True}, "remove_unused_columns": False}
    return Setup(trl.SFTTrainer, trl.SFTConfig, rows, _IN_ORDER | unprepared, {"data_collator": collate})


def _distillation(task: dict[str, Any], tokenizer: Any, rows: Rows) -> Setup:
    import torch
    import trl
    from peft import PeftModel
    from transformers import AutoModelForCausalLM

    from ft.engine.model.quantize import quantization_config

    own, dtype = task["teacher"], getattr(torch, task["dtype"])
    options = {**own["hub_options"], "dtype": dtype, "device_map": {"": task["device"]}}
    if own["quantize"]:
        options["quantization_config"] = quantization_config(own["quantize"], dtype, with_experts=False)
    teacher = AutoModelForCausalLM.from_pretrained(own["model"], **options)
    teacher = PeftModel.from_pretrained(teacher, own["adapter"]).merge_and_unload() if own["adapter"] else teacher
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    if "prompt" in rows:
        tokenizer.padding_side, given = "left", {"teacher_model": teacher}
        return Setup(trl.DistillationTrainer, trl.DistillationConfig, rows, {"shuffle_dataset": False}, given)
    from trl.experimental.gkd import GKDConfig, GKDTrainer

    given = {"teacher_model": teacher, "data_collator": partial(_padded, tokenizer.pad_token_id)}
    return Setup(GKDTrainer, GKDConfig, rows, _IN_ORDER, given)


def _padded(pad: int, rows: list[dict[str, list[int]]]) -> dict[str, Any]:
    """GKD's own collator would supervise all that follows the prompt, and not only the answers."""
    import torch
    from torch.nn.utils.rnn import pad_sequence

    rows = [row | {"attention_mask": [1] * len(row["labels"])} for row in rows]
    fillers = {"input_ids": pad, "labels": -100, "attention_mask": 0}
    return {name: pad_sequence([torch.tensor(row[name]) for row in rows], True, x) for name, x in fillers.items()}


def _grpo_options(task: dict[str, Any], tokenizer: Any) -> dict[str, Any]:
    """The recipe's tools, and its rewards, which are given what they get under ft."""
    import numpy as np

    from ft.engine.core.task import Task
    from ft.engine.data.render import Renderer
    from ft.engine.device.detect import detect
    from ft.engine.methods.rewards.rollout import Rollout
    from ft.engine.methods.user_code import UserCode
    from ft.recipes.load import load_recipe

    recipe = load_recipe(task["recipe"])
    code = UserCode.of(recipe, lambda event: None)
    for each in code.reward_models:
        each.model = each.frozen.load(task["device"], detect(task["device"]))
    renderer = Renderer(tokenizer, Task(stop_tokens=task["stop_tokens"], template_args=recipe.model.template_args))

    def rollout(row: dict[str, Any], tokens: list[int], messages: Any, environment: Any) -> Rollout:
        if not code.toolbox:
            return Rollout.of(renderer, "TRL", row, np.empty(0, np.int32), tokens)
        text = next(each.get("content", "") for each in reversed(messages) if each["role"] == "assistant")
        return Rollout(
            "TRL", row["prompt"], row["columns"], text, tokens, None, messages, environment, row.get("tools")
        )

    def reward(completions: list[Any], completion_ids: list[list[int]], original: list[str], **more: Any) -> Any:
        assert code.rewards is not None
        environments = more.get("environments") or [None] * len(original)
        rollouts = list(map(rollout, map(json.loads, original), completion_ids, completions, environments))
        passed_on = {name: more[name] for name in ("trainer_state", "log_metric", "log_extra")}
        scores = code.rewards(rollouts, passed_on)
        scores[:, len(recipe.grpo.rewards) :] = 0  # TRL adds an environment's own
        return code.rewards.total(scores).tolist()

    if not (toolbox := code.toolbox):
        return {"reward_funcs": reward}
    toolbox.end_processes()  # TRL calls the tools in its own
    _teach_parser(tokenizer)
    environments = toolbox.factories.get(None) or toolbox.factories or None
    return {"reward_funcs": reward, "tools": toolbox.functions or None, "environment_factory": environments}


def _teach_parser(tokenizer: Any) -> None:
    """TRL knows a template by its text. ft's `chatml` spells a call as Qwen3's does."""
    from trl.chat_template_utils import add_response_schema, qwen3_template

    try:
        getattr(tokenizer, "response_template", None) or add_response_schema(tokenizer)
    except ValueError:
        tokenizer.response_template = qwen3_template
