"""What the server in `processes.py` does once, so that its forks need not."""

import os
import tempfile
from contextlib import chdir
from importlib import import_module
from pathlib import Path

from ft.engine.core.imports import heavy_imports
from ft.recipes.methods import METHODS

# A fork cannot use its parent's threads.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["TOKENIZERS_PARALLELISM"] = "false"


def _import_all():
    methods = [f"methods.{name}" for name in METHODS]
    for name in ("train.run", "train.training", "parallel.distribute", *methods):
        import_module(f"ft.engine.{name}")
    for name in ("ft.cli.app", "transformers.models.llama.modeling_llama"):
        import_module(name)


def _train_once():
    """A process's first run imports much more, such as bitsandbytes and Inductor, and fills many caches."""
    from ft.tools.tiny import save_tiny_model
    from tests.support import Run

    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        os.environ["FT_CACHE_DIR"] = str(Path(folder, "cache"))
        Run(save_tiny_model(Path(folder, "base"), "qwen3"), train={"max_steps": 1})


with heavy_imports():  # else each fork's first collection copies every page
    import torch

    from tests.shortcuts import take_shortcuts

    _import_all()
    take_shortcuts()
    if not torch.backends.cuda.is_built():  # a run would start CUDA, which a fork cannot inherit
        _train_once()
