"""The stored keys and values, and the passes that compute new nodes of the prefix tree into them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from ft.engine.core.batch import to_device
from ft.engine.generation.prefixes import Node, PrefixTree
from ft.engine.generation.states import RecurrentExtend
from ft.engine.model.modality import RowEnd
from ft.engine.model.model import Model
from ft.engine.model.score import flat_logits
from ft.kernels.cached_attention import Layout, Scoring, attend
from ft.kernels.dispatch import Implementation, pick, product_dtype
from ft.kernels.head import new_logits

_LEAST_PASS_TOKENS = 256
_MOST_LOGITS = 1 << 25  # of a pass that wants them at every token


class Cache:
    """`slots` is how many tokens it can hold. Memory is taken as each layer first asks for it."""

    def __init__(self, model: Model, slots: int, most_idle: int) -> None:
        self.model, self.slots = model, slots
        self.kernels = "torch" if model.route.kernels == "off" else model.route.kernels
        self.pass_tokens = max(_LEAST_PASS_TOKENS, model.route.micro_batch_tokens)
        self.tree = PrefixTree(slots, most_idle, self.pass_tokens, has_states=model.has_mixers)
        self._layers: list[tuple[Tensor, Tensor]] = []

    def attention(self, layout: Layout) -> "CachedAttention":
        return CachedAttention(self._layers, self.slots + 1, layout, self.kernels)

    def compute_prompts(self, ends: Sequence[Node]) -> Tensor:
        """Computes whatever these nodes and their ancestors lack, and returns the logits after each."""
        pending: dict[Node, None] = {}
        distinct = set(ends)
        for path in sorted(map(_uncomputed_path, distinct), key=lambda path: [node.slots[-1] for node in path]):
            pending |= dict.fromkeys(path)
        for nodes in _in_passes(list(pending), self.pass_tokens):
            lasts = np.cumsum([len(node.tokens) for node in nodes]) - 1
            wanted = [(node, last) for node, last in zip(nodes, lasts, strict=True) if node in distinct]
            logits = self._pass(nodes, [last for _, last in wanted] or [0])
            for (node, _), own in zip(wanted, logits, strict=False):
                node.logits = own.clone()
        rows = [node.logits for node in ends if node.logits is not None]
        return torch.stack(rows, out=new_logits(rows[0], len(rows), len(rows[0]), self.kernels))

    def prefill(self, prompt: np.ndarray, adapter: int) -> None:
        """Computes a prompt or its beginning ahead of its rows, if there is room. It stays until that is needed."""
        if (node := self.tree.place(prompt, adapter, 0)) is not None:
            self.compute_prompts([node])
            self.tree.release(node)

    def compute_branches(self, nodes: Sequence[Node]) -> Iterator[tuple[list[Node], Tensor]]:
        """Computes children of computed nodes. Yields them pass by pass, with the logits after each of their tokens."""
        vocabulary = self.model.network.config.get_text_config().vocab_size
        for part in _in_passes(nodes, min(self.pass_tokens, _MOST_LOGITS // vocabulary)):
            yield part, self._pass(part, None)

    def _pass(self, nodes: Sequence[Node], places: Sequence[int] | None) -> Tensor:
        device, counts, ends = self.model.device, [len(node.tokens) for node in nodes], list(map(len, nodes))
        table = np.zeros((len(nodes), max(ends)), np.int32)
        for row, node in zip(table, nodes, strict=True):
            row[: len(node)] = node.slots
        rows = np.repeat(np.arange(len(nodes)), counts)
        positions = np.concatenate([np.arange(end - count, end) for count, end in zip(counts, ends, strict=True)])
        adapters = np.array([node.adapter for node in nodes])[rows]
        columns = np.stack([np.concatenate([node.tokens for node in nodes]), positions, rows, adapters])
        ids, at, owners, own_adapters = to_device(columns, device, torch.long)
        layout = Layout(to_device(table, device), at, tuple(counts), tuple(ends), owners)
        wanted = None if places is None else to_device(places, device, torch.long)
        attention = self.attention(layout)
        recurrence = RecurrentExtend(nodes, device, self.model.route.scan)
        inputs = ids[None], at[None], attention, recurrence, wanted, own_adapters
        logits = flat_logits(self.model, *inputs, _row_ends(nodes), attention.latest)
        for node in nodes:
            node.is_computed = True
        return logits


@dataclass
class CachedAttention:
    """One pass's attention. Each layer's keys and values are [heads, slots, size]."""

    layers: list[tuple[Tensor, Tensor]]
    slots: int
    layout: Layout
    kernels: Implementation
    calls: int = field(default=0, init=False)

    def __call__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float,
        window: int | None,
        softcap: float | None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        query, key, value = (x.to(product_dtype(query)) for x in (query, key, value))
        if self.calls == len(self.layers):
            keys, values = (x.new_empty(x.shape[1], self.slots, x.shape[2]) for x in (key, value))
            self.layers.append((keys, values))
        stored, self.calls = self.layers[self.calls], self.calls + 1
        scoring = Scoring(scale, window or 0, softcap or 0.0, sinks)
        return pick(attend, self.kernels)(query, key, value, *stored, self.layout, scoring)

    def latest(self) -> tuple[Tensor, Tensor]:
        """The keys and values of the layer that has just run, as [slots, heads, size]."""
        keys, values = self.layers[self.calls - 1]
        return keys.transpose(0, 1), values.transpose(0, 1)


def _row_ends(nodes: Sequence[Node]) -> Iterator[RowEnd]:
    start = 0
    for node in nodes:
        yield RowEnd(node.row, np.arange(start, start + len(node.tokens)), node.slots)
        start += len(node.tokens)


def _uncomputed_path(node: Node) -> list[Node]:
    path = []
    while not node.is_computed and node.parent is not None:
        path.append(node)
        node = node.parent
    return path[::-1]


def _in_passes(nodes: Sequence[Node], most_tokens: int) -> Iterator[list[Node]]:
    together: list[Node] = []
    tokens = 0
    for node in nodes:
        if together and tokens + len(node.tokens) > most_tokens:
            yield together
            together, tokens = [], 0
        together.append(node)
        tokens += len(node.tokens)
    if together:
        yield together
