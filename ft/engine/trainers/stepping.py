"""What our subclasses of TRL's trainers share: TRL keeps the loop, optimizer and schedule; `step.py` does the rest."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from torch.utils.data import DataLoader, IterableDataset
from transformers import PrinterCallback, TrainerCallback

from ft.engine.batch import Step
from ft.engine.data.schedule import Schedule
from ft.engine.events import Stepped
from ft.engine.step import Stepper, StepResult

# The methods of TRL and transformers that we override. `ft canary` fails if a release drops one.
SEAMS = ("get_train_dataloader", "training_step", "_get_grad_norm", "_send_telemetry")


class SteppingTrainer:
    """A mixin that goes before a TRL trainer."""

    args: Any
    optimizer: Any
    add_callback: Callable[[Any], None]
    remove_callback: Callable[[Any], None]

    def __init__(
        self, stepper: Stepper, schedule: Schedule, after_step: Callable[[Stepped], None], **options: Any
    ) -> None:
        self.stepper, self.schedule = stepper, schedule
        self.latest: tuple[Step, StepResult, float] | None = None
        config = stepper.model.network.config
        options["args"].use_cache = getattr(config, "use_cache", True)  # the Trainer writes this into the saved model
        with _bare_head(stepper.model.network):
            super().__init__(model=stepper.model.module, **options)  # type: ignore[call-arg]
        self.remove_callback(PrinterCallback)
        self.add_callback(_AfterStep(self, after_step))

    def get_train_dataloader(self) -> DataLoader:
        return DataLoader(_Steps(self.schedule), batch_size=None, collate_fn=lambda step: {"step": step})

    def training_step(self, model: Any, inputs: dict[str, Step], *unused: Any, **also_unused: Any) -> torch.Tensor:
        result = self.stepper.backward(inputs["step"])
        self.latest = inputs["step"], result, float(self.optimizer.param_groups[0]["lr"])
        return torch.tensor(result.loss, device=self.args.device)

    def _get_grad_norm(self, *unused: Any, **also_unused: Any) -> float | None:
        return self.latest and self.latest[1].grad_norm

    def _send_telemetry(self) -> None:
        """ft sends none."""


class OneDevice:
    """A mixin for TRL's configs. With several GPUs in sight, the Trainer would otherwise use DataParallel."""

    @property
    def n_gpu(self) -> int:
        return min(1, super().n_gpu)  # type: ignore[misc]


class _Steps(IterableDataset):
    def __init__(self, schedule: Schedule) -> None:
        self.schedule = schedule

    def __len__(self) -> int:
        return len(self.schedule)

    def __iter__(self) -> Iterator[Step]:
        return iter(self.schedule)


class _AfterStep(TrainerCallback):
    def __init__(self, trainer: SteppingTrainer, after_step: Callable[[Stepped], None]) -> None:
        self.trainer, self.after_step = trainer, after_step
        self.started = time.perf_counter()

    def on_train_begin(self, *unused: Any, **also_unused: Any) -> None:
        self.started = time.perf_counter()

    def on_step_end(self, args: Any, *unused: Any, **also_unused: Any) -> None:
        if self.trainer.latest is None:
            return
        step, result, rate = self.trainer.latest
        if args.device.type != "cpu":
            torch.accelerator.synchronize()
        seconds = time.perf_counter() - self.started
        counts = step.tokens, result.computed_tokens, step.supervised_tokens
        self.after_step(Stepped(step.number, result.loss, result.grad_norm, rate, *counts, seconds))
        self.started = time.perf_counter()


@contextmanager
def _bare_head(network: Any) -> Iterator[None]:
    """TRL refuses an adapter on the head, because its own loss would skip it. Ours does not, so it is hidden."""
    head = network.get_output_embeddings()
    if not isinstance(head, BaseTunerLayer):
        yield
        return
    network.set_output_embeddings(head.get_base_layer())
    try:
        yield
    finally:
        network.set_output_embeddings(head)
