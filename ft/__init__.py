"""Fine-tune language models from YAML recipes. Only the names in `__all__` are public."""

from importlib import import_module
from types import ModuleType

from ft.api import evaluate, export, load, run
from ft.errors import RunError, UserError
from ft.recipes.schema import Recipe

__version__ = "0.1.0"
__all__ = ["Recipe", "RunError", "UserError", "evaluate", "export", "kernels", "load", "run"]


def __getattr__(name: str) -> ModuleType:
    if name == "kernels":  # it imports torch, so only when it is asked for
        return import_module("ft.kernels")
    raise AttributeError(f"module 'ft' has no attribute {name!r}")
