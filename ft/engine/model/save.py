"""Writes the trained model as files that load without ft."""

import shutil
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from transformers import AutoConfig, GenerationConfig

from ft.engine.model.adapter_files import rename_for_checkpoint, rename_for_own_class
from ft.engine.model.model import Model
from ft.engine.model.towers import saved_class
from ft.engine.store.checkpoint import ADAPTER_FILES, WEIGHTS, Checkpoint, Checkpoints

_SHARD_SIZE = "5GB"


def save_adapter_or_config(model: Model, folder: Path) -> None:
    """Writes what turns a checkpoint's weights into a model: the config, or the adapter ready to load."""
    generation = model.network.generation_config
    try:
        generation.validate(strict=True)
    except ValueError:  # many models set a temperature without sampling, which loads but is refused on saving
        generation.do_sample = True
    generation.to_json_file(folder / "generation_config.json")
    if not model.has_adapter:
        config = deepcopy(model.network.config)
        config.get_text_config().update(model.network.saved_settings)
        config.save_pretrained(folder)
        return
    # Trained tokens are saved with their values, so the base's own embeddings need not come along.
    weights = load_file(folder / WEIGHTS) if model.parallelism.is_sharded else None
    model.module.save_pretrained(folder, state_dict=weights, save_embedding_layers=model.has_own_embeddings)
    (folder / "README.md").unlink(missing_ok=True)  # PEFT's blank form
    rename_for_checkpoint(folder, model.network)
    if own := getattr(model.module, "saved_for", None):
        rename_for_own_class(folder, own)


def model_from_checkpoint(checkpoint: Checkpoint, folder: Path, *, trust_remote_code: bool = False) -> None:
    """Writes a checkpoint as a model folder. The weights are mapped from its file, so this needs no memory."""
    folder.mkdir(parents=True, exist_ok=True)
    if (checkpoint.path / ADAPTER_FILES[0]).exists():
        for name in ADAPTER_FILES:
            shutil.copyfile(checkpoint.path / name, folder / name)
        return
    config = AutoConfig.from_pretrained(checkpoint.path, trust_remote_code=trust_remote_code)
    with torch.device("meta"):
        skeleton: Any = saved_class(config).from_config(config, trust_remote_code=trust_remote_code)
    skeleton.generation_config = GenerationConfig.from_pretrained(checkpoint.path)
    skeleton.save_pretrained(folder, state_dict=load_file(checkpoint.path / WEIGHTS), max_shard_size=_SHARD_SIZE)


def write_as_model(run_folder: Path, step: int, destination: Path, *, trust_remote_code: bool = False) -> None:
    """Writes the files that `model/` would hold at this step, apart from the tokenizer's."""
    checkpoint = Checkpoints(run_folder).whole(step, "--checkpoint")
    model_from_checkpoint(checkpoint, destination, trust_remote_code=trust_remote_code)
