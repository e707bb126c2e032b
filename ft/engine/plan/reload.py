"""Saves a new adapter and loads it again, so that no run trains one that nothing can use."""

import warnings
from copy import deepcopy
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from safetensors.torch import save_file

from ft.engine.model.adapter import try_loading
from ft.engine.model.base import Base
from ft.engine.model.model import Model
from ft.engine.model.new_tokens import add_token_rows
from ft.engine.model.save import save_adapter_or_config
from ft.engine.plan.verdicts import checked_once, fingerprint
from ft.engine.store.atomic import is_failed_write
from ft.engine.store.checkpoint import WEIGHTS
from ft.errors import UserError


def refuse_unloadable_adapter(model: Model, base: Base) -> None:
    lora = base.spec.adapter
    if not lora or lora.start_from:  # that one has just been loaded
        return
    if problem := checked_once(model, ("reload", fingerprint(model)), partial(_problem, model, base)):
        cause = f"PEFT could not load this adapter again once it is saved ({problem})"
        raise UserError("lora.targets", cause, "list the layers to adapt, without that one; or set `lora: false`")


def _problem(model: Model, base: Base) -> str | None:
    """It is loaded onto a model without weights, which checks its config and every tensor's name and shape."""
    with TemporaryDirectory(prefix="ft-adapter-") as name, warnings.catch_warnings(action="ignore"):
        folder = Path(name)
        try:
            if model.parallelism.is_sharded:  # then the adapter is made from a checkpoint's weights
                save_file({key: torch.zeros(weight.shape) for key, weight in model.trainable.items()}, folder / WEIGHTS)
            save_adapter_or_config(model, folder)
        except Exception as error:
            if not is_failed_write(error):
                raise
            return None  # a small temporary folder says nothing of the adapter
        skeleton = deepcopy(base.skeleton)
        add_token_rows(skeleton, base.new_token_ids)
        with torch.random.fork_rng([]):
            return try_loading(skeleton, folder, 0.0, base)[1]
