"""Signs in the metrics that a run learns nothing, or has begun to unlearn."""

import math
from dataclasses import dataclass, field
from statistics import fmean, stdev
from typing import Any

from ft.engine.core.events import Notice, Report

Line = dict[str, Any]
_FIRST_STEPS, _RECENT_STEPS = 3, 10
_NEARLY_ALL = 0.9
_STEPS_TO_SEE_A_FALL = 20
_LEAST_FALL, _LEAST_HELD_OUT_FALL, _CLIMB = 0.01, 0.001, 0.02  # as shares of the loss


@dataclass
class Symptoms:
    """Says each once while the run goes on, and again at its end if it still holds."""

    report: Report
    warmup: int
    ship: str
    figure: str  # that evaluations are compared by
    steps: list[Line] = field(default_factory=list)
    evaluations: list[Line] = field(default_factory=list)
    _said: set[str] = field(default_factory=set)

    def add(self, line: Line) -> None:
        (self.evaluations if "eval_loss" in line else self.steps).append(line)
        for kind, text in self._found(is_over=False).items():
            if kind not in self._said:
                self._said.add(kind)
                self.report(Notice(f"Warning: {text} Ctrl-C stops the run and saves it."))

    def conclude(self, shipped: int) -> None:
        self.evaluations = [line for line in self.evaluations if line["step"] <= shipped]
        for text in self._found(is_over=True).values():
            self.report(Notice(f"Warning: {text}"))

    def _found(self, *, is_over: bool) -> dict[str, str]:
        if not self.steps:
            return {}
        if "idle_group_share" not in self.steps[-1]:
            found = {"flat": self._flat_loss(is_over=is_over), "climbing": self._climbing_loss(is_over=is_over)}
        elif is_over or len(self.steps) >= _FIRST_STEPS:
            found = {"idle": self._equal_rewards(), "cut": self._cut_off()}
        else:
            found = {}
        return {kind: text for kind, text in found.items() if text}

    def _equal_rewards(self) -> str | None:
        recent = self.steps[-_RECENT_STEPS:]
        if any(line.get("idle_group_share") != 1 for line in recent):
            return None
        is_whole = all(line.get("idle_group_share") == 1 for line in self.steps)
        when = f"{'all' if is_whole else 'the last'} {len(self.steps if is_whole else recent):,} steps"
        return (
            f"nothing was learned in {when}: the rewards were equal for all the completions of each prompt, and GRPO "
            "learns from their differences. See episodes.jsonl: the task may be too easy or too hard, or the reward "
            "may not read the completions as they are written."
        )

    def _cut_off(self) -> str | None:
        share = fmean(line.get("cut_off_share", 0) for line in self.steps[-_RECENT_STEPS:])
        if share < _NEARLY_ALL:
            return None
        return (
            f"{share:.0%} of the recent completions were cut off, so the rewards judge unfinished answers. Raise "
            "`grpo.max_new_tokens`, or turn reasoning off in `model.template_args`."
        )

    def _flat_loss(self, *, is_over: bool) -> str | None:
        """Held-out rows are the same each time, so they decide if they can. Else a fall must stand out of the noise."""
        done, losses = len(self.steps), [line["eval_loss"] for line in self.evaluations]
        # Looks are ever rarer, because each is a chance for noise to pass for a symptom.
        looks = (done - self.warmup) / _STEPS_TO_SEE_A_FALL
        is_due = done >= _RECENT_STEPS if is_over else looks >= 1 and math.log2(looks).is_integer()
        if len(losses) > 1 and self.evaluations[-1]["step"] > self.warmup + 1:
            first, last = losses[0], losses[-1]
            is_flat = max(abs(loss - first) for loss in losses) <= _LEAST_HELD_OUT_FALL * abs(first)
        elif is_due:
            losses = [line["loss"] for line in self.steps]
            early, late = losses[: max(3, done // 5)], losses[done // 2 :]
            first, last = fmean(early), fmean(late)
            noise = stdev(late) * math.sqrt(1 / len(early) + 1 / len(late))
            is_flat = first - last <= max(2 * noise, _LEAST_FALL * abs(first))
        else:
            return None
        if not is_flat:
            return None
        return (
            f"the loss has not fallen beyond its noise in {done:,} steps (from {first:.4g} to {last:.4g}), so the "
            "model may be learning nothing. `train.learning_rate` may be too low or too high, or the model may know "
            "these rows already."
        )

    def _climbing_loss(self, *, is_over: bool) -> str | None:
        """A classifier's loss may climb while its accuracy still rises."""
        if not self.evaluations or self.figure != "eval_loss":
            return None
        best, last = min(self.evaluations, key=lambda line: line["eval_loss"]), self.evaluations[-1]
        if last["eval_loss"] - best["eval_loss"] <= _CLIMB * abs(best["eval_loss"]):
            return None
        if not best["step"]:
            advice = "It is worse than before training: lower `train.learning_rate`, or train for fewer steps."
        elif self.ship != "last" and not is_over:
            advice = "The model overfits, so later steps are unlikely to be used."
        else:
            advice = f"The model overfits. `ft export --checkpoint {best['step']}` takes the best step."
        return (
            f"the held-out loss has climbed from {best['eval_loss']:.4g} at step {best['step']:,} to "
            f"{last['eval_loss']:.4g} at step {last['step']:,}. {advice}"
        )
