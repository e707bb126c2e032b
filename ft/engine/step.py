"""One optimizer step's gradient, for any method: micro-batches, loss scaling, clipping and the non-finite guard."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

from ft.engine.batch import Step
from ft.engine.data.pack import micro_batches
from ft.engine.losses import Loss
from ft.engine.model.model import Model
from ft.engine.model.score import score
from ft.errors import RunError
from ft.recipes.schema import Train

_FIRST_LOSS_SCALE = 2.0**12
_STEPS_BEFORE_SCALE_GROWS = 1000


@dataclass(frozen=True)
class StepResult:
    loss: float
    grad_norm: float
    computed_tokens: int


class Stepper:
    def __init__(self, model: Model, loss: Loss, train: Train, describe_row: Callable[[int], str]) -> None:
        self.model, self.loss, self.train, self.describe_row = model, loss, train, describe_row
        self.scales_loss = model.dtype == torch.float16
        self.loss_scale = _FIRST_LOSS_SCALE if self.scales_loss else 1.0

    def backward(self, step: Step) -> StepResult:
        """Leaves the step's clipped gradient in the weights' `grad`."""
        result = self._attempt(step)
        # A step that overflows float16 is redone and not skipped, so the dtype never changes which rows are learned.
        while self.loss_scale > 1 and math.isfinite(result.loss) and not math.isfinite(result.grad_norm):
            self.loss_scale /= 2
            result = self._attempt(step)
        if not math.isfinite(result.loss + result.grad_norm):
            self.model.module.zero_grad(set_to_none=True)
            raise self._not_finite(step, result)
        limit = self.train.max_grad_norm or math.inf
        if (factor := min(1.0, limit / (result.grad_norm + 1e-6)) / self.loss_scale) != 1:
            torch._foreach_mul_(self._gradients(), factor)
        if self.scales_loss and step.number % _STEPS_BEFORE_SCALE_GROWS == 0:
            self.loss_scale *= 2
        return result

    @torch.no_grad()
    def measure(self, step: Step) -> float:
        """The step's loss, with no gradient and no dropout."""
        batches = micro_batches(step, self.model.route)
        return float(sum(self.loss(score(self.model, batch), batch, step) for batch in batches))

    def _attempt(self, step: Step) -> StepResult:
        for weight in self.model.trainable.values():
            weight.grad = None
        torch.manual_seed(int(np.random.SeedSequence([self.train.seed, step.number]).generate_state(1)[0]))
        total, computed = torch.zeros((), device=self.model.device), 0
        with self.model.adapter_dropout():
            for batch in micro_batches(step, self.model.route):
                loss = self.loss(score(self.model, batch), batch, step)
                (loss * self.loss_scale).backward()
                total += loss.detach()
                computed += batch.computed_tokens
        return StepResult(float(total), float(_norm(self._gradients())) / self.loss_scale, computed)

    def _gradients(self) -> list[torch.Tensor]:
        return [weight.grad for weight in self.model.trainable.values() if weight.grad is not None]

    def _not_finite(self, step: Step, result: StepResult) -> RunError:
        what = "gradient" if math.isfinite(result.loss) else "loss"
        rows = ", ".join(map(self.describe_row, step.rows[:8])) + (", ..." if len(step.rows) > 8 else "")
        narrow = ", or float16 is too narrow for this model (set `model.dtype`)" if self.scales_loss else ""
        return RunError(
            f"The {what} of step {step.number} is not finite, so the run stopped before it reached the weights.\n"
            f"  rows: {rows}\n  likely: `train.learning_rate` is too high{narrow}."
        )


def _norm(gradients: list[torch.Tensor]) -> torch.Tensor:
    # On a CPU, float32 norms of large tensors lose digits, because their sum is not pairwise.
    parts = [
        part
        for gradient in gradients
        for part in (gradient.flatten().split(1 << 16) if gradient.is_cpu else [gradient])
    ]
    return torch.nn.utils.get_total_norm(parts, foreach=None if parts[0].device.type == "mps" else True)
