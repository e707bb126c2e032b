"""Spares the tests work of the libraries that no test can observe. Commands in fresh processes still do it all."""

import os
from functools import cache
from pathlib import Path

import torch

from tests.fast_interpreter import speed_up_the_interpreter


def shared_cache(kind):
    return Path(os.environ["FT_TEST_SHARED_CACHE"], kind)


def take_shortcuts():
    from accelerate.utils import imports
    from huggingface_hub import ModelCard
    from transformers.utils import chat_template_utils as templates

    from ft.engine.methods.retain import general_text
    from ft.kernels.c import library

    library.cache_folder = shared_cache  # else each worker and each rank would compile the C kernels again
    general_text.QUESTION_TOKENS = 6  # every `ft eval` samples this text, a token at a time
    general_text.ANSWER_TOKENS = 24
    os.fsync = lambda descriptor: None  # it matters only in a power cut, and a run waits for dozens
    imports._is_package_available = cache(imports._is_package_available)
    # It keeps 128, and several tests go through more templates than that.
    templates._compile_jinja_template = cache(templates._compile_jinja_template)
    # PEFT compiles this template in each save, and ft deletes the result.
    ModelCard.default_template_path = Path(__file__).with_name("fixtures") / "blank-card.jinja"
    if not torch.accelerator.current_accelerator():  # seeding a device that is not there formats the whole stack
        torch.cuda.manual_seed_all = torch.xpu.manual_seed_all = torch.mtia.manual_seed_all = lambda seed: None
    if os.environ.get("TRITON_INTERPRET"):
        speed_up_the_interpreter()
