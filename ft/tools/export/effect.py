"""How much of what training changed an export keeps."""

from dataclasses import dataclass

import numpy as np

from ft.engine.core.example import Example
from ft.tools.evaluate.intervals import Z

ENOUGH = 0.9  # of the effect
_SMALLEST_EFFECT = 1e-4  # RMS; float32 arithmetic alone moves a log-probability by a tenth of this


@dataclass(frozen=True)
class Kept:
    """A share of the effect, and half the width of its 95% interval."""

    share: float
    margin: float

    @property
    def gap(self) -> float:
        return abs(1 - self.share)

    @property
    def is_clearly_too_little(self) -> bool:
        return not self.share + self.margin >= ENOUGH

    def __str__(self) -> str:
        low = 100 * (self.share - self.margin)
        high = 100 * (self.share + self.margin)
        return f"{self.share:z.0%} ({low:z.0f} to {high:z.0f})"


@dataclass(frozen=True)
class Effect:
    """The head's value for each supervised token of the examples, before and after training."""

    examples: list[Example]
    before: np.ndarray
    after: np.ndarray

    @property
    def is_measurable(self) -> bool:
        return bool(np.sqrt(np.mean((self.after - self.before) ** 2)) >= _SMALLEST_EFFECT)

    def kept_by(self, values: np.ndarray) -> Kept:
        """The slope of another model's changes against training's. Noise that is unrelated to those leaves it alone."""
        trained = self.after - self.before
        products = trained * (values - self.before)
        squares = trained**2
        # Errors go together within a row, and wherever the same token is predicted.
        rows = np.repeat(np.arange(len(self.examples)), [each.supervised_tokens for each in self.examples])
        tokens = np.concatenate([each.tokens[each.supervised] for each in self.examples])
        error = max(_jackknife_error(products, squares, groups) for groups in (rows, tokens))
        return Kept(float(products.sum() / squares.sum()), Z * error)


def _jackknife_error(numerators: np.ndarray, denominators: np.ndarray, groups: np.ndarray) -> float:
    """The standard error of the ratio of two sums, from leaving out one group at a time."""
    numbers = np.unique(groups, return_inverse=True)[1]
    above = numerators.sum() - np.bincount(numbers, numerators)
    below = denominators.sum() - np.bincount(numbers, denominators)
    ratios = above[below > 0] / below[below > 0]
    return float(np.sqrt((len(ratios) - 1) * ratios.var())) if len(ratios) else 0.0
