"""Distillation: the student learns its teacher's whole distribution, on given answers or on its own."""

from typing import Any

import numpy as np
from torch import Tensor

from ft.engine.core.batch import Batch, Step
from ft.engine.generation.requests import Sampler
from ft.engine.methods.method import Method, MicroBatchLoss, Objective
from ft.engine.model.teacher import Teacher
from ft.recipes.schema import Recipe


class DistillMethod(Method):
    teacher: Teacher
    sampler: Sampler

    def objective(self, step: Step) -> Objective:
        step, metrics = self._answered(step) if self.spec.generates else (step, {})

        def micro_batch_loss(batch: Batch) -> MicroBatchLoss:
            divergences = self.teacher.divergences(self.model, batch)

            def row_figures() -> Tensor:
                return self.labels.score(self.model, batch)[1] if self.labels else batch.sum_by_side(divergences)[0]

            return MicroBatchLoss(divergences.sum() / step.supervised_tokens, {}, row_figures)

        return Objective(step, Step.of(step.examples), micro_batch_loss, step.supervised_tokens, metrics)

    def _answered(self, step: Step) -> tuple[Step, dict[str, float]]:
        """The step with the student's own answer to each prompt."""
        requests = self.requests(step, 1)
        answers = [each.tokens for each in self.gathered(self.sampled(self.own_share(requests)), 1)]
        examples = [self.teacher.readable(x.prompt, answer) for x, answer in zip(requests, answers, strict=True)]
        metrics = {
            "completion_tokens": float(np.mean(list(map(len, answers)))),
            "cut_off_share": float(np.mean([answer[-1] not in self.model.stop_tokens for answer in answers])),
        }
        first, decode = step.rows[0].original["prompt"], self.base.tokenizer.decode
        if step.number and self.model.parallelism.process_group.is_main:
            text = decode(answers[0], skip_special_tokens=True)
            self.save_sample({"step": step.number, "prompt": first, "completion": text, "reward": None})
        return Step.of(examples, step.number, step.rows), metrics

    @staticmethod
    def trl_arguments(recipe: Recipe) -> dict[str, Any]:
        distill = recipe.distill
        own = {"max_completion_length": distill.max_new_tokens} if distill.on_policy else {"lmbda": 0.0}
        return {"beta": distill.beta, "temperature": distill.temperature, **own}
