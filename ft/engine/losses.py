"""Each loss is a pure function of a micro-batch's scores and step-wide constants, so a step's loss is their sum."""

from collections.abc import Callable

from torch import Tensor

from ft.engine.batch import Batch, Step
from ft.engine.model.score import Scores

Loss = Callable[[Scores, Batch, Step], Tensor]


def sft_loss(scores: Scores, batch: Batch, step: Step) -> Tensor:
    """The mean over all supervised tokens of the step."""
    return -scores.log_probs.sum() / step.supervised_tokens
