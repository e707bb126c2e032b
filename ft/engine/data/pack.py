"""Lays a step's rows out as micro-batches. The layout never changes what a token can see."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from ft.engine.core.batch import Batch, Group, Segments, Step
from ft.engine.core.example import Example
from ft.engine.core.plan import Route
from ft.engine.data import prefixes
from ft.engine.data.prefixes import Branch, Node
from ft.engine.data.sizes import is_long_prefix, packed_size


def micro_batches(step: Step, route: Route) -> Iterator[Batch]:
    short = [group for group in step.groups if not route.apart_above or _longest(group) <= route.apart_above]
    long = [group for group in step.groups if route.apart_above and _longest(group) > route.apart_above]
    for groups in filter(None, (short, long)):
        yield from _rectangles(groups, route) if route.packing == "padded" else _flat_rows(groups, route)


def end_to_end(batches: Sequence[Batch]) -> Batch:
    """Flat batches as one, in which none sees another's tokens."""
    lengths: list[int] = []
    parents: list[int] = []
    sources, places = [], []
    for batch in batches:
        assert batch.segments is not None
        start = sum(lengths)
        sources.append(batch.sources.numpy() + start)
        places += [own + start for own in batch.places]
        parents += [parent + len(lengths) * (parent >= 0) for parent in batch.segments.parents]
        lengths += batch.segments.lengths
    ids, positions, targets = (
        torch.cat([getattr(batch, name) for batch in batches], dim=-1)
        for name in ("input_ids", "position_ids", "targets")
    )
    segments, groups = Segments(tuple(lengths), tuple(parents)), tuple(x for batch in batches for x in batch.groups)
    return Batch(ids, positions, segments, None, _long(np.concatenate(sources)), targets, groups, tuple(places))


@dataclass
class Bin:
    """Groups that go through the model together, and the prefix nodes that they need."""

    groups: list[int] = field(default_factory=list)
    nodes: set[Node] = field(default_factory=set)
    tokens: int = 0

    def extra_for(self, nodes: set[Node]) -> int:
        return sum(node.length for node in nodes - self.nodes)

    def add(self, groups: Iterable[int], nodes: set[Node]) -> None:
        self.tokens += self.extra_for(nodes)
        self.groups += groups
        self.nodes |= nodes


def _flat_rows(groups: Sequence[Group], route: Route) -> Iterator[Batch]:
    budget = route.micro_batch_tokens
    branches = prefixes.branches(groups, route.share_prefixes)
    for load in _best_fit(subtrees(branches, budget), budget, route.tree_tokens):
        members = sorted(load.groups)
        size = packed_size(load.tokens, budget) if route.packing == "packed" else load.tokens
        own_branches = [branch for index in members for branch in branches[index]]
        yield _flat_batch([groups[index] for index in members], own_branches, size)


def subtrees(branches: list[list[Branch]], budget: int) -> list[Bin]:
    """The largest subtrees that fit the budget. Keeping each whole means that its prefix is computed once."""
    found, pending = [], [(list(range(len(branches))), 0)]
    while pending:
        members, depth = pending.pop()
        load = Bin()
        load.add(members, {node for index in members for branch in branches[index] for node in branch})
        if load.tokens <= budget or len(members) == 1:
            found.append(load)
            continue
        children: dict[Node | int, list[int]] = {}
        for index in members:
            branch = branches[index][0]
            children.setdefault(branch[depth] if depth < len(branch) else index, []).append(index)
        pending += [(child, depth + 1) for child in children.values()]
    return found


def _best_fit(bundles: list[Bin], budget: int, tree_budget: int = 0) -> list[Bin]:
    """Packs bundles into bins, largest first: each goes where it adds the fewest tokens, then where it fits best.

    A bin may grow to `tree_budget` by bundles that share a long prefix with it.
    """

    def fits(bundle: Bin, extra: int, load: Bin) -> bool:
        most = max(budget, tree_budget) if is_long_prefix(bundle.tokens - extra, budget) else budget
        return load.tokens + extra <= most

    loads: list[Bin] = []
    for subtree in sorted(bundles, key=lambda each: (-each.tokens, each.groups[0])):
        options = [(load.extra_for(subtree.nodes), -load.tokens, index) for index, load in enumerate(loads)]
        if fitting := [option for option in options if fits(subtree, option[0], loads[option[2]])]:
            loads[min(fitting)[2]].add(subtree.groups, subtree.nodes)
        else:
            loads.append(subtree)
    return loads


def _flat_batch(groups: Sequence[Group], branches: Sequence[Branch], size: int) -> Batch:
    below: dict[Node | None, dict[Node, None]] = {}
    for branch in branches:
        for parent, node in zip((None, *branch), branch, strict=False):
            below.setdefault(parent, {})[node] = None
    lengths: list[int] = []
    parents: list[int] = []
    segment_of: dict[Node, int] = {}
    pending = [(root, -1) for root in reversed(below[None])]
    while pending:
        node, parent_segment = pending.pop()
        chain = [node]
        while len(below.get(chain[-1], ())) == 1:  # nothing branches here in this micro-batch: one segment will do
            chain += below[chain[-1]]
        segment_of |= dict.fromkeys(chain, len(lengths))
        pending += [(child, len(lengths)) for child in reversed(below.get(chain[-1], {}))]
        lengths.append(sum(link.length for link in chain))
        parents.append(parent_segment)
    filler = size - sum(lengths)
    segments = Segments((*lengths, filler), (*parents, -1)) if filler else Segments(tuple(lengths), tuple(parents))
    positions = segments.positions.copy()
    positions[size - filler :] = 0  # filler may be longer than the model's table of positions
    places = [segments.keys[segment_of[branch[-1]]] for branch in branches]
    return _batch(groups, places, positions[None], segments)


def _rectangles(groups: Sequence[Group], route: Route) -> Iterator[Batch]:
    together: list[Group] = []
    for group in sorted(groups, key=_longest, reverse=True):
        if together and sum(map(len, [*together, group])) * _longest(together[0]) > route.micro_batch_tokens:
            yield _rectangle(together)
            together = []
        together.append(group)
    yield _rectangle(together)


def _rectangle(groups: Sequence[Group]) -> Batch:
    """Makes a batch padded on the right. A causal model cannot see the padding, so no pad token is needed."""
    examples = [example for group in groups for example in group]
    width = _longest(examples)
    places = np.arange(len(examples) * width).reshape(-1, width)
    return _batch(groups, list(places), places % width, None)


def _batch(
    groups: Sequence[Group], places: Sequence[np.ndarray], positions: np.ndarray, segments: Segments | None
) -> Batch:
    """Builds the batch's tensors. `places[i][n]` is the flat index of token n of example i."""
    examples = [example for group in groups for example in group]
    places = [own[: len(example)] for example, own in zip(examples, places, strict=True)]
    ids = np.zeros(positions.shape, np.int64)
    is_token = np.zeros_like(ids)
    for example, own in zip(examples, places, strict=True):
        ids.put(own, example.tokens)
        is_token.put(own, 1)
    sources = np.concatenate([own[np.flatnonzero(x.supervised) - 1] for x, own in zip(examples, places, strict=True)])
    targets = np.concatenate([example.tokens[example.supervised] for example in examples])
    mask = None if segments else _long(is_token)
    tensors = _long(ids), _long(positions), segments, mask, _long(sources), _long(targets)
    return Batch(*tensors, tuple(groups), tuple(places))


def _long(array: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(array.astype(np.int64))


def _longest(examples: Iterable[Example]) -> int:
    return max(map(len, examples))
