import json

import pytest
import torch
from accelerate.state import AcceleratorState
from transformers import Trainer
from trl import SFTConfig, SFTTrainer

from ft.engine.attention import hook
from ft.recipes.methods import METHODS
from ft.tools.canary import run_canary
from tests.gpu.stand_in import stand_in
from tests.support import ft_command


def test_it_passes_offline_and_prints_only_json():
    result = ft_command("canary", "--cpu", "--json")
    verdicts = {
        method: (each["ok"], len(each["losses"])) for method, each in json.loads(result.stdout)["methods"].items()
    }
    assert (result.returncode, verdicts) == (0, dict.fromkeys(METHODS, (True, 2)))
    assert json.loads(result.stdout)["episodes"]["tools"]["ok"]
    families = {name: each["ok"] for name, each in json.loads(result.stdout)["families"].items()}
    assert families == dict.fromkeys(("qwen3_5_moe", "nemotron_h", "lfm2", "gpt_oss", "deepseek_v3", "gemma4"), True)


@pytest.mark.parametrize(("card", "method"), [("H100", "sft"), ("H100", "grpo"), ("T4", "dpo")])
def test_it_passes_on_a_card(card, method):
    with stand_in(card) as gpu:
        verdict = run_canary("cuda", [method])[method]
    assert verdict.ok, verdict.detail
    assert all(step.launches or step.replays for step in gpu.steps)


def refuse(*arguments, **options):
    raise TypeError("unexpected keyword argument 'processing_class'")


@pytest.mark.parametrize(
    ("owner", "name", "replacement", "cause"),
    [
        (Trainer, "_get_grad_norm", None, "no longer has `_get_grad_norm`"),
        (SFTTrainer, "__init__", refuse, "processing_class"),
        (Trainer, "train", lambda self: None, "left its loop after 0 of 2 steps"),
        (
            Trainer,
            "get_optimizer_cls_and_kwargs",
            staticmethod(lambda *_: (torch.optim.SGD, {"lr": 0})),
            "did not move",
        ),
        (
            Trainer,
            "get_optimizer_cls_and_kwargs",
            staticmethod(lambda *_: (torch.optim.SGD, {"lr": 0.01})),
            "differ from",
        ),
        (SFTConfig, "_setup_devices", None, "`_setup_devices`"),
        (AcceleratorState, "_reset_state", staticmethod(lambda: None), "`_reset_state("),
        (hook, "register", lambda: "sdpa", "fast path no longer works for"),
    ],
)
def test_it_names_a_broken_seam(monkeypatch, owner, name, replacement, cause):
    monkeypatch.setattr(owner, name, replacement)
    verdict = run_canary("cpu", ["sft"])["sft"]
    assert not verdict.ok
    assert cause in verdict.detail
    assert "with trl" in verdict.detail
