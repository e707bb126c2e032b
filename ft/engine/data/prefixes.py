"""Finds the prefixes that sequences share, as a tree."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice, pairwise

import numpy as np

from ft.engine.core.example import Example

# A shared prefix costs a segment and a copy of its keys, so it must save this many tokens and this share of them.
_MIN_SAVED_TOKENS = 8
_MIN_SAVED_SHARE = 0.01


@dataclass(frozen=True, eq=False)
class Node:
    """A run of tokens that is computed once. Nodes are the same only if they are one object."""

    length: int


Branch = tuple[Node, ...]


def branches(groups: Sequence[Sequence[Example]], share: bool) -> list[list[Branch]]:
    """For each example of each group, the nodes that it consists of, from the root down."""
    keys = [example.tokens.astype(np.int64) for group in groups for example in group]
    found = iter(_shared(keys) if share else [(Node(len(each)),) for each in keys])
    return [list(islice(found, len(group))) for group in groups]


def _shared(sequences: Sequence[np.ndarray]) -> list[Branch]:
    order = sorted(range(len(sequences)), key=lambda index: sequences[index].tobytes())
    ranked = [sequences[index] for index in order]
    common = np.array([_common_length(*pair) for pair in pairwise(ranked)], dtype=np.int64)
    branches: list[Branch] = [()] * len(sequences)
    pending: list[tuple[int, int, int, Branch]] = [(0, len(ranked), 0, ())] if ranked else []
    while pending:
        first, end, depth, above = pending.pop()
        if end - first == 1:
            rest = len(ranked[first]) - depth
            branches[order[first]] = (*above, Node(rest)) if rest else above
            continue
        inner = common[first : end - 1]
        shared = int(inner.min())
        below = sum(len(tokens) - depth for tokens in ranked[first:end])
        if (shared - depth) * (end - first - 1) >= max(_MIN_SAVED_TOKENS, _MIN_SAVED_SHARE * below):
            above, depth = (*above, Node(shared - depth)), shared
        cuts = [first, *(np.flatnonzero(inner == shared) + first + 1).tolist(), end]
        pending += [(start, stop, depth, above) for start, stop in pairwise(cuts)]
    return branches


def best_shared(groups: Sequence[Sequence[Example]], copies: int = 1, added: int = 0) -> tuple[int, int]:
    """The tokens of the prefix that saves the most among groups, and those of its whole tree.

    Each group stands for so many `copies`, which each go on for `added` tokens of their own.
    """
    below: dict[Branch, list[set[Node]]] = {}
    for own in branches(groups, True):
        nodes = {node for branch in own for node in branch}
        for depth in range(len(own[0])):
            below.setdefault(own[0][: depth + 1], []).append(nodes)
    lengths = {prefix: sum(node.length for node in prefix) for prefix in below}
    saved = {prefix: lengths[prefix] * (copies * len(members) - 1) for prefix, members in below.items()}
    if not any(saved.values()):
        return 0, 0
    best = max(saved, key=saved.__getitem__)
    tree = sum(node.length for node in set[Node]().union(*below[best]))
    return lengths[best], tree + copies * added * len(below[best])


def _common_length(one: np.ndarray, other: np.ndarray) -> int:
    length = min(len(one), len(other))
    differs = one[:length] != other[:length]
    return int(differs.argmax()) if differs.any() else length
