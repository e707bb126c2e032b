"""Shares a batch's segments out among the lanes of the Triton scan, which goes through a lane in order.

The first stage has the trunk: the prefixes that much of the batch shares. The subtrees below it are independent of each
other, so the second stage spreads them over all lanes. Thus two launches serve a tree of any depth.
"""

from typing import NamedTuple

import numpy as np

from ft.engine.core.batch import Segments
from ft.kernels.scan import CHUNK, LANES, ChunkRow


class ChunkTable(NamedTuple):
    values: np.ndarray  # see `ChunkRow`
    last_chunks: np.ndarray  # of each segment


def static_table(segments: Segments) -> np.ndarray:
    """The table, padded to a size that most batches of this many tokens have, so that they can share a graph."""
    needed = sum(-(-length // CHUNK) for length in segments.lengths)
    room = 2 * -(-sum(segments.lengths) // CHUNK)
    while room < needed:
        room *= 2
    return np.pad(chunk_table(segments).values, (0, (room - needed) * len(ChunkRow._fields)))


def chunk_table(segments: Segments, *, has_initial_states: bool = False) -> ChunkTable:
    """With initial states, the parent of the n-th root is the n-th chunk after the last."""
    lengths = np.array(segments.lengths)
    parents = np.array(segments.parents)
    counts = -(-lengths // CHUNK)
    stages, heads = _walks(segments.parents, counts)
    order = np.lexsort((heads, stages))
    firsts = np.empty_like(counts)
    firsts[order] = np.cumsum(counts[order]) - counts[order]
    lasts = firsts + counts - 1

    owners = np.repeat(order, counts[order])
    chunks = np.arange(len(owners))
    done = (chunks - firsts[owners]) * CHUNK
    rows = ChunkRow(
        start=np.array(segments.starts)[owners] + done,
        rest=lengths[owners] - done,
        parent=chunks - 1,
        first=firsts[owners],
        child=chunks + 1,
        sibling=np.full_like(chunks, -1),
    )
    before_roots = len(chunks) + np.cumsum(parents < 0) - 1 if has_initial_states else -1
    rows.parent[firsts] = np.where(parents < 0, before_roots, lasts[parents])
    rows.child[lasts] = -1
    for segment in np.flatnonzero(parents >= 0):
        parent = lasts[parents[segment]]
        rows.sibling[firsts[segment]] = rows.child[parent]
        rows.child[parent] = firsts[segment]

    trunk = counts[stages == 0].sum()
    cuts = np.append(np.unique(firsts[heads]), len(chunks))
    bounds = _lane_starts(cuts, 0, trunk), _lane_starts(cuts, trunk, len(chunks)), [len(chunks)]
    return ChunkTable(np.concatenate([*bounds, np.stack(rows, axis=1).ravel()]), lasts)


def _walks(parents: tuple[int, ...], counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each segment's stage, and its topmost ancestor in that stage."""
    below = counts.tolist()
    for segment in reversed(range(len(parents))):
        if parents[segment] >= 0:
            below[parents[segment]] += below[segment]
    sizes = np.array(below)
    stages = np.where((sizes > counts) & (sizes * LANES > counts.sum()), 0, 1)
    heads = np.arange(len(parents))
    for segment, parent in enumerate(parents):
        if parent >= 0 and stages[parent] == stages[segment]:
            heads[segment] = heads[parent]
    return stages, heads


def _lane_starts(cuts: np.ndarray, begin: int, end: int) -> np.ndarray:
    """Cuts the chunks from `begin` to `end` about evenly, and only at `cuts`. Lanes without work come last."""
    even = np.linspace(begin, end, LANES, endpoint=False)
    starts = np.unique(cuts[np.abs(cuts[:, None] - even).argmin(axis=0)])
    return np.pad(starts, (0, LANES - len(starts)), constant_values=end)
