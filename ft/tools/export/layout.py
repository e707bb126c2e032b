"""Converts between a checkpoint's tensors and the model's weights, in both directions."""

from functools import partial
from typing import Any

from torch import Tensor
from transformers.core_model_loading import dot_natural_key, revert_weight_conversion

from ft.engine.model.stored_names import StoredNames
from ft.errors import RunError
from ft.tools.export.quantized import Dequantizer


class Layout(StoredNames):
    def __init__(self, skeleton: Any, tensors: Dequantizer) -> None:
        super().__init__(skeleton, tensors.keys())
        self.tensors = tensors

    def read(self, name: str) -> Tensor:
        """One of the model's weights."""
        return self.assemble(name, partial(self.tensors.read, name=name))

    def as_stored(self, group: str, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        """A group's weights in the form and under the keys that the checkpoint has."""
        keys = self.groups[group]
        if keys[0] not in self._patterns:
            return {keys[0]: weights[group]}
        parts = revert_weight_conversion(self.skeleton, weights)
        if len(parts) != len(keys):
            raise cannot_place(group)
        # The reverted keys may differ from the stored ones in a prefix, but not in their order.
        return {key: parts[part].clone() for key, part in zip(keys, sorted(parts, key=dot_natural_key), strict=True)}


def cannot_place(name: str) -> RunError:
    return RunError(
        f"Training changed {name}, and ft cannot find that weight in the base's files, so nothing was exported. "
        "PEFT's `merge_and_unload` can merge an adapter, with the whole model in memory."
    )
