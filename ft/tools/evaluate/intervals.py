"""How sure a figure is: 95% intervals, and whether two models' figures on the same rows really differ.

Rows that repeat a prompt are no new evidence, so they count together. `prompts` has a number for each row's.
"""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from statistics import NormalDist
from typing import Any

import numpy as np

Interval = tuple[float, float]
Z = NormalDist().inv_cdf(0.975)
_RESAMPLES = 1000
_MOST_RESAMPLED = 20_000_000  # rows, over all resamples
_FEWEST_PROMPTS = 8  # below this, resampling claims far too much


def numbered(prompts: Sequence[Hashable]) -> np.ndarray:
    """From 0, in the order in which they first occur."""
    numbers: dict[Hashable, int] = {}
    return np.array([numbers.setdefault(each, len(numbers)) for each in prompts], int)


def row_worth(prompts: np.ndarray) -> float:
    """What a row counts for, if those of a prompt all agree: Kish's effective sample size, over their number."""
    return len(prompts) / float(np.square(np.bincount(prompts)).sum()) if len(prompts) else 1.0


def share_interval(hits: float, count: float) -> Interval:
    """Wilson's, which also holds for few rows and near 0 or 1."""
    if not count:
        return 0.0, 1.0
    middle = hits + Z**2 / 2
    spread = Z * math.sqrt(hits * (count - hits) / count + Z**2 / 4)
    low = (middle - spread) / (count + Z**2) if hits else 0.0
    high = (middle + spread) / (count + Z**2) if hits < count else 1.0
    return low, high


def differs_in_hits(one: Sequence[bool], other: Sequence[bool], prompts: np.ndarray) -> bool:
    """McNemar's exact test: could the prompts on which they disagree have split so unevenly by chance?"""
    leads = np.bincount(prompts, np.array(one, int) - np.array(other, int))
    gains = int((leads > 0).sum())
    losses = int((leads < 0).sum())
    if (gains - losses) * leads.sum() <= 0:  # a prompt with many rows outweighs the others
        return False
    ways, term = 0, 1
    for count in range(min(gains, losses) + 1):
        ways, term = ways + term, term * (gains + losses - count) // (count + 1)
    return 40 * ways < 1 << (gains + losses)


def resampled(
    figures: Callable[[np.ndarray], Mapping[Any, float | None]], prompts: np.ndarray
) -> dict[Any, np.ndarray]:
    """Each figure on the rows of prompts that are drawn again with replacement. Every call draws the same."""
    sizes = np.unique(prompts, return_counts=True)[1]
    if len(sizes) < _FEWEST_PROMPTS:
        return {}
    order = np.argsort(prompts, kind="stable")
    ends = np.cumsum(sizes)
    random = np.random.RandomState(0)
    values: dict[Any, list[float]] = {}
    for _ in range(max(200, min(_RESAMPLES, _MOST_RESAMPLED // len(prompts)))):
        drawn = random.randint(len(sizes), size=len(sizes))
        shifts = np.repeat(ends[drawn] - np.cumsum(sizes[drawn]), sizes[drawn])
        for name, value in figures(order[shifts + np.arange(len(shifts))]).items():
            values.setdefault(name, []).append(math.nan if value is None else value)
    return {name: np.array(own) for name, own in values.items() if np.isfinite(own).all()}


def middle_of(values: np.ndarray) -> Interval:
    low, high = np.quantile(values, (0.025, 0.975))
    return float(low), float(high)
