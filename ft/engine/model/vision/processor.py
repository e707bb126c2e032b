"""Loads a model's processor for pictures."""

import inspect
import json
from pathlib import Path
from typing import Any

import torch
import transformers
from PIL import Image
from transformers import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, PROCESSOR_MAPPING, AutoProcessor
from transformers.models.auto.image_processing_auto import AutoImageProcessor
from transformers.utils import cached_file, is_torchvision_available

from ft.engine.data.media import PROCESSOR_FILES
from ft.engine.data.pictures.processor import TYPE_INPUTS, Processor
from ft.engine.model.tokenizer import load_tokenizer
from ft.engine.model.vision import without_torchvision
from ft.errors import UserError

_NEEDED = {"image_processor", "tokenizer"}
_PROBE_EDGE = 64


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
    kind = _processor_class(stated, config)
    if kind and set(kind.get_attributes()) >= _NEEDED:
        own = _for_pictures_alone(kind, name, options)
    else:
        own = AutoProcessor.from_pretrained(name, mistral_format=False, **options)
    processor = Processor(own, getattr(config, "image_token_id", -1), files, max_pixels)
    if problem := _problem(processor):
        fix = "choose another vision-language model"
        raise UserError("model.name", f"{name} {problem}, which ft cannot train", fix)
    return processor


def _problem(processor: Processor) -> str | None:
    """Tries a small picture. ft needs its features in the places of tokens, and text that sees only earlier tokens."""
    inputs = {}
    if getattr(processor.own, "image_token", None):
        inputs = processor.limited(_PROBE_EDGE**2)([Image.new("RGB", (_PROBE_EDGE, _PROBE_EDGE))])
    is_feature = inputs.get("input_ids", torch.empty(0)) == processor.token_id
    if "cross_attention_mask" in inputs or not is_feature.any():
        return "does not put a picture's features in the places of tokens"
    if not all(inputs[name][is_feature].all() for name in TYPE_INPUTS if name in inputs):
        return "lets every token of a prompt see the later ones"
    return None


def _processor_class(stated: str, config: Any) -> Any:
    try:
        kind = getattr(transformers, stated, None) or PROCESSOR_MAPPING.get(type(config), None)
    except ModuleNotFoundError:
        if config.model_type != "gemma4":
            raise
        return without_torchvision.Gemma4
    name = getattr(kind, "__name__", "")
    if name == "PixtralProcessor" and not is_torchvision_available():
        return without_torchvision.Pixtral
    # SmolVLM's needs a library for video, and writes pictures as Idefics3's does.
    return transformers.Idefics3Processor if name == "SmolVLMProcessor" else kind


def _for_pictures_alone(kind: Any, name: str, options: dict[str, Any]) -> Any:
    """Leaves out the parts for video and sound, which would need torchvision and more."""

    class PicturesAlone(kind):
        def check_argument_for_proper_class(self, *arguments: object) -> None:
            """The missing parts are None."""

    accepted = inspect.signature(kind.__init__).parameters
    settings = kind.get_processor_dict(name, **options)[0]
    arguments = {key: value for key, value in settings.items() if key in accepted}
    arguments |= dict.fromkeys(kind.get_attributes())
    arguments["image_processor"] = AutoImageProcessor.from_pretrained(name, **options)
    return PicturesAlone(**arguments | {"tokenizer": load_tokenizer(name, **options)})
