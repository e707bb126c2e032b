"""Makes Triton's interpreter faster, and less forgiving."""

import inspect
import os
from contextlib import suppress
from functools import cache
from importlib.util import find_spec

import pytest
import torch


def skip_repeated_patching():
    """It searches its whole language for functions to replace on every nested call."""
    with suppress(ImportError, AttributeError):  # these names are Triton's own, and it only gets slower without them
        from triton.language.core import is_builtin
        from triton.runtime import interpreter

        patch = interpreter._patch_builtin

        @cache
        def builtins_of(package):
            return [name for name, member in inspect.getmembers(package) if is_builtin(member)]

        def patch_unless_done(package, *others):
            if any(is_builtin(getattr(package, name)) for name in builtins_of(package)[:1]):
                patch(package, *others)

        interpreter._patch_builtin = patch_unless_done


@pytest.fixture(autouse=True)
def like_a_card(monkeypatch):
    """A card runs programs in any order, on memory that holds anything. So here they run last to first, and `empty`
    is filled with NaN. The tests of whole runs keep the usual order."""
    if os.environ.get("TRITON_INTERPRET") and find_spec("triton"):
        from triton.runtime.interpreter import InterpreterBuilder

        set_index = InterpreterBuilder.set_grid_idx

        def set_mirrored_index(builder, *index):
            set_index(builder, *(size - 1 - at for size, at in zip(builder.grid_dim, index, strict=True)))

        monkeypatch.setattr(InterpreterBuilder, "set_grid_idx", set_mirrored_index)
    torch.set_deterministic_debug_mode("warn")  # which fills uninitialized memory
    yield
    torch.set_deterministic_debug_mode("default")
