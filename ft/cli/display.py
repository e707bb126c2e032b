"""Draws the engine's events: a live progress line on a terminal, and plain lines elsewhere."""

import time
from collections import deque
from collections.abc import Mapping
from datetime import timedelta
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from ft.cli.terminal import new_console, plain, print_table
from ft.engine.core.events import Evaluated, Event, Notice, Planned, Stepped, Working
from ft.engine.core.plan import Plan
from ft.recipes.rules import spelled

_RECENT_STEPS = 20
_HEADLINE_METRICS = ("margin", "accuracy", "good_reward", "bad_reward", "retain_kl")
_BESIDE_REWARD = {
    "idle_group_share": "idle {:.0%}",
    "skipped_share": "skipped {:.0%}",
    "cut_off_share": "cut off {:.0%}",
    "entropy": "entropy {:.2f}",
}
_KEPT_LINES = 10  # lines that stay above the live one, so that the fall of the loss can be seen
_SECONDS_BETWEEN_PLAIN_LINES = 1.0


class Display:
    def __init__(self) -> None:
        self.console, self.messages = new_console(), new_console(stderr=True)
        self._progress: Progress | None = None
        self._recent: deque[Stepped] = deque(maxlen=_RECENT_STEPS)
        self._steps = 0
        self._printed_at = 0.0

    def __enter__(self) -> "Display":
        return self

    def __exit__(self, *error: object) -> None:
        self._stop_progress()

    def __call__(self, event: Event) -> None:
        match event:
            case Working(text):
                self._stop_progress()
                self.messages.print(plain(f"{text} ...", "dim"), soft_wrap=True)
            case Notice(text):
                self.messages.print(plain("note: ", "bold yellow") + plain(text), soft_wrap=True)
            case Planned(job, plan, steps, done):
                print_table(self.console, "\nJob", job.items())
                print_plan(self.console, plan)
                self.console.print()
                self._steps = steps
                self._start_progress(done)
            case Stepped():
                self._show_step(event)
            case Evaluated(step, loss, more):
                figures = {name.removeprefix("eval_"): value for name, value in more.items()}
                text = grpo_headline(figures, " (sampled)") or f"loss {loss:.4f}{_headline(figures)}"
                self.console.print(plain(f"{self._counter(step)}  eval {text}", "green"), soft_wrap=True)

    @property
    def last_step(self) -> str:
        """What the last step showed of learning, or nothing if there was no step."""
        if not self._recent:
            return ""
        last = self._recent[-1]
        return grpo_headline(last.more) or f"loss {last.loss:z.4f}{_headline(last.more)}"

    def _show_step(self, line: Stepped) -> None:
        self._recent.append(line)
        seconds = sum(each.seconds for each in self._recent)
        speed = sum(each.tokens for each in self._recent) / seconds
        left = timedelta(seconds=round((self._steps - line.step) * seconds / len(self._recent)))
        text = f"{self._counter(line.step)}  {self.last_step}  {speed:,.0f} tokens/s  {left} left"
        if self._progress:
            self._progress.update(self._progress.task_ids[0], completed=line.step, description=text)
            is_due = line.step % max(1, self._steps // _KEPT_LINES) == 0
        else:
            is_due = self._steps <= 100 or time.monotonic() - self._printed_at >= _SECONDS_BETWEEN_PLAIN_LINES
        if is_due or line.step in (1, self._steps):
            self.console.print(plain(text), soft_wrap=True)
            self._printed_at = time.monotonic()

    def _counter(self, step: int) -> str:
        return f"step {step:>{len(str(self._steps))}}/{self._steps}"

    def _start_progress(self, done: int) -> None:
        if self.console.is_terminal:
            columns = TextColumn("{task.description}", markup=False), BarColumn(bar_width=None)
            self._progress = Progress(*columns, console=self.console, transient=True, refresh_per_second=2)
            self._progress.add_task(self._counter(done), total=self._steps, completed=done)
            self._progress.start()

    def _stop_progress(self) -> None:
        if self._progress:
            self._progress.stop()
            self._progress = None


def grpo_headline(metrics: Mapping[str, Any], remark: str = "") -> str:
    """The reward, and what would keep it flat; GRPO's loss stays near 0. Nothing if there is no reward."""
    if metrics.get("reward") is None:
        return ""
    others = (form.format(metrics[name]) for name, form in _BESIDE_REWARD.items() if metrics.get(name) is not None)
    return "  ".join([f"reward {metrics['reward']:z.3f}{remark}", *others])


def _headline(metrics: dict[str, float]) -> str:
    """The method's own figures that show whether it learns."""
    return "".join(f"  {name} {metrics[name]:.3f}" for name in _HEADLINE_METRICS if name in metrics)


def print_plan(console: Console, plan: Plan) -> None:
    rows = [
        (key, plain(spelled(each.choice), "bold"), each.reason + (" (provisional)" if key in plan.provisional else ""))
        for key, each in plan.choices.items()
    ]
    pending = "a run compares the provisional choices with plain PyTorch"
    checked = pending if plan.provisional else "matches plain PyTorch here"
    print_table(console, f"\nPlan ({checked})", rows)
