"""The run's own loss, from one pass of each model, so that the two never have to be in memory together."""

from collections.abc import Callable

import torch

from ft.engine.core.events import Counted
from ft.engine.core.example import Example
from ft.engine.data.schedule import make_step
from ft.engine.methods.method import Likelihoods, method_class
from ft.engine.model.model import Model
from ft.engine.model.score import totals
from ft.engine.model.teacher import Teacher
from ft.recipes.schema import method_of
from ft.tools.evaluate.rows import Selection
from ft.tools.trained import Trained

_ROWS_AT_ONCE = 64


def measure(totals_of: Callable[[list[Example]], list[float]], selection: Selection, trained: Trained) -> Likelihoods:
    recipe, indices = selection.recipe, selection.indices
    size = recipe.train.batch_size if method_of(recipe).runs_model_to_prepare else _ROWS_AT_ONCE
    sums, tokens = torch.zeros(2, len(indices), 2, dtype=torch.float64)
    others = []
    for start in range(0, len(indices), size):
        step = make_step(selection.rows, 0, indices[start : start + size])
        trained.report(Counted("Measuring the loss", start, len(indices)))
        found = iter(totals_of(step.examples))
        for row, group in enumerate(step.groups, start):
            for example in group:
                sums[row, example.side] += next(found)
                tokens[row, example.side] += example.supervised_tokens
        examples = method_class(recipe.method).baseline_examples(step, recipe.data.max_length or trained.base.context)
        baseline = totals_of(examples)
        others.append(sum(baseline) / max(1, len(baseline)))
    return Likelihoods(sums, tokens, others)


def total_values(model: Model, examples: list[Example], teacher: Teacher | None = None) -> list[float]:
    """For each example, its summed scores. With a teacher, it is minus the summed divergence."""
    return [-total for total in totals(model, examples, teacher.divergences)] if teacher else totals(model, examples)


def measure_answers(model: Model, teacher: Teacher, examples: list[Example]) -> Likelihoods:
    """The divergence on a model's own answers."""
    sums, tokens = torch.zeros(2, len(examples), 2, dtype=torch.float64)
    sums[:, 0] = torch.tensor(total_values(model, examples, teacher))
    tokens[:, 0] = torch.tensor([each.supervised_tokens for each in examples])
    return Likelihoods(sums, tokens, [])
