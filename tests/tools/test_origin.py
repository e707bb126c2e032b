"""A run knows what it stands on, and damage to its folder gives a message."""

import json
import os
import random
import shutil
from pathlib import Path

import pytest

from ft import UserError
from ft.engine.core.events import Evaluated
from ft.engine.model import lineage
from ft.engine.store import checksums
from ft.engine.store.identity import changed_keys
from ft.errors import RunError
from ft.recipes.schema import Model
from tests.processes import write_recipe
from tests.shipping import command, refusal
from tests.support import Run, Stored, job_for, method_blocks, recipe_for, write_jsonl

ONE_STEP = {"train": {"max_steps": 1}, "data": {"eval": 0.2}}
CHAT, EVAL = ("--prompt", "Hi", "--max-new-tokens", 1), ("--limit", 1, "--max-new-tokens", 1)


def flip(file, at=-5, bits=1):
    content = bytearray(Path(file).read_bytes())
    content[at] ^= bits
    Path(file).write_bytes(content)


def edit_record(folder, **fields):
    record = Stored(folder).record | fields
    Path(folder, "run.json").write_text(json.dumps({key: value for key, value in record.items() if value is not None}))


def test_every_command_refuses_a_run_whose_base_was_trained_again(tiny):
    Run(tiny(), lora=False, output="a", **ONE_STEP)
    Run("a", output="b", **ONE_STEP)
    assert "changed" not in command("chat", "b", *CHAT).output
    Run(tiny(), lora=False, output="a", train={"max_steps": 2})
    for arguments in (("chat", "b", *CHAT), ("eval", "b", *EVAL), ("export", "b"), ("export", "b", "--checkpoint", 1)):
        message = refusal(*arguments)
        assert all(part in message for part in ("a/model: this base model has changed", "--accept-changes"))
    assert "has changed" in command("export", "b", "--accept-changes").output
    with pytest.raises(UserError, match="base model has changed"):
        job_for("b")
    with pytest.raises(UserError, match="differs in the model"):
        Run("a", overwrite=False, output="b", **ONE_STEP)
    edit_record("b", origin=None)  # as format 1 first had it
    assert "has changed" in command("chat", "b", *CHAT).output


def test_the_adapter_under_a_run_is_held_to_its_checksum(tiny):
    Run(tiny(), output="a", **ONE_STEP)
    Run("a", output="b", **ONE_STEP)
    flip("a/model/adapter_model.safetensors")
    for blocks in ({"base": "a"}, {"base": tiny(), "lora": {"start_from": "a"}}):
        with pytest.raises(UserError, match=r"adapter_model\.safetensors does not match its checksum"):
            job_for(**blocks)
    assert "this adapter has changed" in refusal("eval", "b", *EVAL)
    assert "this adapter has changed" in refusal("chat", "b", "--base", *CHAT)
    assert "this adapter has changed" in command("chat", "b", *CHAT).output  # its answer does not depend on it
    shutil.rmtree("a")
    assert "started from is gone" in refusal("chat", "b", "--base", *CHAT)
    command("chat", "b", "--base", "--accept-changes", *CHAT)


def test_a_remembered_checksum_sees_a_write_that_kept_the_size_and_the_date(monkeypatch):
    monkeypatch.setattr(checksums, "_SLOW_TO_READ", 0)
    (file := Path("weights")).write_bytes(bytes(9))
    before, dates = checksums.remembered_checksum(file), file.stat()
    while file.stat().st_ctime_ns == dates.st_ctime_ns:
        flip(file, bits=random.randrange(1, 255))
        os.utime(file, ns=(dates.st_atime_ns, dates.st_mtime_ns))
    assert checksums.remembered_checksum(file) == checksums.checksum(file) != before


def test_a_model_on_the_hub_is_loaded_at_the_commit_that_was_trained_on(monkeypatch):
    record = {"origin": {"base": {"name": "a/b", "commit": "c" * 40, "sha256": None}}}
    check = lineage.Lineage(Path("run"), record, False, print).checked_base
    monkeypatch.setattr(lineage, "cached_commit", lambda *_: "d" * 40)
    with pytest.raises(UserError, match="commit cccccccccccc, which cannot be fetched"):
        check(Model(name="a/b"))
    monkeypatch.setattr(lineage, "hf_hub_download", lambda *_, **__: "")
    assert check(Model(name="a/b")).revision == "c" * 40


def test_a_key_that_is_newer_than_a_run_counts_as_its_default():
    before, now = {"train": "block"}, {"train": "block", "train.router_loss": 0.0, "train.min_learning_rate": 1e-5}
    assert changed_keys(before, now) == {"train.min_learning_rate": 0}


