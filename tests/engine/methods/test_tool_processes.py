"""Whatever a tool does touches only its call, or its episode if it takes the environment with it."""

import enum
import functools
import math
import os
import signal
import sqlite3
import threading
from pathlib import Path

import psutil
import pytest

from ft import UserError
from ft.engine.methods.episodes.calls import Caller
from ft.engine.methods.episodes.processes import pool, worker
from ft.engine.methods.episodes.toolbox import Toolbox
from ft.engine.methods.rewards.functions import Rewards
from ft.recipes.methods import Grpo, Reward
from ft.tools.tiny import save_calling_model
from tests.engine.methods.test_episodes import call, play, replies
from tests.processes import Ft, wait_until, write_recipe
from tests.support import recipe_for

CODE = '''
import asyncio, contextlib, enum, io, os, random, re, signal, sqlite3, subprocess, sys, threading, time

def run(code: str) -> str:
    """Runs code.

    Args:
        code: An expression.
    """
    return eval(code)

async def blocking(seconds):
    time.sleep(seconds)
    return "awake"

def captured(text):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        print(text, end="")
        time.sleep(0.06)
    return output.getvalue()

class Unspeakable(Exception):
    def __str__(self):
        raise ValueError

def fail(error):
    raise error

def children(then="0"):
    """Starts a child, and an orphan in a session of its own."""
    ids = [os.getpid(), subprocess.Popen(["sleep", "600"]).pid]
    ids.append(int(subprocess.check_output("sleep 600 >/dev/null & echo $!", shell=True, start_new_session=True)))
    with open("ids", "a") as file:
        print(*ids, file=file)
    return eval(then)

class State(enum.Enum):
    OPEN = 1

class Ledger:
    def __init__(self):
        self.database = sqlite3.connect(":memory:")

    def reset(self):
        self.count, self.state = 0, State.OPEN
        return f" {random.random()}"

    def step(self, code: str) -> str:
        """Counts, and runs code.

        Args:
            code: An expression.
        """
        self.count += 1
        return eval(code) or self.stored()

    def _query(self):
        return self.database.execute("select ?", [self.count]).fetchone()[0]

    stored = property(lambda self: self._query)

    async def _later(self):
        return self.count
'''
THREAD = "threading.Thread(target=time.sleep, args=[600], daemon=True).start()"
ENDED = "{'error': \"The tool's process ended.\"}"


def tools(more=""):
    Path("code.py").write_text(CODE + more)
    return {"tools": [f"{Path.cwd()}/code.py:run"], "timeout": 1}


def ledger(more=""):
    return tools(more) | {"environment": f"{Path.cwd()}/code.py:Ledger"}


def answers(toolbox, *turns, seconds=1):
    """The replies to each turn's expressions, which all start together."""
    row, caller, done = {"columns": {}}, Caller(toolbox.pool, seconds), {}
    calls = [[{"function": {"name": "run", "arguments": {"code": code}}} for code in turn] for turn in turns]
    new = {at: (toolbox.open("rows:1", row, (at,)), each) for at, each in enumerate(calls)}
    while len(done) < len(turns):
        done |= caller.exchange(new, is_idle=True)
        new = {}
    return [[reply.text for reply in done[at]] for at in range(len(turns))]


def running(file="ids"):
    def is_running(number):
        try:
            return psutil.Process(number).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return list(filter(is_running, map(int, Path(file).read_text().split())))


@pytest.fixture(params=["forked", "new interpreters on pipes"])
def toolbox(request, monkeypatch):
    """The second kind is what macOS and Windows get."""
    is_forked = request.param == "forked"
    monkeypatch.setattr(worker, "_USES_SOCKETS", is_forked)
    made = Toolbox(Grpo(**tools("" if is_forked else THREAD.replace("600", "5"))), {})
    assert bool(made.pool._template) == is_forked
    yield made
    made.end_processes()


def test_a_faulty_call_touches_no_other(toolbox):
    late = "{'error': 'The tool gave no answer in 1 seconds.'}"
    faults = {
        "re.match('(a+)+$', 'a' * 60 + 'b')": late,
        "sum(range(10**12))": late,
        "blocking(600)": late,
        "os._exit(0)": ENDED,
        "os.killpg(0, 9)": ENDED,
        "sys.exit(3)": "{'error': '3'}",
        "fail(Unspeakable())": "{'error': 'Unspeakable'}",
        "input()": "{'error': 'EOF when reading a line'}",
        "os.write(1, b'x') and '\\udc80'": "?",
        "signal.alarm(0) + signal.signal(signal.SIGALRM, signal.SIG_DFL)": "0",
        "'torch' in sys.modules or 'pydantic' in sys.modules": "False",
    }
    got = answers(toolbox, *([code, "blocking(0)"] for code in faults))
    assert got == [[reply, "awake"] for reply in faults.values()]
    assert answers(toolbox, ["captured('a')"], ["captured('b')"]) == [["a"], ["b"]]


def test_a_timeout_ends_all_that_the_call_started_and_closing_ends_the_rest(toolbox):
    answers(toolbox, ["children('time.sleep(600)')"], seconds=0.5)
    wait_until(lambda: not running(), 10)
    answers(toolbox, ["children()", "children('os._exit(1)')"], seconds=30)
    toolbox.end_processes()
    assert not running()
    assert answers(toolbox, ["1"]) == [["1"]]


