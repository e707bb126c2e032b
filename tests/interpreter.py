"""Makes Triton's interpreter less forgiving."""

import os
from importlib.util import find_spec

import pytest
import torch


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
