"""Refuses rows that differ in a weight or a margin. ft follows neither, so the run would learn something else."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from ft.engine.data.names import fold
from ft.errors import UserError

IGNORE_WEIGHTS = "set `data.row_weights: ignore`"
_WEIGHTS = ("weight", "sample_weight", "loss_weight", "loss_scale")


@dataclass
class RowWeights:
    """Holds each row of a source against its first."""

    has_pairs: bool
    _first: dict[str, float] | None = None

    def check(self, fields: Mapping[str, Any], unused: Sequence[str], where: str) -> None:
        found = self._weights(fields, unused)
        if self._first is None:
            self._first = found
        if found == self._first:
            return
        name, _ = min(found.items() ^ self._first.items())
        fix = f"to let every row count alike, {IGNORE_WEIGHTS}"
        if name != "margin":
            fix += "; to repeat some rows, give them a source of their own with a `weight`"
        raise UserError(where, f"`{name}` differs from that of the rows before, and ft does not follow it", fix)

    def _weights(self, fields: Mapping[str, Any], unused: Sequence[str]) -> dict[str, float]:
        """Those that would have an effect. A weight of 0 is a mark, and text such as `2 kg` is no weight."""
        found = {}
        for name in unused:
            kind = fold(name)
            if kind in _WEIGHTS or (kind == "margin" and self.has_pairs):
                number = _number(fields[name])
                if number and (number != 1 or kind == "margin"):
                    found[kind] = number
        return found


def _number(value: Any) -> float | None:
    with suppress(TypeError, ValueError, OverflowError):
        number = float(value.replace(",", ".") if isinstance(value, str) else value)
        return number if math.isfinite(number) else None
    return None
