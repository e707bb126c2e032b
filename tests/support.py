"""Tiny models, sample rows, and the plain PyTorch loop that ft is held against."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from packaging.version import Version
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM

from ft.backends.hardware import c_problem
from ft.engine.core.batch import Step
from ft.engine.core.events import Notice
from ft.engine.core.example import Example
from ft.engine.device.detect import detect
from ft.engine.model.load import load_model
from ft.engine.store.cache import installed_version
from ft.engine.train.job import prepare
from ft.engine.train.run import run_recipe
from ft.recipes.load import load_recipe
from ft.tools.tiny import tiny_tokenizer
from tests.families import FAMILIES

ROOT = Path(__file__).parents[1]
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
needs_triton_loops = pytest.mark.skipif(
    Version(installed_version("triton") or "0") < Version("3.7" if DEVICE == "cpu" else "3.6"),
    reason="needs Triton, and an interpreter that takes loop bounds at run time",
)
needs_c = pytest.mark.skipif(DEVICE != "cpu" or bool(c_problem(detect("cpu"))), reason="needs AVX2, gcc and no GPU")
MODELS = {
    **FAMILIES,
    # Its heads and widths divide by 2 and by 3. Each layer costs processes many messages, so it has one.
    "sixes": (
        "qwen3",
        {"num_attention_heads": 12, "num_key_value_heads": 6, "num_hidden_layers": 1, "tie_word_embeddings": True},
    ),
    "deep": ("qwen3", {"num_hidden_layers": 4, "hidden_size": 64, "intermediate_size": 64, "head_dim": 16}),
    "biased": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "wide": ("llama", {"hidden_size": 64, "intermediate_size": 128, "head_dim": 16}),
}
TOKENIZER = tiny_tokenizer()
_SYSTEMS = ["You sort tickets by topic.", "You sort tickets by urgency.", None]
# Several system prompts, rows with none, and a short last step when taken four at a time.
CHATS = [
    [{"role": "system", "content": system}] * bool(system)
    + [
        {"role": "user", "content": f"Ticket {index}?"},
        {"role": "assistant", "content": "abcdefghi"[index % 9] * (1 + index * 5 % 13)},
    ]
    for index, system in enumerate(_SYSTEMS[at] for at in (0, 0, 1, 2, 1, 0, 1, 2, 0, 0))
]


def write_jsonl(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return Path(path).absolute()


def write_chats(path="chats.jsonl", chats=CHATS):
    return write_jsonl(path, [{"messages": chat} for chat in chats])


def example(tokens, first_supervised=1):
    return Example(np.array(tokens, dtype=np.int32), np.arange(len(tokens)) >= first_supervised)


def step_of(*examples):
    return Step.of(examples, 1)


def chat_tokens(chat):
    """The tiny template's tokens and labels, spelled out without ft."""
    ids, labels = [], []
    for message in chat:
        header, body, gap = map(
            TOKENIZER.encode, (f"<|im_start|>{message['role']}\n", message["content"] + "<|im_end|>", "\n")
        )
        ids += header + body + gap
        labels += [-100] * len(header) + (body if message["role"] == "assistant" else [-100] * len(body)) + [-100]
    return ids, labels


def save_adapter(base, folder="adapter", **settings):
    """An adapter whose B is not zero, so that every weight of it has a gradient from the first step."""
    torch.manual_seed(1)
    config = LoraConfig(
        **{"r": 4, "lora_alpha": 6, "target_modules": "all-linear", "task_type": "CAUSAL_LM", **settings}
    )
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(base), config)
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weight, std=0.05)
    model.save_pretrained(folder, save_embedding_layers=False)
    return Path(folder).absolute()


def plain_model(base, adapter=None, **options):
    model = AutoModelForCausalLM.from_pretrained(base, attn_implementation="eager", **options)
    return (PeftModel.from_pretrained(model, adapter, is_trainable=True) if adapter else model).eval()


def plain_loss(model, rows):
    total = 0
    for ids, labels in rows:
        logits = model(input_ids=torch.tensor([ids]), use_cache=False).logits[0, :-1]
        total = total + torch.nn.functional.cross_entropy(logits, torch.tensor(labels[1:]), reduction="sum")
    return total / sum(label != -100 for _, labels in rows for label in labels[1:])


