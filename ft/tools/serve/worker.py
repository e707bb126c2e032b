"""The one thread that runs the engines. It shares its time among the jobs, and keeps one's failure from the others."""

import queue
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from ft.engine.core.events import Notice, Report
from ft.engine.device.memory import free_memory
from ft.errors import brief
from ft.tools.serve.job import Job
from ft.tools.serve.models import Host


class Worker:
    def __init__(self, report: Report) -> None:
        self.report = report
        self._inbox: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        self._jobs: list[Job] = []  # in the order in which their rows joined an engine
        self._busy: set[Host] = set()
        self._next_prefill_at = 0.0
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
        while self._receive():
            if not self._busy or time.monotonic() >= self._next_prefill_at:
                self._prefill()
            for host in {*self._busy, *(job.host for job in self._jobs)}:
                self._admit(host)
                self._step(host)
            self._jobs = [job for job in self._jobs if not job.is_over]

    def _receive(self) -> bool:
        """Takes the new jobs, and waits for one if there is nothing to do. Returns whether to go on."""
        while not (self._jobs or self._busy) or not self._inbox.empty():
            if (job := self._inbox.get()) is None:
                return False
            self._jobs.append(job)
        return True

    def _prefill(self) -> None:
        """Computes one chunk of a long prompt. The running rows then get as much time as that took."""
        if job := next((each for each in self._jobs if each.prefixes), None):
            started = time.monotonic()
            self._move_last(job)
            with self._isolating(job.host, job):
                job.prefill(job.host.start())
            ended = time.monotonic()
            self._next_prefill_at = ended + (ended - started)

    def _admit(self, host: Host) -> None:
        """A job that is tried again joins alone, so that another failure shows whose it is."""
        ready = [job for job in self._jobs if job.host is host and not job.prefixes and not job.is_over]
        retried = [job for job in ready if job.is_retried and not job.has_joined]
        for job in retried[:1] or ready:
            with self._isolating(host, job):
                if job.advance(host.start()):
                    self._move_last(job)

    def _step(self, host: Host) -> None:
        self._busy.discard(host)
        with self._isolating(host, None):
            if host.generator and host.generator.engine.is_busy:
                host.generator.engine.step()
                self._busy.add(host)

    def _move_last(self, job: Job) -> None:
        self._jobs.remove(job)
        self._jobs.append(job)

    @contextmanager
    def _isolating(self, host: Host, culprit: Job | None) -> Iterator[None]:
        """After a failure the engine starts anew, and all jobs but the one that caused it go on where they were."""
        try:
            yield
            return
        except Exception as error:
            self.report(Notice(f"The engine failed ({brief(error)}), and starts anew."))
        joined = [job for job in self._jobs if job.host is host and job.has_joined]
        if not culprit and joined and (len(joined) == 1 or joined[-1].is_retried):
            culprit = joined[-1]
        for job in joined:
            job.retry()
        if culprit:
            culprit.fail()
        host.stop()
        free_memory(torch.device(host.trained.hardware.device))
