"""How often a run evaluates, and by what. Both follow from its recipe and rows alone, so resuming changes neither."""

import math

import numpy as np

from ft.engine.data.rows import Rows
from ft.engine.data.schedule import Schedule
from ft.engine.model.base import Base
from ft.engine.model.labels import Labels
from ft.engine.train.criterion import Criterion
from ft.engine.train.rows import sampled_tokens
from ft.recipes.methods import ANSWERS
from ft.recipes.schema import Recipe, method_of

_MOST_EVALUATIONS = 10  # after the first
_EVALUATED_SHARE = 0.1  # the most tokens that they take, as a share of the steps' tokens


def steps_between_evaluations(recipe: Recipe, schedule: Schedule, held_out: Rows) -> int | None:
    """None if there are none but at both ends."""
    if recipe.train.eval_every != "auto":
        return recipe.train.eval_every
    sampled = sampled_tokens(recipe)
    epoch = schedule.epoch(0)
    step_tokens = (schedule.rows.tokens[np.concatenate(epoch)] + sampled).sum() / len(epoch)
    fewest_steps = math.ceil((held_out.tokens + sampled).sum() / (_EVALUATED_SHARE * step_tokens))
    count = min(_MOST_EVALUATIONS, len(schedule) // fewest_steps)
    return math.ceil(len(schedule) / count) if count > 1 else None


def labels_to_measure(recipe: Recipe, base: Base, held_out: Rows) -> Labels | None:
    """The closed set of answers, if `train.ship` goes by their accuracy."""
    choices = base.task.choices
    if not (choices and recipe.train.ship == "auto" and method_of(recipe).rows is ANSWERS):
        return None
    labels = Labels.of(base.renderer.with_task(choices=choices), choices)
    return labels if any(labels.rivals_in(sides[0][-1]) is not None for sides in held_out) else None


def criterion_of(recipe: Recipe, labels: Labels | None) -> Criterion:
    method = method_of(recipe)
    if method.needs_rewards:
        return Criterion("eval_reward")
    if recipe.train.ship == "auto" and method.rows.sides:
        return Criterion("eval_accuracy", chance=0.5)
    return Criterion("eval_accuracy" if labels else "eval_loss")
