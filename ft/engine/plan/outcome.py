"""What a pass over the comparison's rows gives, and how far that may be from plain PyTorch's."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from ft.engine.core.batch import Step
from ft.engine.core.example import Example
from ft.engine.core.sharding import local
from ft.engine.core.tolerances import tolerance
from ft.engine.model.model import Model

_GRADIENT_SAMPLE = 4096  # values of each gradient that are kept, so that comparing needs no second copy of them
Pass = tuple[tuple[Example, ...], Tensor]  # some rows, and their log-probabilities


@dataclass(frozen=True)
class Outcome:
    by_row: list[Tensor]  # the log-probabilities
    gradients: list[Tensor]

    @classmethod
    def of(cls, model: Model, step: Step, passes: Iterable[Pass]) -> "Outcome":
        """Runs the passes, and their backward passes if gradients are on."""
        log_probs: dict[Example, Tensor] = {}
        has_gradients = torch.is_grad_enabled()
        model.clear_gradients()
        try:
            for examples, values in passes:
                if has_gradients:
                    (values.sum() / 8).backward()  # a size at which float16 neither overflows nor underflows
                parts = values.detach().cpu().split([example.supervised_tokens for example in examples])
                log_probs |= zip(examples, parts, strict=True)
            if has_gradients and model.parallelism.shares_passes:  # a process may have only a part of a gradient
                model.parallelism.reduce_gradients(list(model.trainable.values()))
            gradients = [_sample(weight) for weight in model.trainable.values() if has_gradients]
        finally:
            model.module.zero_grad(set_to_none=True)
        return cls([log_probs[example] for example in step.examples], gradients or [torch.zeros(1)])

    @cached_property
    def log_probs(self) -> Tensor:
        return torch.cat(self.by_row)

    def errors(self, truth: "Outcome") -> tuple[float, float, Tensor]:
        """The RMS error in log-probability, the whole gradient's relative error, and each tensor's absolute one."""
        each = torch.stack([(own - true).norm() for own, true in zip(self.gradients, truth.gradients, strict=True)])
        log_prob_error = (self.log_probs - truth.log_probs).square().mean().sqrt()
        return float(log_prob_error), float(each.norm() / truth.norms.norm().clamp(min=1e-30)), each

    @cached_property
    def norms(self) -> Tensor:
        return torch.stack([gradient.norm() for gradient in self.gradients])

    @property
    def is_finite(self) -> bool:
        return bool(self.log_probs.isfinite().all() and self.norms.isfinite().all())


def difference(outcome: Outcome, reference: Outcome, truth: Outcome) -> str | None:
    """`reference` is plain PyTorch in the run's dtype, whose own error against `truth` is allowed twice over."""
    if not outcome.is_finite:
        return "gives values that are not finite"
    log_probs, gradient, each = outcome.errors(truth)
    own_log_probs, own_gradient, own_each = reference.errors(truth)
    if log_probs > 2 * own_log_probs + tolerance("log-probabilities", "float32"):
        return f"differs from plain PyTorch by {log_probs:.1e} in log-probability"
    allowed = tolerance("gradient", "float32")
    # A fault in one small layer can hide in the whole gradient, so each tensor is also held to a looser bound.
    one_is_off = (each > 6 * own_each + 0.05 * truth.norms + allowed * truth.norms.mean()).any()
    if gradient > 2 * own_gradient + allowed or one_is_off:
        return f"differs from plain PyTorch by {gradient:.1e} of the gradient"
    return None


def _sample(weight: Tensor) -> Tensor:
    gradient = local(torch.zeros_like(weight) if weight.grad is None else weight.grad).flatten()
    return gradient[:: max(1, len(gradient) // _GRADIENT_SAMPLE) | 1].cpu().double()  # MPS has no float64
