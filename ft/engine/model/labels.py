"""Whether a model would choose a row's own label, read from the pass that gives the row's loss.

The labels form a tree of tokens. A row is right if, at each fork, its own token is likelier than every other label's.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from ft.engine.core.batch import Batch, to_device
from ft.engine.core.example import Example
from ft.engine.data.formats import Chat, Completion
from ft.engine.data.read.record import BadRow
from ft.engine.data.render import Question, Renderer
from ft.engine.model.model import Model
from ft.engine.model.score import score

Label = tuple[int, ...]
_MOST_TRAILING_TOKENS = 2  # after a turn's end, which `train_on: all` supervises too


class Labels:
    def __init__(self, spellings: Iterable[Sequence[Label]]) -> None:
        """Each spelling has the tokens of all labels, as they follow one kind of prompt."""
        self._rivals: dict[Label, np.ndarray] = {}
        for labels in spellings:
            self._rivals |= _rivals(labels)
        self._lengths = sorted(set(map(len, self._rivals)), reverse=True)

    @classmethod
    def of(cls, renderer: Renderer, choices: Sequence[str]) -> "Labels":
        questions: list[Question] = [Completion("a:", None), Completion("a: ", None)]
        questions.append(Chat([{"role": "user", "content": "a"}], None, 1))
        spellings = []
        for question in questions:
            with suppress(BadRow):  # a model without a template has no chats
                spellings.append(list(map(tuple, renderer.choice_tokens(question, choices))))
        return cls(spellings)

    def rivals_in(self, example: Example) -> np.ndarray | None:
        """For the label that it ends in: [place among its supervised tokens, other token]. None if there is none."""
        tokens = example.tokens[example.supervised].tolist()
        for end in range(len(tokens), max(0, len(tokens) - _MOST_TRAILING_TOKENS - 1), -1):
            for start in (end - length for length in self._lengths if length <= end):
                if (rivals := self._rivals.get(tuple(tokens[start:end]))) is not None:
                    return rivals + np.array([start, 0])
        return None

    def score(self, model: Model, batch: Batch) -> tuple[Tensor, Tensor]:
        """What `score` gives, and for each example whether its label wins. One without a known label does not."""
        found = list(map(self.rivals_in, batch.examples))
        starts = np.cumsum([0, *(example.supervised_tokens for example in batch.examples)])
        known = [(index, rivals) for index, rivals in enumerate(found) if rivals is not None]
        rows = [(index, starts[index] + place, token) for index, rivals in known for place, token in rivals]
        owners, places, tokens = torch.from_numpy(np.array(rows, np.int64).reshape(-1, 3)).T
        sources = torch.cat([batch.sources, batch.sources[places]])
        values = score(model, replace(batch, sources=sources, targets=torch.cat([batch.targets, tokens])))
        own, others = values.split([len(batch.targets), len(tokens)])
        is_beaten = (others >= own[to_device(places.contiguous(), own.device)]).float()
        misses = to_device([rivals is None for rivals in found], own.device, torch.float32)
        return own, misses.index_add(0, to_device(owners.contiguous(), own.device), is_beaten) == 0


def _rivals(labels: Sequence[Label]) -> dict[Label, np.ndarray]:
    following: dict[Label, set[int]] = defaultdict(set)
    for label in labels:
        for place, token in enumerate(label):
            following[label[:place]].add(token)
    found = {}
    for label in labels:
        pairs = [(place, rival) for place, own in enumerate(label) for rival in following[label[:place]] - {own}]
        found[label] = np.array(sorted(pairs), np.int64).reshape(-1, 2)
    return found
