import json
from dataclasses import replace
from functools import partial

import pytest
import torch
from accelerate.state import AcceleratorState
from tests.engine.capture import FakeCapture
from transformers import Trainer
from trl import SFTConfig, SFTTrainer

from ft.engine.attention import hook
from ft.engine.core.facts import ModelFacts
from ft.engine.model.replay import ReplayedPass
from ft.engine.plan.choose import Planner
from ft.recipes.methods import METHODS
from ft.tools.canary import run_canary
from tests.engine.attention import stand_ins
from tests.machines import FakeProbe, card, timed
from tests.support import DEVICE, ft_command


def test_it_passes_offline_and_prints_only_json():
    result = ft_command("canary", "--cpu", "--json")
    verdicts = {
        method: (each["ok"], len(each["losses"])) for method, each in json.loads(result.stdout)["methods"].items()
    }
    assert (result.returncode, verdicts) == (0, dict.fromkeys(METHODS, (True, 2)))
    assert json.loads(result.stdout)["episodes"]["tools"]["ok"]
    families = {name: each["ok"] for name, each in json.loads(result.stdout)["families"].items()}
    assert families == dict.fromkeys(("qwen3_5_moe", "nemotron_h", "lfm2", "gpt_oss", "deepseek_v3", "gemma4"), True)


@pytest.mark.usefixtures("twins_for_triton")
@pytest.mark.skipif(DEVICE != "cpu", reason="the cards are stand-ins")
@pytest.mark.parametrize(
    ("hardware", "failing", "rival_time", "method", "expected"),
    [
        *((card("H100"), [], 2, each, ("packed", "triton", "triton", True)) for each in METHODS),
        (card("H100"), [], 0.1, "sft", ("padding_free", "sdpa", "triton", False)),
        (card("H100"), ["capture", "triton"], 2, "sft", ("padding_free", "triton", "torch", False)),
        (card("T4"), [], 2, "sft", ("padding_free", "sdpa", "triton", False)),
        (card("RTX 4090", "xformers", c_compiler=False), [], 2, "sft", ("padding_free", "xformers", "torch", False)),
    ],
)
def test_it_passes_under_every_plan_that_a_gpu_can_choose(monkeypatch, hardware, failing, rival_time, method, expected):
    models, verified = [], Planner.verified
    autotune = timed({"triton": 1, "sdpa": rival_time, "xformers": rival_time})

    def as_on_the_card(planner, compare):
        models.append(compare.model)
        return verified(replace(planner, hardware=hardware, probe=FakeProbe(*failing), autotune=autotune), compare)

    stand_ins.install(monkeypatch)
    monkeypatch.setattr(ModelFacts, "is_worth_compiling", True)
    monkeypatch.setattr(Planner, "verified", as_on_the_card)
    capture = None if "capture" in failing else FakeCapture
    monkeypatch.setattr("ft.engine.train.method.ReplayedPass", partial(ReplayedPass, new_capture=capture))
    monkeypatch.setattr("ft.engine.train.pipeline._QUEUEING_DEVICES", ("cpu",))
    monkeypatch.setattr("ft.engine.train.training.Planned", lambda description, plan, *steps: models.append(plan.route))
    verdict = run_canary("cpu", [method])[method]
    model, route = models
    assert verdict.ok, verdict.detail
    assert (route.packing, route.attention, route.kernels, bool(model.replay)) == expected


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
