"""The figures of a classification, from each row's true label and the one that the search chose."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from ft.tools.evaluate.intervals import share_interval

THRESHOLDS = (0.0, 0.5, 0.7, 0.8, 0.9, 0.95, 0.99)
_MOST_CONFUSIONS = 10


def describe_labels(
    truths: Sequence[str], chosen: Sequence[str], confidences: Sequence[float | None], worth: float = 1.0
) -> dict[str, Any]:
    """Without confidences, there are no figures by threshold. In the intervals, each row counts for `worth`."""
    thresholds = () if None in confidences else THRESHOLDS
    pairs = Counter(zip(truths, chosen, strict=True))
    true_counts, chosen_counts = Counter(truths), Counter(chosen)
    names = sorted(true_counts | chosen_counts)
    classes = {x: _class(pairs[x, x], true_counts[x], chosen_counts[x], worth) for x in names}
    wrong = [(pair, count) for pair, count in pairs.most_common() if pair[0] != pair[1]][:_MOST_CONFUSIONS]
    is_right = np.array([one == other for one, other in zip(truths, chosen, strict=True)])
    return {
        "classes": classes,
        "confusions": [{"expected": one, "predicted": other, "rows": count} for (one, other), count in wrong],
        "confidence": [
            _above(threshold, is_right[np.array(confidences) >= threshold], len(truths), worth)
            for threshold in thresholds
        ],
    }


def macro_f1(truths: np.ndarray, chosen: np.ndarray) -> float:
    """The mean over the classes that are true or chosen for some row. Labels are numbers from 0."""
    size = max(truths.max(), chosen.max()) + 1
    hits, *counts = (np.bincount(each, minlength=size) for each in (truths[truths == chosen], truths, chosen))
    both = counts[0] + counts[1]
    return float((2 * hits[both > 0] / both[both > 0]).mean())


def _class(hits: int, true: int, chosen: int, worth: float) -> dict[str, Any]:
    def among(count: int) -> tuple[float, float]:
        return share_interval(worth * hits, worth * count)

    # F1 rises with the share of hits among the rows that are true or chosen, so that share's interval gives its own.
    f1_interval = [2 * share / (1 + share) for share in among(true + chosen - hits)]
    intervals = {"precision": among(chosen), "recall": among(true), "f1": f1_interval}
    scores = {"precision": hits / chosen if chosen else None, "recall": hits / true if true else None}
    return {"rows": true, **scores, "f1": 2 * hits / (true + chosen), "intervals": intervals}


def _above(threshold: float, is_right: np.ndarray, all_rows: int, worth: float) -> dict[str, Any]:
    hits, rows = int(is_right.sum()), len(is_right)
    own = {"threshold": threshold, "rows": rows, "share": rows / all_rows}
    return own | {"accuracy": hits / rows if rows else None, "interval": share_interval(worth * hits, worth * rows)}
