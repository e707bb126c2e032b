"""Reward models: one score for a whole row, learned from pairs by the Bradley-Terry loss."""

import math

from torch import Tensor
from torch.nn.functional import logsigmoid

from ft.engine.core.batch import Batch, Step
from ft.engine.methods.method import Likelihoods, Method, MicroBatchLoss, Objective
from ft.engine.model.score import score
from ft.recipes.schema import Recipe


def pair_hits(margins: Tensor) -> Tensor:
    """1 where the chosen side scores higher. A tie is a half, so a model that knows nothing is at chance."""
    return (margins.sign() + 1) / 2


class RewardMethod(Method):
    first_loss = math.log(2)  # a new head gives every row 0

    def objective(self, step: Step) -> Objective:
        count = len(step.groups)

        def micro_batch_loss(batch: Batch) -> MicroBatchLoss:
            chosen, rejected = score(self.model, batch).view(-1, 2).T
            margins = chosen - rejected
            metrics = {"margin": margins, "accuracy": pair_hits(margins), "chosen_reward": chosen}
            metrics["rejected_reward"] = rejected
            means = {name: values.sum() / count for name, values in metrics.items()}
            return MicroBatchLoss(-logsigmoid(margins).sum() / count, means, lambda: metrics["accuracy"])

        return Objective(step, step, micro_batch_loss, count, {})

    @staticmethod
    def evaluate(recipe: Recipe, own: Likelihoods, base: Likelihoods) -> dict[str, float | None]:
        margins = own.sums[:, 0] - own.sums[:, 1]
        return {"loss": float(-logsigmoid(margins).mean()), "pair_accuracy": float(pair_hits(margins).mean())}
