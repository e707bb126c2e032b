"""A process for each GPU, which takes its share of a sweep's turns and keeps its base loaded between them."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import wait
from typing import Any

from ft.engine.core.events import Event
from ft.engine.core.imports import heavy_imports
from ft.engine.core.stop import StopRequest
from ft.engine.sweep.events import TrialReport, Turn, TurnEnded

_VISIBLE = "CUDA_VISIBLE_DEVICES"
_POLL_SECONDS = 0.1


def gpu_names(count: int) -> list[str]:
    """What to set CUDA_VISIBLE_DEVICES to, for a process to see only one of the GPUs that this one sees."""
    listed = os.environ.get(_VISIBLE)
    return listed.split(",")[:count] if listed else list(map(str, range(count)))


class Workers:
    def __init__(self, gpus: Sequence[str], report: TrialReport, stop: StopRequest) -> None:
        self.gpus, self.report, self.stop = gpus, report, stop
        self._started: dict[int, tuple[Any, Any]] = {}  # each one's process, and the pipe to it

    def __enter__(self) -> "Workers":
        return self

    def __exit__(self, *error: object) -> None:
        for process, _ in self._started.values():  # it is idle, or a second Ctrl-C has come
            process.kill()
            process.join()

    def train(self, turns: Sequence[Turn]) -> None:
        """As `Runner.train`."""
        busy: dict[Any, tuple[int, set[int]]] = {}
        with self.stop.deferred():
            for place in range(min(len(self.gpus), len(turns))):
                own, pipe = turns[place :: len(self.gpus)], self._pipe(place)
                pipe.send(own)
                busy[pipe] = place, {turn.trial for turn in own}
            while busy:
                for place, _ in busy.values() if self.stop.number else ():
                    self._started[place][0].terminate()
                for pipe in wait(list(busy), _POLL_SECONDS):
                    if not self._receive(pipe, *busy[pipe]):
                        del busy[pipe]

    def _pipe(self, place: int) -> Any:
        if place not in self._started:
            context = multiprocessing.get_context("spawn")
            ours, theirs = context.Pipe()
            process = context.Process(target=_work, args=(theirs, self.gpus[place]))
            process.start()
            theirs.close()
            self._started[place] = process, ours
        return self._started[place][1]

    def _receive(self, pipe: Any, place: int, left: set[int]) -> bool:
        """Passes one message on. Returns whether more will come."""
        try:
            message = pipe.recv()
        except (EOFError, OSError):
            (process := self._started.pop(place)[0]).join()
            for trial in () if self.stop.number else left:
                cause = f"The process on GPU {self.gpus[place]} ended with status {process.exitcode}."
                self.report(trial, TurnEnded(cause))
            return False
        if message is None:
            return False
        if isinstance(message[1], TurnEnded):
            left.discard(message[0])
        self.report(*message)
        return True


def _work(pipe: Any, gpu: str) -> None:
    os.environ[_VISIBLE], os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = gpu, "1"
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the sweep's own process passes it on
    threading.Thread(target=_end_with_the_parent, daemon=True).start()
    with heavy_imports():
        from ft.engine.sweep.runner import Runner

    def send(trial: int, event: Event | TurnEnded) -> None:
        with suppress(OSError):
            pipe.send((trial, event))

    runner = Runner(send, StopRequest(lambda event: None, announces=False, more_follows=True))
    with suppress(EOFError, OSError):
        while not runner.stop.number:
            runner.train(pipe.recv())
            pipe.send(None)


def _end_with_the_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os.kill(os.getpid(), signal.SIGTERM)
