"""The workers of one recipe's tools. They start when they are needed, and end with the pool."""

import sys
import time
import weakref
from collections.abc import Iterable
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import replace
from types import ModuleType

import psutil

from ft.engine.device.detect import host_memory
from ft.engine.methods.episodes.processes.messages import Result
from ft.engine.methods.episodes.processes.pickling import Pickling, pickle_code
from ft.engine.methods.episodes.processes.worker import Worker
from ft.engine.methods.rewards.patience import Patience, TimedCall
from ft.errors import UserError, brief
from ft.recipes.methods import Grpo

_FORK_SECONDS = 0.005
_LEAST_BYTES = 4 << 20  # of a worker
_SECONDS_TO_EXIT = 2.0
_OPEN_FILES = 10240  # the most that macOS grants
_PORTABLE = "put the tools in a file, and name them as `file.py:name`; or open connections and files inside the tool"


class Pool:
    def __init__(self, settings: Grpo, modules: Iterable[ModuleType]) -> None:
        """`modules` are the user's files as ft has loaded them."""
        self.patience = Patience(settings.timeout_seconds)
        named = [*settings.tools, settings.environment]
        try:
            self._code, classes = pickle_code((settings.tools, settings.environment), filter(callable, named))
        except Exception as error:
            cause = f"tools run in processes of their own, and these cannot be sent there ({brief(error)})"
            raise UserError("grpo.tools", cause, _PORTABLE) from None
        self.pickling = Pickling(classes, modules)
        self.start_seconds = 0.0  # that another worker takes to start
        self._worker_bytes = _LEAST_BYTES
        self._template: Worker | None = None
        self._spare: list[Worker] = []  # some may still be starting
        self._workers: list[Worker] = []
        weakref.finalize(self, _close, self._workers)
        self._start_the_first()

    @property
    def starting(self) -> list[Future[Result]]:
        return [each.ready for each in self._spare if not each.ready.done()]

    def take(self) -> Worker | None:
        """A spare worker, if one is ready."""
        for worker in reversed(self._spare.copy()):  # the last one used, so that quick calls need few
            if worker.ready.done():
                self._spare.remove(worker)
                _require_loaded(worker)
                if worker.is_alive:
                    return worker
        return None

    def wait_for_one(self) -> Worker:
        while not (worker := self.take()):
            self.reserve(1)
            self._wait(self._spare[0].ready)
        return worker

    def give_back(self, worker: Worker) -> None:
        self._spare.append(worker)

    def reserve(self, count: int) -> None:
        """Starts workers until `count` are spare."""
        if count > len(self._spare) and self._template and not self._template.is_alive:
            self._start_the_first()
        while count > len(self._spare):
            self._spare.append(self._start())

    def room(self) -> int:
        """How many workers could be spare in the memory that is free."""
        if oldest := next((each.process for each in self._workers if each.process and not each.is_template), None):
            with suppress(psutil.Error):  # the user's code may have loaded more since it started
                own = oldest.memory_full_info().uss if self._template else oldest.memory_info().rss
                self._worker_bytes = max(self._worker_bytes, own)
        return len(self._spare) - len(self.starting) + host_memory()[1] // self._worker_bytes

    def close(self) -> None:
        """Ends all workers. The pool can still be used."""
        _close(self._workers)
        self._spare.clear()

    def _start_the_first(self) -> None:
        """It loads the code. If it can be forked then, it is the template of all others."""
        began = time.monotonic()
        self._template = None
        first = self._start()
        self._wait(first.ready)
        _require_loaded(first)
        if self._wait(first.ask("become_template")).value:
            first.is_template = True
            self._template = first
            self.start_seconds = _FORK_SECONDS
        else:
            self._spare.append(first)
            self.start_seconds = time.monotonic() - began

    def _start(self) -> Worker:
        self._workers[:] = [each for each in self._workers if not each.gone.done()]
        _allow_open_files(2 * len(self._workers))
        worker = self._template.fork() if self._template else Worker.start()
        self._workers.append(worker)
        if not self._template:
            worker.ready = worker.ask("load", self._code)
        return worker

    def _wait(self, result: Future[Result]) -> Result:
        return TimedCall("the start of the tools' process", replace(self.patience, timeout=None)).run(result.result)


def _require_loaded(worker: Worker) -> None:
    if failure := worker.ready.result().failure:
        raise UserError("grpo.tools", f"the tools do not load in a process of their own ({failure.brief})", _PORTABLE)


def _allow_open_files(count: int) -> None:
    """Raises the process's limit once the workers' connections take half of it."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 0 < soft < 2 * count:
            with suppress(ValueError, OSError):
                wanted = max(soft, _OPEN_FILES) if hard == resource.RLIM_INFINITY else hard
                resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def _close(workers: list[Worker]) -> None:
    """Idle workers get a moment to clean up. A template goes last, because its forks end with it."""
    for group in ([each for each in workers if not each.is_template], [each for each in workers if each.is_template]):
        for worker in group:
            if worker.is_busy:
                worker.kill()
            else:
                worker.ask("exit")
        if wait([each.gone for each in group], _SECONDS_TO_EXIT).not_done:
            for worker in group:
                worker.kill()
            wait([each.gone for each in group], _SECONDS_TO_EXIT)
    workers.clear()
