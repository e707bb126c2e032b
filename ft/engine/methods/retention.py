"""`train.retain`: in each step, a few rows of general text distil the model as the run found it into the model."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

from torch import Tensor

from ft.engine.core.batch import Batch, Step
from ft.engine.core.example import Example
from ft.engine.data.pack import micro_batches
from ft.engine.model.model import Model
from ft.engine.model.teacher import ReferenceTeacher

BLOCK_ROWS = 32  # are written together
_MOST_BLOCKS = 16
_USES_OF_A_BLOCK = 4  # before the next one is written
_TASK_TOKENS_FOR_A_ROW = 640
_MOST_ROWS_IN_A_STEP = 16
_SCALE = 0.25  # of the mean divergence, under `retain: 1`
_Share = tuple[Tensor, dict[str, Tensor]]  # a micro-batch's, of the step's loss and metrics


@dataclass(frozen=True)
class Rotation:
    """Which rows of the general text each step takes. It does not depend on the run's length, which may grow."""

    rows_in_a_step: int

    @classmethod
    def for_steps_of(cls, tokens: int) -> "Rotation":
        return cls(max(1, min(tokens // _TASK_TOKENS_FOR_A_ROW, _MOST_ROWS_IN_A_STEP)))

    def rows(self, step: int) -> list[int]:
        turns = range((step - 1) * self.rows_in_a_step, step * self.rows_in_a_step)
        blocks = [turn // (BLOCK_ROWS * _USES_OF_A_BLOCK) % _MOST_BLOCKS for turn in turns]
        return [block * BLOCK_ROWS + turn % BLOCK_ROWS for block, turn in zip(blocks, turns, strict=True)]

    def blocks_for(self, steps: int) -> int:
        return min(_MOST_BLOCKS, -(-steps * self.rows_in_a_step // (BLOCK_ROWS * _USES_OF_A_BLOCK)))


@dataclass(frozen=True)
class Retention:
    model: Model
    text: Sequence[Example]
    rotation: Rotation
    weight: float

    def losses(self, step: int) -> list[Callable[[], _Share]]:
        """For each of this rank's micro-batches, a function that runs it."""
        rows = Step.of(self.text[row] for row in self.rotation.rows(step))
        return [partial(self._loss, batch, rows.supervised_tokens) for batch in self._batches(rows)]

    def _batches(self, rows: Step) -> Iterator[Batch]:
        """The reference's logits are kept for a whole micro-batch, so none is larger than a chunk of the head."""
        route = self.model.route
        own = self.model.parallelism.local_indices(rows.groups, route.share_prefixes)
        small = replace(route, micro_batch_tokens=min(route.micro_batch_tokens, route.head_tokens))
        return micro_batches(replace(rows, groups=tuple(rows.groups[index] for index in own)), small)

    def _loss(self, batch: Batch, tokens: int) -> _Share:
        divergence = self._teacher.divergences(self.model, batch).sum() / tokens
        return self.weight * _SCALE * divergence, {"retain_kl": divergence}

    @cached_property
    def _teacher(self) -> ReferenceTeacher:
        return ReferenceTeacher(self.model)
