"""What the server in `processes.py` does once, so that its forks need not."""

import atexit
import gc
import os
import tempfile
from importlib import import_module
from pathlib import Path

from ft.engine.core.imports import heavy_imports
from tests.interpreter import skip_repeated_patching

os.environ["OMP_NUM_THREADS"] = "1"  # a fork cannot use its parent's threads


def _preload():
    import torch
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    from ft.engine.model.libraries import keep_bitsandbytes_off_the_hub
    from ft.recipes.methods import METHODS
    from ft.tools.tiny import save_tiny_model
    from tests.shortcuts import take_shortcuts

    methods = [f"methods.{name}" for name in METHODS]
    for name in ("train.run", "train.training", "parallel.ddp", "parallel.fsdp", "parallel.tensor", *methods):
        import_module(f"ft.engine.{name}")
    for name in ("ft.cli.app", "pytest", "transformers.models.llama.modeling_llama"):
        import_module(name)
    skip_repeated_patching()
    take_shortcuts()
    with tempfile.TemporaryDirectory() as folder:
        model = AutoModelForCausalLM.from_pretrained(save_tiny_model(Path(folder), "qwen3"))
    # PEFT's first adapter imports bitsandbytes. That would start CUDA, which a fork cannot inherit.
    if not torch.backends.cuda.is_built():
        keep_bitsandbytes_off_the_hub()
        get_peft_model(model, LoraConfig(target_modules="all-linear"))


with heavy_imports():  # else each fork's first collection copies every page
    _preload()
atexit.register(gc.unfreeze)
