"""Finds the tower and the projector in a multimodal model."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from torch import nn

from ft.engine.core.facts import TowerFacts
from ft.engine.model.families.lookup import family_of
from ft.engine.model.towers import text_modules

_UNKNOWN = "has no place for the pictures of this class, which ft does not know"
_TOWER = re.compile(r"(vis(ion|ual)|image)[^.]*$")
_PROJECTOR = re.compile(r"(projector|connector|merger|resampler|aligner)[^.]*$")


@dataclass(frozen=True)
class VisionParts:
    """The paths of their outermost modules. A projector may lie inside its tower."""

    tower: list[str]
    projector: list[str]
    is_known: bool  # else they were guessed by their names

    @classmethod
    def of(cls, model: Any) -> "VisionParts":
        family, text, prefix = family_of(model.config), text_modules(model), f"{model.base_model_prefix}."
        others = {path: x for path, x in model.named_modules() if x not in text and "audio" not in path}
        tower, projector = [prefix + family.tower], [prefix + path for path in family.projector]
        if not (is_known := all(path in others for path in (*tower, *projector))):
            tower, projector = (_outermost(filter(pattern.search, others)) for pattern in (_TOWER, _PROJECTOR))
        called = (path for path in others if _is_within(path, projector) and type(others[path]) is not nn.ModuleList)
        return cls(tower, _outermost(called), is_known)

    def weights(self, model: Any, vision: str) -> list[nn.Parameter]:
        """Those that a value of `train.vision` stands for."""
        paths = {"frozen": [], "projector": self.projector, "all": self.projector + self.tower}[vision]
        return list(dict.fromkeys(weight for path in paths for weight in model.get_submodule(path).parameters()))

    def projector_layers(self, model: Any) -> list[str]:
        """What PEFT is to train whole. It cannot wrap a module that is called with keywords, as some projectors are."""
        owners = (path for path, x in model.named_modules() if next(x.parameters(recurse=False), None) is not None)
        return _outermost(path for path in owners if _is_within(path, self.projector))

    def linear_layers(self, model: Any) -> list[str]:
        """Those of the tower and of the projector."""
        paths = (path for path, module in model.named_modules() if type(module) is nn.Linear)
        return [path for path in paths if _is_within(path, self.tower + self.projector)]

    def facts(self, model: Any, vision: str) -> TowerFacts:
        config = model.config.vision_config

        def size(*names: str, usual: int) -> int:
            return next((x for name in names if isinstance(x := getattr(config, name, None), int)), usual)

        hidden, text = size("embed_dim", "hidden_size", usual=1024), text_modules(model)
        outside = {weight for x in model.modules() if x not in text for weight in x.parameters(recurse=False)}
        return TowerFacts(
            parameters=sum(weight.numel() for weight in outside),
            trained=sum(weight.numel() for weight in self.weights(model, vision)),
            layers=size("depth", "num_hidden_layers", usual=24),
            hidden=hidden,
            intermediate=size("intermediate_size", usual=4 * hidden),
            patch_values=3 * size("patch_size", usual=14) ** 2 * size("temporal_patch_size", usual=1),
            keeps_activations=vision == "all",
            flat_problem=None if self.is_known else _UNKNOWN,
        )


def _is_within(path: str, others: Iterable[str]) -> bool:
    return any(f"{path}.".startswith(f"{other}.") for other in others)


def _outermost(paths: Iterable[str]) -> list[str]:
    """`paths` lists each module before those inside it."""
    found: list[str] = []
    for path in paths:
        found += [path] * (not _is_within(path, found))
    return found
