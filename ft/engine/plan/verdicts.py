"""Remembers the checks that a model has passed, under a key that has all that picks a kernel."""

from collections.abc import Callable

import torch

from ft.engine.device.detect import detect
from ft.engine.model.model import Model
from ft.engine.store import cache


def fingerprint(model: Model) -> str:
    """A hash of the device, the config, the adapter's settings, and the shape and type of every weight."""
    hardware = detect(model.device.type)
    device = hardware.name, hardware.triton_interpreter, torch.get_float32_matmul_precision()
    processes = str(model.parallelism.sizes), model.parallelism.process_group.size, model.flat is None
    network = type(model.network).__name__, model.network.config.to_dict(), model.dtype, model.tower.media.kinds
    weights = [(name, x.shape, x.dtype, x.requires_grad) for name, x in model.module.named_parameters()]
    adapters = [
        {key: sorted(value) if isinstance(value, set) else value for key, value in config.to_dict().items()}
        for config in getattr(model.module, "peft_config", {}).values()
    ]
    return cache.digest(device, processes, network, weights, adapters, model.has_dropout)


def checked_once(model: Model, key: object, check: Callable[[], str | None]) -> str | None:
    """The first problem that `check` finds in any process. It is skipped if all have seen it pass under `key`."""
    process_group = model.parallelism.process_group
    if all(process_group.gather(cache.recall("check", key))):
        return None
    problem = process_group.first_problem(check())
    if not problem:
        cache.remember(True, "check", key)
    return problem
