"""Which of a checkpoint's tensors make each of the model's weights. Loading renames some and joins others, such as the
experts of a layer."""

from collections.abc import Callable
from copy import deepcopy
from typing import Any

from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)


class StoredNames:
    """`groups` has, by the model's name for them, the keys of the tensors that are loaded together.

    A tensor that the model does not load, such as one of a vision tower, is a group of its own under its key.
    """

    def __init__(self, skeleton: Any, keys: list[str]) -> None:
        self.skeleton = skeleton
        self.groups: dict[str, list[str]] = {}
        self._patterns: dict[str, str] = {}  # by key, the pattern of the converter that takes it
        shapes, transforms = skeleton.state_dict(), get_model_conversion_mapping(skeleton)
        renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
        converters = [each for each in transforms if isinstance(each, WeightConverter)]
        self._converters = {pattern: each for each in converters for pattern in each.source_patterns}
        for key in sorted(keys, key=dot_natural_key):
            name, pattern = rename_source_key(key, renamings, converters, skeleton.base_model_prefix, shapes)
            if name in shapes and pattern:
                self._patterns[key] = pattern
            self.groups.setdefault(name if name in shapes else key, []).append(key)
        self.group_of = {name: group for group in self.groups if group in shapes for name in self.names(group)}

    def names(self, group: str) -> list[str]:
        """The weights that a group is loaded as: one, unless loading splits it."""
        if not (pattern := self._patterns.get(self.groups[group][0])):
            return [group]
        targets = self._converters[pattern].target_patterns
        return [group.replace(targets[0], target) for target in targets]

    def operations(self, group: str) -> list[Any]:
        """What loading does to a group's tensors."""
        pattern = self._patterns.get(self.groups[group][0])
        return self._converters[pattern].operations if pattern else []

    def assemble(self, name: str, read: Callable[[str], Tensor]) -> Tensor:
        """One of the model's weights, from what `read` gives for each of its keys."""
        group = self.group_of[name]
        keys = self.groups[group]
        if keys[0] not in self._patterns:
            return read(keys[0])
        converter = deepcopy(self._converters[self._patterns[keys[0]]])
        for key in keys:
            converter.add_tensor(group, key, self._patterns[key], read(key))
        weight = converter.convert(group, model=self.skeleton, config=self.skeleton.config)[name]
        return weight[0] if isinstance(weight, list) else weight
