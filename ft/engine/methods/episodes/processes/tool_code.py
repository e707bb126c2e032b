"""A recipe's tools and environments as Python objects. ft loads them to describe them, and each worker to run them."""

from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, NamedTuple

from ft.engine.methods.rewards.load import from_file

TOOL_FORM = "give each argument a type hint, and describe the tool and its `Args:` in a docstring"
ENVIRONMENT_FORM = "an environment is a class with `reset(self, **columns)`, whose other public methods are its tools"


class ToolCode(NamedTuple):
    functions: list[Callable[..., Any]]
    factories: dict[str | None, Callable[[], Any]]  # by the name in a row's `environment` column

    @classmethod
    def load(cls, tools: Sequence[Any], environment: Any, modules: dict[str, ModuleType]) -> "ToolCode":
        def load(code: Any, form: str) -> Any:
            return code if callable(code) else from_file(code, modules, form)

        functions = [load(each, TOOL_FORM) for each in tools]
        factories = load(environment, ENVIRONMENT_FORM) if environment else {}
        return cls(functions, factories if isinstance(factories, dict) else {None: factories})
