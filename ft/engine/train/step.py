"""One optimizer step's gradient: micro-batches, loss scaling, clipping, redoing, and the non-finite guard."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from statistics import fmean
from typing import NamedTuple

import numpy as np
import torch

from ft.engine.core.batch import Batch, Step
from ft.engine.core.example import Example
from ft.engine.core.plan import Route
from ft.engine.core.sharding import local
from ft.engine.device.memory import is_out_of_memory
from ft.engine.methods.method import Method, MicroBatchLoss, Objective, local_batches
from ft.engine.model.model import Model
from ft.engine.train.fallback import OutOfMemoryFallback
from ft.engine.train.router_loss import with_router_loss
from ft.errors import NotFinite
from ft.recipes.schema import Train

_FIRST_LOSS_SCALE = 2.0**12
_STEPS_BEFORE_SCALE_GROWS = 1000
Totals = dict[str, torch.Tensor]
Losses = list[tuple["Stepper", MicroBatchLoss]]  # of one pass, which several trials of a sweep may share


class StepTooLarge(MemoryError):
    """No plan is small enough. The weights are still those of the last finished step."""


@dataclass(frozen=True)
class StepResult:
    """A step's figures. `step` is what was learned from, which for GRPO is the sampled completions."""

    step: Step
    loss: float
    grad_norm: float
    computed_tokens: int
    metrics: dict[str, float]


class Evaluation(NamedTuple):
    loss: float
    metrics: dict[str, float]
    row_figures: list[float]  # each row's reward, or whether it is right, or else its summed loss


@dataclass(frozen=True)
class PreparedStep:
    """A step's micro-batches for one route."""

    objective: Objective
    route: Route
    batches: list[Batch]

    @property
    def sizes(self) -> tuple[int, int]:
        """The tokens of the largest pass, and of the longest row."""
        groups = (group for batch in self.batches for group in batch.groups)
        largest = max((batch.computed_tokens for batch in self.batches), default=0)
        return largest, max((sum(map(len, group)) for group in groups), default=0)


@dataclass(frozen=True)
class Queued:
    """A step whose gradient the device may still be working on. Only `result` waits for it."""

    loss: torch.Tensor
    grad_norm: torch.Tensor  # not finite in any process if the loss of one is not
    result: Callable[[], StepResult]


