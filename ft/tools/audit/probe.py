"""Judges each row by a ridge regression that was fitted to all the other rows, so no row can vouch for itself."""

import math
from collections.abc import Hashable, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

_BLOCK_ROWS = 8192  # that are fitted together
_PENALTY = 0.5  # beside a similarity of 1 between equal rows
_WRONG_SHARE = 0.05  # of the answers, before any is looked at
_SHARPNESS = np.geomspace(0.1, 50, 32).tolist()


def blocks(count: int) -> list[np.ndarray]:
    """Splits the rows at random, because files are often sorted by their answer."""
    return np.array_split(np.random.RandomState(0).permutation(count), math.ceil(count / _BLOCK_ROWS))


def similarities(views: Tensor, *, centred: bool) -> Tensor:
    """The mean over the views of each two rows' cosine, once every dimension has the same size."""
    total = torch.zeros(len(views), len(views))
    for view in views.unbind(dim=1):
        view = view - view.mean(dim=0) if centred else view
        view = normalize(view / (view.square().mean(dim=0).sqrt() + 1e-6), dim=1)
        total.addmm_(view, view.T)
    return total / views.shape[1]


def left_out_predictions(similarity: Tensor, targets: Tensor, keys: Sequence[Hashable]) -> Tensor:
    """For each row, what a fit without that row predicts. One inverse gives them all.

    Rows with one key are copies. If their targets agree too, all are left out, or a repeated mistake would look right.
    """
    inverse = torch.linalg.inv(similarity + _PENALTY * torch.eye(len(similarity)))
    weights = inverse @ targets
    errors = weights / inverse.diagonal()[:, None]
    copies: dict[Hashable, list[int]] = {}
    for row, key in enumerate(keys):
        copies.setdefault(key, []).append(row)
    for rows in copies.values():
        if len(rows) > 1 and (targets[rows] == targets[rows[0]]).all():
            errors[rows] = torch.linalg.solve(inverse[rows][:, rows], weights[rows])
    return targets - errors


def log_odds_of_wrong(scores: Tensor, given: Tensor) -> Tensor:
    """From each row's scores for all answers to the log-odds that its `given` answer is wrong.

    The scores are scaled so as to explain the given answers best, if some of those are wrong at random.
    """
    if (others := scores.shape[1] - 1) == 0:
        return torch.full((len(scores),), -math.inf)

    def likelihood(sharpness: float) -> float:
        chances = (sharpness * scores).softmax(dim=1).gather(1, given[:, None])
        return float(((1 - _WRONG_SHARE) * chances + _WRONG_SHARE * (1 - chances) / others).log().sum())

    logits = max(_SHARPNESS, key=likelihood) * scores
    own = logits.gather(1, given[:, None])[:, 0]
    rest = logits.scatter(1, given[:, None], -math.inf).logsumexp(dim=1)
    return rest - own + math.log(_WRONG_SHARE / (1 - _WRONG_SHARE) / others)
