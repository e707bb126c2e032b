"""The one thread that runs the engines. Requests reach it through a queue."""

import queue
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from ft.engine.core.events import Notice, Report
from ft.engine.device.memory import free_memory
from ft.engine.generation.choices import NoRoom
from ft.engine.generation.requests import Handle
from ft.errors import brief
from ft.tools.generator import Generator
from ft.tools.serve.models import Host


@dataclass(eq=False)
class Job:
    host: Host
    handles: Sequence[Handle]
    on_failure: Callable[[str], None]
    choose: Callable[[Generator], None] | None = None  # a search among labels, to run between two steps


class Worker:
    def __init__(self, report: Report) -> None:
        self.report = report
        self._inbox: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        self._jobs: list[Job] = []
        self._thread = threading.Thread(target=self._work, name="ft-engine", daemon=True)

    def __enter__(self) -> "Worker":
        self._thread.start()
        return self

    def __exit__(self, *error: object) -> None:
        self._inbox.put(None)
        self._thread.join()

    def submit(self, job: Job) -> None:
        self._inbox.put(job)

    @torch.no_grad()
    def _work(self) -> None:
        busy: dict[Host, None] = {}
        while True:
            while not (busy and self._inbox.empty()):
                if (job := self._inbox.get()) is None:
                    return
                self._jobs.append(job)
                if self._attempt(job.host, job.handles):
                    busy[job.host] = None
            busy = dict.fromkeys(host for host in busy if self._attempt(host, ()))
            self._jobs = [job for job in self._jobs if job.choose or not all(x.is_finished for x in job.handles)]

    def _attempt(self, host: Host, handles: Sequence[Handle]) -> bool:
        """Submits the rows, or without any takes a step. Returns whether the engine has more to do."""
        try:
            generator = host.start()
            for handle in handles:
                generator.engine.submit(handle)
            if not handles:
                generator.engine.step()
            self._choose(host, generator)
            return generator.engine.is_busy
        except Exception as error:  # its rows fail, and the next request gets a new engine
            self.report(Notice(f"Warning: the engine failed, and its rows with it ({brief(error)})."))
            for job in (job for job in self._jobs if job.host is host):
                job.on_failure(brief(error))
            self._jobs = [job for job in self._jobs if job.host is not host]
            host.stop()
        free_memory(torch.device(host.trained.hardware.device))
        return False

    def _choose(self, host: Host, generator: Generator) -> None:
        """A search that finds no room in the cache waits for running rows to end."""
        for job in self._jobs:
            if job.choose and job.host is host:
                try:
                    job.choose(generator)
                except NoRoom:
                    if generator.engine.is_busy:
                        return
                    raise
                job.choose = None
