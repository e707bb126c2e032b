"""Unmodified TRL, run on a step's rows as one batch."""

from datasets import Dataset
from transformers import TrainerCallback

from ft.tools.tiny import tiny_tokenizer

SAME_TRAINING = {
    "output_dir": "peer",
    "learning_rate": 3e-3,
    "lr_scheduler_type": "constant",
    "use_cpu": True,
    "bf16": False,
    "logging_steps": 1,
    "save_strategy": "no",
    "report_to": [],
    "disable_tqdm": True,
}


def trl_history(trainer_class, config, model, rows, **options):
    """Each step's log."""
    logs = []

    class Collect(TrainerCallback):
        def on_log(self, args, state, control, **details):
            logs.append(dict(details["logs"]))

    tokenizer = tiny_tokenizer()
    tokenizer.padding_side = "left"
    quiet = type("Quiet", (trainer_class,), {"_send_telemetry": lambda self: None})
    dataset = Dataset.from_list(rows)
    quiet(
        model=model, args=config, train_dataset=dataset, processing_class=tokenizer, callbacks=[Collect()], **options
    ).train()
    return [log for log in logs if "loss" in log]


def loss_and_norm(logs):
    return [(log["loss"], log["grad_norm"]) for log in logs]
