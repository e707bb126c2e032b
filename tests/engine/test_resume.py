"""A run that is stopped, damaged, changed, moved or lengthened."""

import json
import os
import shutil
import signal
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import ft
from ft import UserError
from ft.engine.core.events import Evaluated, Stepped
from ft.engine.model.save import write_as_model
from ft.errors import RunError
from ft.recipes.load import load_recipe
from ft.tools.tiny import save_tiny_model
from tests.support import (
    CHATS,
    Run,
    Stored,
    chat_tokens,
    job_for,
    method_blocks,
    plain_loss,
    plain_model,
    recipe_for,
    save_adapter,
    write_chats,
)

TRAIN = {"epochs": 2, "shuffle": True, "scheduler": "cosine", "warmup": 2, "save_every": 2}
on_a_cpu = pytest.mark.skipif(torch.cuda.is_available(), reason="only a CPU repeats itself bit for bit")


class Killed(BaseException):
    pass


def stop(base, step, how="kill", **blocks):
    def at_the_step(event):
        if isinstance(event, Stepped) and event.step == step:
            if how == "kill":
                raise Killed
            signal.raise_signal(signal.SIGINT)

    with pytest.raises(Killed if how == "kill" else KeyboardInterrupt):
        Run(base, overwrite=False, on=at_the_step, **blocks)
    return Stored()


@on_a_cpu
@pytest.mark.parametrize("full", [False, True], ids=["lora", "full"])
@pytest.mark.parametrize("method", ["sft", "dpo", "kto", "grpo"])
def test_a_stop_in_the_second_epoch_changes_no_bit(tiny, method, full):
    blocks = method_blocks(method)
    blocks |= {"lora": False if full else {"dropout": 0.2}, "train": TRAIN | {"eval_every": 3, "batch_size": 3}}
    blocks["data"] = blocks.get("data", {}) | {"eval": 0.2}
    unbroken = Run(tiny(), **blocks, output="unbroken")
    assert stop(tiny(), 3, **blocks).checkpoints == [2]
    stopped = stop(tiny(), 5, "ctrl-c", **blocks)
    assert (stopped.record["status"], stopped.record["steps"], stopped.checkpoints[-1]) == ("stopped", 5, 5)
    resumed = Run(tiny(), overwrite=False, **blocks)
    assert [event.step for event in resumed.events if isinstance(event, Stepped)] == [6]
    assert resumed.outcome == unbroken.outcome
    if method == "grpo":
        assert (resumed.folder / "samples.jsonl").read_text() == (unbroken.folder / "samples.jsonl").read_text()


@on_a_cpu
@pytest.mark.parametrize(
    "blocks",
    [{"train": {"optimizer": name}, "lora": False} for name in ("adamw_8bit", "adafactor", "sgd")]
    + [{"model": {"dtype": "float16"}}, {"model": {"add_tokens": ["<x>"]}, "lora": {"dora": True}}],
    ids=str,
)
def test_every_optimizer_and_kind_of_weight_resumes(tiny, blocks):
    if "8bit" in str(blocks):
        pytest.importorskip("bitsandbytes")
    blocks = blocks | {"train": TRAIN | blocks.get("train", {})}
    stop(tiny("wide"), 3, **blocks)
    assert Run(tiny("wide"), overwrite=False, **blocks).outcome == Run(tiny("wide"), **blocks, output="other").outcome


@on_a_cpu
def test_the_reference_stays_the_adapter_that_the_run_started_from(tiny):
    blocks = method_blocks("dpo") | {"lora": {"start_from": save_adapter(tiny())}, "train": TRAIN}
    stop(tiny(), 3, **blocks)
    assert Run(tiny(), overwrite=False, **blocks).outcome == Run(tiny(), **blocks, output="other").outcome


def test_rows_that_a_correction_has_changed_resume_only_with_the_flag(tiny):
    blocks = {"train": TRAIN}
    record = stop(tiny(), 3, **blocks).record
    Path("run/run.json").write_text(json.dumps(record | {"tokens": "another"}))
    with pytest.raises(UserError, match=r"(?s)other tokens or masks.*accept_changes=True"):
        ft.run(recipe_for(tiny(), **blocks))
    with pytest.warns(UserWarning) as notices:
        assert ft.run(recipe_for(tiny(), **blocks), accept_changes=True).steps == 6
    assert any("goes on with the new ones" in str(each.message) for each in notices)


