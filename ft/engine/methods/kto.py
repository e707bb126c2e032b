"""Kahneman-Tversky optimization: learning from single answers that are marked good or bad."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ft.engine.core.batch import Batch, Step, to_device
from ft.engine.core.example import Example
from ft.engine.methods.method import Likelihoods, Method, MicroBatchLoss, Objective, local_batches
from ft.engine.model.score import score, score_reference
from ft.recipes.methods import Kto
from ft.recipes.schema import Recipe


def kto_loss(ratios: Tensor, is_good: Tensor, kl: Tensor | float, settings: Kto, step_rows: int) -> Tensor:
    """The loss of rows with these log-ratios to the reference. Good rows should rise above `kl`, and bad fall."""
    gain = settings.beta * (ratios - kl)
    good, bad = settings.desirable_weight * (-gain).sigmoid(), settings.undesirable_weight * gain.sigmoid()
    return torch.where(is_good, good, bad).sum() / step_rows


class KtoMethod(Method):
    first_loss = 0.5

    def objective(self, step: Step) -> Objective:
        kl = self._kl(step)
        count = len(step.groups)
        bad_rows = sum(group[0].side for group in step.groups)

        def micro_batch_loss(batch: Batch) -> MicroBatchLoss:
            reference = score_reference(self.model, batch)
            by_side = batch.sum_by_side(score(self.model, batch) - reference)
            is_good = to_device([not group[0].side for group in batch.groups], by_side.device)
            sides = {"good_reward": count - bad_rows, "bad_reward": bad_rows}
            rewards = zip(sides.items(), self.recipe.kto.beta * by_side.sum(dim=1), strict=True)
            metrics = {"kl": kl * (len(batch.groups) / count)}  # the micro-batches' metrics are summed
            metrics |= {name: total / rows for (name, rows), total in rewards if rows}
            ratios = by_side.sum(dim=0)
            hits = torch.where(is_good, ratios > kl, ratios < kl)
            metrics["accuracy"] = hits.sum() / count
            return MicroBatchLoss(kto_loss(ratios, is_good, kl, self.recipe.kto, count), metrics, lambda: hits)

        return Objective(step, step, micro_batch_loss, count, {})

    @torch.no_grad()
    def _kl(self, step: Step) -> Tensor:
        """Estimates the KL divergence from the reference, on prompts with other rows' answers."""
        others = self.baseline_examples(step, self.recipe.data.max_length or self.base.context)
        total = torch.zeros((), device=self.model.device)
        for batch in local_batches(self.model, Step.of(others)):
            total += (score(self.model, batch) - score_reference(self.model, batch)).sum()
        self.model.parallelism.finish_passes()
        return (self.model.parallelism.sum(total) / max(1, len(others))).clamp(min=0)

    @staticmethod
    def baseline_examples(step: Step, max_length: int) -> list[Example]:
        """Pairs each row's prompt with the completion of the row before it, never with its own."""
        joined = []
        for index, group in enumerate(step.groups):
            if step.rows[index].index != step.rows[index - 1].index:
                own, other = group[0], step.groups[index - 1][0]
                prompt, answer = slice(own.supervised.argmax()), slice(other.supervised.argmax(), None)
                tokens = np.concatenate([own.tokens[prompt], other.tokens[answer]])
                supervised = np.concatenate([own.supervised[prompt], other.supervised[answer]])
                joined.append(Example(tokens[:max_length], supervised[:max_length]))
        return joined

    @staticmethod
    def evaluate(recipe: Recipe, own: Likelihoods, base: Likelihoods) -> dict[str, float | None]:
        size, ratios, is_good = recipe.train.batch_size, (own.sums - base.sums).sum(dim=1), own.tokens[:, 0] > 0
        steps = zip(ratios.split(size), is_good.split(size), own.baselines, base.baselines, strict=True)
        losses = [kto_loss(rows, good, max(0.0, kl - zero), recipe.kto, len(ratios)) for rows, good, kl, zero in steps]
        margin = recipe.kto.beta * float(own.margins_over(base).mean())
        return {"loss": float(sum(losses)), "margin": None if own is base else margin}

    @staticmethod
    def trl_arguments(recipe: Recipe) -> dict[str, Any]:
        return recipe.kto.model_dump()
