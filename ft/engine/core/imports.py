"""Imports torch and transformers without the garbage collector, which would take a third of that time."""

import atexit
import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def heavy_imports() -> Iterator[None]:
    """Pauses the collector inside the block, and exempts all objects so far from later collections.

    A cycle among them is never freed, so this is only for ft's own processes, before they load a model.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
        atexit.register(gc.unfreeze)  # else Triton's bindings report leaks at the exit
