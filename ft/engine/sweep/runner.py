"""Trains a sweep's turns on this process's device: side by side where that pays, and else one after the other."""

from collections.abc import Sequence
from functools import partial

import torch

from ft.engine.core.events import Event, Notice, Report
from ft.engine.core.stop import StopRequest
from ft.engine.device.memory import free_memory
from ft.engine.sweep.events import TrialReport, Turn, TurnEnded
from ft.engine.sweep.groups import side_by_side
from ft.engine.train.common import Common
from ft.engine.train.job import Job, prepare
from ft.engine.train.run import run_job
from ft.errors import UserError, brief


class Runner:
    def __init__(self, report: TrialReport, stop: StopRequest) -> None:
        self.report, self.stop, self.common = report, stop, Common(keeps=True)
        self._jobs: dict[int, Job] = {}
        self._apart: set[int] = set()  # trials that could not share their passes after all

    def job(self, turn: Turn, report: Report) -> Job:
        if turn.trial not in self._jobs:
            self._jobs[turn.trial] = prepare(turn.recipe, report, flags=turn.flags, common=self.common)
        return self._jobs[turn.trial]

    def forget_jobs(self) -> None:
        self._jobs.clear()

    def all_fit(self, turns: Sequence[Turn], report: Report) -> bool:
        """Whether each trial has room on one device. If not, their jobs are forgotten."""
        try:
            for turn in turns:
                self.job(turn, report)
        except UserError as error:
            if error.problems[0].where != "engine.memory_limit":
                raise
            self.forget_jobs()
        return bool(self._jobs)

    def train(self, turns: Sequence[Turn]) -> None:
        """Reports the end of each turn. It returns early if a signal asks for that."""
        by_trial = {turn.trial: turn for turn in turns}
        jobs = {turn.trial: self.job(turn, lambda event: None) for turn in turns}
        for group in side_by_side(jobs):
            left = {trial: by_trial[trial] for trial in group}
            if len(group) > 1 and self._apart.isdisjoint(group) and not self.stop.number:
                self._together(left)
                self._tidy(jobs[group[0]])
            for trial, turn in left.items():
                if not self.stop.number:
                    self._alone(turn)
                    self._tidy(jobs[trial])

    def _together(self, left: dict[int, Turn]) -> None:
        """Takes the turns that end out of `left`."""
        from ft.engine.sweep.lockstep import Lockstep  # it imports TRL, which takes seconds

        def report(trial: int, event: Event | TurnEnded) -> None:
            if isinstance(event, TurnEnded):
                del left[trial]
            self.report(trial, event)

        try:
            Lockstep([(turn, self._jobs[trial]) for trial, turn in left.items()], report, self.stop).train()
        except Exception as error:  # any fault of a fast path is a reason to go without it
            self._apart.update(left)
            reason = str(error) if isinstance(error, NotImplementedError) else brief(error)
            for trial in left:
                self.report(trial, Notice(f"The trials take turns, because they cannot share a pass: {reason}."))

    def _alone(self, turn: Turn) -> None:
        job, ending = self._jobs[turn.trial], TurnEnded()
        if job.planner.mesh.processes > 1:  # those need the room
            self.common.forget("weights")
            self._tidy(job)
        try:
            run_job(job, turn.flags, partial(self.report, turn.trial), self.stop)
        except Exception as error:  # whatever it is, the other trials go on
            ending = TurnEnded.by(error)
        self.report(turn.trial, ending)

    def _tidy(self, job: Job) -> None:
        free_memory(torch.device(job.planner.hardware.device))
