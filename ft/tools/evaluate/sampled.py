"""`--samples`: from the marks of each question's samples to their means and to pass@k."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from itertools import chain

from ft.engine.methods.rewards.functions import Rewards
from ft.tools.evaluate.figures import Outcome
from ft.tools.evaluate.marks import Marks, mean_marks
from ft.tools.evaluate.shown import REWARD

PassMarks = Mapping[str, float]  # what a sample must reach in each of these figures


def pass_at(k: int, samples: int, passed: int) -> float:
    """The chance that k of the samples, drawn without replacement, hold one that passed (Chen et al., 2021)."""
    return 1 - math.comb(samples - passed, k) / math.comb(samples, k)


def pass_marks(outcomes: Iterable[Outcome], rewards: Rewards | None) -> PassMarks:
    """The user's metrics that give only 0 or 1; else such rewards; else the expected answer; else the full reward."""
    marks = list(chain.from_iterable(each.marks for each in outcomes))
    names = dict.fromkeys(chain.from_iterable(marks))

    def binary(highest: Mapping[str, float]) -> dict[str, float]:
        found = {name: {each[name] for each in marks if name in each} for name in highest if name in names}
        return {name: highest[name] for name, values in found.items() if values <= {0, highest[name]}}

    metrics = {name: 1.0 for name in names if name.startswith("metrics/")}
    parts: dict[str, float] = {}
    full: dict[str, float] = {}
    if rewards and REWARD in names and (highest := float(rewards.weights.clip(min=0).sum())):
        full = {REWARD: highest}
        parts = {f"rewards/{name}": 1.0 for name, x in zip(rewards.names, rewards.weights, strict=True) if x > 0}
    matches: dict[str, float] = {name: 1.0 for name in ("tool_call_match", "exact_match") if name in names}
    return binary(metrics) or binary(parts) or binary(full) or matches or full


def by_question(outcome: Outcome, samples: int, needed: PassMarks) -> Outcome:
    """`outcome` has each question's samples one after another. The result has its first, and the means of all."""
    groups = [slice(start, start + samples) for start in range(0, len(outcome.marks), samples)]
    return replace(
        outcome,
        answers=outcome.answers[::samples],
        marks=[mean_marks(outcome.marks[each]) | _passes(outcome.marks[each], needed) for each in groups],
        samples=[list(zip(outcome.answers[each], outcome.marks[each], strict=True)) for each in groups],
    )


def _passes(marks: list[Marks], needed: PassMarks) -> Marks:
    """Also for each smaller power of two. A question that none of the figures applies to has none."""
    if "tool_call_match" in needed and "tool_call_match" in marks[0]:
        needed = {"tool_call_match": 1.0}  # the spelling of a call does not count
    if not (names := [name for name in needed if any(name in each for each in marks)]):
        return {}
    count = len(marks)
    passed = sum(all(each.get(name, -math.inf) >= needed[name] for name in names) for each in marks)
    smaller = [1 << power for power in range((count - 1).bit_length())]
    return {f"pass_at_{k}": pass_at(k, count, passed) for k in smaller} | {"pass_at_k": pass_at(count, count, passed)}
