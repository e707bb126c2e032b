"""`train.retain`: beside the task, the model is distilled from its own reference on a few rows of general text."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from torch import Tensor

from ft.engine.core.batch import Batch, Step
from ft.engine.core.example import Example
from ft.engine.data.pack import micro_batches
from ft.engine.model.teacher import ReferenceTeacher

BLOCK_ROWS = 32  # are written together
_MOST_BLOCKS = 16
_TURNS_OF_A_BLOCK = 4 * BLOCK_ROWS  # each row is used four times, so that writing takes little of the run
_TASK_TOKENS_FOR_A_TOKEN = 7
_MOST_ROWS_AT_ONCE = 16
_LONGEST_PERIOD = 4
_SCALE = 0.15  # of the mean divergence, under `retain: 1`
_Share = tuple[Tensor, dict[str, Tensor]]  # a micro-batch's, of the step's loss and metrics


@dataclass(frozen=True)
class Rotation:
    """Which rows of the general text each step takes. It does not depend on the run's length, which may grow."""

    rows_at_once: int
    period: int = 1  # in steps. One row is too much for a very small step, so a few of those share it

    @classmethod
    def for_sizes(cls, step_tokens: int, row_tokens: int) -> "Rotation":
        rows = step_tokens / (_TASK_TOKENS_FOR_A_TOKEN * row_tokens)
        return cls(max(1, min(int(rows), _MOST_ROWS_AT_ONCE)), min(math.ceil(1 / rows), _LONGEST_PERIOD))

    def __str__(self) -> str:
        rows = "a row" if self.rows_at_once == 1 else f"{self.rows_at_once} rows"
        return f"{rows} in each step" if self.period == 1 else f"{rows} in every {self.period} steps"

    def rows(self, step: int) -> list[int]:
        turns = range(self._taken(step - 1), self._taken(step))
        blocks = [turn // _TURNS_OF_A_BLOCK % _MOST_BLOCKS for turn in turns]
        return [block * BLOCK_ROWS + turn % BLOCK_ROWS for block, turn in zip(blocks, turns, strict=True)]

    def blocks_for(self, steps: int) -> int:
        return max(1, min(math.ceil(self._taken(steps) / _TURNS_OF_A_BLOCK), _MOST_BLOCKS))

    def _taken(self, steps: int) -> int:
        """The rows that these first steps take. They begin with step 2, since the model has not moved before."""
        return self.rows_at_once * math.ceil(max(0, steps - 1) / self.period)


@dataclass(frozen=True)
class Retention:
    teacher: ReferenceTeacher
    text: Sequence[Example]
    rotation: Rotation
    weight: float

    def losses(self, step: int) -> list[Callable[[], _Share]]:
        """For each of this rank's micro-batches, a function that runs it."""
        rows = Step.of(self.text[row] for row in self.rotation.rows(step))
        return [partial(self._loss, batch, rows.supervised_tokens) for batch in self._batches(rows)]

    def _batches(self, rows: Step) -> Iterator[Batch]:
        """The reference's logits are kept for a whole micro-batch, so none is larger than a chunk of the head."""
        if not rows.groups:
            return iter(())
        model = self.teacher.model
        route = model.route
        own = model.parallelism.local_indices(rows.groups, route.share_prefixes)
        small = replace(route, micro_batch_tokens=min(route.micro_batch_tokens, route.head_tokens))
        return micro_batches(replace(rows, groups=tuple(rows.groups[index] for index in own)), small)

    def _loss(self, batch: Batch, tokens: int) -> _Share:
        divergence = self.teacher.divergences(self.teacher.model, batch).sum() / tokens
        term = self.weight * _SCALE * self.rotation.period * divergence
        # It adds its gradient and no value, so the logged loss stays the task's in the steps that have such rows.
        return term - term.detach(), {"retain_kl": divergence}
