"""Which rows form each step. It depends on `train:` and the data, and on nothing in `engine:`."""

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np

from ft.engine.core.batch import Step, StepRow
from ft.engine.data.rows import Rows
from ft.recipes.schema import Train


class Schedule:
    def __init__(self, rows: Rows, train: Train) -> None:
        self.rows, self.train = rows, train

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Step]:
        return self.after(0)

    def after(self, done: int) -> Iterator[Step]:
        for number, indices in itertools.islice(enumerate(self.row_indices(), start=1), done, None):
            yield make_step(self.rows, number, indices.tolist())

    def row_indices(self) -> Iterator[np.ndarray]:
        """The rows of each step. An epoch's last step may be short; it never borrows from the next epoch."""
        steps = itertools.chain.from_iterable(map(self.epoch, itertools.count()))
        return itertools.islice(steps, len(self))

    def epoch(self, number: int) -> list[np.ndarray]:
        order = self._mix(number)
        if self.train.shuffle:
            order = np.random.RandomState([self.train.seed, number]).permutation(order)
        if self.train.batch_tokens is None:
            return np.split(order, range(self.train.batch_size, len(order), self.train.batch_size))
        totals, cuts = np.cumsum(self.rows.tokens[order]), [0]
        while cuts[-1] < len(order):
            limit = (totals[cuts[-1] - 1] if cuts[-1] else 0) + self.train.batch_tokens
            cuts.append(max(cuts[-1] + 1, int(np.searchsorted(totals, limit, side="right"))))
        return np.split(order, cuts[1:-1])

    @cached_property
    def _length(self) -> int:
        if self.train.max_steps:
            return self.train.max_steps
        whole, share = divmod(self.train.epochs, 1)
        if self.train.batch_tokens is None:
            steps = int(whole) * len(self.epoch(0))
        else:
            steps = sum(len(self.epoch(number)) for number in range(int(whole)))
        return max(1, steps + math.ceil(round(share * len(self.epoch(int(whole))), 6)))

    def _mix(self, epoch: int) -> np.ndarray:
        """Lists an epoch's rows, each source `weight` times. A fraction rotates through its source's rows."""
        taken = []
        for index, part in enumerate(self.rows.parts):
            size = len(part.rows)
            repeats, extra = divmod(max(1, round(part.source.weight * size)), size)
            turns = np.random.RandomState([self.train.seed, index, size]).permutation(size) if extra else np.arange(1)
            partial = np.sort(turns[(epoch * extra + np.arange(extra)) % size])
            taken.append(np.concatenate([np.tile(np.arange(size), repeats), partial]) + self.rows.starts[index])
        return np.concatenate(taken)


def make_step(rows: Rows, number: int, indices: Sequence[int]) -> Step:
    groups = tuple(tuple(example for side in rows.sides(index) for example in side) for index in indices)
    return Step(number, tuple(StepRow(index, rows.where(index), rows.original(index)) for index in indices), groups)
