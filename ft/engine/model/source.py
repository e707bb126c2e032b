"""A model's files, read one tensor at a time."""

import json
from functools import cached_property
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers.utils import cached_file

from ft.engine.model.hub import explaining_load_errors, is_offline
from ft.errors import UserError, brief
from ft.recipes.schema import Model

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"


class SourceModel:
    def __init__(self, settings: Model) -> None:
        self.settings = settings

    def file(self, name: str) -> Path | None:
        """Fetches it, if the model is on the Hub."""
        if Path(self.settings.name).is_absolute():
            return path if (path := Path(self.settings.name, name)).is_file() else None
        with explaining_load_errors(self.settings):
            model, revision = self.settings.name, self.settings.revision
            options = {"revision": revision, "local_files_only": is_offline(model, revision)}
            found = cached_file(model, name, _raise_exceptions_for_missing_entries=False, **options)
        return Path(found) if found else None

    def json(self, name: str) -> dict[str, Any]:
        file = self.file(name)
        with explaining_load_errors(self.settings):
            return dict(json.loads(file.read_text(encoding="utf-8"))) if file else {}

    @property
    def is_float32(self) -> bool:
        config = self.json("config.json")
        return (config.get("dtype") or config.get("torch_dtype")) == "float32"

    @cached_property
    def files(self) -> dict[str, Path]:
        """Where each tensor is."""
        names = [WEIGHTS] if self.file(WEIGHTS) else sorted(set(self.json(INDEX).get("weight_map", {}).values()))
        paths = [self.file(name) for name in names]
        if not paths or not all(paths):
            fix = "save it again with `save_pretrained`, and name that folder with `--base FOLDER`"
            raise UserError(self.settings.name, "its weights are not all there as safetensors", fix)
        found: dict[str, Path] = {}
        for path in filter(None, paths):
            try:
                with safe_open(path, "pt") as file:
                    found |= dict.fromkeys(file.keys(), path)
            except (SafetensorError, OSError) as error:
                raise UserError(str(path), f"this file is damaged ({brief(error)})", "fetch it again") from None
        return found

    def header(self, key: str) -> tuple[str, list[int]]:
        """A tensor's type, as safetensors spells it, and its shape."""
        return self._headers[key]

    @cached_property
    def _headers(self) -> dict[str, tuple[str, list[int]]]:
        found: dict[str, tuple[str, list[int]]] = {}
        for path in set(self.files.values()):
            with safe_open(path, "pt") as file:
                slices = ((key, file.get_slice(key)) for key in file.keys())  # noqa: SIM118
                found |= {key: (each.get_dtype(), each.get_shape()) for key, each in slices}
        return found

    def read(self, key: str) -> Tensor:
        return self.mapped(key).clone()

    def mapped(self, key: str) -> Tensor:
        """What is read of it stays resident for as long as it lives."""
        with safe_open(self.files[key], "pt") as file:
            return file.get_tensor(key)
