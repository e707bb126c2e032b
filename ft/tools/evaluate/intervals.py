"""How sure a figure is: 95% intervals, and whether two models' figures on the same rows really differ."""

import math
from collections.abc import Callable, Mapping, Sequence
from statistics import NormalDist
from typing import Any

import numpy as np

Interval = tuple[float, float]
Z = NormalDist().inv_cdf(0.975)
_RESAMPLES = 1000
_MOST_RESAMPLED = 20_000_000  # rows, over all resamples
_FEWEST_ROWS = 8  # below this, resampling claims far too much


def share_interval(hits: int, count: int) -> Interval:
    """Wilson's, which also holds for few rows and near 0 or 1."""
    if not count:
        return 0.0, 1.0
    middle = hits + Z**2 / 2
    spread = Z * math.sqrt(hits * (count - hits) / count + Z**2 / 4)
    low = (middle - spread) / (count + Z**2) if hits else 0.0
    high = (middle + spread) / (count + Z**2) if hits < count else 1.0
    return low, high


def differs_in_hits(one: Sequence[bool], other: Sequence[bool]) -> bool:
    """McNemar's exact test: could the rows on which they disagree have split so unevenly by chance?"""
    gains, losses = (sum(a > b for a, b in zip(*pair, strict=True)) for pair in ((one, other), (other, one)))
    ways, term = 0, 1
    for count in range(min(gains, losses) + 1):
        ways, term = ways + term, term * (gains + losses - count) // (count + 1)
    return 40 * ways < 1 << (gains + losses)


def resampled(figures: Callable[[np.ndarray], Mapping[Any, float | None]], rows: int) -> dict[Any, np.ndarray]:
    """Each figure on rows that are drawn again with replacement. The draws are the same in every call."""
    random, values = np.random.RandomState(0), dict[Any, list[float]]()
    for _ in range(max(200, min(_RESAMPLES, _MOST_RESAMPLED // rows)) if rows >= _FEWEST_ROWS else 0):
        for name, value in figures(random.randint(rows, size=rows)).items():
            values.setdefault(name, []).append(math.nan if value is None else value)
    return {name: np.array(own) for name, own in values.items() if np.isfinite(own).all()}


def middle_of(values: np.ndarray) -> Interval:
    low, high = np.quantile(values, (0.025, 0.975))
    return float(low), float(high)
