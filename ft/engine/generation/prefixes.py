"""Which tokens have their keys in which slots of the pool: a tree in which a prefix is stored once."""

from collections.abc import Hashable
from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

SCRATCH_SLOT = 0  # where the padding of a graph writes
_LEAST_SHARED = 8  # tokens, for a node to be split


@dataclass(eq=False)
class Node:
    """A run of tokens after its parent's. `slots` has those of the whole path."""

    parent: "Node | None"
    tokens: np.ndarray
    slots: np.ndarray
    adapter: int
    is_computed: bool = False
    users: int = 0  # its children, and the rows that end in it
    children: list["Node"] = field(default_factory=list)
    logits: Tensor | None = None  # after its last token, if a prompt has ended there
    states: dict[Hashable, Tensor] = field(default_factory=dict)  # of recurrent layers, likewise

    def __len__(self) -> int:
        return len(self.slots)

    @property
    def row(self) -> np.ndarray:
        """The tokens of the whole path."""
        node, parts = self, [self.tokens]
        while node.parent is not None:
            parts.append((node := node.parent).tokens)
        return np.concatenate(parts[::-1])


class PrefixTree:
    """A node that nobody uses stays until its slots are needed, or until there are `most_idle` such nodes.

    With `has_states` a computed node cannot be split, because the recurrent layers' states are known only at its end.
    """

    def __init__(self, slots: int, most_idle: int, longest_node: int, *, has_states: bool) -> None:
        self.most_idle, self.longest_node, self.has_states = most_idle, longest_node, has_states
        self._free, self._free_count = np.arange(slots, SCRATCH_SLOT, -1, dtype=np.int32), slots
        self._roots: dict[int, Node] = {}
        self._idle: dict[Node, None] = {}  # the oldest first

    def place(self, prompt: np.ndarray, adapter: int, spare: int) -> Node | None:
        """Holds the node that ends the prompt, with `spare` more slots left free. None if there is no room."""
        node, cut = self._find(prompt, adapter)
        self.hold(start := node)
        if has_room := self.make_room(len(prompt) - len(node) + spare):
            for part in np.split(prompt[len(node) :], [cut]):
                for piece in _pieces(part, self.longest_node):
                    node = self.add(node, piece)
            self.hold(node)
        self.release(start)
        return node if has_room else None

    def add(self, parent: Node, tokens: np.ndarray, slots: np.ndarray | None = None) -> Node:
        own = self.take(len(tokens)) if slots is None else slots
        parent.children.append(node := Node(parent, tokens, np.concatenate([parent.slots, own]), parent.adapter))
        self.hold(parent)
        return node

    def hold(self, node: Node) -> None:
        node.users += 1
        self._idle.pop(node, None)

    def release(self, node: Node, *, keep: bool = True) -> None:
        node.users -= 1
        if node.users or node.parent is None:
            return
        self._idle[node] = None
        if not (keep and node.is_computed):
            self._evict(node)
        while len(self._idle) > self.most_idle:
            self._evict(next(iter(self._idle)))

    def make_room(self, slots: int) -> bool:
        while self._free_count < slots and self._idle:
            self._evict(next(iter(self._idle)))
        return self._free_count >= slots

    def take(self, count: int) -> np.ndarray:
        assert count <= self._free_count
        self._free_count -= count
        return self._free[self._free_count : self._free_count + count][::-1].copy()

    def give_back(self, slots: np.ndarray) -> None:
        self._free[self._free_count : self._free_count + len(slots)] = slots[::-1]
        self._free_count += len(slots)

    def _evict(self, node: Node) -> None:
        assert node.parent is not None
        del self._idle[node]
        node.parent.children.remove(node)
        self.give_back(node.slots[len(node.parent) :])
        node.parent.users -= 1
        if node.parent.parent is not None and not node.parent.users:
            self._idle[node.parent] = None

    def _find(self, prompt: np.ndarray, adapter: int) -> tuple[Node, int]:
        """The last node that the prompt begins with, and how many more of its tokens a later prompt may share."""
        nothing = np.empty(0, np.int32)
        node = self._roots.setdefault(adapter, Node(None, nothing, nothing, adapter, is_computed=True))
        while len(rest := prompt[len(node) :]):
            shares = [(_usable_tokens(child, rest), child) for child in node.children]
            if whole := [child for count, child in shares if count == len(child.tokens)]:
                node = max(whole, key=len)
                continue
            count, child = max(shares, key=lambda share: share[0], default=(0, node))
            if count < _LEAST_SHARED or (self.has_states and child.is_computed):
                return node, count * (count >= _LEAST_SHARED)
            node = self._split(child, count)
        return node, 0

    def _split(self, node: Node, count: int) -> Node:
        """Returns a new parent with the first tokens, so that whoever holds the node keeps its end."""
        parent = node.parent
        assert parent is not None
        upper = Node(parent, node.tokens[:count], node.slots[: len(parent) + count], node.adapter, node.is_computed)
        upper.users, upper.children = 1, [node]
        parent.children[parent.children.index(node)] = upper
        node.parent, node.tokens = upper, node.tokens[count:]
        return upper


def _pieces(tokens: np.ndarray, longest: int) -> list[np.ndarray]:
    """Cuts tokens into nodes. An attachment, whose ids are negative, stays whole even if that makes one longer."""
    is_free = np.ones(len(tokens), bool)
    for attachment in np.unique(tokens[tokens < 0]):
        places = np.flatnonzero(tokens == attachment)  # other tokens may stand between its rows
        is_free[places[0] + 1 : places[-1] + 1] = False
    free, cuts = np.flatnonzero(is_free), [0]
    while (index := np.searchsorted(free, cuts[-1] + longest)) < len(free):
        cuts.append(int(free[index]))
    return np.split(tokens, cuts[1:]) if len(tokens) else []


def _usable_tokens(node: Node, rest: np.ndarray) -> int:
    """How many of its tokens the rest of a prompt begins with. The last is computed again if its logits are gone."""
    length = min(len(node.tokens), len(rest))
    probe = min(length, _LEAST_SHARED) - 1
    if node.tokens[probe] != rest[probe]:
        return 0
    differs = node.tokens[:length] != rest[:length]
    count = int(differs.argmax()) if differs.any() else length
    has_logits = not node.is_computed or (count == len(node.tokens) and node.logits is not None)
    return count - (count == len(rest) and not has_logits)
