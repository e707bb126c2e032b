"""The model's own processor, asked two things: which tokens stand for a picture, and which pixels enter the tower."""

import json
import math
import threading
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

from PIL import Image

from ft.engine.data.media import PROCESSOR_FILES, Entry, Footprint
from ft.engine.data.read.record import BadRow
from ft.errors import brief

TYPE_INPUTS = ("token_type_ids", "mm_token_type_ids")  # 1 at a picture's tokens
_TEXT_INPUTS = ("input_ids", "attention_mask", *TYPE_INPUTS)
_SOFT_TOKENS = (70, 140, 280, 560, 1120)  # the sizes that Gemma 4 takes
_MOST_SIZES = 100_000


class TowerInputs(dict[str, Any]):
    """Unlike a plain dict, it can be held weakly."""


@dataclass(frozen=True)
class Processor:
    """`own` is transformers' processor, and `files` its settings as the model has them."""

    own: Any
    token_id: int  # of a token that gets a feature
    files: dict[str, dict[str, Any]]
    max_pixels: int | None = None
    _lock: threading.Lock = field(default_factory=threading.Lock)
    _footprints: dict[tuple[int | None, ...], Footprint] = field(default_factory=dict)
    _inputs: WeakValueDictionary[Entry, TowerInputs] = field(default_factory=WeakValueDictionary)

    @property
    def placeholder(self) -> str:
        return str(self.own.image_token)

    def limited(self, max_pixels: int | None) -> "Processor":
        return replace(self, max_pixels=max_pixels)

    def __call__(self, images: list[Image.Image]) -> dict[str, Any]:
        """The model's inputs for a text of just these pictures."""
        if self.max_pixels and not self._limits:
            images = [_scaled_down(image, self.max_pixels) for image in images]
        options = {"add_special_tokens": False, "return_tensors": "pt", **self._limits}
        with self._lock:
            return dict(self.own(text=[self.placeholder * len(images)], images=[images], **options))

    def tower_inputs(self, entry: Entry) -> TowerInputs:
        """They are made again only once nobody holds them."""
        if (inputs := self._inputs.get(entry)) is None:
            made = self([entry.decoded()])
            inputs = self._inputs[entry] = TowerInputs({name: made[name] for name in made if name not in _TEXT_INPUTS})
        return inputs

    def footprint(self, size: tuple[int, ...]) -> Footprint:
        if found := self._footprints.get(key := (self.max_pixels, *size)):
            return found
        try:
            inputs = self([Image.new("RGB", (size[0], size[1]), "white")])
        except Exception as error:  # as for a picture that is far longer than wide
            cause = f"the model's processor refuses a picture of {size[0]} x {size[1]} ({brief(error)})"
            raise BadRow(cause, "crop or pad it") from None
        ids, grid = inputs["input_ids"][0].tolist(), inputs.get("image_grid_thw")
        text = self.own.tokenizer.decode(ids, clean_up_tokenization_spaces=False)
        columns = 0 if grid is None else int(grid[0, 2]) // getattr(self.own.image_processor, "merge_size", 1)
        values = sum(each.numel() for each in inputs.values() if each.is_floating_point())
        if len(self._footprints) > _MOST_SIZES:
            self._footprints.clear()
        return self._footprints.setdefault(key, Footprint(size, text, ids.count(self.token_id), columns, values))

    def ids(self, footprint: Footprint) -> list[int]:
        """All tokens that stand for a picture, with those around and between its features."""
        return self.own.tokenizer(footprint.text, add_special_tokens=False)["input_ids"]

    def save(self, folder: Path) -> None:
        """With the limit on pixels as its own setting, so that other programs cut pictures as training did."""
        limits = self._limits
        if "size" in limits and "shortest_edge" in limits["size"]:  # Qwen's older names, which win where they are
            limits |= {"min_pixels": limits["size"]["shortest_edge"], "max_pixels": limits["size"]["longest_edge"]}
        for name, settings in self.files.items():
            if "image_processor" in settings:
                settings = settings | {"image_processor": settings["image_processor"] | limits}
            settings = settings | limits if name == PROCESSOR_FILES[0] else settings
            (folder / name).write_text(json.dumps(settings, indent=2) + "\n", encoding="utf-8")

    @property
    def _limits(self) -> dict[str, Any]:
        """`max_pixels` in the processor's own terms. Empty if it has no such setting."""
        own, pixels = self.own.image_processor, self.max_pixels
        if not pixels:
            return {}
        size = {name: value for name, value in dict(getattr(own, "size", None) or {}).items() if value}
        if hasattr(own, "max_soft_tokens"):
            fitting = [x for x in _SOFT_TOKENS if x * (own.patch_size * own.pooling_kernel_size) ** 2 <= pixels]
            return {"max_soft_tokens": max(fitting, default=_SOFT_TOKENS[0])}
        if hasattr(own, "merge_size") and "longest_edge" in size:  # these two are areas
            pixels = max(pixels, (2 * own.patch_size * own.merge_size) ** 2)
            return {"size": {"shortest_edge": min(size["shortest_edge"], pixels), "longest_edge": pixels}}
        if list(size) != ["longest_edge"]:
            return {}
        unit = dict(own.max_image_size)["longest_edge"] if hasattr(own, "max_image_size") else self._token_edge
        return {"size": {"longest_edge": min(size["longest_edge"], unit * max(1, math.isqrt(pixels) // unit))}}

    @property
    def _token_edge(self) -> int:
        return getattr(self.own, "patch_size", 1) * getattr(self.own, "spatial_merge_size", 1)


def _scaled_down(image: Image.Image, pixels: int) -> Image.Image:
    scale = math.sqrt(pixels / (image.width * image.height))
    size = max(1, int(image.width * scale)), max(1, int(image.height * scale))
    return image.resize(size, Image.Resampling.LANCZOS) if scale < 1 else image
