"""Real `ft` processes that start quickly, as forks of a server that has done the imports."""

import gc
import json
import multiprocessing
import os
import signal
import socket
import sys
import time
from contextlib import nullcontext, suppress
from multiprocessing.connection import wait
from pathlib import Path

import yaml

START_METHOD = "forkserver"
_CONTEXT = multiprocessing.get_context(START_METHOD)
_CONTEXT.set_forkserver_preload(["tests.preloaded"])
# The server takes no `sys.path` from us.
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")]))
_kept = []  # the ranks of `run_ranks`, each with its pipe


def write_recipe(recipe, path="recipe.yaml"):
    Path(path).write_text(yaml.safe_dump(json.loads(json.dumps(recipe, default=str))))
    return path


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def _environment(**variables):
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "COLUMNS": "400", **variables}
    environment.pop("TRITON_INTERPRET", None)  # as on a user's CPU; `tensor` would take the interpreter for its head
    return environment


def _main(arguments, environment, log, before):
    import torch

    from ft.cli.app import main

    os.environ.clear()
    os.environ.update(environment)
    torch.set_num_threads(1)
    with open(log, "w") as file:  # noqa: PTH123
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    sys.argv = ["ft", *arguments]
    if before:
        before()
    main()


class Ft:
    """Runs a command. `before` is called in the new process first, and must be importable."""

    def __init__(self, *arguments, before=None, log="ft.log", **variables):
        self.log = Path(log).absolute()
        environment = _environment(**variables)
        self.process = _CONTEXT.Process(target=_main, args=(list(map(str, arguments)), environment, self.log, before))
        self.process.daemon = True  # so that one which hangs does not outlive the tests
        self.process.start()

    @property
    def output(self):
        return self.log.read_text()

    def signal(self, number):
        os.kill(self.process.pid, number)

    def wait(self, seconds=180):
        self.process.join(seconds)
        if self.process.exitcode is None:
            self.process.kill()
            raise TimeoutError(self.output)
        return self.process.exitcode


def _rank_variables(count, port):
    """As torchrun would set them."""
    job = {"WORLD_SIZE": str(count), "LOCAL_WORLD_SIZE": str(count), "MASTER_ADDR": "127.0.0.1"}
    return [job | {"MASTER_PORT": str(port), "RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(count)]


def start_ranks(count, *arguments, before=None):
    ranks = _rank_variables(count, free_port())
    return [Ft(*arguments, before=before, log=f"rank-{own['RANK']}.log", **own) for own in ranks]


def run_ranks(count, *arguments, during=nullcontext):
    """Runs a command to its end in ranks that stay for the next. `during` makes a context, and must be importable."""
    from torch.distributed import TCPStore

    # As under torchrun, the ranks meet at their launcher. One that came before rank 0 would wait to try again.
    store = TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    while len(_kept) < count:
        ours, theirs = _CONTEXT.Pipe()
        _kept.append((_CONTEXT.Process(target=_serve, args=(theirs,), daemon=True), ours))
        _kept[-1][0].start()
        theirs.close()
    logs = [Path(f"rank-{rank}.log").absolute() for rank in range(count)]
    for (_, pipe), own, log in zip(_kept, _rank_variables(count, store.port), logs, strict=False):
        environment = _environment(TORCHELASTIC_USE_AGENT_STORE="True", **own)
        pipe.send((Path.cwd(), during, list(map(str, arguments)), environment, log))
    waiting = [pipe for _, pipe in _kept[:count]]
    with suppress(EOFError):  # a rank that fails ends
        while waiting and (ready := wait(waiting, 180)):
            for pipe in ready:
                pipe.recv()
                waiting.remove(pipe)
    statuses = []
    while waiting and _kept:
        process, _ = _kept.pop()
        process.join(5)
        statuses.insert(0, process.exitcode)
        process.kill()
    assert not waiting, "\n".join([f"exit statuses: {statuses}", *(log.read_text() for log in logs if log.exists())])


def _serve(pipe):
    from torch.distributed.tensor.debug import _clear_sharding_prop_cache

    from ft.cli import app

    app.exit_despite_threads = lambda status: None  # it would end this process a while later, in the next test
    while True:
        folder, during, *command = pipe.recv()
        os.chdir(folder)
        try:
            with during():
                _main(*command, before=None)
        except SystemExit as ending:
            if ending.code:
                raise
        signal.signal(signal.SIGTERM, signal.SIG_DFL)  # so that it ends quietly with the tests
        _clear_sharding_prop_cache()  # it holds the meshes of the processes' last group
        gc.collect()
        gc.freeze()
        pipe.send(None)


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.01)


def steps_taken(folder="run"):
    metrics = Path(folder, "metrics.jsonl")
    return metrics.read_text().count('"grad_norm"') if metrics.exists() else 0
