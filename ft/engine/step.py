"""One optimizer step's gradient, for any method: micro-batches, loss scaling, clipping and the non-finite guard."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch

from ft.engine.batch import Step
from ft.engine.data.pack import micro_batches
from ft.engine.methods.objective import Method, Objective
from ft.engine.model.model import Model
from ft.errors import RunError
from ft.recipes.schema import Train

_FIRST_LOSS_SCALE = 2.0**12
_STEPS_BEFORE_SCALE_GROWS = 1000


@dataclass(frozen=True)
class StepResult:
    """`step` is what was learned from, which for GRPO is the sampled completions."""

    step: Step
    loss: float
    grad_norm: float
    computed_tokens: int
    metrics: dict[str, float]


class Stepper:
    def __init__(self, model: Model, method: Method, train: Train) -> None:
        self.model, self.method, self.train = model, method, train
        self.scales_loss = model.dtype == torch.float16
        self.loss_scale = _FIRST_LOSS_SCALE if self.scales_loss else 1.0

    def backward(self, step: Step) -> StepResult:
        """Leaves the step's clipped gradient in the weights' `grad`."""
        objective = self.method.objective(step)
        result = self._attempt(objective)
        # A step that overflows float16 is redone and not skipped, so the dtype never changes which rows are learned.
        while self.loss_scale > 1 and math.isfinite(result.loss) and not math.isfinite(result.grad_norm):
            self.loss_scale /= 2
            result = self._attempt(objective)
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
    def evaluate(self, steps: Iterable[Step]) -> tuple[float, dict[str, float]]:
        """The loss and the metrics over all the steps together, with no gradient and no dropout."""
        sums: dict[str, float] = defaultdict(float)
        weights: dict[str, float] = defaultdict(float)
        for step in steps:
            objective = self.method.objective(step)
            for name, value in self._run(objective)[0].items():
                weight = objective.weight if name == "loss" else len(step.rows)
                sums[name] += weight * value
                weights[name] += weight
        means = {name: total / (weights[name] or 1) for name, total in sums.items()}
        return means.pop("loss"), means

    def _attempt(self, objective: Objective) -> StepResult:
        for weight in self.model.trainable.values():
            # With nothing to score, the optimizer still steps, on zeros.
            weight.grad = None if objective.scored.groups else torch.zeros_like(weight)
        torch.manual_seed(int(np.random.SeedSequence([self.train.seed, objective.step.number]).generate_state(1)[0]))
        with self.model.adapter_dropout():
            figures, computed = self._run(objective)
        grad_norm = float(_norm(self._gradients())) / self.loss_scale
        return StepResult(objective.step, figures.pop("loss"), grad_norm, computed, figures)

    def _run(self, objective: Objective) -> tuple[dict[str, float], int]:
        """The loss and the metrics, and the tokens computed. With gradients on, it also runs backward."""
        totals: dict[str, float | torch.Tensor] = {"loss": 0.0}
        computed = 0
        for batch in micro_batches(objective.scored, self.model.route):
            term = objective.term(batch)
            if torch.is_grad_enabled():
                (term.loss * self.loss_scale).backward()
            for name, value in {"loss": term.loss, **term.metrics}.items():
                totals[name] = totals.get(name, 0.0) + value.detach()
            computed += batch.computed_tokens
        return {**objective.metrics, **{name: float(total) for name, total in totals.items()}}, computed

    def _gradients(self) -> list[torch.Tensor]:
        return [weight.grad for weight in self.model.trainable.values() if weight.grad is not None]

    def _not_finite(self, step: Step, result: StepResult) -> RunError:
        what = "gradient" if math.isfinite(result.loss) else "loss"
        rows = ", ".join(row.where for row in step.rows[:8]) + (", ..." if len(step.rows) > 8 else "")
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