def test_a_checkpoint_is_safetensors_by_name_and_json_and_loads_in_peft(tiny):
    run = Run(tiny(), train=TRAIN | {"keep_checkpoints": 3, "save_every": 1})
    folder = run.folder / "checkpoints" / "step-000006"
    assert run.checkpoints == [4, 5, 6]
    assert {file.suffix for file in folder.iterdir()} == {".safetensors", ".json"}
    trained = {name: x for name, x in plain_model(tiny(), folder).named_parameters() if x.requires_grad}
    torch.testing.assert_close(load_file(folder / "weights.safetensors"), trained, rtol=0, atol=0)
    parts = ("step", "exp_avg", "exp_avg_sq")
    assert set(load_file(folder / "optimizer.safetensors")) == {f"{name}/{part}" for name in trained for part in parts}


@pytest.mark.parametrize("lora", [{}, False])
def test_a_checkpoint_becomes_the_model_of_its_step(tiny, lora):
    Run(tiny("qwen2"), lora=lora, train={"save_every": 2})
    write_as_model(Path("run"), 2, Path("second"))
    shorter = Run(tiny("qwen2"), lora=lora, train={"max_steps": 2}, output="shorter")
    file = next(shorter.model.glob("*.safetensors"))
    torch.testing.assert_close(load_file(Path("second", file.name)), load_file(file))
    with pytest.raises(UserError, match="choose one of: 2, 3"):
        write_as_model(Path("run"), 1, Path("first"))


def test_saving_by_time(tiny):
    assert Run(tiny(), train={"save_every": "0.0001s", "keep_checkpoints": 9}).checkpoints == [1, 2, 3]
    assert Run(tiny(), train={"save_every": "1h", "keep_checkpoints": 9}).checkpoints == [3]


def flip_a_bit(file):
    content = bytearray(file.read_bytes())
    content[-5] ^= 1
    file.write_bytes(content)


DAMAGE = {
    "missing": Path.unlink,
    "halved": lambda file: os.truncate(file, file.stat().st_size // 2),
    "empty": lambda file: os.truncate(file, 0),
    "flipped": flip_a_bit,
}


@on_a_cpu
def test_a_damaged_checkpoint_is_passed_over_with_a_warning(tiny):
    unbroken = Run(tiny(), train=TRAIN, output="unbroken").outcome
    shutil.copytree(stop(tiny(), 5, train=TRAIN).folder, "stopped")
    files = ("weights.safetensors", "optimizer.safetensors", "checkpoint.json", "checksums.json")
    for name, kind in [*zip(files, DAMAGE, strict=True), *zip(files, reversed(DAMAGE), strict=True)]:
        shutil.rmtree("run")
        shutil.copytree("stopped", "run")
        DAMAGE[kind](Path("run/checkpoints/step-000004", name))
        run = Run(tiny(), overwrite=False, train=TRAIN)
        assert "step-000004 is damaged" in run.notices
        assert "checkpoint of step 2" in run.notices
        assert run.outcome == unbroken


def test_with_no_usable_checkpoint_there_is_no_silent_fresh_start(tiny):
    metrics = (stop(tiny(), 5, train=TRAIN).folder / "metrics.jsonl").read_text()
    for file in Path("run/checkpoints").glob("*/weights.safetensors"):
        file.unlink()
    for _ in ("damaged", "gone"):
        with pytest.raises(UserError, match=r"(?s)no usable checkpoint.*--overwrite"):
            Run(tiny(), overwrite=False, train=TRAIN)
        shutil.rmtree("run/checkpoints", ignore_errors=True)
    assert Path("run/metrics.jsonl").read_text() == metrics


def test_a_run_that_died_before_its_first_checkpoint_starts_again_and_says_so(tiny):
    stop(tiny(), 1, train=TRAIN)
    with Path("run/metrics.jsonl").open("a") as file:
        file.write('{"step": 2, "lo')
    run = Run(tiny(), overwrite=False, train=TRAIN)
    assert "starts again from step 1" in run.notices
    assert [line["step"] for line in run.steps] == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"train": TRAIN | {"learning_rate": 0.5}}, r"`train.learning_rate` \(it was 0.003\)"),
        ({"train": TRAIN | {"epochs": 1}}, "can only be made longer"),
        ({"lora": {"r": 2}}, "`lora.r`"),
        ({"lora": False}, "`lora`"),
        ({"data": {"system": "Be brief."}}, "`data.system`"),
    ],
)
def test_a_change_to_what_is_learned_is_refused_by_name(tiny, change, named):
    stop(tiny(), 3, train=TRAIN)
    with pytest.raises(UserError, match=f"(?s){named}.*undo.*--overwrite.*output="):
        Run(tiny(), overwrite=False, **{"train": TRAIN} | change)
    assert Stored().checkpoints == [2]