class Stepper:
    def __init__(self, model: Model, method: Method, train: Train, fallback: OutOfMemoryFallback | None = None) -> None:
        self.model, self.method, self.train, self.fallback = model, method, train, fallback
        self._next: PreparedStep | None = None
        self.scales_loss = model.dtype == torch.float16
        self.loss_scale = _FIRST_LOSS_SCALE if self.scales_loss else 1.0

    @property
    def can_queue(self) -> bool:
        """Whether nothing in a step depends on the figures of the step before it, or on its own."""
        model = self.model
        return not (self.scales_loss or self._runs_model_to_prepare or model.parallelism.shares_passes or model.scores)

    @property
    def _runs_model_to_prepare(self) -> bool:
        return self.method.spec.runs_model_to_prepare or bool(self.train.router_loss)

    def backward(self, step: Step, following: Step | None = None) -> StepResult:
        """Leaves the step's clipped gradient in the weights' `grad`. `following` is laid out while the device works."""
        prepared = self._begin(step)
        result = self._queue_gradient(prepared, following).result()
        # A step that overflows float16 is redone and not skipped, so the dtype never changes which rows are learned.
        while self.loss_scale > 1 and math.isfinite(result.loss) and not math.isfinite(result.grad_norm):
            self.loss_scale /= 2
            result = self._queue_gradient(prepared, following).result()
        return self.accepted(step, prepared, result)

    def queue(self, step: Step, following: Step | None, meanwhile: Callable[[], None]) -> Queued:
        """`backward` with no wait, so the caller must keep a gradient that is not finite from the weights.

        `meanwhile` is called as soon as the device has some of this step's work, and may be called again.
        """
        prepared = self._begin(step)
        queued = self._queue_gradient(prepared, following, meanwhile)
        return replace(queued, result=lambda: self.accepted(step, prepared, queued.result()))

    @torch.no_grad()
    def evaluate(self, steps: Iterable[Step]) -> Evaluation:
        """The figures over all the steps together, with no gradient and no dropout."""
        sums: dict[str, float] = defaultdict(float)
        weights: dict[str, float] = defaultdict(float)
        rows: list[float] = []
        self.model.refresh()
        for step in steps:
            objective = self._objective(step)
            totals, row_figures = self._evaluated(step, objective)
            rows += objective.row_rewards or row_figures
            for name, value in (objective.metrics | totals).items():
                weight = objective.weight if name == "loss" else len(step.rows)
                sums[name] += weight * value
                weights[name] += weight
        means = {name: total / (weights[name] or 1) for name, total in sums.items()}
        if self.method.labels:
            means["accuracy"] = fmean(rows)
        return Evaluation(means.pop("loss"), means, rows)

    def _evaluated(self, step: Step, objective: Objective) -> tuple[dict[str, float], list[float]]:
        """The step's totals, and the figure of each of its rows."""
        found: dict[Example, torch.Tensor] = {}  # by the first example of each group

        def noting_rows(batch: Batch) -> MicroBatchLoss:
            part = objective.micro_batch_loss(batch)
            if part.row_figures:
                found.update(zip((group[0] for group in batch.groups), part.row_figures().float(), strict=True))
            return part

        totals, _ = self._within_memory(self._prepare(replace(objective, micro_batch_loss=noting_rows)), self._run)
        values = torch.stack(list(found.values())).tolist() if found else []
        # A row of labels may have several sequences, and is then right in part.
        shares = {x: (row, len(group)) for row, group in enumerate(objective.step.groups) for x in group}
        own = np.zeros(len(step.rows))
        for example, value in zip(found, values, strict=True):
            row, sequences = shares[example]
            own[row] += value / sequences if self.method.labels else value
        by_row = np.sum(self.model.parallelism.gather(own), axis=0)
        return self._sum_across_ranks(_copy_to_host(totals)()), by_row.tolist()

    def _objective(self, step: Step) -> Objective:
        objective = self._retried(step, lambda: self.method.objective(step))
        if self.train.router_loss and torch.is_grad_enabled():  # an evaluation gives the method's own loss
            return self._retried(
                objective.step, lambda: with_router_loss(self.model, objective, self.train.router_loss)
            )
        return objective

    def _retried(self, step: Step, prepare: Callable[[], Objective]) -> Objective:
        """Preparing an objective may run the model, so it too is retried after running out of memory."""
        while True:
            try:
                return prepare()
            except Exception as error:
                if not (self.fallback and is_out_of_memory(error)):
                    raise
            longest = max(map(len, step.examples))
            if not self.fallback(max(longest, min(step.tokens, self.model.route.micro_batch_tokens)), longest):
                raise StepTooLarge

    def _prepare(self, objective: Objective) -> PreparedStep:
        batches = local_batches(self.model, objective.scored)
        if self.model.route.packing != "padded":
            self.model.tower.prefetch(example.tokens for batch in batches for example in batch.examples)
        return PreparedStep(objective, self.model.route, batches)

    def _begin(self, step: Step) -> PreparedStep:
        self.model.refresh()
        ahead, self._next = self._next, None
        return ahead if ahead and ahead.objective.step is step else self.prepared(step)

    def prepared(self, step: Step) -> PreparedStep:
        return self._prepare(self._objective(step))

    def _queue_gradient(
        self, prepared: PreparedStep, following: Step | None, meanwhile: Callable[[], None] = lambda: None
    ) -> Queued:
        totals, prepared = self._within_memory(prepared, lambda prepared: self._forward_backward(prepared, meanwhile))
        meanwhile()
        return self.clipped(prepared, totals, following)

    def clipped(self, prepared: PreparedStep, totals: Totals, following: Step | None = None) -> Queued:
        """Finishes the gradient, once all the step's micro-batches have gone backward and summed to `totals`."""
        if self.model.parallelism.shares_passes:
            self.model.tower.drop_idle_gradients(each.tokens for each in prepared.objective.scored.examples)
        totals["grad_norm"] = self._reduce_and_clip(totals["loss"])
        read = _copy_to_host(totals)
        if following and not self._next and not self._runs_model_to_prepare:
            self._next = self._prepare(self.method.objective(following))

        def result() -> StepResult:
            figures = read()  # the step's one wait for the device
            grad_norm, objective = figures.pop("grad_norm"), prepared.objective
            figures["computed"] = sum(batch.computed_tokens for batch in prepared.batches)
            figures = self._sum_across_ranks(figures)
            loss, computed = figures.pop("loss"), int(figures.pop("computed"))
            return StepResult(objective.step, loss, grad_norm, computed, objective.metrics | figures)

        return Queued(totals["loss"], totals["grad_norm"], result)

    def _reduce_and_clip(self, loss: torch.Tensor) -> torch.Tensor:
        """Returns the norm of the whole step's gradient."""
        flat, parallelism, weights = self.model.flat, self.model.parallelism, list(self.model.trainable.values())
        if flat:
            flat.gradients[0].add_(loss * 0)  # NaN if the loss is not finite, and every process gets that
        parallelism.reduce_gradients(weights)
        # With nothing to score, the optimizer still steps, on zeros.
        if flat and flat.used:
            flat.drop_unused()
        elif all(weight.grad is None for weight in weights):
            for weight in weights:
                weight.grad = torch.zeros_like(weight)
        gradients = [flat.gradients] if flat else [weight.grad for weight in weights if weight.grad is not None]
        norm = parallelism.norm(gradients) / self.loss_scale
        if self.train.max_grad_norm or self.scales_loss:
            factor = ((self.train.max_grad_norm or math.inf) / (norm + 1e-6)).clamp(max=1.0) / self.loss_scale
            torch._foreach_mul_(list(map(local, gradients)), factor)
        return norm

    def accepted(self, step: Step, prepared: PreparedStep, result: StepResult) -> StepResult:
        """Raises if the step is not finite."""
        if not math.isfinite(result.loss + result.grad_norm):
            self.model.module.zero_grad(set_to_none=True)
            self.model.parallelism.process_group.on_main(lambda: self._fail(step, result))
        if self.scales_loss and step.number % _STEPS_BEFORE_SCALE_GROWS == 0:
            self.loss_scale *= 2
        if self.fallback:
            self.fallback.check_resident_memory(*prepared.sizes)
        return result

    def _within_memory(
        self, prepared: PreparedStep, work: Callable[[PreparedStep], Totals]
    ) -> tuple[Totals, PreparedStep]:
        while True:
            prepared = prepared if prepared.route == self.model.route else self._prepare(prepared.objective)
            try:
                return work(prepared), prepared
            except Exception as error:
                if not (self.fallback and is_out_of_memory(error)):
                    raise
            # Outside the handler, whose traceback holds the failed pass's activations.
            self.model.module.zero_grad(set_to_none=True)
            if not self.fallback(*prepared.sizes):
                raise StepTooLarge

    def _forward_backward(self, prepared: PreparedStep, meanwhile: Callable[[], None]) -> Totals:
        self.model.clear_gradients()
        parallelism = self.model.parallelism
        seed = np.random.SeedSequence([self.train.seed, prepared.objective.step.number, parallelism.token_rank])
        torch.manual_seed(int(seed.generate_state(1)[0]))
        with self.model.adapter_dropout():
            return self._run(prepared, meanwhile)

    def _run(self, prepared: PreparedStep, after_each: Callable[[], None] = lambda: None) -> Totals:
        """Runs the micro-batches and sums their losses and metrics. With gradients on, it also runs backward."""
        totals = run_passes([self], self._passes(prepared), after_each)[self]
        self.model.parallelism.finish_passes()
        return totals

    def _passes(self, prepared: PreparedStep) -> Iterator[Losses]:
        yield from ([(self, prepared.objective.micro_batch_loss(batch))] for batch in prepared.batches)
        if (retention := self.method.retention) and torch.is_grad_enabled():  # an evaluation gives the task's loss
            self.model.parallelism.finish_passes()  # sharded processes must be in the same kind of pass
            for loss in retention.losses(prepared.objective.step.number):
                yield [(self, MicroBatchLoss(*loss()))]

    def _sum_across_ranks(self, own: dict[str, float]) -> dict[str, float]:
        """Sums figures across data-parallel ranks."""
        parts = self.model.parallelism.gather(own)
        names = dict.fromkeys(name for part in parts for name in part)
        return {name: sum(part.get(name, 0.0) for part in parts) for name in names}

    def _fail(self, step: Step, result: StepResult) -> None:
        what = "gradient" if math.isfinite(result.loss) else "loss"
        rows = ", ".join(row.where for row in result.step.rows[:8]) + (", ..." if len(result.step.rows) > 8 else "")
        narrow = ", or float16 is too narrow for this model (set `model.dtype`)" if self.scales_loss else ""
        raise NotFinite(
            f"The {what} of step {step.number} is not finite, so the run stopped before it reached the weights.\n"
            f"  rows: {rows}\n  likely: `train.learning_rate` is too high{narrow}, or one of these rows is odd."
        )


