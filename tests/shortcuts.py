"""Spares the tests work of the libraries that no test can observe. Commands in fresh processes still do it all."""

import dataclasses
import os
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import torch


def take_shortcuts():
    from accelerate.utils import imports
    from huggingface_hub import ModelCard

    os.fsync = lambda descriptor: None  # it matters only in a power cut, and a run waits for dozens
    imports._is_package_available = cache(imports._is_package_available)
    # PEFT compiles this template in each save, and ft deletes the result.
    ModelCard.default_template_path = Path(__file__).with_name("fixtures") / "blank-card.jinja"
    if not torch.accelerator.current_accelerator():  # seeding a device that is not there formats the whole stack
        torch.cuda.manual_seed_all = torch.xpu.manual_seed_all = torch.mtia.manual_seed_all = lambda seed: None
    if os.environ.get("TRITON_INTERPRET") and find_spec("triton"):
        _skip_unread_overflow_checks()
        _share_shapes()


def _skip_unread_overflow_checks():
    """Triton's interpreter repeats each integer operation in 64 bits, for an assertion that only `debug` makes."""
    from triton.runtime.interpreter import interpreter_builder

    options = interpreter_builder.options
    interpreter_builder.options = dataclasses.replace(options, sanitize_overflow=options.debug)


def _share_shapes():
    """It also wraps the shape of every value anew, in several objects for each dimension."""
    from triton.language.core import tensor

    usual_init = tensor.__init__
    by_shape = {}

    def init(self, handle, type):
        shape = tuple(type.shape) if type.is_block() else ()
        if shape not in by_shape:
            usual_init(self, handle, type)
            by_shape[shape] = {"shape": self.shape, "numel": self.numel}
        vars(self).update(by_shape[shape], handle=handle, type=type, dtype=type.scalar)

    tensor.__init__ = init
