"""Queues steps and reads their figures. On a GPU it reads while the next step runs, so the device never waits."""

import time
from collections.abc import Callable
from typing import Any

import torch

from ft.engine.core.batch import Step
from ft.engine.core.events import Stepped
from ft.engine.train.optimizer import OptimizerWrapper
from ft.engine.train.step import Stepper, StepResult
from ft.engine.train.supervisor import Supervisor

_QUEUEING_DEVICES = ("cuda",)


class StepPipeline:
    def __init__(self, stepper: Stepper, wrapper: OptimizerWrapper, supervisor: Supervisor) -> None:
        self.stepper, self.wrapper, self.supervisor = stepper, wrapper, supervisor
        self.device = stepper.model.device
        self.queues = self.device.type in _QUEUEING_DEVICES and stepper.can_queue and wrapper.has_gate
        self._unread: tuple[Callable[[], StepResult], int, float] | None = None  # with the step's number and rate
        self._started = 0.0

    def begin(self, track: Callable[[dict[str, Any]], None]) -> None:
        self.supervisor.begin(self.wrapper, track)
        self._started = time.perf_counter()

    def step(self, step: Step, following: Step | None, rate: float) -> torch.Tensor:
        """Makes the gradient for the optimizer, and returns the loss for the Trainer."""
        if not self.queues:
            self.take(result := self.stepper.backward(step, following), step.number, rate)
            return torch.full((), result.loss, device=self.device)
        try:
            queued = self.stepper.queue(step, following, self._record_previous_step)
        except Exception:
            if self.stepper.model.parallelism.process_group.size == 1:  # reading involves the others, who may be gone
                self._record_previous_step()
            raise
        self.wrapper.gate(queued.grad_norm)
        self._unread = queued.result, step.number, rate
        return queued.loss

    def take(self, result: StepResult, number: int, rate: float) -> None:
        """Notes a step whose gradient is ready for the optimizer."""
        self._unread = lambda: result, number, rate

    def after_update(self) -> bool:
        """Handles what is due after the optimizer's step. Returns whether training continues."""
        if self._unread is None or (self.queues and not self.supervisor.needs_pause(self._unread[1])):
            return True
        goes_on = self.supervisor.after_step(self._read())
        self._started = time.perf_counter()
        return goes_on

    def _record_previous_step(self) -> None:
        if self._unread:
            self.supervisor.record_step(self._read())

    def _read(self) -> Stepped:
        assert self._unread is not None
        (read, _, rate), self._unread = self._unread, None
        result, started = read(), self._started
        step, self._started = result.step, time.perf_counter()
        counts = step.tokens, result.computed_tokens, step.supervised_tokens
        seconds = self._started - started
        return Stepped(step.number, result.loss, result.grad_norm, rate, *counts, seconds, result.metrics)