def run_passes(
    steppers: Iterable[Stepper], passes: Iterable[Losses], after_each: Callable[[], None] = lambda: None
) -> dict[Stepper, Totals]:
    """Sums each stepper's losses and metrics over the passes. With gradients on, each pass also goes backward."""
    totals = {stepper: {"loss": torch.zeros((), device=stepper.model.device)} for stepper in steppers}
    for losses in passes:
        _finish_pass(losses, totals)
        del losses  # their autograd nodes know their stream, which would spoil a capture in the next pass
        after_each()
    return totals


def _finish_pass(losses: Losses, totals: dict[Stepper, Totals]) -> None:
    if torch.is_grad_enabled():
        # The processes' gradients are averaged later.
        scaled = [part.loss * (own.loss_scale * own.model.parallelism.data_parallel_size) for own, part in losses]
        torch.autograd.backward(scaled)
    for stepper, part in losses:
        sums = totals[stepper]
        for name, value in {"loss": part.loss, **part.metrics}.items():
            sums[name] = sums[name] + value.detach() if name in sums else value.detach()


def _copy_to_host(totals: Totals) -> Callable[[], dict[str, float]]:
    """Queues a copy of the totals to the host. The returned function waits for it, and not for later work."""
    figures, copied = torch.stack([total.float() for total in totals.values()]), None
    if figures.is_cuda:
        figures, copied = figures.to("cpu", non_blocking=True), torch.cuda.current_stream().record_event()

    def read() -> dict[str, float]:
        if copied is not None:
            copied.synchronize()
        return dict(zip(totals, figures.tolist(), strict=True))

    return read
