"""Which rows a held-out share takes. It looks only at digests, so the order of the rows does not matter."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ft.engine.store.prompts import PromptDigests, is_among
from ft.engine.store.spec import SplitBy
from ft.errors import UserError

NO_GROUP = 0


class RowDigests(NamedTuple):
    """Three digests for each row. Rows that have one in common are on the same side.

    A prompt is as the file has it, and its alias is as the recipe frames it. For a piece of a document, the prompt is
    that piece, and the alias the whole.
    """

    prompts: np.ndarray
    aliases: np.ndarray
    groups: np.ndarray
    is_piece: np.ndarray


@dataclass(frozen=True)
class History:
    """What was trained before: by the runs under this one, or with `is_own`, by an earlier start of it."""

    digests: PromptDigests
    is_own: bool = False
    split_by: SplitBy = "prompt"
    scored: np.ndarray | None = None  # the only prompts of `data.eval`'s sources that may be scored


NO_HISTORY = History(PromptDigests())


def held_out_rows(rows: RowDigests, share: float, seed: int, history: History) -> np.ndarray:
    """Whether each row is held out."""
    total = len(rows.prompts)
    count = max(1, round(share * total))
    if count >= total:
        cause = f"holding out {share:g} of {total} rows leaves none to train on"
        raise UserError("data.eval", cause, "lower it, or add rows")
    if history.split_by == "row":
        # RandomState, because NumPy promises never to change its numbers.
        return np.random.RandomState(seed).permutation(total) < count
    was_held = is_among(rows.prompts, history.digests.held_out) | is_among(rows.aliases, history.digests.held_out)
    if history.is_own and was_held.any() and not was_held.all():
        return was_held
    # In this order, a cluster's first row has its lowest rank.
    order = np.argsort(_ranks(rows, seed))
    rows = RowDigests(*(column[order] for column in rows))
    firsts = _clusters(rows, count)
    sizes = np.bincount(firsts, minlength=total)
    if sizes[0] == total:
        cause = f"all {total:,} rows are tied together by their prompts or groups, so none can be held out"
        raise UserError("data.eval", cause, "name a file of other rows, or remove it")
    is_trained = history.digests.covers(rows.prompts, rows.aliases) | is_among(rows.groups, history.digests.trained)
    is_taken = _taken_clusters(sizes, firsts[is_trained], firsts[was_held[order]], share, count)
    is_held = np.empty(total, bool)
    is_held[order] = is_taken[firsts]
    return is_held


def _ranks(rows: RowDigests, seed: int) -> np.ndarray:
    """A random number for each group, or each prompt without one: SplitMix64 of its digest and the seed."""
    ranks = np.where(rows.groups == NO_GROUP, rows.prompts, rows.groups).view(np.uint64)
    ranks += np.uint64((seed + 1) * 0x9E3779B97F4A7C15 % 2**64)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        ranks ^= ranks >> np.uint64(shift)
        ranks *= np.uint64(factor)
    return ranks


def _clusters(rows: RowDigests, count: int) -> np.ndarray:
    """For each row, the first of those that are tied to it by any chain of digests."""
    indices = np.arange(len(rows.prompts))
    aliased = np.flatnonzero((rows.aliases != rows.prompts) & ~_is_of_long_document(rows, count))
    grouped = np.flatnonzero(rows.groups != NO_GROUP)
    by_prompt = _ties(np.concatenate([rows.prompts, rows.aliases[aliased]]), np.concatenate([indices, aliased]))
    ties = np.concatenate([by_prompt, _ties(rows.groups[grouped], grouped)], axis=1)
    firsts = indices
    while ties.size:
        np.minimum.at(firsts, ties.max(axis=0), ties.min(axis=0))
        while not np.array_equal(further := firsts[firsts], firsts):
            firsts = further
        ties = firsts[ties]
        ties = ties[:, ties[0] != ties[1]]
    return firsts


def _ties(digests: np.ndarray, owners: np.ndarray) -> np.ndarray:
    """Pairs of rows, as [2, pairs], that chain together all the owners of each digest."""
    order = np.argsort(digests)
    repeats = np.flatnonzero(np.diff(digests[order]) == 0)
    return owners[order[np.stack([repeats, repeats + 1])]]


def _is_of_long_document(rows: RowDigests, count: int) -> np.ndarray:
    """A document with more pieces than the share has rows cannot stay whole."""
    _, documents, pieces = np.unique(rows.aliases[rows.is_piece], return_inverse=True, return_counts=True)
    is_long = np.zeros(len(rows.prompts), bool)
    is_long[rows.is_piece] = pieces[documents] > count
    return is_long


def _taken_clusters(sizes: np.ndarray, trained: np.ndarray, held: np.ndarray, share: float, count: int) -> np.ndarray:
    """Clusters are numbered by rank. Those that were held out stay so, and the share of the new ones joins them."""
    is_free = sizes > 0
    is_free[trained] = False
    if not is_free.any():
        is_free = sizes > 0
    is_kept = np.zeros(len(sizes), bool)
    is_kept[held] = True
    kept = np.flatnonzero(is_free & is_kept)
    new = np.flatnonzero(is_free & ~is_kept)
    count = max(1, min(count, sizes[kept].sum() + round(share * sizes[new].sum())))
    candidates = np.concatenate([kept, new])
    candidates = candidates[sizes[candidates] <= max(2 * count, sizes[candidates].min())]
    totals = np.cumsum(sizes[candidates])
    last = np.abs(totals[totals < sizes.sum()] - count).argmin()
    is_taken = np.zeros(len(sizes), bool)
    is_taken[candidates[: last + 1]] = True
    return is_taken
