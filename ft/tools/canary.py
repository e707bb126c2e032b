"""`ft canary`: two real optimizer steps of each method, and of each kind of layer."""

import json
import math
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from inspect import signature
from pathlib import Path
from typing import Any

from ft.cache import scratch_cache
from ft.engine.core.events import Event, Stepped
from ft.engine.core.imports import heavy_imports
from ft.engine.store.cache import versions
from ft.errors import brief
from ft.recipes.load import load_recipe
from ft.recipes.methods import METHODS, PAIRS, PROMPTS, RATED, MethodSpec, usual_method

_STEPS = 2
_RATE = 0.01
# What a plan falls back to. Which of the other values it takes depends on the device.
_SLOW_CHOICES = {"packing": "padded", "share_prefixes": False, "kernels": "off", "sampler": "generate"}
_SYSTEM = "Answer with one word."
_ROWS = [("The sky?", "blue"), ("Grass?", "green"), ("Is snow warm?", "no"), ("2 + 2?", "four")]


@dataclass
class Verdict:
    ok: bool = False
    losses: list[float] = field(default_factory=list)
    detail: str = ""


class _Broken(Exception):
    pass


def run_canary(device: str, methods: Sequence[str] = tuple(METHODS)) -> dict[str, Verdict]:
    """Trains a Llama with each method."""
    return {method: _verdict(method, "llama", device) for method in methods}


def run_episodes(device: str) -> dict[str, Verdict]:
    """Trains with a tool, which relies on transformers' schemas and the chat template, and with PoLoRA."""
    return {"tools": _verdict(usual_method(PROMPTS).name, "llama", device, with_tool=True)}


def run_families(device: str) -> dict[str, Verdict]:
    """Trains hybrids, experts and latent attention, whose fused layers rely on transformers' own modules."""
    from ft.tools.tiny import TINY_FAMILIES

    return {kind.removesuffix("_text"): _verdict("sft", kind, device) for kind in TINY_FAMILIES}


def _verdict(method: str, kind: str, device: str, *, with_tool: bool = False) -> Verdict:
    verdict = Verdict()
    with tempfile.TemporaryDirectory(prefix="ft-canary-") as folder, scratch_cache(Path(folder, "cache")):
        try:
            _check_hooks()
            _check_training(method, kind, Path(folder), device, verdict, with_tool)
            verdict.ok, verdict.detail = True, "ft's trainer and loss ran as they should, and the weights moved"
        except Exception as error:  # the canary's job is to name whatever broke
            names = "trl", "transformers", "peft", "accelerate", "torch"
            found = ", ".join(f"{name} {versions().get(name)}" for name in names)
            verdict.detail = f"{error if isinstance(error, _Broken) else _located(error)} (with {found})"
    return verdict


def _located(error: Exception) -> str:
    frame = error.__traceback__
    while frame and frame.tb_next:
        frame = frame.tb_next
    place = f" in {frame.tb_frame.f_globals.get('__name__')}.{frame.tb_frame.f_code.co_name}" if frame else ""
    return brief(error) + place


def _check_hooks() -> None:
    with heavy_imports():
        from ft.engine.train.trainer import AcceleratorState, SFTConfig, SFTTrainer, Trainer

    if missing := [name for name in Trainer.hooks if not callable(getattr(SFTTrainer, name, None))]:
        raise _Broken(f"SFTTrainer no longer has `{missing[0]}`, which ft relies on")
    # Only several processes use these two, so no step of the canary would miss them.
    if not isinstance(getattr(SFTConfig, "_setup_devices", None), cached_property):
        raise _Broken("SFTConfig no longer has `_setup_devices`, which ft relies on")
    reset = getattr(AcceleratorState, "_reset_state", None)
    if not (reset and "reset_partial_state" in signature(reset).parameters):
        raise _Broken("AcceleratorState no longer has `_reset_state(reset_partial_state)`, which ft relies on")


def _check_training(method: str, kind: str, folder: Path, device: str, verdict: Verdict, with_tool: bool) -> None:
    from safetensors.torch import load_file

    from ft.engine.methods.method import method_class
    from ft.engine.train.run import run_recipe

    recipe = _recipe(method, folder, device)
    if with_tool:
        recipe["model"]["chat_template"] = "chatml"
        recipe["train"] |= {"optimizer": "polora", "learning_rate": _RATE / 10}
        recipe[method] |= {"tools": [_add], "max_new_tokens": 8, "max_reply_tokens": 8}
    plain, calls = _save_start(kind, folder, recipe, with_tool), []

    def watch(event: Event) -> None:
        if isinstance(event, Stepped):
            verdict.losses.append(event.loss)
            calls.append(event.more.get("tools/call_frequency", 0) * (1 - event.more.get("tools/failure_frequency", 0)))

    summary = run_recipe(load_recipe(recipe), overwrite=False, report=watch)
    if not all(map(math.isfinite, verdict.losses)):
        raise _Broken("a loss is not finite")
    if with_tool and not any(calls):
        raise _Broken("no call of the tool was answered")
    before, after = (load_file(path / "adapter_model.safetensors") for path in (folder / "start", summary.model))
    if unmoved := [name for name in before if before[name].equal(after[name])]:
        raise _Broken(f"the optimizer did not move {len(unmoved)} of {len(before)} weights, such as {unmoved[0]}")
    first = method_class(method).first_loss
    expected = _plain_losses(plain, folder, METHODS[method]) if first is None else [first]
    if not all(math.isclose(*pair, rel_tol=1e-3, abs_tol=1e-4) for pair in zip(verdict.losses, expected, strict=False)):
        raise _Broken(f"the losses differ from those of plain PyTorch, which begin {expected}")
    plan = json.loads((summary.output / "run.json").read_text())["plan"]
    for key, slow in _SLOW_CHOICES.items():
        if key in plan and plan[key]["choice"] == slow:
            raise _Broken(f"the fast path no longer works for {kind}: {plan[key]['reason']}")


