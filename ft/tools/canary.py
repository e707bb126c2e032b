"""`ft canary`: two real optimizer steps of each method, held against a plain PyTorch loop."""

import json
import math
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ft.engine.events import Event, Stepped
from ft.engine.store.cache import versions
from ft.errors import brief
from ft.recipes.load import load_recipe

_STEPS = 2
_RATE = 0.01
_SYSTEM = "Answer with one word."
_ROWS = [("The sky?", "blue"), ("Grass?", "green"), ("Is snow warm?", "no"), ("2 + 2?", "four")]


@dataclass
class Verdict:
    ok: bool = False
    losses: list[float] = field(default_factory=list)
    detail: str = ""


class _Broken(Exception):
    pass


def run_canary(device: str) -> dict[str, Verdict]:
    verdict = Verdict()
    with tempfile.TemporaryDirectory(prefix="ft-canary-") as folder:
        try:
            _check_seams()
            _check_sft(Path(folder), device, verdict)
            verdict.ok, verdict.detail = True, "ft's trainer and loss ran, matched plain PyTorch and moved the weights"
        except Exception as error:  # the canary's job is to name whatever broke
            found = ", ".join(f"{name} {versions().get(name)}" for name in ("trl", "transformers", "peft", "torch"))
            verdict.detail = f"{error if isinstance(error, _Broken) else _located(error)} (with {found})"
    return {"sft": verdict}


def _located(error: Exception) -> str:
    frame = error.__traceback__
    while frame and frame.tb_next:
        frame = frame.tb_next
    place = f" in {frame.tb_frame.f_globals.get('__name__')}.{frame.tb_frame.f_code.co_name}" if frame else ""
    return brief(error) + place


def _check_seams() -> None:
    from trl import SFTTrainer

    from ft.engine.trainers.stepping import SEAMS

    if missing := [name for name in SEAMS if not callable(getattr(SFTTrainer, name, None))]:
        raise _Broken(f"SFTTrainer no longer has `{missing[0]}`, which ft overrides")


def _check_sft(folder: Path, device: str, verdict: Verdict) -> None:
    from peft import LoraConfig, get_peft_model
    from safetensors.torch import load_file
    from transformers import AutoModelForCausalLM

    from ft.engine.run import run_recipe
    from ft.engine.store.cache import scratch_cache
    from ft.tools.tiny import save_tiny_model

    base = save_tiny_model(folder / "base")
    plain = get_peft_model(AutoModelForCausalLM.from_pretrained(base), LoraConfig(r=4, target_modules="all-linear"))
    plain.save_pretrained(folder / "start", save_embedding_layers=False)
    (folder / "rows.jsonl").write_text("".join(json.dumps({"prompt": p, "completion": c}) + "\n" for p, c in _ROWS))
    train = {
        "max_steps": _STEPS,
        "batch_size": len(_ROWS),
        "learning_rate": _RATE,
        "scheduler": "constant",
        "warmup": 0,
    }
    recipe = {
        "model": {"name": base, "dtype": "float32"},
        "data": {"train": folder / "rows.jsonl", "system": _SYSTEM},
        "lora": {"start_from": folder / "start"},
        "train": train,
        "engine": {"device": device},
        "output": folder / "run",
    }
    routes = []

    def watch(event: Event) -> None:
        if isinstance(event, Stepped):
            verdict.losses.append(event.loss)
            routes.append(event.computed_tokens < event.tokens)

    with scratch_cache(folder / "cache"):
        summary = run_recipe(load_recipe(recipe), overwrite=False, report=watch)
    if len(verdict.losses) != _STEPS:
        raise _Broken(
            f"the Trainer ran ft's `training_step` and callback {len(verdict.losses)} times in {_STEPS} steps"
        )
    if not all(map(math.isfinite, verdict.losses)):
        raise _Broken("a loss is not finite")
    before, after = (load_file(path / "adapter_model.safetensors") for path in (folder / "start", summary.model))
    if unmoved := [name for name in before if before[name].equal(after[name])]:
        raise _Broken(f"the optimizer did not move {len(unmoved)} of {len(before)} weights, such as {unmoved[0]}")
    expected = _plain_losses(plain, base)
    if not all(math.isclose(*pair, rel_tol=1e-3) for pair in zip(verdict.losses, expected, strict=True)):
        raise _Broken(f"the losses differ from those of a plain PyTorch loop, {expected}")
    if not all(routes):
        plan = json.loads((summary.output / "run.json").read_text())["plan"]
        raise _Broken(
            f"the fast path no longer serves Llama: {plan['packing']['reason']}; {plan['share_prefixes']['reason']}"
        )


def _plain_losses(model: Any, base: Path) -> list[float]:
    import torch
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(base)
    rows = []
    for question, answer in _ROWS:
        chat = [{"role": "system", "content": _SYSTEM}, {"role": "user", "content": question}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        rows.append((prompt, [*tokenizer.encode(answer), tokenizer.eos_token_id]))
    optimizer = torch.optim.AdamW(
        [weight for weight in model.parameters() if weight.requires_grad], _RATE, weight_decay=0
    )
    losses = []
    for _ in range(_STEPS):
        logits = [model(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1] for prompt, answer in rows]
        loss = torch.nn.functional.cross_entropy(
            torch.cat(logits), torch.tensor([token for _, answer in rows for token in answer])
        )
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses
