"""What a run does with `train:`, and what it leaves in its folder."""

import json
import math
from pathlib import Path

import pytest
import torch
import yaml
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

import ft
from ft.engine.store.folder import RunFolder
from ft.engine.train import step
from ft.errors import RunError
from ft.recipes.schema import Engine
from tests.support import (
    CHATS,
    Run,
    chat_tokens,
    plain_loss,
    plain_model,
    plain_training,
    recipe_for,
    save_adapter,
    write_chats,
)

ROWS = list(map(chat_tokens, CHATS))


def weights(run):
    return next(run.model.glob("*.safetensors")).read_bytes()


def test_the_run_folder(tiny):
    run = Run(tiny(), engine={"share_prefixes": False})
    assert (run.record["format"], run.record["status"], run.record["steps"]) == (1, "finished", 3)
    assert run.record["versions"]["torch"] == torch.__version__
    assert {key: set(each) for key, each in run.record["plan"].items()} == {
        key: {"choice", "reason"} for key in ("dtype", *Engine.model_fields)
    }
    first = run.steps[0]
    assert list(first) == [
        "step",
        "loss",
        "grad_norm",
        "learning_rate",
        "tokens",
        "computed_tokens",
        "supervised_tokens",
        "seconds",
    ]
    assert first["tokens"] == first["computed_tokens"] == sum(len(ids) for ids, _ in ROWS[:4])
    assert [line["step"] for line in run.steps] == [1, 2, 3]
    assert AutoTokenizer.from_pretrained(run.model).chat_template


def test_the_stored_recipe_has_every_default_and_gives_the_same_weights(tiny, monkeypatch):
    run = Run(tiny(), train={"shuffle": True, "learning_rate": None}, lora={"dropout": 0.2})
    stored = yaml.safe_load((run.folder / "recipe.yaml").read_text())
    assert (stored["train"]["learning_rate"], stored["lora"]["r"], stored["engine"]["packing"]) == (2e-3, 16, "auto")
    before = weights(run)
    monkeypatch.chdir("/")
    assert ft.run(run.folder / "recipe.yaml", overwrite=True) == run.summary
    assert weights(run) == before


@pytest.mark.parametrize("full", [False, True])
def test_the_saved_model_is_the_trained_one_and_loads_without_ft(tiny, full):
    run = Run(tiny(), lora=False if full else {}, data={"eval": str(write_chats("held.jsonl", CHATS[:3]))})
    saved = plain_model(run.model) if full else plain_model(tiny(), run.model)
    expected = [plain_loss(model, ROWS[:3]).item() for model in (plain_model(tiny()), saved)]
    assert [line["eval_loss"] for line in run.evaluations] == pytest.approx(expected, rel=1e-5)
    assert expected[1] < expected[0]
    assert saved.config.use_cache


def test_evaluations_stand_once_each(tiny):
    run = Run(tiny(), data={"eval": 0.2}, train={"max_steps": 4, "eval_every": 2})
    assert [line["step"] for line in run.evaluations] == [0, 2, 4]


@pytest.mark.parametrize(
    ("train", "shares"),
    [
        ({"scheduler": "constant", "warmup": 2}, [0, 0.5, 1, 1]),
        ({"scheduler": "linear", "warmup": 0}, [1, 0.75, 0.5, 0.25]),
        ({"scheduler": "cosine", "warmup": 0.1}, [0, 1, 0.75, 0.25]),
        ({"scheduler": "cosine", "warmup": 0.03, "max_steps": 1}, [1]),
    ],
)
def test_learning_rate_schedules(tiny, train, shares):
    run = Run(tiny(), train={"max_steps": 4, "learning_rate": 0.01, **train})
    assert [line["learning_rate"] / 0.01 for line in run.steps] == pytest.approx(shares)


def test_weight_decay_and_adam_settings_reach_the_optimizer(tiny):
    adapter = save_adapter(tiny())
    trl = {"adam_beta1": 0.1, "adam_beta2": 0.2, "adam_epsilon": 1e-3}
    run = Run(tiny(), lora={"start_from": adapter}, train={"weight_decay": 20.0}, trl=trl)
    run.assert_equals(
        plain_training(plain_model(tiny(), adapter), weight_decay=20, betas=(0.1, 0.2), eps=1e-3), later=1e-5
    )


@pytest.mark.parametrize("limit", [0.05, 0, None])
def test_the_gradient_is_clipped_after_its_norm_is_logged(tiny, limit):
    train = {"optimizer": "sgd", "learning_rate": 1, "max_steps": 1, "max_grad_norm": limit}
    run = Run(tiny(), lora=False, train=train)
    before, after = (
        torch.nn.utils.parameters_to_vector(plain_model(path).parameters()) for path in (tiny(), run.model)
    )
    assert run.steps[0]["grad_norm"] > 1
    assert (after - before).norm().item() == pytest.approx(limit or run.steps[0]["grad_norm"], rel=1e-3)


@pytest.mark.parametrize("optimizer", ["adamw_8bit", "adafactor"])
def test_other_optimizers_learn(tiny, optimizer):
    if optimizer == "adamw_8bit":
        pytest.importorskip("bitsandbytes")
    run = Run(tiny("wide"), lora=False, train={"optimizer": optimizer, "batch_size": 10, "epochs": 4})
    assert run.steps[-1]["loss"] < run.steps[0]["loss"] - 0.5


def test_a_step_that_overflows_float16_is_redone_and_not_skipped(tiny, monkeypatch):
    monkeypatch.setattr(step, "_FIRST_LOSS_SCALE", 2.0**24)
    run = Run(tiny(), model={"dtype": "float16"}, lora=False)
    run.assert_equals(plain_training(plain_model(tiny())), first=0.01, later=0.01)


def test_a_loss_that_is_not_finite_fails_the_run_and_saves_nothing(tiny):
    with pytest.raises(RunError, match=r"(?s)step 2 is not finite.*chats.jsonl:5"):
        Run(tiny(), lora=False, train={"learning_rate": 1e38})
    folder = RunFolder(Path("run"))
    assert (folder.record()["status"], folder.record()["steps"], folder.model.exists()) == ("failed", 1, False)
    assert all(math.isfinite(line["loss"]) for line in folder.metrics())


def test_a_finished_run_is_left_alone(tiny):
    first = Run(tiny())
    times = {path: path.stat().st_mtime_ns for path in first.folder.rglob("*")}
    with pytest.warns(UserWarning, match="already finished"):
        assert ft.run(recipe_for(tiny(), engine={"packing": "padded"})) == first.summary
    with pytest.raises(ft.UserError, match=r"(?s)differs in `train.seed`.*overwrite=True"):
        ft.run(recipe_for(tiny(), train={"seed": 1}))
    recipe = recipe_for(tiny())
    write_chats(chats=CHATS[1:])
    with pytest.raises(ft.UserError, match="differs in the data"):
        ft.run(recipe)
    assert {path: path.stat().st_mtime_ns for path in times} == times


def test_overwrite_removes_only_what_ft_wrote(tiny):
    Path(Run(tiny()).folder, "notes.txt").write_text("mine")
    assert len(Run(tiny(), train={"max_steps": 1}).steps) == 1
    assert Path("run/notes.txt").read_text() == "mine"
    Path("theirs/model").mkdir(parents=True)
    with pytest.raises(ft.UserError, match="not an ft run folder"):
        Run(tiny(), output="theirs")


def test_a_second_run_on_a_live_folder_is_refused(tiny):
    with RunFolder(Path("run")).locked(), pytest.raises(ft.UserError, match="another run"):
        Run(tiny())


def test_python_takes_a_recipe_object(tiny):
    recipe = ft.Recipe(model=str(tiny()), data=str(write_chats()), train={"max_steps": 1})
    summary = ft.run(recipe)
    assert (summary.status, summary.steps, summary.model) == ("finished", 1, Path("runs/recipe/model").absolute())
    with pytest.raises(ft.UserError, match="not a size"):
        ft.run(recipe.model_copy(update={"engine": Engine(memory_limit="plenty")}))


def test_no_telemetry_is_sent(tiny, monkeypatch):
    sent = []
    monkeypatch.delenv("CI", raising=False)
    monkeypatch.setattr("trl.trainer.base_trainer.send_telemetry", lambda *_, **details: sent.append(details))
    Run(tiny())
    assert sent == []


def test_a_generation_config_that_transformers_will_not_save_does_not_lose_the_run(tiny):
    AutoModelForCausalLM.from_pretrained(tiny()).save_pretrained("base")
    AutoTokenizer.from_pretrained(tiny()).save_pretrained("base")
    Path("base/generation_config.json").write_text(json.dumps({"temperature": 0.6, "top_p": 0.9}))
    assert GenerationConfig.from_pretrained(Run("base", lora=False).model).temperature == 0.6