def test_only_a_stray_thread_costs_its_worker(capfd):
    toolbox = Toolbox(Grpo(**tools()), {})
    pooled = "asyncio.to_thread(print, 'hello')"
    ((first, _, same, _, other),) = answers(toolbox, ["os.getpid()", pooled, "os.getpid()", THREAD, "os.getpid()"])
    assert first == same != other
    assert capfd.readouterr() == ("", "hello\n")


def test_calls_take_turns_when_memory_is_short_and_the_wait_is_no_timeout(monkeypatch):
    monkeypatch.setattr(pool, "host_memory", lambda: (0, 0))
    got = answers(Toolbox(Grpo(**tools()), {}), *[["time.sleep(0.15) or os.getpid()"]] * 4, seconds=0.5)
    assert got == [got[0]] * 4 and got[0][0].isdecimal()
    with pytest.raises(UserError, match="1 more environments need a process each"):
        play(["Done."], ["Done."], **ledger())


def test_a_file_that_opens_a_connection_is_loaded_by_each_worker():
    toolbox = Toolbox(Grpo(**tools("database = sqlite3.connect('a.db'); loader = os.getpid()")), {})
    assert answers(toolbox, ["loader == os.getpid() and database.execute('select 7').fetchone()"]) == [["(7,)"]]


def scores(episodes, *functions):
    rewards = Rewards([Reward(name=each) for each in functions])
    rollouts = [each.rollout("rows:1", {"prompt": "Go.", "chat": "Go.", "columns": {}}) for each in episodes]
    return rewards(rollouts, {}).T.tolist()


def test_an_environment_runs_each_call_once_and_rewards_read_it_even_when_it_is_lost():
    def script(code):
        return [call("step", code="0"), call("step", code=code), call("step", code="0"), call("run", code="7"), "Done."]

    def count(environments):
        assert all(each.state.name == "OPEN" and not hasattr(each, "other") for each in environments)
        return [vars(each)["count"] for each in environments]

    def stored(environments):
        return [sum(row[0] for row in each.database.execute("select ?", [each._query()])) for each in environments]

    async def later(environments):
        return [await each._later() for each in environments]

    episodes = play(script("0"), script("os._exit(0)"), script("9**9**9"), **ledger())
    whole, crashed, late = map(replies, episodes)
    assert (whole, crashed[:2], crashed[3]) == (["1", "2", "3", "7"], ["1", ENDED], "7")
    assert "no answer" in late[1] and "earlier call ended the environment" in late[2]
    assert scores(episodes, count, later) == [[3, 1, 1]] * 2
    assert scores(episodes, count, stored) == [pytest.approx([3, math.nan, math.nan], nan_ok=True)] * 2


def test_each_episode_draws_its_own_numbers_whichever_worker_it_gets():
    toolbox, row = Toolbox(Grpo(**ledger()), {}), {"prompt": "Go.", "columns": {}}
    first = [toolbox.open("", row, (key,)) for key in (1, 2)]
    toolbox.close_all()
    again = [toolbox.open("", row, (key,)) for key in (2, 1)]
    assert [each.environment for each in again] == [each.environment for each in first]
    assert again[1].observation == first[0].observation != first[1].observation == again[0].observation


def test_closures_and_local_classes_go_to_the_workers_and_come_back_as_themselves():
    lock, factor = threading.Lock(), 3

    class Mood(enum.Enum):
        GLAD = 1

    @functools.cache
    def times(number):
        return factor * number

    class Game:
        __slots__ = ("mood",)

        def reset(self):
            self.mood = Mood.GLAD

        def move(self, number: int) -> int:
            """Moves.

            Args:
                number: Any.
            """
            with lock:
                return times(number) if number else os._exit(0)

    def is_glad(environments):
        return [isinstance(each, Game) and each.mood is Mood.GLAD for each in environments]

    episodes = play(*([call("move", number=number), "Done."] for number in (2, 0)), environment=lambda: Game())
    assert (list(map(replies, episodes)), scores(episodes, is_glad)) == ([["6"], [ENDED]], [[1, 1]])


def test_a_closure_that_cannot_be_sent_is_refused_with_the_fix():
    database = sqlite3.connect(":memory:")
    with pytest.raises(UserError, match=r"(?s)cannot be sent.*sqlite3.Connection.*file.py:name"):
        Toolbox(Grpo(environment=lambda: database), {})


@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, 143), (signal.SIGKILL, -9)])
def test_no_process_outlives_ft(number, status, tmp_path):
    calls = [{"name": "run", "arguments": {"code": f"children('sum(range(10**12))') + {n}"}} for n in range(200)]
    grpo = {"tools": tools()["tools"], "rewards": ["length"], "generations": 2, "max_new_tokens": 12}
    Path("rows.jsonl").write_text('{"prompt": "Go."}\n' * 2)
    blocks = {"model": {"chat_template": "chatml"}, "data": {"train": "rows.jsonl"}, "engine": {"kernels": "off"}}
    base = save_calling_model(tmp_path / "base", calls, num_hidden_layers=1)
    process = Ft("run", write_recipe(recipe_for(base, method="grpo", grpo=grpo, train={"max_steps": 99}, **blocks)))
    wait_until(lambda: Path("ids").exists() or not process.process.is_alive())
    family = psutil.Process(process.process.pid).children(recursive=True)
    Path("family").write_text(" ".join(str(each.pid) for each in family))
    process.signal(number)
    assert process.wait(60) == status
    wait_until(lambda: not running() + running("family"), 10)
