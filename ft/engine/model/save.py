"""Writes the trained model as a folder that loads without ft."""

from pathlib import Path
from typing import Any

from ft.engine.model.model import Model
from ft.engine.store.atomic import new_folder


def save_model(model: Model, tokenizer: Any, path: Path) -> None:
    generation = model.network.generation_config
    try:
        generation.validate(strict=True)
    except ValueError:  # many models set a temperature without sampling, which loads but is refused on saving
        generation.do_sample = True
    with new_folder(path) as folder:
        if model.has_adapter:
            # Trained tokens are saved with their values, so the base's own embeddings need not come along.
            model.module.save_pretrained(folder, save_embedding_layers=model.has_own_embeddings)
            (folder / "README.md").unlink(missing_ok=True)  # PEFT's blank form
            generation.to_json_file(folder / "generation_config.json")
        else:
            model.module.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
