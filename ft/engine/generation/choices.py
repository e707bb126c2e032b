"""Finds the likeliest of a closed set of answers, by searching their tree of tokens best first.

A prefix's probability bounds that of every answer under it. So the search can stop once no open prefix could beat the
best answer, and all of them together could barely change its share. An unlikely prefix is read one token at a time,
because most are given up after one or two.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ft.engine.core.batch import Step, to_device
from ft.engine.core.example import Example
from ft.engine.data.pack import micro_batches
from ft.engine.generation.cache import Cache
from ft.engine.generation.prefixes import Node
from ft.engine.model.model import Model
from ft.engine.model.score import score
from ft.kernels.dispatch import Implementation, pick
from ft.kernels.sample import sample

Choices = Sequence[Sequence[int]]  # the tokens of each answer
_CONFIDENCE_RANGE = 0.018  # that the open prefixes leave. Its middle is given
_BAND = 1.5  # nats below the likeliest open prefix, within which others are read in the same round
_LIKELY = math.log(0.1)  # from which a prefix is read up to its next fork
_FREE_TOKENS = 32  # a pass over so few takes about as long as one over a single token


class NoRoom(ValueError):
    """The cache has too few free slots for a prompt and its answers."""


class Chosen(NamedTuple):
    answer: int
    confidence: float  # its share of the probability of all the answers


@dataclass(eq=False)
class Branch:
    """Tokens that all the answers under it have. A leaf ends one."""

    tokens: tuple[int, ...]
    answer: int
    children: list["Branch"]

    @classmethod
    def of(cls, answers: Choices) -> "Branch":
        """Each answer must end in a token that none has earlier, such as the end of the turn."""
        return cls((), -1, _branches(dict(enumerate(map(tuple, answers)))))

    @property
    def size(self) -> int:
        return len(self.tokens) + sum(child.size for child in self.children)

    @property
    def fed(self) -> tuple[int, ...]:
        """Its tokens that the model has to read."""
        return self.tokens if self.children else self.tokens[:-1]

    @cached_property
    def first_token(self) -> "Branch":
        """The same answers, with the tokens after the first as its only child."""
        if len(self.fed) < 2:
            return self
        return Branch(self.tokens[:1], self.answer, [Branch(self.tokens[1:], self.answer, self.children)])


def _branches(answers: dict[int, tuple[int, ...]]) -> list[Branch]:
    groups: dict[int, dict[int, tuple[int, ...]]] = {}
    for index, tokens in answers.items():
        groups.setdefault(tokens[0], {})[index] = tokens
    branches = []
    for group in groups.values():
        first, last = min(group.values()), max(group.values())
        shared = next((at for at, pair in enumerate(zip(first, last, strict=False)) if pair[0] != pair[1]), len(first))
        rest = {index: tokens[shared:] for index, tokens in group.items() if tokens[shared:]}
        branches.append(Branch(first[:shared], next(iter(group)), _branches(rest)))
    return branches


class _Open(NamedTuple):
    log_prob: float  # through the branch's first token
    branch: Branch
    after: Node

    def shortened(self) -> "_Open":
        return self if self.log_prob > _LIKELY else self._replace(branch=self.branch.first_token)


@dataclass
class _Search:
    held: list[Node]
    open: list[_Open] = field(default_factory=list)
    found: dict[int, float] = field(default_factory=dict)

    def reach(self, branches: Sequence[Branch], log_probs: Sequence[float], after: Node) -> None:
        for branch, log_prob in zip(branches, log_probs, strict=True):
            if branch.fed:
                self.open.append(_Open(log_prob, branch, after))
            else:
                self.found[branch.answer] = log_prob

    def next_branches(self, *, wants_confidence: bool) -> list[_Open]:
        """The likeliest open ones that could beat the best. Then more, until the others cannot change its share."""
        if not self.open:
            return []
        self.open.sort(key=lambda each: each.log_prob)
        best = max(self.found.values(), default=-math.inf)
        count = len(self.open)
        if (top := self.open[-1].log_prob) > best:
            count = min(count - 1, sum(each.log_prob <= max(best, top - _BAND) for each in self.open))
        elif wants_confidence:
            # Probabilities as shares of the best. What is taken is expected to end in answers; the next round sees.
            left = np.exp([each.log_prob - best for each in self.open]).cumsum()
            total = left[-1] + sum(math.exp(each - best) for each in self.found.values())
            count = int((1 / (total - left) - 1 / total <= _CONFIDENCE_RANGE).sum())
        taken = self.open[count:]
        del self.open[count:]
        return taken

    def result(self) -> Chosen:
        best = max(self.found, key=lambda answer: (self.found[answer], -answer))
        known = np.logaddexp.reduce([*self.found.values()])
        at_most = np.logaddexp.reduce([known, *(each.log_prob for each in self.open)])
        return Chosen(best, (math.exp(self.found[best] - known) + math.exp(self.found[best] - at_most)) / 2)


@torch.no_grad()
def search(
    cache: Cache,
    prompts: Sequence[np.ndarray],
    answers: Branch,
    most_rows: int,
    adapter: int = 0,
    *,
    wants_confidence: bool = True,
) -> list[Chosen]:
    """Searches as many prompts together as are sure to fit in the cache.

    Without `wants_confidence` the winners are the same, and their shares are only rough.
    """
    chosen: list[Chosen] = []
    size = answers.size
    while len(chosen) < len(prompts):
        nodes: list[Node] = []
        for prompt in prompts[len(chosen) :][:most_rows]:
            if (node := cache.tree.place(prompt, adapter, size * (len(nodes) + 1))) is None:
                break
            nodes.append(node)
        if not nodes:
            raise NoRoom(f"a prompt and its answers do not fit in a cache of {cache.slots} tokens")
        chosen += _search_together(cache, nodes, answers, wants_confidence=wants_confidence)
    return chosen


def _search_together(cache: Cache, prompts: list[Node], answers: Branch, *, wants_confidence: bool) -> list[Chosen]:
    searches = [_Search([node]) for node in prompts]
    firsts = [branch.tokens[0] for branch in answers.children]
    places = [(row, token) for row in range(len(prompts)) for token in firsts]
    values = iter(_log_probs(cache.compute_prompts(prompts), places, cache.kernels))
    for own in searches:
        own.reach(answers.children, [next(values) for _ in firsts], own.held[0])
    while taken := [(own, each) for own in searches for each in own.next_branches(wants_confidence=wants_confidence)]:
        # Each node of a recurrent model keeps its states, so more nodes would take more memory.
        if not cache.tree.has_states and sum(len(each.branch.fed) for _, each in taken) > _FREE_TOKENS:
            taken = [(own, each.shortened()) for own, each in taken]
        owners = {cache.tree.add(each.after, np.array(each.branch.fed, np.int32)): (own, each) for own, each in taken}
        for nodes, logits in cache.compute_branches(list(owners)):
            values = iter(_log_probs(logits, _wanted([owners[node][1].branch for node in nodes]), cache.kernels))
            for node in nodes:
                own, (log_prob, branch, _) = owners[node]
                cache.tree.hold(node)
                own.held.append(node)
                log_prob += sum(next(values) for _ in branch.tokens[1:])
                own.reach(branch.children, [log_prob + next(values) for _ in branch.children], node)
                if not branch.children:
                    own.found[branch.answer] = log_prob
    for own in searches:
        for node in reversed(own.held):
            cache.tree.release(node, keep=node is own.held[0])
    return [own.result() for own in searches]


def _wanted(branches: list[Branch]) -> list[tuple[int, int]]:
    """Rows of the logits, and tokens. For each branch: its tokens after the first, then its children's first."""
    places, start = list[tuple[int, int]](), 0
    for branch in branches:
        places += enumerate(branch.tokens[1:], start)
        start += len(branch.fed)
        places += [(start - 1, child.tokens[0]) for child in branch.children]
    return places