def test_changed_files_are_refused_and_moved_ones_are_not(tmp_path):
    base, data = save_tiny_model(tmp_path / "base"), write_chats("mine.jsonl")
    stop(base, 3, train=TRAIN, data={"train": data})
    moved = {"train": TRAIN, "data": {"train": shutil.copy(data, tmp_path / "moved.jsonl")}}
    shutil.copytree(base, "moved")
    write_chats("mine.jsonl", CHATS[::-1])
    with pytest.raises(UserError, match="differs in the data"):
        Run(base, overwrite=False, train=TRAIN, data={"train": data})
    flip_a_bit(base / "model.safetensors")
    with pytest.raises(UserError, match="differs in the model"):
        Run(base, overwrite=False, **moved)
    assert "checkpoint of step 2" in Run(tmp_path / "moved", overwrite=False, **moved).notices


def test_a_key_that_the_recipe_does_not_name_keeps_the_value_that_the_run_started_with(tiny):
    own = {"lora": {"r": 2}, "data": {"system": "Sort."}, "train": {"seed": 5, "max_steps": 2, "weight_decay": 0.5}}
    stop(tiny(), 1, how="signal", **own)
    run = Run(tiny(), overwrite=False)
    assert "`data.system`, `lora.r`, `train.max_steps`, `train.weight_decay`, `train.seed`, which" in run.notices
    run.assert_equals(Run(tiny(), **own, output="unbroken").history)
    assert len(job_for(tiny()).schedule) == 3  # once it has finished, its length is the recipe's again
    assert Run(tiny(), train={"max_steps": 1}).record["model"]["adapter"]["r"] == 16


def test_editing_the_stored_recipe_is_a_change_too(tiny):
    stored = stop(tiny(), 3, train=TRAIN).folder / "recipe.yaml"
    stored.write_text(stored.read_text().replace("seed: 0", "seed: 1"))
    with pytest.raises(UserError, match=r"`train\.seed`"):
        ft.run(stored)


def test_engine_and_saving_may_change_and_the_stored_plan_is_reused_while_they_do_not(tiny):
    unbroken = Run(tiny(), train=TRAIN, output="unbroken")
    record = stop(tiny(), 3, train=TRAIN).record
    record["route"]["micro_batch_tokens"] = record["plan"]["micro_batch_tokens"]["choice"] = 70
    Path("run/run.json").write_text(json.dumps(record))
    assert stop(tiny(), 5, train=TRAIN).record["route"]["micro_batch_tokens"] == 70
    free = {"train": TRAIN | {"save_every": "1h", "keep_checkpoints": 1}, "engine": {"packing": "padded"}}
    run = Run(tiny(), overwrite=False, **free)
    run.assert_equals(unbroken.history)
    assert (run.plan["packing"], run.checkpoints) == ("padded", [6])


@on_a_cpu
def test_more_steps_go_on_from_the_end(tiny):
    Run(tiny())
    longer = Run(tiny(), overwrite=False, train={"epochs": 2})
    assert "from 3 to 6 steps" in longer.notices
    assert [event.step for event in longer.events if isinstance(event, Stepped)] == [4, 5, 6]
    assert longer.outcome == Run(tiny(), train={"max_steps": 6}, output="other").outcome
    Run(tiny(), train={"scheduler": "linear", "learning_rate": 0.06})
    stretched = Run(tiny(), overwrite=False, train={"scheduler": "linear", "learning_rate": 0.06, "max_steps": 6})
    assert "rises again" in stretched.notices
    assert [line["learning_rate"] for line in stretched.steps] == pytest.approx([0.06, 0.04, 0.02, 0.03, 0.02, 0.01])


def test_a_moved_folder_goes_on_where_it_is(tiny):
    stop(tiny(), 3, train=TRAIN).folder.rename("elsewhere")
    with pytest.warns(UserWarning, match="checkpoint of step 2"):
        assert ft.run("elsewhere/recipe.yaml").output == Path("elsewhere").absolute()
    assert (Stored("elsewhere").record["status"], Path("run").exists()) == ("finished", False)


def test_a_damaged_model_is_made_again(tiny):
    first = Run(tiny()).outcome
    flip_a_bit(Path("run/model/adapter_model.safetensors"))
    again = Run(tiny(), overwrite=False)
    assert "does not match its checksum" in again.notices
    assert again.outcome == first


