"""Under a schema: the columns that `ft predict` adds, with two for each field."""

import json
import math
from collections.abc import Sequence
from typing import Any

from ft.engine.core.task import Schema
from ft.engine.data.schema.checked import Checker
from ft.engine.data.schema.fields import Piece, field_confidences, field_schemas
from ft.tools.predict.progress import Prediction

_KINDS = {("integer",): int, ("number",): float, ("integer", "number"): float, ("boolean",): bool}
_LARGEST_INTEGER = 2**63 - 1


class FieldColumns:
    """A field that is always a number, or always true or false, has that type. Lists and objects are JSON text."""

    def __init__(self, schema: Schema) -> None:
        self._checker = Checker(schema)
        self._kinds = {name: _kind(parts) for name, parts in field_schemas(schema).items()}
        self.added: dict[str, type] = {"prediction": str, "confidence": float, "cut_off": bool}
        for name, kind in self._kinds.items():
            self.added |= {f"prediction.{name}": kind, f"confidence.{name}": float}

    @property
    def unanswered(self) -> Prediction:
        return (None,) * len(self.added)

    def row(self, text: str, is_complete: bool, pieces: Sequence[Piece] | None = None) -> Prediction:
        """An answer that is cut off or not valid gives no prediction. Without `pieces` there is no confidence."""
        text = text.strip()
        if not is_complete or self._checker.problem(text):
            return None, None, not is_complete, *self.unanswered[3:]
        answer = json.loads(text)
        fields = answer if isinstance(answer, dict) else {}
        by_field = field_confidences(text, pieces) if pieces and fields else {}
        whole = None
        if pieces:
            whole = math.prod(by_field.values()) if by_field else math.exp(sum(log_prob for _, log_prob in pieces))
        values = [text, _rounded(whole), False]
        for name, kind in self._kinds.items():
            values += [_cell(fields.get(name), kind), _rounded(by_field.get(name, whole))]
        return tuple(values)


def _kind(parts: list[Schema]) -> type:
    """A part that only leads to others says nothing itself."""
    names = set()
    for part in parts:
        stated = part.get("type", [] if part.keys() & {"$ref", "allOf", "anyOf", "oneOf"} else "any")
        names |= {stated} if isinstance(stated, str) else set(stated)
    return _KINDS.get(tuple(sorted(names - {"null"})), str)


def _cell(value: Any, kind: type) -> Any:
    """A number that the column cannot hold stays only in `prediction`."""
    if value is None:
        return None
    if kind is str:
        return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    limit = _LARGEST_INTEGER if kind is int else 1e308
    return kind(value) if isinstance(value, int | float) and abs(value) <= limit else None


def _rounded(confidence: float | None) -> float | None:
    return confidence and float(f"{confidence:.6g}")
