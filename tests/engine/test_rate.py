"""The learning rate of a recipe that names none."""

from pathlib import Path

import pytest
import yaml

from ft import UserError
from ft.recipes.methods import METHODS
from ft.recipes.rates import ModelSize, usual_rate
from ft.recipes.schema import Lora
from tests.engine.sweep.test_sweep import Sweep, write_recipe
from tests.engine.test_resume import Killed, stop
from tests.support import Run, Stored, job_for

QWEN3_8B = ModelSize("qwen3", 8.2e9, 4096)


@pytest.mark.parametrize(
    ("model", "method", "lora", "rate"),
    [
        (ModelSize("llama", 135e6, 576), "sft", Lora(), 2e-3),
        (ModelSize("llama", 135e6, 576), "reward", Lora(), 1e-3),
        (ModelSize("llama", 1.2e9, 2048), "sft", Lora(), 7e-4),
        (ModelSize("llama", 8e9, 4096), "sft", Lora(), 3e-4),
        (ModelSize("qwen3", 32.8e9, 5120), "sft", Lora(), 3e-4),
        (ModelSize("qwen3_5_text", 4.7e9, 2560), "sft", Lora(), 3e-4),
        (ModelSize("mistral", 7e9, 4096), "sft", Lora(), 2e-4),
        (QWEN3_8B, "sft", Lora(r=64), 7e-4),
        (QWEN3_8B, "sft", Lora(r=16, alpha=64, rslora=True), 2e-4),
        (QWEN3_8B, "sft", None, 2e-5),
        (QWEN3_8B, "dpo", Lora(), 2e-5),
        (QWEN3_8B, "grpo", None, 2e-6),
    ],
)
def test_the_rule(model, method, lora, rate):
    assert usual_rate(METHODS[method], model, lora) == rate


def test_a_resumed_run_keeps_the_rate_that_it_started_with(tiny):
    train = {"max_steps": 3, "save_every": 1}
    stop(tiny(), 2, train=train | {"learning_rate": 2e-4})
    stop(tiny(), 3, train=train | {"learning_rate": None})
    Path("run/recipe.yaml").write_text("[")  # run.json has the rate too
    resumed = Run(tiny(), overwrite=False, train=train | {"learning_rate": None})
    assert [line["learning_rate"] for line in resumed.steps] == [2e-4] * 3
    assert "keeps its own `train.learning_rate`, 0.0002. A new run would get 0.002" in resumed.notices


def test_a_sweeps_later_trials_take_the_rate_of_those_that_began(tiny, monkeypatch):
    def kill(event):
        if Path("sweep/trial-1/checkpoints/step-000001").exists():
            raise Killed

    write_recipe(tiny(), train={"learning_rate": None, "save_every": 1}, engine={"kernels": "off"})
    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr("ft.engine.train.rate.usual_rate", lambda *unused: 2e-4)
        Sweep("lora.r=[2,4]", keep_all=True, on=kill)
    assert not Path("sweep/trial-2/metrics.jsonl").exists()
    Sweep("lora.r=[2,4]", keep_all=True)
    assert Stored("sweep/trial-2").steps[0]["learning_rate"] == 2e-4
    assert yaml.safe_load(Path("sweep/best.yaml").read_text())["train"]["learning_rate"] == 2e-4


def test_a_floor_above_the_usual_rate_is_refused(tiny):
    with pytest.raises(UserError, match=r"above the learning rate, 0\.002"):
        job_for(tiny(), train={"learning_rate": None, "scheduler": "cosine", "min_learning_rate": 0.1})


def test_a_rate_for_polora_on_another_tools_scale_is_pointed_out(tiny):
    events = []
    job_for(tiny(), events, train={"optimizer": "polora", "learning_rate": 0.03})
    assert any("divide one from another tool by 150" in event.text for event in events)


def test_the_rate_of_lora_is_questioned_once_every_weight_is_trained(tiny):
    def warnings(**blocks):
        events = []
        job_for(tiny(), events, train={"learning_rate": 2e-3}, **blocks)
        return [event.text for event in events if "suits SFT with LoRA" in getattr(event, "text", "")]

    assert not warnings()
    assert "usual 0.0002" in warnings(lora=False)[0]