def test_other_peoples_files_outlive_lengthening_pruning_and_overwriting(tiny):
    Run(tiny(), train={"keep_checkpoints": 1})
    for name in (
        "model/mine/notes.txt",
        "checkpoints/step-000003/notes.txt",
        "checkpoints/notes.txt",
        "eval/notes.json",
    ):
        Path("run", name).parent.mkdir(exist_ok=True)
        Path("run", name).write_text(name)
    Run(tiny(), overwrite=False, train={"keep_checkpoints": 1, "max_steps": 4})
    run = Run(tiny(), lora=False, train={"max_steps": 1})
    assert len({file.read_text() for file in run.folder.rglob("notes.*")}) == 4
    assert (run.checkpoints, list(run.folder.rglob("adapter*"))) == ([1], [])


def test_a_failed_run_keeps_its_last_good_checkpoint(tiny):
    with pytest.raises(RunError, match="not finite"):
        Run(tiny(), lora=False, train={"learning_rate": 1e39, "warmup": 1, "save_every": 1})
    run = Stored()
    assert (run.record["status"], run.checkpoints, run.model.exists()) == ("failed", [1], False)
    assert all(x.isfinite().all() for x in load_file("run/checkpoints/step-000001/weights.safetensors").values())


def overfitting(**train):
    held = write_chats("held.jsonl", [[chat[-2], {"role": "assistant", "content": "aafzyx"}] for chat in CHATS[:3]])
    train = {"max_steps": 20, "eval_every": 1, "learning_rate": 0.03, "keep_checkpoints": 1, **train}
    return {"lora": False, "data": {"eval": str(held)}, "train": train}


def test_the_best_checkpoint_is_kept_and_can_be_shipped(tiny):
    run = Run(tiny(), **overfitting(ship="best"))
    best = min(run.evaluations, key=lambda line: line["eval_loss"])
    assert 0 < best["step"] == run.record["model_step"] < 20
    assert run.checkpoints == [best["step"], 20]
    rows = [chat_tokens(json.loads(line)["messages"]) for line in Path("held.jsonl").read_text().splitlines()]
    assert plain_loss(plain_model(run.model), rows).item() == pytest.approx(best["eval_loss"], rel=1e-4)


def test_stopping_early_counts_across_a_resume(tiny):
    unbroken = Run(tiny(), **overfitting(patience=3), output="unbroken")
    best = min(unbroken.evaluations, key=lambda line: line["eval_loss"])["step"]
    assert (unbroken.record["status"], unbroken.record["steps"]) == ("finished", best + 3)
    stop(tiny(), best + 2, "ctrl-c", **overfitting(patience=3))
    assert Run(tiny(), overwrite=False, **overfitting(patience=3)).record["steps"] == best + 3
    assert "already finished" in Run(tiny(), overwrite=False, **overfitting(patience=3)).notices
    assert Run(tiny(), overwrite=False, **overfitting(patience=4)).record["steps"] > best + 3


def test_an_evaluation_that_a_stop_put_off_is_made_on_resuming(tiny):
    blocks = {"data": {"eval": 0.2}, "train": {"max_steps": 2}}
    assert [line["step"] for line in stop(tiny(), 2, "ctrl-c", **blocks).evaluations] == [0]
    run = Run(tiny(), overwrite=False, **blocks)
    assert [(type(event), event.step) for event in run.events if hasattr(event, "step")] == [(Evaluated, 2)]
    assert (run.record["status"], run.model.is_dir()) == ("finished", True)


def test_secrets_are_not_stored(tiny):
    Path("judge.py").write_text(
        "def judge(completions, api_key, url, **_):\n    return [len(api_key)] * len(completions)"
    )
    secrets = {"api_key": "open sesame", "url": "https://me:letmein@example.org/" + "hf_" + "a" * 30}
    blocks = method_blocks("grpo") | {"train": {"max_steps": 1}}
    blocks["grpo"]["rewards"] = [{"name": "judge.py:judge", "args": secrets}]
    run = Run(tiny(), **blocks)
    assert run.steps[0]["reward"] == len("open sesame")
    written = b"".join(file.read_bytes() for file in run.folder.rglob("*") if file.is_file())
    assert not any(secret in written for secret in (b"sesame", b"letmein", b"hf_aaa"))
    with pytest.raises(UserError, match=r"(?s)did not store it.*args\.api_key="):
        load_recipe(run.folder / "recipe.yaml")
    assert ft.run(recipe_for(tiny(), **blocks), overwrite=True).status == "finished"
