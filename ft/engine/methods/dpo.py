"""Direct preference optimization, with the losses that TRL has for it."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from ft.engine.core.batch import Batch, Step
from ft.engine.methods.method import Likelihoods, Method, MicroBatchLoss, Objective
from ft.engine.methods.sft import sft_loss
from ft.engine.model.score import score, score_reference
from ft.recipes.schema import Recipe


@dataclass(frozen=True)
class Pairs:
    """The inputs of a pair loss: each side's log-ratio of policy to reference, and its supervised tokens."""

    chosen: Tensor
    rejected: Tensor
    chosen_tokens: Tensor
    rejected_tokens: Tensor
    beta: float
    label_smoothing: float = 0.0
    discopop_tau: float = 0.05

    @classmethod
    def of(cls, recipe: Recipe, ratios: Tensor, tokens: Tensor) -> "Pairs":
        """Builds them from log-ratios and token counts, both [side, pair]."""
        trl = recipe.trl
        return cls(ratios[0], ratios[1], tokens[0], tokens[1], recipe.dpo.beta, trl.label_smoothing, trl.discopop_tau)

    @property
    def margin(self) -> Tensor:
        return self.beta * (self.chosen - self.rejected)

    @property
    def difference_per_token(self) -> Tensor:
        return self.chosen / self.chosen_tokens - self.rejected / self.rejected_tokens


def _exo_pair(pairs: Pairs) -> Tensor:
    """The KL divergence from the policy's preference to the smoothed label."""
    log_preference = logsigmoid(torch.stack([pairs.margin, -pairs.margin]))
    sides = zip(log_preference, (1 - pairs.label_smoothing, pairs.label_smoothing), strict=True)
    chosen, rejected = (side.exp() * (side - math.log(label)) for side, label in sides)
    return chosen + rejected


def _nca_pair(pairs: Pairs) -> Tensor:
    chosen, rejected = pairs.beta * pairs.chosen, pairs.beta * pairs.rejected
    return -logsigmoid(chosen) - (logsigmoid(-chosen) + logsigmoid(-rejected)) / 2


def _robust(pairs: Pairs) -> Tensor:
    noise = pairs.label_smoothing
    return (noise * logsigmoid(-pairs.margin) - (1 - noise) * logsigmoid(pairs.margin)) / (1 - 2 * noise)


def _discopop(pairs: Pairs) -> Tensor:
    return torch.lerp(-logsigmoid(pairs.margin), (-pairs.margin).exp(), (pairs.margin / pairs.discopop_tau).sigmoid())


def _udpo(pairs: Pairs) -> Tensor:
    odds = pairs.label_smoothing / (1 - pairs.label_smoothing)
    flipped = logsigmoid(-pairs.margin) + (math.log(odds) if odds else -math.inf)
    return -(1 + math.sqrt(odds)) / (1 - math.sqrt(odds)) * torch.logaddexp(logsigmoid(pairs.margin), flipped)


# The loss of each pair, by TRL's names. `sft` is not here: it is `sft_loss` on the chosen sides.
PAIR_LOSSES: dict[str, Callable[[Pairs], Tensor]] = {
    "sigmoid": lambda pairs: -logsigmoid(pairs.margin),
    "sigmoid_norm": lambda pairs: -logsigmoid(pairs.beta * pairs.difference_per_token),
    "hinge": lambda pairs: (1 - pairs.margin).relu(),
    "ipo": lambda pairs: (pairs.difference_per_token - 0.5 / pairs.beta).square(),
    "exo_pair": _exo_pair,
    "nca_pair": _nca_pair,
    "robust": _robust,
    "bco_pair": lambda pairs: -logsigmoid(pairs.beta * pairs.chosen) - logsigmoid(-pairs.beta * pairs.rejected),
    "sppo_hard": lambda pairs: (
        (pairs.chosen - 0.5 / pairs.beta).square() + (pairs.rejected + 0.5 / pairs.beta).square()
    ),
    "apo_zero": lambda pairs: (-pairs.beta * pairs.chosen).sigmoid() + (pairs.beta * pairs.rejected).sigmoid(),
    "apo_down": lambda pairs: (pairs.beta * pairs.chosen).sigmoid() + (-pairs.margin).sigmoid(),
    "discopop": _discopop,
    "udpo": _udpo,
}


class DpoMethod(Method):
    first_loss = math.log(2)

    def objective(self, step: Step) -> Objective:
        count, beta = len(step.groups), self.recipe.dpo.beta
        chosen_tokens = sum(example.supervised_tokens for example in step.examples if not example.side)

        def micro_batch_loss(batch: Batch) -> MicroBatchLoss:
            reference = score_reference(self.model, batch)
            log_probs = score(self.model, batch)
            # Subtracting per token keeps the digits that two long sums would lose.
            ratios = batch.sum_by_side(log_probs - reference)
            tokens = batch.sum_by_side(torch.ones_like(reference))
            pairs = Pairs.of(self.recipe, ratios, tokens)
            if self.recipe.dpo.loss == "sft":
                loss = sft_loss(batch.sum_by_side(log_probs)[0], chosen_tokens)
            else:
                loss = PAIR_LOSSES[self.recipe.dpo.loss](pairs).sum() / count
            rewards = {"chosen_reward": beta * pairs.chosen, "rejected_reward": beta * pairs.rejected}
            metrics = {"margin": pairs.margin, "accuracy": pairs.margin > 0, **rewards}
            means = {name: values.sum() / count for name, values in metrics.items()}
            return MicroBatchLoss(loss, means, lambda: metrics["accuracy"])

        return Objective(step, step, micro_batch_loss, chosen_tokens if self.recipe.dpo.loss == "sft" else count, {})

    @staticmethod
    def evaluate(recipe: Recipe, own: Likelihoods, base: Likelihoods) -> dict[str, float | None]:
        pairs, loss = Pairs.of(recipe, (own.sums - base.sums).T, own.tokens.T), PAIR_LOSSES.get(recipe.dpo.loss)
        return {
            **({"loss": float(loss(pairs).mean())} if loss else Method.evaluate(recipe, own, base)),
            "preference_accuracy": float((own.sums[:, 0] > own.sums[:, 1]).double().mean()),
            "margin": None if own is base else float(pairs.margin.mean()),
            "margin_accuracy": None if own is base else float((pairs.margin > 0).double().mean()),
        }

    @staticmethod
    def trl_arguments(recipe: Recipe) -> dict[str, Any]:
        smoothing = recipe.trl.model_dump(include={"label_smoothing", "discopop_tau"})
        return {"beta": recipe.dpo.beta, "loss_type": [recipe.dpo.loss], **smoothing}
