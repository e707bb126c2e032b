"""`grpo.skip_idle`: a prompt whose completions all got one reward sits out its next few turns."""

from collections.abc import Sequence
from typing import NamedTuple

from ft.engine.core.batch import Step

_SKIPPED_TURNS = (2, 4, 8)  # after a prompt was idle once, twice, and more times in a row


class _Rest(NamedTuple):
    times_idle: int
    turns_left: int


_AWAKE = _Rest(0, 0)


class IdlePrompts:
    """What is skipped follows from the schedule and the rewards alone.

    A step may be abandoned or prepared twice, so the rests before it are kept until the next one is noted.
    """

    def __init__(self) -> None:
        self._after: dict[int, dict[int, _Rest]] = {0: {}}  # by step, and then by row

    def places_to_sample(self, step: Step) -> list[int]:
        """Among the step's rows. If all of them rest, the one whose rest ends first is sampled."""
        rests = self._after[step.number - 1]
        waits = [rests.get(row.index, _AWAKE).turns_left for row in step.rows]
        return [place for place, wait in enumerate(waits) if not wait] or [waits.index(min(waits))]

    def note(self, step: Step, is_idle: Sequence[bool]) -> None:
        """Takes the outcome at each of the step's `places_to_sample`."""
        before = self._after[step.number - 1]
        outcomes = dict(zip(self.places_to_sample(step), is_idle, strict=True))
        rests = dict(before)
        for place, row in enumerate(step.rows):
            times_idle, turns_left = rests.pop(row.index, _AWAKE)
            if place not in outcomes:
                rests[row.index] = _Rest(times_idle, max(0, turns_left - 1))
            elif outcomes[place]:
                rests[row.index] = _Rest(times_idle + 1, _SKIPPED_TURNS[min(times_idle, len(_SKIPPED_TURNS) - 1)])
        self._after = {step.number - 1: before, step.number: rests}

    def state(self, step: int) -> list[list[int]]:
        """What a checkpoint of this step has to hold, as JSON."""
        return [[row, *rest] for row, rest in self._after[step].items()]

    def restore(self, step: int, state: list[list[int]]) -> None:
        self._after = {step: {row: _Rest(*rest) for row, *rest in state}}
