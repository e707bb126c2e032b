"""Loads a model on a CPU without ever holding it: each matrix goes to disk as soon as it is read and converted."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from ft.engine.device.disk import is_on_disk, to_disk
from ft.engine.device.resident import release_old_place
from ft.engine.model.quantize import move_packed
from ft.engine.model.source import SourceModel
from ft.engine.model.streaming import is_worth_moving
from ft.errors import UserError

_ONE_AT_A_TIME = "HF_DEACTIVATE_ASYNC_LOAD"  # else transformers' threads read all tensors ahead


@contextmanager
def matrices_to_disk() -> Iterator[None]:
    """Inside the block, a matrix that becomes a module's parameter moves to disk."""
    before = os.environ.get(_ONE_AT_A_TIME)
    os.environ[_ONE_AT_A_TIME] = "1"
    try:
        with register_module_parameter_registration_hook(_move):
            yield
    finally:
        del os.environ[_ONE_AT_A_TIME]
        if before is not None:
            os.environ[_ONE_AT_A_TIME] = before


def unread_tensors(source: SourceModel) -> dict[str, Any] | None:
    """A state dict whose tensors each map their file anew, so their pages go with them. None without safetensors."""
    with suppress(UserError):
        return {key: _Unread(source, key) for key in source.files}
    return None


def _move(module: nn.Module, name: str, weight: nn.Parameter | None) -> None:
    if weight is None or weight.is_meta or not is_worth_moving(weight) or 0 in weight.stride() or is_on_disk(weight):
        return
    move_packed(weight, to_disk(weight.data))
    release_old_place(weight.nbytes)


@dataclass(frozen=True)
class _Unread:
    """Has what transformers asks of safetensors' slices."""

    source: SourceModel
    key: str

    def get_dtype(self) -> str:
        return self.source.header(self.key)[0]

    def __getitem__(self, index: Any) -> Tensor:
        tensor = self.source.mapped(self.key)[index]
        return tensor if tensor.ndim > 1 else tensor.clone()
