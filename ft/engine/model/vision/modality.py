"""Pictures as a model's modality: its processor, and which of its parts `train.vision` trains."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import nn

from ft.engine.core.facts import TowerFacts
from ft.engine.data.media import Entry
from ft.engine.data.picture_scan import has_pictures
from ft.engine.data.pictures.picture import PICTURES, USE_A_VISION_MODEL
from ft.engine.data.pictures.table import PictureTable
from ft.engine.model.modality import Modality
from ft.engine.model.vision.parts import VisionParts
from ft.engine.model.vision.processor import has_processor, has_tower, load_processor
from ft.engine.model.vision.vision import Vision
from ft.engine.store.spec import ModelSpec
from ft.errors import Problem, UserError

_TRAINED = {"frozen": "the tower is frozen", "projector": "the projector is trained", "all": "the tower is trained"}


class Pictures(Modality):
    """Under an adapter, a trained projector is trained whole, and a trained tower gets the adapter."""

    name: ClassVar[str] = PICTURES
    hub_task = "image-text-to-text"
    is_in = staticmethod(has_tower)
    is_in_rows = staticmethod(has_pictures)

    def __init__(self, media: PictureTable, trained: str, stated_keys: tuple[str, ...]) -> None:
        self.media: PictureTable = media
        self.trained = trained  # `train.vision`
        self.stated_keys = stated_keys

    @staticmethod
    def is_trained(spec: ModelSpec) -> bool:
        return spec.vision != "frozen"

    @classmethod
    def settings(cls, spec: ModelSpec) -> dict[str, Any]:
        trained = cls.is_trained(spec) and spec.vision
        values = {"model.max_image_pixels": spec.weights.max_image_pixels, "train.vision": trained}
        return {key: value for key, value in values.items() if value}

    @classmethod
    def open(cls, spec: ModelSpec, config: Any, options: dict[str, Any]) -> "Pictures":
        """An adapter's own processor has the limit on pixels that it was trained with."""
        name = spec.weights.name
        if not has_tower(config):
            raise UserError("model.name", f"{name} takes only text", USE_A_VISION_MODEL)
        adapter = spec.tokenizer or spec.saved_adapter
        if adapter and has_processor(Path(adapter)) and not spec.weights.max_image_pixels:
            name = str(adapter)
            options = {"trust_remote_code": options["trust_remote_code"]}
        processor = load_processor(name, options, config, spec.weights.max_image_pixels)
        return cls(PictureTable(processor), spec.vision, tuple(cls.settings(spec)))

    @staticmethod
    def plain_processor(folder: str, config: Any, options: dict[str, Any]) -> Any:
        return load_processor(folder, options, config, None).own

    @property
    def key(self) -> object:
        return self.trained

    def check(self, network: Any, entries: Sequence[Entry] | None = None) -> None:
        parts = VisionParts.of(network)
        if self.trained != "frozen" and not (parts.projector and parts.tower):
            raise UserError("train.vision", "ft cannot tell this model's projector from its tower", "use `frozen`")
        if self.stated_keys and entries == []:
            raise UserError(self.stated_keys[0], "this would have no effect, because no row has a picture", "remove it")

    def stored_adapter_problems(self, network: Any, weights: Iterable[str], adapted: Iterable[str]) -> list[Problem]:
        parts = VisionParts.of(network)
        has_projector = any(name.startswith(tuple(parts.projector)) for name in weights)
        has_tower = any(name.startswith(tuple(parts.tower)) for name in adapted)
        if self.trained == "frozen" or (has_projector and (has_tower or self.trained != "all")):
            return []
        fix = "remove it, or start from that run's merged export"
        return [Problem("train.vision", "the adapter that this run goes on from has no weights there", fix)]

    def trained_weights(self, network: Any) -> list[nn.Parameter]:
        return VisionParts.of(network).weights(network, self.trained)

    def whole_layers(self, network: Any) -> list[str]:
        return VisionParts.of(network).projector_layers(network) if self.trained != "frozen" else []

    def adapted_layers(self, network: Any) -> list[str]:
        return VisionParts.of(network).linear_layers(network) if self.trained == "all" else []

    def unquantized_layers(self, network: Any) -> list[str]:
        """A tower is small, and suffers most from rounding."""
        return VisionParts.of(network).linear_layers(network)

    def facts(self, network: Any) -> TowerFacts:
        return VisionParts.of(network).facts(network, self.trained)

    def description(self, entries: Sequence[Entry]) -> dict[str, str]:
        if not (counts := [entry.footprint.tokens for entry in entries]):
            return {}
        tokens = f"{min(counts):,}" if min(counts) == max(counts) else f"{min(counts):,} to {max(counts):,}"
        return {PICTURES: f"{len(entries):,} different ones, of {tokens} tokens; {_TRAINED[self.trained]}"}

    def example_parts(self) -> list[dict[str, str]]:
        return [{"type": "image", "path": "picture.png"}]

    def tower(self, network: Any, device: torch.device, *, trains: bool) -> Vision:
        return Vision(network, self.media, device, trains=trains)
