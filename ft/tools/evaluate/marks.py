"""Marks each answer: does it match, does it make the right calls, what reward does it get."""

import math
from pathlib import Path

from transformers import TrainerState

from ft.engine.core.events import Notice, Report
from ft.engine.methods.rewards.functions import Rewards
from ft.engine.methods.rewards.rollout import Rollout
from ft.engine.methods.user_code import UserCode
from ft.recipes.methods import BUILT_IN_REWARDS
from ft.recipes.schema import Recipe
from ft.tools.evaluate.answers import Answer
from ft.tools.evaluate.calls import makes_the_calls
from ft.tools.evaluate.questions import Question
from ft.tools.evaluate.shown import REWARD

Marks = dict[str, float]


def mark(question: Question, answer: Answer) -> Marks:
    response = answer.response
    marks: Marks = {"cut_off": not response.is_complete, **answer.marks}
    if expected := question.expected:
        marks["exact_match"] = response.answer.strip() == expected.answer.strip()
        if expected.calls:
            marks["tool_call_match"] = makes_the_calls(response, expected)
    return marks


def missing_rewards(recipe: Recipe) -> list[str]:
    """Those whose file is gone, or that were callables in Python with none."""
    names = (str(each.name) for each in recipe.grpo.rewards)
    return [name for name in names if name not in BUILT_IN_REWARDS and not Path(name.rpartition(":")[0]).is_file()]


def load_code(recipe: Recipe, report: Report, media: tuple[str, ...]) -> UserCode:
    """The rewards that can be found are given each by itself, since their sum is not the run's reward."""
    missing = missing_rewards(recipe)
    for name in missing:
        report(Notice(f"The reward `{name}` cannot be found again."))
    grpo = recipe.grpo.model_copy(update={"rewards": [x for x in recipe.grpo.rewards if str(x.name) not in missing]})
    code = UserCode.of(recipe.model_copy(update={"grpo": grpo}), report, media)
    if code.rewards:
        code.rewards.are_all = not missing
    return code


def reward_marks(rewards: Rewards, rollouts: list[Rollout], step: int) -> list[Marks]:
    state = TrainerState(global_step=step, max_steps=step)  # a reward may follow a schedule
    hooks = {"trainer_state": state, "log_metric": _ignore, "log_extra": _ignore}
    scores = rewards(rollouts, hooks)
    names = [REWARD, *(f"rewards/{name}" for name in rewards.names if len(rewards.names) > 1 or not rewards.are_all)]
    totals = rewards.total(scores) if rewards.are_all else [math.nan] * len(scores)
    return [
        {name: float(value) for name, value in zip(names, [total, *own], strict=False) if not math.isnan(value)}
        for total, own in zip(totals, scores, strict=True)
    ]


def mean_marks(marks: list[Marks]) -> dict[str, float]:
    """Each figure over the answers that it applies to."""
    names = dict.fromkeys(name for each in marks for name in each)
    values = {name: [each[name] for each in marks if name in each] for name in names}
    return {name: sum(values[name]) / len(values[name]) for name in sorted(names, key=lambda name: name == "cut_off")}


def _ignore(*unused: object, **also_unused: object) -> None:
    """There is no step to log to."""
