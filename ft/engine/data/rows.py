"""The rows of one or more sources, as tokens."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ft.engine.data.build import SourceReport
from ft.engine.data.limits import Sides
from ft.engine.data.read.inputs import Input
from ft.engine.data.tokens import Tokens
from ft.engine.store.prompts import PromptDigests
from ft.recipes.schema import Source


@dataclass(frozen=True)
class Part:
    """The rows of one source that are in the training set, or in the evaluation set."""

    source: Source
    inputs: list[Input]
    content: list[str]  # a digest of each input
    tokens: Tokens
    rows: np.ndarray

    @property
    def report(self) -> SourceReport:
        return SourceReport(**self.tokens.report)


class EarlierTurns(NamedTuple):
    """The answers that chats teach before their last."""

    rows: np.ndarray
    numbers: np.ndarray  # of answers before each, in its chat
    prompts: np.ndarray  # digests


class Rows:
    """The rows of one or more sources, numbered from 0 in file order."""

    def __init__(self, parts: list[Part]) -> None:
        self.parts = parts
        self.starts = np.cumsum([0, *(len(part.rows) for part in parts)])

    def __len__(self) -> int:
        return int(self.starts[-1])

    def __iter__(self) -> Iterator[Sides]:
        return map(self.sides, range(len(self)))

    def sides(self, index: int) -> Sides:
        part, row = self._locate(index)
        return part.tokens.sides(row)

    def original(self, index: int) -> dict[str, Any]:
        part, row = self._locate(index)
        return part.tokens.original(row)

    def where(self, index: int) -> str:
        part, row = self._locate(index)
        return part.inputs[part.tokens.table["inputs"][row]].where(int(part.tokens.table["places"][row]))

    @cached_property
    def tokens(self) -> np.ndarray:
        return np.concatenate([part.tokens.row_tokens[part.rows] for part in self.parts])

    @cached_property
    def longest(self) -> np.ndarray:
        """Each row's longest sequence."""
        return np.concatenate([part.tokens.row_longest[part.rows] for part in self.parts])

    @cached_property
    def supervised(self) -> np.ndarray:
        return np.concatenate([part.tokens.row_supervised[part.rows] for part in self.parts])

    @cached_property
    def numbers(self) -> np.ndarray:
        """Each row's index among all that were read, skipped ones included. A document's pieces share theirs."""
        before = np.cumsum([0, *(part.report.read for part in self.parts)])
        parts = zip(self.parts, before, strict=False)
        return np.concatenate([part.tokens.table["numbers"][part.rows] + first for part, first in parts])

    def column(self, name: str) -> np.ndarray:
        return np.concatenate([part.tokens.table[name][part.rows] for part in self.parts])

    def earlier_turns(self) -> EarlierTurns:
        found = []
        for part, start in zip(self.parts, self.starts, strict=False):
            indices = np.full(len(part.tokens), -1)
            indices[part.rows] = start + np.arange(len(part.rows))
            turns = part.tokens.table["earlier"].reshape(-1, 3)
            turns = turns[indices[turns[:, 0]] >= 0]
            turns[:, 0] = indices[turns[:, 0]]
            found.append(turns)
        return EarlierTurns(*np.concatenate(found).T)

    def trained_by(self, model: PromptDigests) -> np.ndarray:
        """Whether that model was trained on each row's prompt."""
        return model.covers(self.column("prompts"), self.column("aliases"))

    def only(self, is_kept: np.ndarray) -> "Rows":
        by_part = zip(self.parts, np.split(is_kept, self.starts[1:-1]), strict=True)
        return Rows([replace(part, rows=part.rows[kept]) for part, kept in by_part if kept.any()])

    def _locate(self, index: int) -> tuple[Part, int]:
        at = int(np.searchsorted(self.starts, index, side="right")) - 1
        return self.parts[at], int(self.parts[at].rows[index - self.starts[at]])
