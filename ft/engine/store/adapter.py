"""Reads what a saved adapter is, without its values."""

import json
import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from ft.errors import UserError, brief

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
PREFIX = "base_model.model."
_FIRST_MATRIX = re.compile(r"(.+?)(?:\.base_layer)*\.lora_(?:embedding_)?A\b.*")


def adapter_config(folder: Path) -> dict[str, Any]:
    try:
        return dict(json.loads((folder / ADAPTER_CONFIG).read_text(encoding="utf-8")))
    except (OSError, ValueError, TypeError) as error:
        fix = "give a folder that PEFT or ft saved an adapter in; a fully trained model goes under `model`"
        raise UserError(str(folder), f"there is no readable {ADAPTER_CONFIG} here ({brief(error)})", fix) from None


@dataclass(frozen=True)
class Outline:
    """An adapter's config and the shapes of its tensors. The names in `shapes` lack PEFT's prefix."""

    config: dict[str, Any]
    shapes: dict[str, list[int]]

    @classmethod
    def of(cls, folder: Path) -> "Outline":
        try:
            with safe_open(folder / ADAPTER_WEIGHTS, "numpy") as file:
                shapes = {key.removeprefix(PREFIX): file.get_slice(key).get_shape() for key in file.keys()}  # noqa: SIM118
        except (SafetensorError, OSError) as error:
            fix = "restore the file, or save the adapter again"
            raise UserError(str(folder), f"{ADAPTER_WEIGHTS} cannot be read ({brief(error)})", fix) from None
        return cls(adapter_config(folder), shapes)

    @property
    def adapted(self) -> list[str]:
        """The module of each pair of matrices. One with fused experts is listed once for each of its weights."""
        return [found[1] for found in map(_FIRST_MATRIX.fullmatch, self.shapes) if found]

    @property
    def size(self) -> int:
        return sum(map(math.prod, self.shapes.values()))


def starts_plainly(folder: Path) -> bool:
    """Whether making this adapter left the base's weights as they were, as PiSSA does not."""
    has_config = (folder / ADAPTER_CONFIG).exists()
    return not has_config or adapter_config(folder).get("init_lora_weights", True) in (True, False, "gaussian")
