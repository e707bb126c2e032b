"""Processes that ft starts itself, and those of torchrun and Slurm."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest
import torch
import yaml

import ft
from ft import UserError
from ft.engine.core.events import Stepped
from ft.engine.parallel.environment import Launch, find_launch
from tests.faults import count_tokenizing
from tests.processes import Ft, free_port, run_ranks, steps_taken, wait_until, write_recipe
from tests.support import Run, Stored, method_blocks, recipe_for

CPU = {"device": "cpu"}
_FAULTY_REWARD = """
from pathlib import Path
def odd(completion_ids, **_):
    if Path("fail").exists():
        raise ValueError("the judge is asleep")
    return [sum(x) % 7 for x in completion_ids]
"""


def workers_of(process):
    return psutil.Process(process.process.pid).children(recursive=True)


def are_gone(workers):
    return not psutil.wait_procs([each for each in workers if each.is_running() and each.status() != "zombie"], 10)[1]


def test_ctrl_c_saves_and_a_dead_process_ends_them_all(tiny):
    write_recipe(recipe_for(tiny(), engine=CPU | {"processes": 2}, train={"max_steps": 5000, "save_every": 5}))
    process = Ft("run", "recipe.yaml")
    wait_until(lambda: steps_taken() >= 3)
    workers = workers_of(process)
    process.signal(signal.SIGINT)
    assert process.wait(60) == 130, process.output
    stopped = Stored()
    assert (stopped.record["status"], stopped.checkpoints[-1]) == ("stopped", steps_taken())
    assert process.output.count("Plan (") == process.output.count("the same command again") == 1
    assert are_gone(workers)
    Run(tiny(), engine=CPU, output="alone").assert_equals(stopped.history[:3])

    process = Ft("run", "recipe.yaml", "engine.parallel=fsdp")
    wait_until(lambda: steps_taken() > len(stopped.steps))
    workers = workers_of(process)
    next(each for each in workers if each.environ().get("RANK") == "1").kill()
    assert process.wait(60) == 1
    assert process.output.count("Process 1 was ended by SIGKILL") == 1
    assert "Traceback" not in process.output
    assert (Stored().record["status"], are_gone(workers)) == ("failed", True)


def test_one_processs_error_is_raised_once_in_python(tiny):
    blocks = method_blocks("grpo") | {"engine": CPU | {"processes": 2}, "train": {"max_steps": 5000}}
    Path("rewards.py").write_text(_FAULTY_REWARD)
    workers = []

    def break_the_reward(event):
        if isinstance(event, Stepped) and event.step == 1:
            workers.extend(each for each in psutil.Process().children() if "ft.engine.train.worker" in each.cmdline())
            Path("fail").touch()

    with pytest.raises(Exception, match="the judge is asleep"):
        Run(tiny(), on=break_the_reward, **blocks)
    assert (len(workers), are_gone(workers), Stored().record["status"]) == (2, True, "failed")


def test_two_torchrun_agents_stand_for_two_machines(tiny):
    """Each has its own working folder and cache, so only the first can see the run folder."""
    recipe, port = recipe_for(tiny("sixes"), engine=CPU | {"parallel": "fsdp"}), free_port()
    alone = Run(tiny("sixes"), engine=CPU, output="alone")
    machines = [Path("first"), Path("second")]
    machines[0].mkdir()
    Run(tiny("sixes"), engine=CPU, train={"max_steps": 1}, output="first/run")
    agents = []
    for index, machine in enumerate(machines):
        machine.mkdir(exist_ok=True)
        write_recipe(recipe, machine / "recipe.yaml")
        job = ["--nnodes=2", f"--node-rank={index}", "--master-addr=127.0.0.1", f"--master-port={port}"]
        environment = {**os.environ, "FT_CACHE_DIR": str(machine.absolute() / "cache"), "GLOO_SOCKET_IFNAME": "lo"}
        command = [sys.executable, "-m", "torch.distributed.run", *job, "-m", "ft", "run", "recipe.yaml"]
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        agents.append(subprocess.Popen(command, cwd=machine, env=environment, **options))
    try:
        outputs = [agent.communicate(timeout=240)[0] for agent in agents]
    finally:
        for agent in agents:
            agent.kill()
    assert [agent.returncode for agent in agents] == [0, 0], outputs
    Stored("first/run").assert_equals(alone.history)
    assert Stored("first/run").plan["processes"] == 2
    assert ["Finished" in output for output in outputs] == [True, False]
    assert not Path("second/run").exists()


@contextmanager
def training_again():
    try:
        yield
    finally:
        ft.run({**yaml.safe_load(Path("recipe.yaml").read_text()), "output": "again"})


def test_a_script_trains_twice_under_one_launcher(tiny):
    run_ranks(2, "run", write_recipe(recipe_for(tiny(), engine=CPU, train={"max_steps": 1})), during=training_again)
    assert Stored("again").history == Stored("run").history and Stored("again").plan["processes"] == 2


def test_slurm_starts_processes_that_find_each_other_and_tokenize_once(tiny):
    job = {"SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NODELIST": "127.0.0.1", "MASTER_PORT": str(free_port())}
    write_recipe(recipe_for(tiny(), engine=CPU))
    places = [{"SLURM_PROCID": rank, "SLURM_LOCALID": rank, "log": f"{rank}.log"} for rank in "01"]
    tasks = [Ft("run", "recipe.yaml", before=count_tokenizing, **job, **place) for place in places]
    assert [task.wait() for task in tasks] == [0, 0], tasks[0].output
    assert (Stored().plan["processes"], Stored().plan["parallel"], Path("tokenized").read_text()) == (2, "ddp", "x")


@pytest.mark.parametrize(
    ("environment", "place"),
    [
        ({}, None),
        ({"WORLD_SIZE": "1", "RANK": "0"}, None),
        ({"SLURM_NTASKS": "8", "SLURM_PROCID": "0", "SLURM_JOB_ID": "1"}, None),
        (
            {"SLURM_STEP_NUM_TASKS": "16", "SLURM_STEP_NUM_NODES": "2", "SLURM_PROCID": "9", "SLURM_LOCALID": "1"}
            | {"SLURM_STEP_NODELIST": "gpu-a[03,07-09],other", "SLURM_JOB_ID": "4711"},
            Launch(9, 16, 1, 8, "gpu-a03", 24711),
        ),
        (
            {"SLURM_STEP_NUM_TASKS": "2", "SLURM_PROCID": "1", "WORLD_SIZE": "16", "RANK": "9", "LOCAL_RANK": "1"}
            | {"LOCAL_WORLD_SIZE": "8", "MASTER_ADDR": "first", "MASTER_PORT": "5"},
            Launch(9, 16, 1, 8, "first", 5),
        ),
    ],
)
def test_what_the_launchers_variables_mean(environment, place):
    assert find_launch(environment) == place


def test_half_a_launchers_variables_are_refused():
    with pytest.raises(UserError, match="MASTER_ADDR"):
        find_launch({"WORLD_SIZE": "2", "RANK": "0"})


@pytest.mark.gpu
@pytest.mark.parametrize("parallel", ["ddp", "fsdp", "tensor"])
def test_nccl(tiny, parallel):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    blocks = method_blocks("dpo") | {"train": {"batch_size": 9, "max_steps": 3}}
    alone = Run(tiny("sixes"), engine={"processes": 1}, output="alone", **blocks)
    Run(tiny("sixes"), engine={"processes": 2, "parallel": parallel}, **blocks).assert_equals(alone.history)
