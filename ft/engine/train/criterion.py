"""What a run's evaluations are compared by, and whether one is clearly better than another."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

Line = dict[str, Any]  # an evaluation, as metrics.jsonl has it
_CLEAR = 1.96  # standard errors: chance gives that once in 40 times
_LEAST_GAIN_IN_LOSS = 0.01  # as a share of it. Over many rows, even a trifle stands out of the noise


@dataclass(frozen=True)
class Criterion:
    figure: str = "eval_loss"  # or `eval_accuracy` or `eval_reward`, which are better when higher
    chance: float = -math.inf  # the figure of a model that cannot tell

    def __str__(self) -> str:
        return "held-out sampled reward" if self.figure == "eval_reward" else self.figure.replace("eval_", "held-out ")

    def of(self, line: Line) -> float:
        return line[self.figure]

    def comparable(self, lines: Sequence[Line]) -> list[Line]:
        """Those from before a change of `train.ship` may lack the figure."""
        return [line for line in lines if self.figure in line]

    def best(self, lines: Sequence[Line], *, after: int = -1) -> Line | None:
        return min((line for line in self.comparable(lines) if line["step"] > after), key=self._cost, default=None)

    def has_helped(self, first: Line, shipped: Line) -> bool:
        """Before the first step all pairs tie, which the accuracy counts as wrong. So it has to beat chance too."""
        return self._cost(shipped) < self._cost(first) and self.of(shipped) > self.chance

    def is_clearly_better(self, one: np.ndarray, other: np.ndarray, prompts: np.ndarray) -> bool:
        """A paired test on each row's figure, in which the rows of one prompt count as one.

        It asks how rarely random signs on the differences would sum to as much. For hits that is McNemar's test.
        """
        gains = np.nan_to_num(other - one if self.figure == "eval_loss" else one - other)
        gains = np.bincount(np.unique(prompts, return_inverse=True)[1], gains)
        least = _LEAST_GAIN_IN_LOSS * abs(np.nansum(other)) if self.figure == "eval_loss" else 0
        return bool(gains.sum() > max(least, _CLEAR * np.linalg.norm(gains)))

    def _cost(self, line: Line) -> tuple[float, float]:
        """The loss decides between equal accuracies."""
        if self.figure == "eval_loss":
            return self.of(line), 0
        return -round(self.of(line), 6), line["eval_loss"] if self.figure == "eval_accuracy" else 0
