"""Our one subclass of a TRL trainer. TRL keeps the loop, optimizer, schedule and trackers; `step.py` does the rest."""

import tempfile
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from functools import cached_property
from itertools import chain, pairwise
from typing import Any

import torch
from accelerate.state import AcceleratorState, PartialState
from datasets import Dataset
from peft.tuners.tuners_utils import BaseTunerLayer
from torch.utils.data import DataLoader, IterableDataset
from transformers import PrinterCallback, TrainerCallback
from trl import SFTConfig, SFTTrainer

from ft.engine.core.batch import Step
from ft.engine.data.schedule import Schedule
from ft.engine.train.arguments import step_arguments
from ft.engine.train.offloaded_adamw import OffloadedAdamW
from ft.engine.train.optimizer import OptimizerWrapper
from ft.engine.train.pipeline import StepPipeline
from ft.engine.train.step import Stepper, StepResult
from ft.engine.train.supervisor import Supervisor
from ft.engine.train.trackers import trackers
from ft.recipes.schema import Recipe


class Trainer(SFTTrainer):
    # The methods of TRL and transformers that we override. `ft canary` fails if a release drops one.
    hooks = ("get_train_dataloader", "training_step", "_get_grad_norm", "_send_telemetry", "create_optimizer")

    def __init__(
        self, recipe: Recipe, tokenizer: Any, stepper: Stepper, schedule: Schedule, supervisor: Supervisor
    ) -> None:
        self.recipe, self.stepper, self.schedule, self.supervisor = recipe, stepper, schedule, supervisor
        network = stepper.model.network
        arguments = step_arguments(recipe, len(schedule), stepper.model.device.type)
        is_main = stepper.model.parallelism.process_group.is_main
        if not is_main:  # the Trainer makes this folder, which may be on another machine
            arguments["output_dir"] = tempfile.gettempdir()
        arguments["use_cache"] = getattr(network.config, "use_cache", True)  # the Trainer writes this into the model
        self.restore_padding = _pad_token_restorer(network, tokenizer)
        with _bare_head(network):
            # The constructor insists on a data set; `get_train_dataloader` does not use it.
            rows = Dataset.from_dict({"prompt": [""]})
            config = _Config(**arguments, dataset_kwargs={"skip_prepare_dataset": True})
            super().__init__(stepper.model.module, config, list, rows, processing_class=tokenizer)
        stepper.method.trainer_state = lambda: self.state
        self.restore_padding()
        self.remove_callback(PrinterCallback)
        for tracker in trackers(recipe, supervisor.done) if is_main else []:
            self.add_callback(tracker)
        self.add_callback(_StepCallback(self))

    def get_train_dataloader(self) -> DataLoader:
        return DataLoader(_Steps(self.schedule, self.supervisor.done), batch_size=None, collate_fn=lambda steps: steps)

    def training_step(self, model: Any, inputs: dict[str, Step], *unused: Any, **also_unused: Any) -> torch.Tensor:
        return self.pipeline.step(inputs["step"], inputs["following"], float(self.optimizer.param_groups[0]["lr"]))

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        optimizer = super().create_optimizer(*args, **kwargs)
        if self.stepper.model.route.offloads_optimizer:
            optimizer = self.optimizer = OffloadedAdamW.like(optimizer)
        wrapper = OptimizerWrapper(self.stepper.model, optimizer, self.recipe.train)
        self.pipeline = StepPipeline(self.stepper, wrapper, self.supervisor)
        return optimizer

    def step_by_step(self) -> Generator[Step, StepResult | None, None]:
        """`train` for a trial that shares its passes. Yields each step, and is sent its figures once the gradient is
        made; or None, and then makes the gradient itself."""
        handler, optimizer = self.callback_handler, self.create_optimizer()
        handler.optimizer, handler.lr_scheduler = optimizer, self.create_scheduler(len(self.schedule), optimizer)
        try:
            handler.on_train_begin(self.args, self.state, self.control)
            for step in self.schedule.after(self.supervisor.done):
                result = (yield step) or self.stepper.backward(step)
                self.pipeline.take(result, step.number, float(optimizer.param_groups[0]["lr"]))
                optimizer.step()
                handler.lr_scheduler.step()
                self.state.global_step = step.number
                if not self.pipeline.after_update():
                    return
        finally:
            handler.on_train_end(self.args, self.state, self.control)

    def track(self, figures: dict[str, Any]) -> None:
        """Hands a line of the metrics to the trackers."""
        logs = {name: value for name, value in figures.items() if name != "step"}
        self.callback_handler.on_log(self.args, self.state, self.control, logs)

    def log(self, *unused: Any, **also_unused: Any) -> None:
        """Drops the Trainer's own closing figures, which would cover only the steps since the last resume."""

    def _get_grad_norm(self, *unused: Any, **also_unused: Any) -> None:
        """Does nothing, because `Stepper` has computed the norm already."""

    def _send_telemetry(self) -> None:
        """Does nothing: ft sends no telemetry."""


