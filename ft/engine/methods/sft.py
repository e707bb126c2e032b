"""Supervised fine-tuning."""

import torch
from torch import Tensor

from ft.engine.core.batch import Batch, Step
from ft.engine.methods.method import Method, MicroBatchLoss, Objective
from ft.engine.model.score import score


def sft_loss(log_probs: Tensor, step_tokens: int) -> Tensor:
    """The mean over all supervised tokens of the step."""
    return -log_probs.sum() / step_tokens


class SftMethod(Method):
    def objective(self, step: Step) -> Objective:
        def micro_batch_loss(batch: Batch) -> MicroBatchLoss:
            if self.labels and not torch.is_grad_enabled():
                log_probs, hits = self.labels.score(self.model, batch)
                return MicroBatchLoss(sft_loss(log_probs, step.supervised_tokens), {}, lambda: hits)
            log_probs = score(self.model, batch)
            loss = sft_loss(log_probs, step.supervised_tokens)
            return MicroBatchLoss(loss, {}, lambda: -batch.sum_by_side(log_probs)[0])

        # A row's sequences are independent here, so they need not stay together.
        apart = Step.of(step.examples)
        return Objective(step, apart, micro_batch_loss, step.supervised_tokens, {})
