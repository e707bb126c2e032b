"""Our keys beside those of other tools. `ft init --from`, docs/migrating.md and our error messages all read this."""

from typing import NamedTuple

TOOLS = AXOLOTL, LLAMA_FACTORY, TRL = "Axolotl", "LLaMA-Factory", "TRL"


class Names(NamedTuple):
    """Each is a list of keys with spaces between them. A key inside a block or a list has a dot.

    Unsloth has no YAML file, and is only documented. `others` are further spellings, for error messages.
    """

    axolotl: str = ""
    llama_factory: str = ""
    trl: str = ""
    unsloth: str = ""
    others: str = ""

    def of(self, tool: str) -> list[str]:
        return self[TOOLS.index(tool)].split()


def _same(names: str, *, axolotl: str | None = None, others: str = "") -> Names:
    """Keys of transformers' Trainer."""
    return Names(names if axolotl is None else axolotl, names, names, names, others)


_BATCH = "per_device_train_batch_size gradient_accumulation_steps"
_SHARDING = "fsdp fsdp_config deepspeed"
_CHECKPOINTING = "gradient_checkpointing_kwargs activation_checkpointing_kwargs"
_SOURCE = "path name split data_files revision"
SECTIONS: dict[str, dict[str, Names]] = {
    "Model and data": {
        "model.name": Names("base_model", "model_name_or_path", "model_name_or_path", "model_name", "model_id"),
        "model.revision": Names("revision_of_model model_revision", "model_revision", "model_revision", "revision"),
        "model.dtype": Names(
            "bf16 fp16 bfloat16 float16 float32", "bf16 fp16 pure_bf16", "bf16 fp16 dtype torch_dtype", "dtype"
        ),
        "model.quantize": Names(
            "load_in_4bit load_in_8bit", "quantization_bit", "load_in_4bit load_in_8bit", "load_in_4bit", "quant_bits"
        ),
        "model.chat_template": Names(
            "chat_template chat_template_jinja datasets.chat_template",
            "template",
            "chat_template_path",
            "get_chat_template()",
        ),
        "model.template_args": Names("chat_template_kwargs", "enable_thinking", "chat_template_kwargs"),
        "model.add_tokens": Names("tokens", "add_tokens", unsloth="add_new_tokens()"),
        "model.add_special_tokens": Names(
            "special_tokens.additional_special_tokens", "add_special_tokens", others="new_special_tokens"
        ),
        "model.special_tokens": Names(
            "special_tokens.bos_token special_tokens.eos_token special_tokens.unk_token", trl="eos_token"
        ),
        "model.max_image_pixels": Names(llama_factory="image_max_pixels"),
        "model.trust_remote_code": _same("trust_remote_code"),
        "method": Names("rl reward_model", "stage", others="rlhf_type"),
        "data.train": Names(
            " ".join(f"datasets.{name}" for name in f"{_SOURCE} weight".split()) + " pretraining_dataset streaming",
            "dataset dataset_dir streaming",
            "dataset_name dataset_config dataset_train_split dataset_streaming streaming "
            + " ".join(f"datasets.{x}" for x in _SOURCE.split()),
            "train_dataset",
            "train_file",
        ),
        "data.eval": Names(
            "val_set_size test_datasets",
            "val_size eval_dataset",
            "dataset_test_split test_split_size",
            "eval_dataset",
            "val_dataset validation_file split_dataset_ratio",
        ),
        "data.columns": Names(
            "datasets.type datasets.field datasets.field_messages", "", "dataset_text_field", "formatting_func"
        ),
        "data.system": Names("default_system_message", "default_system", others="system_prompt"),
        "data.train_on": Names(
            "train_on_inputs datasets.roles_to_train",
            "train_on_prompt mask_history",
            "assistant_only_loss completion_only_loss",
            "train_on_responses_only()",
            "train_on_input mask_prompt",
        ),
        "data.max_rows": Names(llama_factory="max_samples", others="max_train_samples"),
        "data.max_length": Names(
            "sequence_len", "cutoff_len", "max_length max_seq_length", "max_seq_length", "max_seq_len"
        ),
        "data.overflow": Names("excess_length_strategy", others="truncation_strategy"),
    },
    "Adapter": {
        "lora": Names(
            "adapter",
            "finetuning_type",
            "use_peft",
            "full_finetuning",
            "peft_config train_type tuner_type fine_tune_type",
        ),
        "lora.r": Names("lora_r", "lora_rank", "lora_r", "r", "rank"),
        "lora.alpha": _same("lora_alpha"),
        "lora.dropout": _same("lora_dropout"),
        "lora.targets": Names(
            "lora_target_modules lora_target_linear lora_target_parameters",
            "lora_target",
            "lora_target_modules lora_target_parameters",
            "target_modules",
        ),
        "lora.exclude": Names("lora_exclude_modules", others="exclude_modules"),
        "lora.layers": Names("peft_layers_to_transform peft_layers_pattern", unsloth="layers_to_transform"),
        "lora.dora": _same("use_dora", axolotl="peft_use_dora"),
        "lora.rslora": _same("use_rslora", axolotl="peft_use_rslora"),
        "lora.modules_to_save": Names(
            "lora_modules_to_save", "additional_target", "lora_modules_to_save", "modules_to_save"
        ),
        "lora.start_from": Names("lora_model_dir", "adapter_name_or_path"),
    },
    "Training": {
        "train.epochs": _same("num_train_epochs", axolotl="num_epochs", others="n_epochs"),
        "train.max_steps": _same("max_steps", others="iters steps"),
        "train.batch_size": Names(
            "micro_batch_size gradient_accumulation_steps batch_size trl.generation_batch_size",
            _BATCH,
            f"{_BATCH} generation_batch_size",
            _BATCH,
        ),
        "train.batch_tokens": Names("sample_packing", "packing neat_packing", "packing", "packing"),
        "train.learning_rate": _same("learning_rate", others="lr"),
        "train.scheduler": _same("lr_scheduler_type", axolotl="lr_scheduler"),
        "train.min_learning_rate": _same(
            "lr_scheduler_kwargs.min_lr lr_scheduler_kwargs.min_lr_rate",
            axolotl="cosine_min_lr_ratio lr_scheduler_kwargs.min_lr lr_scheduler_kwargs.min_lr_rate",
            others="min_lr",
        ),
        "train.warmup": _same("warmup_steps warmup_ratio"),
        "train.optimizer": _same("optim", axolotl="optimizer"),
        "train.weight_decay": _same("weight_decay"),
        "train.max_grad_norm": _same("max_grad_norm"),
        "train.seed": _same("seed"),
        "train.shuffle": Names(
            "shuffle_merged_datasets", "disable_shuffling", "train_sampling_strategy shuffle_dataset"
        ),
        "train.only_layers": Names(llama_factory="freeze_trainable_layers"),
        "train.only_modules": Names("unfrozen_parameters", "freeze_trainable_modules freeze_extra_modules"),
        "train.vision": Names(llama_factory="freeze_vision_tower freeze_multi_modal_projector"),
        "train.router_loss": Names("", "moe_aux_loss_coef", "router_aux_loss_coef"),
        "train.eval_every": _same("eval_steps eval_strategy", others="evaluation_strategy evals_per_epoch"),
        "train.save_every": _same("save_steps save_strategy", others="saves_per_epoch"),
        "train.keep_checkpoints": _same("save_total_limit"),
        "train.ship": _same("load_best_model_at_end"),
        "train.patience": Names("early_stopping_patience", "early_stopping_steps"),
        "trl.adam_beta1": _same("adam_beta1"),
        "trl.adam_beta2": _same("adam_beta2"),
        "trl.adam_epsilon": _same("adam_epsilon"),
        "report_to": _same(
            "report_to", axolotl="use_tensorboard use_wandb wandb_project use_mlflow use_comet use_trackio use_swanlab"
        ),
        "output": _same("output_dir"),
    },
    "Memory and devices": {
        "engine.parallel": Names(
            f"{_SHARDING} dp_replicate_size dp_shard_size tensor_parallel_size context_parallel_size "
            "context_parallel sequence_parallel_degree expert_parallel_size",
            f"{_SHARDING} parallelism_config",
            f"{_SHARDING} parallelism_config",
        ),
        "engine.offload": Names(
            f"activation_offloading gradient_checkpointing gradient_checkpointing_kwargs layer_offloading {_SHARDING}",
            f"use_unsloth_gc {_CHECKPOINTING} {_SHARDING}",
            f"activation_offloading {_CHECKPOINTING} {_SHARDING}",
            "use_gradient_checkpointing",
        ),
    },
    "Methods": {
        "dpo.beta": Names("rl_beta dpo_beta trl.beta", "pref_beta", "beta", "beta"),
        "dpo.loss": Names("dpo_loss_type", "pref_loss", "loss_type", "loss_type"),
        "trl.label_smoothing": Names("dpo_label_smoothing", "dpo_label_smoothing", "label_smoothing"),
        "trl.discopop_tau": Names(trl="discopop_tau"),
        "kto.beta": Names("rl_beta trl.beta", "pref_beta", "beta", "beta"),
        "kto.desirable_weight": Names("kto_desirable_weight", "kto_chosen_weight", "desirable_weight"),
        "kto.undesirable_weight": Names("kto_undesirable_weight", "kto_rejected_weight", "undesirable_weight"),
        "grpo.rewards": Names(
            "trl.reward_funcs trl.reward_weights",
            "",
            "reward_funcs reward_weights reward_model_name_or_path",
            "reward_funcs",
        ),
        "grpo.generations": Names("trl.num_generations", "", "num_generations", "num_generations"),
        "grpo.max_new_tokens": Names("trl.max_completion_length", "", "max_completion_length", "max_completion_length"),
        "grpo.temperature": Names("trl.temperature", "", "temperature"),
        "grpo.top_p": Names("trl.top_p", "", "top_p"),
        "grpo.beta": Names("trl.beta rl_beta", "", "beta"),
        "grpo.tools": Names(unsloth="tools"),
        "grpo.environment": Names(unsloth="environment_factory"),
        "grpo.max_turns": Names(unsloth="max_tool_calling_iterations"),
        "trl.loss_type": Names("trl.loss_type", "", "loss_type"),
        "trl.scale_rewards": Names("trl.scale_rewards", "", "scale_rewards"),
        "trl.mask_truncated_completions": Names("trl.mask_truncated_completions", "", "mask_truncated_completions"),
        "distill.teacher": Names(trl="teacher_model_name_or_path", others="teacher_model"),
        "distill.beta": Names(trl="beta"),
        "distill.temperature": Names(trl="temperature"),
        "distill.on_policy": Names(trl="lmbda"),
        "distill.max_new_tokens": Names(trl="max_completion_length max_new_tokens"),
    },
}
KEYS = {ours: names for section in SECTIONS.values() for ours, names in section.items()}


def top_level_keys(tool: str) -> set[str]:
    return {name.partition(".")[0] for names in KEYS.values() for name in names.of(tool)}