def _log_probs(logits: Tensor, places: list[tuple[int, int]], kernels: Implementation) -> list[float]:
    """A greedy draw gives each row's sum, with no copy of the logits in float32."""
    rows, tokens = to_device(np.array(places).T, logits.device)
    greedy, best = logits.new_zeros(len(logits), 3, dtype=torch.float32), rows.new_empty(len(logits))
    of_best = pick(sample, kernels)(logits, greedy, best)[:, 1]
    log_probs = logits[rows, tokens].float() - logits[rows, best[rows]].float() + of_best[rows]
    return log_probs.nan_to_num(-1e30, neginf=-1e30).tolist()


@torch.no_grad()
def score_all(model: Model, prompt: np.ndarray, answers: Choices) -> Chosen:
    """The same by scoring every answer, for a model that the engine does not serve."""
    sums = dict.fromkeys((Example.of(prompt, tokens) for tokens in answers), 0.0)
    for batch in micro_batches(Step.of(sums), model.route):
        parts = score(model, batch).cpu().split([each.supervised_tokens for each in batch.examples])
        sums |= {example: float(part.sum()) for example, part in zip(batch.examples, parts, strict=True)}
    shares = torch.tensor(list(sums.values())).softmax(dim=0)
    return Chosen(int(shares.argmax()), float(shares.max()))
