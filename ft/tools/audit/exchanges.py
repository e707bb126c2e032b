"""The answers in a run's training rows, each with all that stands before it."""

from dataclasses import dataclass

import numpy as np

from ft.engine.core.example import Example
from ft.engine.data.corpus import Rows


@dataclass(frozen=True, eq=False)
class Exchange:
    row: int
    prompt: np.ndarray
    answer: list[int]
    side: int  # 1 for an answer that is marked bad
    question: tuple[int, int]  # its row's prompt digest, and its place among the row's answers

    @property
    def example(self) -> Example:
        return Example.of(self.prompt, self.answer)


def exchanges_of(rows: Rows) -> list[Exchange]:
    """One for each supervised stretch. Plain text, which is supervised from its start, has none."""
    found: list[Exchange] = []
    for row, (sides, digest) in enumerate(zip(rows, rows.column("prompts").tolist(), strict=True)):
        first = len(found)
        for example in sides[0]:
            edges = np.flatnonzero(np.diff(example.supervised, prepend=False, append=False))
            for start, end in edges.reshape(-1, 2):
                if start > 1:
                    answer = example.tokens[start:end].tolist()
                    question = digest, len(found) - first
                    found.append(Exchange(row, example.tokens[:start], answer, example.side, question))
    return found


def shared_length(sequences: list[np.ndarray]) -> int:
    """How many tokens they all begin with, but never all of one."""
    length = min(map(len, sequences)) - 1
    for each in sequences[1:]:
        differences = np.flatnonzero(each[:length] != sequences[0][:length])
        length = int(differences[0]) if len(differences) else length
    return length
