"""Settles a job's learning rate, once its model's config has been read."""

from ft.engine.core.events import Notice, Report
from ft.engine.model.base import Base
from ft.errors import UserError
from ft.recipes.methods import ANSWERS, usual_method
from ft.recipes.rates import usual_rate
from ft.recipes.schema import POLORA_STEP, Lora, Recipe, method_of

_HIGHEST_LIKELY_POLORA_RATE = 0.01
_TOO_HIGH = 5  # times the usual rate


def with_rate(recipe: Recipe, base: Base, report: Report, *, is_stated: bool) -> Recipe:
    """`is_stated` is false if the recipe has no rate, or only that of the run which it resumes."""
    train = recipe.train
    # PoLoRA's step does not depend on alpha.
    lora = Lora() if recipe.lora and train.optimizer == "polora" else recipe.lora or None
    usual = usual_rate(method_of(recipe), base.size, lora)
    rate = usual if train.learning_rate is None else train.learning_rate
    if not is_stated and rate != usual:
        report(Notice(f"The run keeps its own `train.learning_rate`, {rate:g}. A new run would get {usual:g}."))
    if is_stated and rate == usual_rate(usual_method(ANSWERS), base.size, Lora()) >= _TOO_HIGH * usual:
        meant = f"`train.learning_rate` is {rate:g}, which suits SFT with LoRA. This run may diverge at it"
        report(Notice(f"Warning: {meant}. Set `train.learning_rate=null` for its usual {usual:g}."))
    if train.min_learning_rate > rate:
        cause = f"this is above the learning rate, {rate:g}"
        raise UserError("train.min_learning_rate", cause, "lower it: it is a rate, not a share")
    if train.optimizer == "polora" and not recipe.lora:
        report(Notice("PoLoRA steps only LoRA's matrices, so under `lora: false` every weight takes AdamW."))
    elif train.optimizer == "polora" and rate > _HIGHEST_LIKELY_POLORA_RATE:
        scale = f"ft gives PoLoRA its rate on AdamW's scale, so divide one from another tool by {POLORA_STEP}"
        report(Notice(f"Warning: `train.learning_rate` is very high, where {usual:g} is usual. {scale}."))
    return recipe.model_copy(update={"train": train.model_copy(update={"learning_rate": rate})})
