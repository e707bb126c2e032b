"""`grpo.skip_idle`: a prompt whose completions all got one reward rests for some epochs, and later ones move up."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from ft.engine.core.batch import Step
from ft.engine.data.schedule import Schedule, make_step

_RESTS = (2, 4, 8)  # in epochs, after a prompt was idle once, twice, and more times in a row


class _Rest(NamedTuple):
    times_idle: int
    last_epoch: int


@dataclass(frozen=True)
class _State:
    """Where the next step begins in the epochs' order, and the rows that were idle when they were last sampled."""

    epoch: int = 0
    place: int = 0
    rests: dict[int, _Rest] = field(default_factory=dict)


class SkippingSchedule:
    """Its steps follow from the schedule and the rewards alone, and are the schedule's until a prompt has to rest.

    A step may be abandoned or prepared twice, so the state before it is kept until the next one begins.
    """

    def __init__(self, schedule: Schedule) -> None:
        self.schedule = schedule
        self._after = {0: _State()}
        self._turns: list[tuple[int, int, int]] = []  # of the newest step
        self._order = lru_cache(maxsize=2)(lambda epoch: np.concatenate(schedule.epoch(epoch)))

    def instead_of(self, step: Step) -> Step:
        """A step as large as the schedule's, of the next rows that are not resting."""
        rows, limit = self.schedule.rows, self.schedule.train.batch_tokens
        self._turns = []
        epochs: dict[int, int] = {}  # in which each row was taken
        tokens = 0
        for epoch, place, row in self._awake(self._after[step.number - 1]):
            if epochs.get(row, epoch) < epoch:  # the step has reached into the next epoch, and has this row already
                if len(epochs) == len(rows):
                    break
                continue
            tokens += int(rows.tokens[row])
            if limit and self._turns and tokens > limit:
                break
            epochs[row] = epoch
            self._turns.append((epoch, place, row))
            if len(self._turns) == len(step.rows):
                break
        return make_step(rows, step.number, [row for _, _, row in self._turns])

    def note(self, number: int, is_idle: Sequence[bool]) -> None:
        """Takes the outcome for each row of the step that `instead_of` gave last."""
        before = self._after[number - 1]
        rests = dict(before.rests)
        for (epoch, _, row), idle in zip(self._turns, is_idle, strict=True):
            earlier = rests.pop(row, _Rest(0, 0)).times_idle
            if idle:
                rests[row] = _Rest(earlier + 1, epoch + _RESTS[min(earlier, len(_RESTS) - 1)])
        epoch, place, _ = self._turns[-1]
        self._after = {number - 1: before, number: _State(epoch, place + 1, rests)}

    def idle_share(self, number: int) -> float:
        """The share of all rows that were idle when they were last sampled, after this step."""
        return len(self._after[number].rests) / len(self.schedule.rows)

    def state(self, number: int) -> dict[str, Any]:
        """What a checkpoint of this step has to hold, as JSON."""
        state = self._after[number]
        return {"epoch": state.epoch, "place": state.place, "rests": [[row, *x] for row, x in state.rests.items()]}

    def restore(self, number: int, stored: dict[str, Any]) -> None:
        rests = {row: _Rest(*rest) for row, *rest in stored["rests"]}
        self._after = {number: _State(stored["epoch"], stored["place"], rests)}

    def _awake(self, state: _State) -> Iterator[tuple[int, int, int]]:
        """Yields the epoch, the place in it and the row, without end."""
        for epoch in count(state.epoch):
            order = self._order(epoch)
            for place in range(state.place if epoch == state.epoch else 0, len(order)):
                row = int(order[place])
                if row not in state.rests or state.rests[row].last_epoch < epoch:
                    yield epoch, place, row
