"""Saves and restores what a checkpoint holds. The format is the same for any number of processes: tensors pass through
rank 0 one at a time, so only that rank needs the run folder."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from safetensors import safe_open
from torch import Tensor

from ft.engine.core.sharding import copy_into, full_tensor, local
from ft.engine.device.disk import drop_pages, is_on_disk
from ft.engine.model.model import Model
from ft.engine.model.save import save_adapter_or_config
from ft.engine.store.checkpoint import OPTIMIZER, STATE, WEIGHTS, Checkpoint
from ft.engine.store.folder import FORMAT
from ft.engine.store.stream import in_file_order, write_tensors
from ft.engine.train.optimizer import OptimizerWrapper
from ft.engine.train.step import Stepper
from ft.errors import UserError


@dataclass(frozen=True)
class TrainingState:
    """The weights, the optimizer, and the prompts that rest. All else follows from the seed and the step."""

    stepper: Stepper
    wrapper: OptimizerWrapper

    @property
    def model(self) -> Model:
        return self.stepper.model

    def is_finite(self) -> bool:
        own = torch.stack([local(weight).isfinite().all() for weight in self.model.trainable.values()]).all()
        return all(self.model.parallelism.process_group.gather(bool(own)))

    def write(self, folder: Path, step: int, record: dict[str, Any]) -> None:
        """Writes a checkpoint, with a copy of run.json. Rank 0 calls this while the others call `send_to_main`."""
        tensors, numbers = self._optimizer_state()
        write_tensors(folder / WEIGHTS, self._weights(), full_tensor)
        write_tensors(folder / OPTIMIZER, tensors, _read_once)
        save_adapter_or_config(self.model, folder)
        state = {"format": FORMAT, "run": record["id"], "step": step, "loss_scale": self.stepper.loss_scale}
        if idle_prompts := self.stepper.method.idle_prompts:
            state["skip_idle"] = idle_prompts.state(step)
        (folder / STATE).write_text(json.dumps({**state, "optimizer": numbers, "record": record}) + "\n", "utf-8")

    def send_to_main(self) -> None:
        for tensors in (self._weights(), self._optimizer_state()[0]):
            for tensor in in_file_order(tensors).values():
                _read_once(tensor)

    def restore(self, checkpoint: Checkpoint) -> None:
        weights, process_group = self.model.trainable, self.model.parallelism.process_group
        state, shapes = process_group.on_main(lambda: (checkpoint.state(), _shapes(checkpoint.path / WEIGHTS)))
        process_group.on_each(lambda: self._check_shapes(checkpoint, shapes))
        for name, values in self._read(checkpoint.path / WEIGHTS, {name: shapes[name] for name in weights}):
            copy_into(weights[name], values)
        for key, number in state["optimizer"].items():
            name, _, part = key.rpartition("/")
            self.wrapper.restore(weights[name], part, number)
        for key, values in self._read(
            checkpoint.path / OPTIMIZER, process_group.on_main(lambda: _shapes(checkpoint.path / OPTIMIZER))
        ):
            name, _, part = key.rpartition("/")
            self.wrapper.restore(weights[name], part, values)
        if idle_prompts := self.stepper.method.idle_prompts:
            idle_prompts.restore(checkpoint.step, state["skip_idle"])
        if self.stepper.scales_loss and state["loss_scale"] > 1:
            self.stepper.loss_scale = state["loss_scale"]

    def _weights(self) -> dict[str, Tensor]:
        """The tensors of `model/`: without an adapter the buffers too, and with one any embeddings it brought."""
        model = self.model
        weights: dict[str, Tensor] = dict(model.trainable)
        ends = {*model.network.get_input_embeddings().parameters(), *model.head.layer(model.network).parameters()}
        seen: set[Tensor] = set(weights.values())
        for name, tensor in model.module.state_dict(keep_vars=True).items():
            if (tensor not in seen and not model.has_adapter) or (model.has_own_embeddings and tensor in ends):
                weights[name] = tensor
                seen.add(tensor)
        return weights

    def _optimizer_state(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """The optimizer's tensors and its plain numbers, both keyed as `weight/part`."""
        by_weight = {name: self.wrapper.state_of(weight) for name, weight in self.model.trainable.items()}
        state = {f"{name}/{part}": value for name, own in by_weight.items() for part, value in own.items()}
        tensors = {key: value for key, value in state.items() if isinstance(value, Tensor)}
        return tensors, {key: value for key, value in state.items() if key not in tensors}

    def _check_shapes(self, checkpoint: Checkpoint, shapes: dict[str, tuple[torch.Size, torch.dtype]]) -> None:
        for name, weight in self.model.trainable.items():
            if name not in shapes or shapes[name][0] != weight.shape:
                fix = "use the versions that run.json lists, or add `--overwrite`"
                raise UserError(str(checkpoint.path), f"this checkpoint has no weight like the model's {name}", fix)

    def _read(self, file: Path, shapes: dict[str, tuple[torch.Size, torch.dtype]]) -> Iterator[tuple[str, Tensor]]:
        process_group = self.model.parallelism.process_group
        for name, (shape, dtype) in shapes.items():
            if process_group.is_main:
                with safe_open(file, "pt") as opened:  # each time, so that the pages of those before are let go
                    values = opened.get_tensor(name)
            else:
                values = torch.empty(shape, dtype=dtype)
            if process_group.size > 1:
                dist.broadcast(values := values.to(self.model.device), 0)
            yield name, values


def _read_once(tensor: Tensor) -> Tensor:
    """The full tensor. One that lies on disk does not stay resident."""
    if not is_on_disk(local(tensor)):
        return full_tensor(tensor)
    values = full_tensor(tensor).clone()
    drop_pages(local(tensor))
    return values


def _shapes(file: Path) -> dict[str, tuple[torch.Size, torch.dtype]]:
    with safe_open(file, "pt") as opened:
        mapped = ((name, opened.get_tensor(name)) for name in opened.keys())  # noqa: SIM118
        return {name: (tensor.shape, tensor.dtype) for name, tensor in mapped}
