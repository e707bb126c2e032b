"""Flash attention over a tree of segments. A shared prefix is read where it lies, and never copied.

The tree is two numbers for each token, so it fits static buffers: a query sees a key if it stands from that key up to
the key's `reach`, and within the window by `positions`.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ft.kernels.dispatch import Implementation, no_autocast, pick
from ft.kernels.tiles import Tiles

_SHORTEST_WALK = 4  # blocks
_remembered: ContextVar[list[Tensor] | None] = ContextVar("remembered", default=None)


class Visits(NamedTuple):
    """For each block, the blocks that it meets: first the `whole` ones, which need no mask, up to `total` in all."""

    order: Tensor
    whole: Tensor
    total: Tensor


class Walks(NamedTuple):
    """Each program's share of a block's visits. The extra programs come first, and then one for each block."""

    tasks: Tensor  # a row for each program: its block, its first visit, and the end of its visits
    extra_ends: Tensor  # for each block, the end of its run of extra programs


class Tree:
    """Made on the device with no wait for it, once for all layers. Zeros in `reach` are tokens that stand alone.

    `tiles` and `splits` say how the Triton kernels are to go through it.
    """

    def __init__(
        self, reach: Tensor, positions: Tensor, window: int | None, tiles: Tiles | None = None, splits: bool = False
    ) -> None:
        self.places = torch.arange(len(reach), dtype=torch.int32, device=reach.device)
        self.reach, self.positions = torch.maximum(reach.int(), self.places + 1), positions.int().contiguous()
        self.window, self.tiles, self.splits = window or 0, tiles, splits
        self._visits: dict[tuple[int, int, bool], Visits] = {}
        self._walks: dict[tuple[int, int, int], Walks] = {}

    def visible(self) -> Tensor:
        """The dense [queries, keys] mask."""
        seen = (self.places <= self.places[:, None]) & (self.places[:, None] < self.reach)
        return seen & (self.positions[:, None] - self.positions < self.window) if self.window else seen

    def visits(self, queries: int, keys: int, *, by_key: bool = False) -> Visits:
        """For blocks of these sizes: the keys of each block of queries, or the other way round."""
        if (queries, keys, by_key) not in self._visits:
            some, whole = (x.T if by_key else x for x in self._meetings(queries, keys))
            rank = 2 - some.to(torch.uint8) - whole.to(torch.uint8)
            order = rank.argsort(dim=1, stable=True).int().contiguous()
            counts = (x.sum(dim=1, dtype=torch.int32) for x in (whole, some))
            self._visits[queries, keys, by_key] = Visits(order, *counts)
        return self._visits[queries, keys, by_key]

    def walks(self, queries: int, keys: int, extra: int) -> Walks:
        """Cuts the keys' visits into parts of one length, for at most `extra` more programs than there are blocks.

        All of a shared prefix's children visit it, so a few programs would otherwise have most of the work.
        """
        if (queries, keys, extra) not in self._walks:
            total = self.visits(queries, keys, by_key=True).total.long()
            length = (total.sum() // extra + 1).clamp(min=_SHORTEST_WALK) if extra else total.amax()
            more, programs = (total - 1) // length, torch.arange(extra, device=total.device)
            ends = more.cumsum(0)
            owners = torch.searchsorted(ends, programs, right=True).clamp(max=len(total) - 1)
            # A program that is left over begins past the last block's visits, and so has none.
            first = torch.cat([(programs - (ends - more)[owners] + 1) * length, torch.zeros_like(total)])
            blocks = torch.cat([owners, torch.arange(len(total), device=total.device)])
            tasks = torch.stack([blocks, first, torch.minimum(first + length, total[blocks])], dim=1)
            self._walks[queries, keys, extra] = Walks(tasks.int(), ends.int())
        return self._walks[queries, keys, extra]

    def _meetings(self, queries: int, keys: int) -> tuple[Tensor, Tensor]:
        """Which pairs of blocks may have a visible pair of tokens, and which have only such pairs."""
        first_query, last_query = (x[:, None] for x in _bounds(self.places, queries))
        first_key, (least_reach, most_reach) = self.places[::keys], _bounds(self.reach, keys)
        some = (first_key <= last_query) & (first_query < most_reach)
        whole = (first_key + keys - 1 <= first_query) & (last_query < least_reach)
        if self.window:
            earliest_query, latest_query = (x[:, None] for x in _bounds(self.positions, queries))
            earliest_key, latest_key = _bounds(self.positions, keys)
            some &= earliest_query - latest_key < self.window
            whole &= latest_query - earliest_key < self.window
        return some, whole


def _bounds(values: Tensor, size: int) -> tuple[Tensor, Tensor]:
    blocks = torch.cat([values, values[-1:].expand(-len(values) % size)]).view(-1, size)
    return blocks.amin(dim=1), blocks.amax(dim=1)


def tree_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None,
    tree: Tree,
    scale: float,
    softcap: float,
    implementation: Implementation,
) -> Tensor:
    """Tensors are [tokens, heads, size]; several query heads may share a key head. A `softcap` of 0 is none.

    Values may have another size than keys. `sinks` is one more score for each head, which has no value.
    """
    return _TreeAttention.apply(query, key, value, sinks, tree, scale, softcap, implementation)


@contextmanager
def remembering(results: list[Tensor]) -> Iterator[None]:
    """One call of attention fills an empty list with its output and log-sum-exp, or takes them from a full one."""
    token = _remembered.set(results)
    try:
        yield
    finally:
        _remembered.reset(token)


def forward(
    query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, tree: Tree, scale: float, cap: float
) -> tuple[Tensor, Tensor]:
    """The output, and each query's log-sum-exp as [heads, tokens]. This twin is dense, so it serves only checks.

    The sink is part of that sum, and so `backward` need not know of it.
    """
    scores, _ = _scores(query, key, tree, scale, cap)
    sums = scores.logsumexp(dim=2)
    sums = sums if sinks is None else torch.logaddexp(sums, sinks.float()[:, None])
    output = (scores - sums[..., None]).exp() @ _per_head(value, query)
    return output.transpose(0, 1).contiguous().to(query.dtype), sums


def backward(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output: Tensor,
    sums: Tensor,
    tree: Tree,
    scale: float,
    cap: float,
) -> tuple[Tensor, Tensor, Tensor]:
    scores, slope = _scores(query, key, tree, scale, cap)
    weights, grads = (scores - sums[..., None]).exp(), _per_head(grad, query)
    along = (grads * _per_head(output, query)).sum(dim=2, keepdim=True)
    grad_scores = weights * (grads @ _per_head(value, query).mT - along) * slope * scale

    def like(x: Tensor, by_head: Tensor) -> Tensor:
        return by_head.unflatten(0, (x.shape[1], -1)).sum(dim=1).transpose(0, 1).to(x.dtype)

    grad_query, grad_key = grad_scores @ _per_head(key, query), grad_scores.mT @ _per_head(query, query)
    return like(query, grad_query), like(key, grad_key), like(value, weights.mT @ grads)


def _per_head(x: Tensor, query: Tensor) -> Tensor:
    return x.float().transpose(0, 1)[:, None].expand(-1, query.shape[1] // x.shape[1], -1, -1).flatten(0, 1)


def _scores(query: Tensor, key: Tensor, tree: Tree, scale: float, cap: float) -> tuple[Tensor, Tensor | float]:
    scores = _per_head(query, query) @ _per_head(key, query).mT * scale
    scores = F.tanh(scores / cap) * cap if cap else scores
    return scores.masked_fill(~tree.visible(), -torch.inf), 1 - (scores / cap).square() if cap else 1.0


class _TreeAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        sinks: Tensor | None,
        tree: Tree,
        scale: float,
        cap: float,
        implementation: Implementation,
    ) -> Tensor:
        remembered = _remembered.get()
        with no_autocast(query):
            output, sums = remembered or pick(forward, implementation)(query, key, value, sinks, tree, scale, cap)
        if remembered is not None:
            remembered[:] = output, sums
        ctx.save_for_backward(query, key, value, output, sums, sinks)
        ctx.settings, ctx.implementation = (tree, scale, cap), implementation
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        *inputs, output, sums, sinks = ctx.saved_tensors
        grads, grad_sinks = pick(backward, ctx.implementation)(grad, *inputs, output, sums, *ctx.settings), None
        if ctx.needs_input_grad[3]:
            along = (grad.float() * output).sum(dim=2).T
            grad_sinks = -((sinks.float()[:, None] - sums).exp() * along).sum(dim=1).to(sinks.dtype)
        return *grads, grad_sinks, None, None, None, None
