"""The laps of a race: whole runs of a recipe, each with its own length, rate and seed."""

import math
import time
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

from ft.engine.core.events import Evaluated, Event, Report, Stepped, Working
from ft.engine.core.stop import StopRequest
from ft.engine.device.memory import free_memory
from ft.engine.store.folder import StartFlags
from ft.engine.train.common import Common
from ft.engine.train.job import Job, prepare
from ft.engine.train.run import run_job
from ft.errors import NotFinite
from ft.recipes.schema import Recipe, learning_rate

_ANEW = StartFlags(overwrite=True)
_NO_PAUSES = {"eval_every": None, "save_every": 1 << 30, "keep_checkpoints": 1, "ship": "last", "patience": None}


@dataclass(frozen=True)
class Lap:
    """The losses are held-out ones after the last step, one for each seed. The times are those of a mean step."""

    steps: int
    learning_rate: float
    losses: list[float]  # infinite where the run diverged
    step_seconds: float
    step_processor_seconds: float

    @property
    def loss(self) -> float:
        return fmean(self.losses)


class Track:
    """Runs laps in this process, one at a time, so that the data and the base are read once."""

    def __init__(self, folder: Path, seeds: int, report: Report) -> None:
        self.folder = folder
        self.seeds = seeds
        self.report = report
        self._common = Common(keeps=True)
        self._stop = StopRequest(lambda event: None, more_follows=True)

    def job(self, recipe: Recipe, report: Report, **train: Any) -> Job:
        changes = {
            "train": recipe.train.model_copy(update=_NO_PAUSES | train),
            "engine": recipe.engine.model_copy(update={"processes": 1, "parallel": "auto"}),
            "report_to": [],
            "output": str(self.folder / "lap"),
        }
        return prepare(recipe.model_copy(update=changes), report, flags=_ANEW, common=self._common)

    def lap(self, name: str, recipe: Recipe, steps: int) -> Lap:
        """`recipe` is a prepared job's. Its schedule is made anew for this many steps."""
        rate = learning_rate(recipe)
        clocks = []
        for offset in range(self.seeds):
            seed = (recipe.train.seed + offset) % 2**32
            self.report(Working(f"{name}: {steps:,} steps at a rate of {rate:g}, with seed {seed}"))
            clocks.append(self._run(self.job(recipe, lambda event: None, max_steps=steps, seed=seed)))
        seconds = fmean(clock.seconds for clock in clocks) / steps
        processor_seconds = fmean(clock.processor_seconds for clock in clocks) / steps
        return Lap(steps, rate, [clock.loss for clock in clocks], seconds, processor_seconds)

    def _run(self, job: Job) -> "_Clock":
        clock = _Clock()
        try:
            run_job(job, _ANEW, clock, self._stop)
        except NotFinite:
            clock.loss = math.inf
        self._stop.pass_on()
        free_memory(torch.device(job.planner.hardware.device))
        return clock


class _Clock:
    """Takes a run's events. It counts the time of the steps, and not that of loading, evaluating or saving."""

    def __init__(self) -> None:
        self.loss = math.inf
        self.seconds = 0.0
        self.processor_seconds = 0.0
        self._evaluated_at = 0.0

    def __call__(self, event: Event) -> None:
        if isinstance(event, Evaluated):
            self.loss = event.eval_loss
            self._evaluated_at = time.process_time()
        elif isinstance(event, Stepped):
            self.seconds += event.seconds
            self.processor_seconds = time.process_time() - self._evaluated_at