def plain_training(model, rows=None, batch_size=4, rate=3e-3, **adam):
    """The loss and the gradient norm of each step of one epoch, one row at a time."""
    rows = rows or list(map(chat_tokens, CHATS))
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, rate, **{"weight_decay": 0, **adam})
    history = []
    for start in range(0, len(rows), batch_size):
        loss = plain_loss(model, rows[start : start + batch_size])
        loss.backward()
        history.append((loss.item(), torch.nn.utils.clip_grad_norm_(weights, 1.0).item()))
        optimizer.step()
        optimizer.zero_grad()
    return history


def recipe_for(base, **blocks):
    """A recipe that does what `plain_training` does. Each block is merged over the usual one."""
    usual = {
        "model": {"name": base, "dtype": "float32"},
        "data": {"train": write_chats()},
        "train": {"batch_size": 4, "learning_rate": 3e-3, "scheduler": "constant", "warmup": 0, "shuffle": False},
        "engine": {"device": DEVICE},
        "output": "run",
    }
    return usual | {
        name: usual.get(name, {}) | block if isinstance(block, dict) else block for name, block in blocks.items()
    }


def method_blocks(method, teacher=None):
    """Data and settings for ten rows of any method."""
    if method in ("sft", "distill"):
        return {"method": method, "distill": {"teacher": teacher, "beta": 0.3}} if method == "distill" else {}
    Path("rewards.py").write_text("def odd(completion_ids, **_):\n    return [sum(x) % 7 for x in completion_ids]\n")
    answers = [{"chosen": "Yes" + "!" * index, "rejected": "No, not so."} for index in range(10)]
    rated = [{"completion": "Yes" + "!" * index, "label": index % 3 > 0} for index in range(10)]
    fields = {"dpo": answers, "reward": answers, "kto": rated, "grpo": [{}] * 10}[method]
    rows = [{"prompt": f"Is it {'very ' * (index % 4)}{index}?", **own} for index, own in enumerate(fields)]
    grpo = {"rewards": ["rewards.py:odd"], "generations": 3, "max_new_tokens": 5, "beta": 0.1, "top_p": 0.9}
    own = {"grpo": grpo} if method == "grpo" else {}
    return {"method": method, "data": {"train": write_jsonl(f"{method}.jsonl", rows)}, **own}


class Stored:
    """Reads a run folder back."""

    def __init__(self, folder="run"):
        self.folder = Path(folder).absolute()
        self.model = self.folder / "model"
        lines = [json.loads(line) for line in (self.folder / "metrics.jsonl").read_text().splitlines()]
        self.steps = [line for line in lines if "loss" in line]
        self.evaluations = [line for line in lines if "eval_loss" in line]
        self.record = json.loads((self.folder / "run.json").read_text())
        self.plan = {key: each["choice"] for key, each in self.record["plan"].items()}

        self.checkpoints = sorted(int(path.name[5:]) for path in self.folder.glob("checkpoints/step-*"))

    @property
    def history(self):
        return [(line["loss"], line["grad_norm"]) for line in self.steps]

    @property
    def outcome(self):
        """All that must be the same, bit for bit, however often the run was stopped."""
        lines = [{**line, "seconds": 0} for line in self.steps]
        return lines, self.evaluations, next(self.model.glob("*.safetensors")).read_bytes()

    def assert_equals(self, history, first=1e-4, later=1e-3):
        assert len(self.steps) == len(history)
        for line, expected in zip(self.steps, history, strict=True):
            assert (line["loss"], line["grad_norm"]) == pytest.approx(
                expected, rel=first if line["step"] == 1 else later
            )


class Run(Stored):
    """Trains. `on` sees each event."""

    def __init__(self, base, overwrite=True, on=lambda event: None, **blocks):
        self.events = []
        self.summary = run_recipe(
            load_recipe(recipe_for(base, **blocks)),
            overwrite=overwrite,
            report=lambda event: self.events.append(event) or on(event),
        )
        self.notices = " ".join(event.text for event in self.events if isinstance(event, Notice))
        super().__init__(self.summary.output)


def job_for(base, events=None, **blocks):
    return prepare(load_recipe(recipe_for(base, **blocks)), (events if events is not None else []).append)


def ft_command(*arguments, **options):
    return subprocess.run([sys.executable, "-m", "ft", *map(str, arguments)], capture_output=True, text=True, **options)


def save_own_adapter(base, folder="adapter"):
    """Like `save_adapter`, on the layers that ft itself adapts, which include experts."""
    job = job_for(base, lora={"r": 4, "alpha": 6})
    model = load_model(job.base, "cpu", "float32")
    for name, weight in model.trainable.items():
        if "lora_B" in name:
            torch.nn.init.normal_(weight, std=0.05)
    model.module.save_pretrained(folder, save_embedding_layers=False)
    return Path(folder).absolute()
