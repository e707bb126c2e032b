"""The benchmark's peers: TRL's own trainers with their steps unchanged, alone or under Liger Kernel or Unsloth."""

import json
from importlib import import_module
from pathlib import Path
from typing import Any

from ft.tools.bench.child import serve, tell_step
from ft.tools.bench.trainers import trainer_setup


def train(task: dict[str, Any]) -> None:
    if task["with"] == "unsloth":
        import_module("unsloth")  # it has to come before transformers and TRL, which it changes
    import torch
    from datasets import Dataset
    from transformers import AutoTokenizer, TrainerCallback

    class Clock(TrainerCallback):
        def on_log(self, *unused: Any, logs: dict[str, Any], **also_unused: Any) -> None:
            if "loss" in logs:
                if task["device"] != "cpu":
                    torch.accelerator.synchronize()
                tell_step(task["device"], float(logs["loss"]))

    settings = task["settings"]
    rows = json.loads(Path(task["rows"]).read_text())
    arguments = {
        **task["arguments"],
        task["recompute_argument"]: settings["recompute"],
        "per_device_train_batch_size": settings["micro_batch"],
        "gradient_accumulation_steps": task["rows_per_step"] // settings["micro_batch"],
        "use_cpu": task["device"] == "cpu",
        "bf16": task["dtype"] == "bfloat16",
        "fp16": task["dtype"] == "float16" and task["device"] == "cuda",
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": [],
        "disable_tqdm": True,
    }
    if task["with"] == "liger_kernel":
        arguments["use_liger_kernel"] = True
    is_unsloth = task["with"] == "unsloth"
    tokenizer = AutoTokenizer.from_pretrained(
        task["tokenizer"], trust_remote_code=task["hub_options"]["trust_remote_code"]
    )
    setup = trainer_setup(task, tokenizer, rows, settings)
    config = setup.config(**arguments | setup.arguments)
    config._n_gpu = min(1, config.n_gpu)
    model = _unsloth_model(task, settings["recompute"]) if is_unsloth else _model(task)
    trainer = setup.trainer(
        model,
        args=config,
        train_dataset=Dataset.from_dict(setup.rows),
        processing_class=tokenizer,
        peft_config=_lora_config(task["lora"], model, task.get("vision") or {})
        if task["lora"] and not is_unsloth
        else None,
        callbacks=[Clock()],
        **setup.options,
    )
    trainer.train()


def _lora_config(lora: dict[str, Any], model: Any, vision: dict[str, Any]) -> Any:
    """Adapts the same weights as ft, which PEFT's own reading of the targets does not on every family."""
    from peft import LoraConfig

    from ft.engine.model.heads.lookup import head_on
    from ft.engine.model.targets import Targets

    lora = lora | {"modules_to_save": vision.get("saved") or lora["modules_to_save"]}
    targets = Targets(
        model, lora["target_modules"], lora["modules_to_save"] or (), lora["use_dora"], vision.get("tower", ())
    )
    no_dropout = {"lora_dropout": 0.0} if targets.experts else {}  # PEFT would refuse it
    return LoraConfig(**lora | targets.peft_arguments() | no_dropout | {"task_type": head_on(model).peft_task})


def _unsloth_model(task: dict[str, Any], recompute: bool) -> Any:
    import torch
    from unsloth import FastLanguageModel

    options = {f"load_in_{bits}": task["quantize"] == bits for bits in ("4bit", "8bit")}
    model, _ = FastLanguageModel.from_pretrained(
        task["model"], max_seq_length=task["longest_row"], dtype=getattr(torch, task["dtype"]), **options
    )
    lora = {name: value for name, value in task["lora"].items() if name != "task_type"}
    lora["target_modules"] = task["adapted"]
    return FastLanguageModel.get_peft_model(model, use_gradient_checkpointing=recompute and "unsloth", **lora)


def _model(task: dict[str, Any]) -> Any:
    import torch
    from peft import PeftConfig, PeftModel
    from transformers import (
        AutoConfig,
        AutoModelForImageTextToText,
        BitsAndBytesConfig,
    )
    from trl.trainer.utils import disable_dropout_in_model

    from ft.engine.model.heads.lookup import head_named
    from ft.engine.model.towers import auto_class, freeze_towers
    from ft.engine.model.vision.parts import VisionParts
    from ft.recipes.methods import METHODS

    dtype = getattr(torch, task["dtype"])
    options = {**task["hub_options"], "dtype": dtype if task["lora"] or task["start_from"] else torch.float32}
    if task["quantize"]:
        four_bits = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True, "bnb_4bit_compute_dtype": dtype}
        options["quantization_config"] = BitsAndBytesConfig(**{f"load_in_{task['quantize']}": True}, **four_bits)
        options["quantization_config"].llm_int8_skip_modules = (task.get("vision") or {}).get("unquantized")
    if task["flash_attention"]:
        options["attn_implementation"] = "flash_attention_2"
    config = AutoConfig.from_pretrained(task["model"], **task["hub_options"])
    loader = auto_class(config)
    saved_on = task["start_from"] and PeftConfig.from_pretrained(task["start_from"]).auto_mapping
    if task.get("vision") or (saved_on and saved_on["base_model_class"].endswith("ForConditionalGeneration")):
        loader = AutoModelForImageTextToText
    if not (head := head_named(METHODS[task["method"]].head)).writes_text:
        loader = head.auto_class(config)
        options |= head.load_options
    model, found = loader.from_pretrained(
        task["model"], device_map={"": task["device"]}, output_loading_info=True, **options
    )
    for name in set(head.new_weights) & set(found["missing_keys"]):  # as ft starts them
        torch.nn.init.zeros_(model.get_parameter(name))
    if task["vocabulary"] > model.config.get_text_config().vocab_size:
        model.resize_token_embeddings(task["vocabulary"])
    if vision := task.get("vision"):
        freeze_towers(model, VisionParts.of(model).weights(model, vision["trained"]))
    for name in task.get("frozen", ()):
        model.get_parameter(name).requires_grad_(False)
    disable_dropout_in_model(model)
    if model.can_generate():
        own = model.generation_config.eos_token_id
        stops = {*task["stop_tokens"], *(own if isinstance(own, list) else [own])} - {None}
        model.generation_config.eos_token_id = sorted(stops)
    return PeftModel.from_pretrained(model, task["start_from"], is_trainable=True) if task["start_from"] else model


if __name__ == "__main__":
    serve(train)