class _Config(SFTConfig):
    """Keeps the Trainer to one device. With several GPUs in sight, the Trainer would otherwise use DataParallel."""

    @property
    def n_gpu(self) -> int:
        return min(1, super().n_gpu)

    @cached_property
    def _setup_devices(self) -> torch.device:
        """Makes the Trainer act as the only process, while leaving each rank on its own GPU."""
        if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
            return super()._setup_devices
        AcceleratorState._reset_state(reset_partial_state=True)
        self.distributed_state, self._n_gpu = PartialState(cpu=self.use_cpu), int(not self.use_cpu)
        return torch.device("cpu") if self.use_cpu else torch.device("cuda", torch.cuda.current_device())


class _Steps(IterableDataset):
    def __init__(self, schedule: Schedule, done: int) -> None:
        self.schedule, self.done = schedule, done

    def __len__(self) -> int:
        return len(self.schedule)

    def __iter__(self) -> Iterator[dict[str, Step | None]]:
        steps = pairwise(chain(self.schedule.after(self.done), [None]))
        return ({"step": step, "following": following} for step, following in steps)


class _StepCallback(TrainerCallback):
    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer

    def on_train_begin(self, args: Any, state: Any, control: Any, *, lr_scheduler: Any, **unused: Any) -> None:
        trainer = self.trainer
        trainer.restore_padding()
        # The rate is a function of the step alone, so a resumed run just moves the schedule there.
        state.global_step = lr_scheduler.last_epoch = trainer.supervisor.done
        for group, share in zip(trainer.optimizer.param_groups, lr_scheduler.lr_lambdas, strict=True):
            group["lr"] = group["initial_lr"] * share(state.global_step)
        trainer.pipeline.begin(trainer.track)

    def on_step_end(self, args: Any, state: Any, control: Any, **unused: Any) -> None:
        control.should_training_stop = not self.trainer.pipeline.after_update()


@contextmanager
def _bare_head(network: Any) -> Iterator[None]:
    """Hides an adapter on the head inside the block. TRL refuses one, because its own loss would skip it."""
    head = network.get_output_embeddings()
    if not isinstance(head, BaseTunerLayer):
        yield
        return
    network.set_output_embeddings(head.get_base_layer())
    try:
        yield
    finally:
        network.set_output_embeddings(head)


def _pad_token_restorer(network: Any, tokenizer: Any) -> Callable[[], None]:
    """Returns a function that restores the model's pad token, which TRL and the Trainer both overwrite."""
    configs = network.config.get_text_config(), network.generation_config
    own = [(tokenizer, "pad_token", tokenizer.pad_token)]
    own += [(config, "pad_token_id", getattr(config, "pad_token_id", None)) for config in configs]

    def restore() -> None:
        for holder, name, value in own:
            setattr(holder, name, value)

    return restore