def test_an_emptied_record_is_named_and_restored(tiny):
    expected = Run(tiny()).outcome
    Path("run/run.json").write_text("")
    assert "run.json: this file is damaged" in refusal("chat", "run")
    run = Run(tiny(), overwrite=False)
    assert (run.outcome, run.record["status"], "is restored" in run.notices) == (expected, "finished", True)
    Path("run/run.json").write_text("")
    shutil.rmtree("run/checkpoints")
    with pytest.raises(UserError, match=r"(?s)is damaged.*--overwrite"):
        Run(tiny(), overwrite=False)
    assert Run(tiny()).record["status"] == "finished"


def test_a_damaged_best_checkpoint_is_found_before_the_first_step(tiny, monkeypatch):
    monkeypatch.setattr("ft.engine.train.supervisor.Evaluated", lambda step, *_: Evaluated(step, abs(step - 1)))
    train = {"ship": "best", "eval_every": 1}
    Run(tiny(), data={"eval": 0.2}, train=train | {"max_steps": 2})
    flip("run/checkpoints/step-000001/weights.safetensors")
    with pytest.raises(UserError, match=r"(?s)step 1, which is the best so far, is damaged.*train.ship=last"):
        Run(tiny(), overwrite=False, data={"eval": 0.2}, train=train | {"max_steps": 4})
    assert len(Stored().steps) == 2


@pytest.mark.parametrize("seed", range(int(os.environ.get("FT_TEST_SEEDS", "1"))))
def test_a_changed_byte_gives_a_message_in_weights_and_no_traceback_anywhere(tiny, seed):
    def outcome(*arguments):
        try:
            return command(*arguments).output
        except (UserError, RunError) as error:
            return f"refused: {error}"

    recipe, chance = write_recipe(recipe_for(tiny(), **ONE_STEP)), random.Random(seed)
    command("run", recipe)
    command("eval", "run", *EVAL)
    shutil.move("run", "sound")
    for file in sorted(path for path in Path("sound").rglob("*") if path.is_file() and path.stat().st_size):
        shutil.rmtree("run", ignore_errors=True)
        shutil.copytree("sound", "run")
        flip(Path("run", *file.parts[1:]), chance.randrange(file.stat().st_size), 1 << chance.randrange(8))
        outcome("report", "run")
        if "model" in file.parts:
            said = " ".join(outcome("chat", "run", *CHAT).split())
            is_refused = said.startswith("refused") and ("run/model" in said or "the chat template fails" in said)
            assert "not as the run left it" in said or is_refused, file
        elif "checkpoints" in file.parts:
            assert "no usable checkpoint" in outcome("run", recipe, "train.max_steps=2"), file
        else:
            outcome("export", "run", "--no-check", "--overwrite")
            outcome("run", recipe, "train.max_steps=2")


@pytest.mark.parametrize("method", ["distill", "grpo"])
def test_a_teacher_or_a_reward_model_is_held_to_what_the_run_learned_from(tiny, method):
    own = {} if method == "distill" else method_blocks("reward")
    Run(tiny(), **own, train={"max_steps": 1}, output="asked")
    blocks = method_blocks(method, "asked") | {"train": {"max_steps": 1}}
    blocks["data"] = blocks.get("data", {}) | {"eval": 0.2}
    if method == "grpo":
        blocks["grpo"]["rewards"] = [{"name": "model", "args": {"run": "asked"}}]
    Run(tiny(), **blocks)
    assert "changed" not in command("eval", "run", *EVAL).output
    flip("asked/model/adapter_model.safetensors")
    with pytest.raises(UserError, match=r"(?s)does not match its checksum.*--accept-changes"):
        job_for(tiny(), **blocks)
    assert "--accept-changes" in refusal("eval", "run", *EVAL)
    Run(tiny(), **own, train={"max_steps": 2}, output="asked")
    assert "has changed since the run" in refusal("eval", "run", *EVAL)
    assert "has changed since the run" in command("eval", "run", *EVAL, "--accept-changes").output
    with pytest.raises(UserError, match=r"differs in the (teacher|`model` reward) \([^()]*\)\n"):
        Run(tiny(), overwrite=False, **blocks)


@pytest.mark.parametrize("name", ["adapter_model.safetensors", "chat_template.jinja"])
def test_every_command_refuses_a_model_with_a_block_of_zeros(moved, name):
    with (moved / "model" / name).open("r+b") as file:
        file.seek(-30, os.SEEK_END)
        file.write(bytes(30))
    rows = "--data", write_jsonl("rows.jsonl", [{"ticket": "pay"}])
    for action, *options in (
        *(("chat", *CHAT), ("eval", *EVAL), ("export",), ("serve", "--port", 0)),
        *(("predict", *rows, "--out", "out.csv"), ("audit", "--out", "out.csv")),
    ):
        assert f"{name} does not match its checksum" in refusal(action, moved, *options)
    with pytest.raises(UserError, match="does not match its checksum"):
        job_for(moved)
