"""However a run is told to end, and whatever a reward does, finished steps are saved and the status is true."""

import asyncio
import os
import signal
import sys
import time
from functools import partial
from pathlib import Path

import pytest

from ft import UserError
from ft.engine.core import stop
from ft.engine.core.events import Stepped
from ft.engine.core.task import Task
from ft.engine.data.render import Renderer
from ft.engine.methods.rewards import patience
from ft.engine.methods.rewards.functions import Rewards
from ft.engine.methods.rewards.patience import Patience
from ft.engine.methods.rewards.rollout import Rollout
from ft.engine.train.step import Stepper
from ft.errors import RunError
from ft.recipes.methods import Reward
from tests.engine.data.rows import CHATML, Loaded
from tests.processes import Ft, start_ranks, steps_taken, wait_until, write_recipe
from tests.support import Run, Stored, method_blocks, recipe_for

ATTEMPT = [Rollout("rows.csv:2", "Q", {}, "7", [1])]
FAULTY = """
import os, re, sys, time
def odd(completion_ids, trainer_state, **_):
    if trainer_state.global_step == 2 and not os.path.exists("mended"):
        open("reached", "w").close()
        {}
    return [sum(x) % 7 for x in completion_ids]
"""
DEAF = "while True:\n            try: time.sleep(9)\n            except BaseException: pass"


def grpo_with(fault, **settings):
    blocks = method_blocks("grpo")
    Path("rewards.py").write_text(FAULTY.format(fault))
    return blocks | {"grpo": blocks["grpo"] | settings, "train": {"batch_size": 3}}


def ending():
    return Stored().record["status"], Stored().checkpoints


def close_the_output():
    reader, writer = os.pipe()
    os.close(reader)
    for descriptor in (1, 2):
        os.dup2(writer, descriptor)
    sys.stdout, sys.stderr = os.fdopen(1, "w"), os.fdopen(2, "w")  # the old ones take themselves for files


def be_impatient():
    from ft.engine.methods.rewards import watchdog

    stop._SECONDS_FOR_THREADS = watchdog._STUCK_SECONDS = patience._SECONDS_AFTER_A_STOP = 0.3


@pytest.mark.parametrize(("number", "before"), [(signal.SIGHUP, None), (signal.SIGINT, close_the_output)])
def test_a_lost_terminal_and_ctrl_c_under_tee_save_the_run(tiny, number, before):
    process = Ft("run", write_recipe(recipe_for(tiny(), train={"max_steps": 9000})), before=before)
    wait_until(lambda: steps_taken() >= 2)
    process.signal(number)
    assert process.wait() == 128 + number
    assert ending() == ("stopped", [steps_taken()])


def test_a_closed_output_costs_no_work(tiny):
    assert Ft("run", write_recipe(recipe_for(tiny())), before=close_the_output).wait() == 0
    assert ending() == ("finished", [3])


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("raise KeyError('x')", "`odd` raised KeyError"),
        ("raise type('Mute', (Exception,), {'__str__': None})", "`odd` raised Mute"),
        ("sys.exit(0)", r"`odd` called `exit\(0\)`"),
        ("time.sleep(600)", "`odd` gave no answer"),
        ("re.match('(a+)+$', 'a' * 60 + 'b')", "`odd` gave no answer"),
    ],
)
def test_a_faulty_reward_costs_only_its_own_step(tiny, fault, message):
    blocks = grpo_with(fault, timeout=0.5)
    with pytest.raises(UserError, match=message):
        Run(tiny(), **blocks)
    assert ending() == ("failed", [2])
    if "KeyError" in fault:
        Path("mended").touch()
        resumed = Run(tiny(), overwrite=False, **blocks | {"grpo": blocks["grpo"] | {"timeout": "1m"}})
        assert resumed.history == Run(tiny(), output="unbroken", **blocks).history


@pytest.mark.parametrize("fault", ["time.sleep(600)", DEAF], ids=["sleeping", "deaf"])
def test_a_signal_is_heard_while_a_reward_hangs(tiny, fault):
    process = Ft("run", write_recipe(recipe_for(tiny(), **grpo_with(fault))), before=be_impatient)
    wait_until(Path("reached").exists)
    process.signal(signal.SIGTERM)
    assert process.wait(60) == 143
    assert ending() == ("stopped", [2])


def test_a_thread_that_a_reward_leaves_running_does_not_keep_ft(tiny):
    blocks = grpo_with("import threading; threading.Thread(target=time.sleep, args=[600]).start()")
    assert Ft("run", write_recipe(recipe_for(tiny(), **blocks)), before=be_impatient).wait(60) == 0
    assert (Path("reached").exists(), Stored().record["status"]) == (True, "finished")


def test_all_processes_save_when_a_reward_fails(tiny):
    recipe = recipe_for(tiny(), **grpo_with("raise KeyError('x')"), engine={"device": "cpu"})
    ranks = start_ranks(2, "run", write_recipe(recipe))
    assert [rank.wait() for rank in ranks] == [2, 2]
    assert "`odd` raised KeyError" in ranks[0].output
    assert ending() == ("failed", [2])


def test_running_out_of_memory_for_good_saves_the_steps_before(tiny, monkeypatch):
    def run_out(event):
        if isinstance(event, Stepped) and event.step == 2:
            monkeypatch.setattr(Stepper, "_forward_backward", lambda *_: bytearray(sys.maxsize))

    with pytest.raises(RunError, match="out of memory"):
        Run(tiny(), on=run_out, train={"max_steps": 6})
    assert ending() == ("failed", [steps_taken()])


def test_async_rewards_share_one_loop_and_run_side_by_side():
    loops, meeting = set(), asyncio.Barrier(2)

    async def meet(completions):
        loops.add(asyncio.get_running_loop())
        await meeting.wait()
        return [1]

    rewards = Rewards([Reward(name=meet), Reward(name=meet)], Patience(timeout=30))
    assert [rewards(ATTEMPT, {}).tolist() for _ in range(2)] == [[[1, 1]]] * 2
    assert len(loops) == 1


def test_without_a_limit_a_slow_reward_gets_a_warning(monkeypatch):
    def slow(completions):
        while not said:
            time.sleep(0.01)
        return [1]

    monkeypatch.setattr(patience, "_SECONDS_BEFORE_A_WARNING", 0)
    Rewards([Reward(name=slow)], Patience(report=(said := []).append))(ATTEMPT, {})
    assert "`slow` has been running" in said[0].text


def test_a_reward_gets_the_calls_of_a_row_with_tools_beside_the_text():
    tool = {"name": "order", "description": "Orders.", "parameters": {"type": "object", "properties": {}}}
    rows = Loaded([{"prompt": "Q", "tools": [tool]}, {"prompt": [{"role": "user", "content": "Q"}]}], CHATML, "grpo")
    text = '<tool_call>\n{"name": "order", "arguments": {"size": 3}}\n</tool_call>'
    read = partial(Rollout.of, Renderer(CHATML, Task()), "", prompt=[], tokens=CHATML.encode(text + "<|im_end|>"))
    row = rows.rows.original(0) | {"prompt": rows.rows.original(1)["prompt"]}
    calls = [{"type": "function", "function": {"name": "order", "arguments": {"size": 3}}}]
    assert read(row).completion == [{"role": "assistant", "content": text, "tool_calls": calls}]
    assert read(rows.rows.original(1)).completion == [{"role": "assistant", "content": text}]
