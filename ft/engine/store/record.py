"""What run.json and a line of metrics.jsonl must hold to be read without further checks."""

import math
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, ValidationError

from ft.engine.store.spec import SplitBy

_STEP_FIGURES = ("loss", "grad_norm", "learning_rate", "tokens", "seconds")


class _Strict(BaseModel):
    model_config = ConfigDict(strict=True)


class _Choice(_Strict):
    choice: Any
    reason: str


class _Part(_Strict):
    name: str
    commit: str | None
    sha256: str | None


class _Record(_Strict):
    """The keys with a default may be missing."""

    status: Literal["running", "stopped", "failed", "finished"]
    steps: int
    plan: dict[str, _Choice]
    id: str = ""
    layout: int = 1
    split_by: SplitBy = "prompt"
    checkpoint: int | None = None
    model_step: int | None = None
    planned_steps: int | None = None
    patience: int | None = None
    learned: dict[str, Any] = {}
    data: str | None = None
    origin: dict[Literal["base", "adapter"], _Part] = {}
    model: dict[str, Any] = {}
    answers: list[str] | None = None
    versions: dict[str, str] = {}


def is_record(value: Any) -> bool:
    try:
        _Record.model_validate(value)
    except ValidationError:
        return False
    return isinstance(value.get("format"), int)


def is_metrics_line(fields: dict[str, Any]) -> bool:
    def is_number(name: str) -> bool:
        return isinstance(fields.get(name), int | float)

    needed = ["eval_loss"] if "eval_loss" in fields else ["loss", "tokens", "seconds"]
    is_whole = all(is_number(name) and math.isfinite(fields[name]) for name in needed)
    return is_whole and all(is_number(name) for name in _STEP_FIGURES if name in fields)
