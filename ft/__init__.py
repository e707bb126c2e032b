"""Fine-tune language models from YAML recipes. Only the names in `__all__` are public."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ft.errors import RunError, UserError

if TYPE_CHECKING:
    from ft.api import audit, evaluate, export, load, run
    from ft.recipes.schema import Recipe

__version__ = "0.1.0"
__all__ = ["Recipe", "RunError", "UserError", "audit", "evaluate", "export", "kernels", "load", "run"]


def __getattr__(name: str) -> Any:
    """Imports each name when it is asked for, so that the processes of users' tools start quickly."""
    if name == "kernels":
        return import_module("ft.kernels")
    if name in __all__:
        return getattr(import_module("ft.recipes.schema" if name == "Recipe" else "ft.api"), name)
    raise AttributeError(f"module 'ft' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
