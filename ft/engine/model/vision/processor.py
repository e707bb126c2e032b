"""Loads a model's processor for pictures."""

import inspect
import json
from pathlib import Path
from typing import Any

import transformers
from transformers import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, PROCESSOR_MAPPING, AutoProcessor, AutoTokenizer
from transformers.models.auto.image_processing_auto import AutoImageProcessor
from transformers.utils import cached_file, is_torchvision_available

from ft.engine.data.media import PROCESSOR_FILES
from ft.engine.data.pictures.processor import Processor
from ft.engine.model.vision.pixtral import PixtralWithoutTorchvision
from ft.errors import UserError

_NEEDED = {"image_processor", "tokenizer"}


def has_tower(config: Any) -> bool:
    has_parts = getattr(config, "vision_config", None) is not None and config.get_text_config() is not config
    return has_parts and type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING


def has_processor(folder: Path) -> bool:
    return any((folder / name).exists() for name in PROCESSOR_FILES)


def load_processor(name: str, options: dict[str, Any], config: Any, max_pixels: int | None) -> Processor:
    where = {key: value for key, value in options.items() if key != "trust_remote_code"}
    paths = {x: cached_file(name, x, _raise_exceptions_for_missing_entries=False, **where) for x in PROCESSOR_FILES}
    files = {each: json.loads(Path(path).read_text(encoding="utf-8")) for each, path in paths.items() if path}
    if not files:
        fix = "save the model's processor in its folder"
        raise UserError("model.name", f"{name} has no {PROCESSOR_FILES[0]}, so it cannot take pictures", fix)
    stated = next((each["processor_class"] for each in files.values() if "processor_class" in each), "")
    kind = _importable(getattr(transformers, stated, None) or PROCESSOR_MAPPING.get(type(config), None))
    is_usual = kind and set(kind.get_attributes()) >= _NEEDED
    own = _for_pictures_alone(kind, name, options) if is_usual else AutoProcessor.from_pretrained(name, **options)
    token = getattr(config, "image_token_id", None)
    if token is None or not getattr(own, "image_token", None) or "cross_attention_mask" in own.model_input_names:
        cause = f"{name} does not put a picture's features in the places of tokens, which is all that ft can train"
        raise UserError("model.name", cause, "choose another vision-language model")
    return Processor(own, token, files, max_pixels)


def _importable(kind: Any) -> Any:
    """SmolVLM's needs a library for video, and writes pictures as Idefics3's does."""
    if (name := getattr(kind, "__name__", "")) == "PixtralProcessor" and not is_torchvision_available():
        return PixtralWithoutTorchvision
    return transformers.Idefics3Processor if name == "SmolVLMProcessor" else kind


def _for_pictures_alone(kind: Any, name: str, options: dict[str, Any]) -> Any:
    """Leaves out the parts for video and sound, which would need torchvision and more."""

    class PicturesAlone(kind):
        def check_argument_for_proper_class(self, *arguments: object) -> None:
            """The missing parts are None."""

        @property
        def model_input_names(self) -> list[str]:
            return list(self.image_processor.model_input_names)

    accepted, settings = inspect.signature(kind.__init__).parameters, kind.get_processor_dict(name, **options)[0]
    arguments = {key: value for key, value in settings.items() if key in accepted} | dict.fromkeys(
        kind.get_attributes()
    )
    arguments["image_processor"] = AutoImageProcessor.from_pretrained(name, **options)
    return PicturesAlone(**arguments | {"tokenizer": AutoTokenizer.from_pretrained(name, **options)})