def _save_start(kind: str, folder: Path, recipe: dict[str, Any], with_tool: bool) -> Any:
    """Saves a tiny base and a new adapter, and returns them as plain transformers and PEFT load them."""
    from peft import PeftModel
    from transformers import AutoModelForCausalLM

    from ft.engine.model.base import inspect_recipe
    from ft.engine.model.load import load_model
    from ft.tools.tiny import TINY_FAMILIES, save_calling_model, save_tiny_model

    spec, base = METHODS[recipe["method"]], folder / "base"
    if with_tool:
        save_calling_model(base, [{"name": "_add", "arguments": {"number": number}} for number in range(64)])
    else:
        save_tiny_model(base, kind, **TINY_FAMILIES.get(kind, {}))
    if spec.has_teacher:
        save_tiny_model(folder / "teacher", "qwen3", hidden_size=48)
    new = load_recipe(recipe | {"lora": {"r": 4}})
    model = load_model(inspect_recipe(new), "cpu", "float32")
    # Behind a new head of scores, a new adapter's A would get its first gradient only in the third step.
    for weight in (x for name, x in model.trainable.items() if not spec.writes_text and "lora_B" in name):
        weight.data.fill_diagonal_(0.1)
    model.module.save_pretrained(folder / "start", save_embedding_layers=False)
    if not spec.writes_text:
        return None
    plain = AutoModelForCausalLM.from_pretrained(base, attn_implementation="eager")
    return PeftModel.from_pretrained(plain, folder / "start", is_trainable=True).eval()


def _recipe(method: str, folder: Path, device: str) -> dict[str, Any]:
    kind = METHODS[method].rows
    rows = [{"prompt": question, "chosen" if kind is PAIRS else "completion": answer} for question, answer in _ROWS]
    for index, row in enumerate(rows):
        row |= {PAIRS: {"rejected": "what?"}, RATED: {"label": str(index % 2)}}.get(kind, {})
    (folder / f"{method}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    train = {"max_steps": _STEPS, "batch_size": len(rows), "learning_rate": _RATE, "scheduler": "constant", "warmup": 0}
    recipe = {
        "model": {"name": folder / "base", "dtype": "float32"},
        "method": method,
        "data": {"train": folder / f"{method}.jsonl", "system": _SYSTEM},
        "lora": {"start_from": folder / "start"},
        "train": train,
        "engine": {"device": device},
        "output": folder / method,
    }
    if METHODS[method].generates:
        recipe[method] = {"rewards": [_first_token], "generations": 4, "max_new_tokens": 4}
        recipe["trl"] = {"loss_type": "grpo"}
    if METHODS[method].has_teacher:
        recipe[method] = {"teacher": folder / "teacher"}
    return recipe


def _add(number: int) -> int:
    """Adds one.

    Args:
        number: Any.
    """
    return number + 1


def _first_token(completion_ids: list[list[int]]) -> list[int]:
    return [tokens[0] for tokens in completion_ids]


def _plain_losses(model: Any, folder: Path, method: MethodSpec) -> list[float]:
    import torch
    from torch.nn.functional import cross_entropy, kl_div
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder / "base")
    teacher = AutoModelForCausalLM.from_pretrained(folder / "teacher") if method.has_teacher else None
    rows = []
    for question, answer in _ROWS:
        chat = [{"role": "system", "content": _SYSTEM}, {"role": "user", "content": question}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        rows.append((prompt, [*tokenizer.encode(answer), tokenizer.eos_token_id]))
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, _RATE, weight_decay=0)
    targets, losses = torch.tensor([token for _, answer in rows for token in answer]), []

    def logits(model: Any) -> torch.Tensor:
        return torch.cat([model(torch.tensor([x + answer])).logits[0, len(x) - 1 : -1] for x, answer in rows])

    for _ in range(_STEPS):
        if teacher:
            loss = kl_div(logits(model).log_softmax(1), logits(teacher).detach().softmax(1), reduction="batchmean")
        else:
            loss = cross_entropy(logits(model), targets)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses
