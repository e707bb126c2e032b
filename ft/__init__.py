"""Fine-tune language models from YAML recipes. Only the names in `__all__` are public."""

from ft.api import run
from ft.errors import UserError
from ft.recipes.schema import Recipe

__version__ = "0.1.0"
__all__ = ["Recipe", "UserError", "run"]
