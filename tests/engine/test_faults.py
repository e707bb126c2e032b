"""Real signals to real processes, and a fault at each write of a save."""

import errno
import itertools
import os
import shutil
import signal
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors import SafetensorError

from ft import UserError
from ft.engine.core.events import Stepped
from ft.engine.store.folder import RunFolder
from ft.errors import RunError
from tests.faults import before_each_change, hang_in_step
from tests.processes import Ft, steps_taken, wait_until, write_recipe
from tests.support import Run, Stored, job_for, recipe_for

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="only a CPU repeats itself bit for bit")
LONG = {"max_steps": 60, "shuffle": True, "save_every": 7}


def started(tiny, **options):
    process = Ft("run", write_recipe(recipe_for(tiny(), train=LONG)), **options)
    wait_until(lambda: steps_taken() >= 9)
    return process


def test_signals_stop_cleanly_and_kill_loses_only_the_steps_since_a_checkpoint(tiny):
    assert Ft("run", write_recipe(recipe_for(tiny(), train=LONG)), "output=unbroken").wait() == 0
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGKILL):
        enough, process = steps_taken() + 9, Ft("run", "recipe.yaml")
        wait_until(lambda enough=enough: steps_taken() >= enough)
        process.signal(number)
        assert process.wait() == (-number if number == signal.SIGKILL else 128 + number)
        if number != signal.SIGKILL:
            assert (Stored().record["status"], Stored().checkpoints[-1]) == ("stopped", steps_taken())
            assert "run the same command again" in process.output
        assert "Traceback" not in process.output
    assert Ft("run", "recipe.yaml").wait() == 0
    assert Stored().outcome == Stored("unbroken").outcome


def test_a_live_run_keeps_others_out_and_a_second_ctrl_c_leaves_at_once(tiny):
    process = started(tiny, before=partial(hang_in_step, 10))
    with pytest.raises(UserError, match="another run"):
        Run(tiny(), train=LONG)
    process.signal(signal.SIGINT)
    wait_until(lambda: "second Ctrl-C" in process.output)
    process.signal(signal.SIGINT)
    assert process.wait(30) == 130
    assert (Stored().record["status"], Stored().checkpoints) == ("stopped", [7])
    assert len(Run(tiny(), overwrite=False, train=LONG).steps) == 60


def test_exit_statuses_of_a_failure_and_of_a_refusal(tiny):
    process = Ft("run", write_recipe(recipe_for(tiny(), lora=False, train={"learning_rate": 1e38})))
    assert process.wait() == 1
    assert "chats.jsonl:5" in process.output
    assert "Traceback" not in process.output
    assert Ft("run", "recipe.yaml", "train.seed=1").wait() == 2


SECOND_START = {"max_steps": 2, "save_every": 1, "keep_checkpoints": 1}


@pytest.fixture
def unharmed(tiny):
    """The next start resumes from step 1, saves step 2 in place of it, and replaces the model. This is its outcome."""
    Run(tiny(), train=SECOND_START | {"max_steps": 1})
    shutil.copytree("run", "before")
    return Run(tiny(), train=SECOND_START, output="unbroken").outcome


def copy_every_state(states):
    """What a kill at this moment would leave."""

    def copy(needs_room):
        files = {str(file): file.is_file() and file.read_bytes() for file in Path("run").rglob("*")}
        if files not in states.values():
            states[shutil.copytree("run", f"state-{len(states)}")] = files

    return copy


def test_a_kill_before_any_write_loses_no_checkpoint(tiny, unharmed):
    with before_each_change(Path("run").absolute(), copy_every_state(states := {})):
        Run(tiny(), overwrite=False, train=SECOND_START)
    assert len(states) > 25
    for state in states:
        assert [each.damage() for each in RunFolder(Path(state)).checkpoints] in ([None], [None, None])
        run = Run(tiny(), overwrite=False, train=SECOND_START, output=state)
        assert (run.outcome, run.checkpoints) == (unharmed, [2])
        assert not [*run.folder.rglob("*.partial"), *run.folder.rglob("*.old")]


def test_a_kill_while_overwriting_never_mixes_two_runs(tiny, unharmed):
    other = {"max_steps": 1, "seed": 1}
    with before_each_change(Path("run").absolute(), copy_every_state(states := {})):
        expected = Run(tiny(), train=other).outcome
    for state in list(states)[:9]:
        if Stored(state).record["id"] != Stored("before").record["id"]:
            assert Run(tiny(), overwrite=False, train=other, output=state).outcome == expected


def test_a_disk_that_fills_at_any_write_loses_no_checkpoint(tiny, unharmed):
    for room in itertools.count():
        shutil.rmtree("run")
        shutil.copytree("before", "run")
        writes = itertools.count()

        def fill(needs_room, writes=writes, room=room):
            if needs_room and next(writes) >= room:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

        try:
            with before_each_change(Path("run").absolute(), fill):
                Run(tiny(), overwrite=False, train=SECOND_START)
            break
        except RunError as error:
            message = str(error)
        intact = [each.path for each in RunFolder(Path("run").absolute()).checkpoints if not each.damage()]
        assert "No space left" in message
        assert any(f"{path} is intact" in message for path in intact)
        assert Run(tiny(), overwrite=False, train=SECOND_START).outcome == unharmed
    assert room > 15


@pytest.mark.parametrize("kind", [SafetensorError, Exception])
def test_an_error_of_a_librarys_own_writer_is_explained_too(tiny, monkeypatch, kind):
    def fail_from_now_on(event):
        def full(*_, **__):
            raise kind("I/O error: No space left on device (os error 28)")

        if isinstance(event, Stepped) and event.step == 2:
            monkeypatch.setattr("peft.PeftModel.save_pretrained", full)

    with pytest.raises(RunError, match=r"No space left.*step-000001 is intact"):
        Run(tiny(), on=fail_from_now_on, train={"save_every": 1, "keep_checkpoints": 1})


def test_too_little_disk_and_a_read_only_folder_are_refused_before_the_weights_load(tiny, monkeypatch):
    monkeypatch.setattr("ft.engine.train.training.load_for_training", lambda *_: pytest.fail("loaded"))
    monkeypatch.setattr(RunFolder, "free_bytes", lambda self: 10**6)
    with pytest.raises(UserError, match=r"(?s)the disk has 1 MB free.*keep_checkpoints"):
        Run(tiny())

    def read_only(path, *args, make=Path.mkdir, **kwargs):
        if path.absolute().is_relative_to(Path.cwd()):
            raise OSError(errno.EROFS, os.strerror(errno.EROFS))
        make(path, *args, **kwargs)

    monkeypatch.setattr(Path, "mkdir", read_only)
    with pytest.raises(UserError, match="cannot write the run folder: Read-only"):
        Run(tiny())


def test_damaged_tokens_in_the_cache_are_made_again(tiny):
    expected = job_for(tiny()).corpus.train.sides(0)[0][0].tokens.tolist()
    (file,) = Path(".cache/tokens").glob("*/tokens")
    file.write_bytes(bytes(file.stat().st_size))
    assert job_for(tiny()).corpus.train.sides(0)[0][0].tokens.tolist() == expected
