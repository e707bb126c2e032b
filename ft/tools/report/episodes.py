"""What episodes.jsonl shows of a GRPO run: the prompts that are always and never solved, and the extreme episodes."""

import heapq
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

from ft.engine.store.run import StoredRun

_SHOWN_EPISODES = 5
Line = dict[str, Any]
_reward = itemgetter("reward")


@dataclass
class Prompt:
    """A row's scored completions, over all steps."""

    first: Line  # which has the prompt's text
    best: Line
    worst: Line
    completions: int = 0
    total: float = 0.0

    def add(self, line: Line) -> None:
        """Among equal rewards the latest counts, since it shows what the model does now."""
        self.completions += 1
        self.total += _reward(line)
        if _reward(line) >= _reward(self.best):
            self.best = line
        if _reward(line) <= _reward(self.worst):
            self.worst = line

    @property
    def mean(self) -> float:
        return self.total / self.completions


@dataclass(frozen=True)
class Episodes:
    """A completion solves its prompt if its reward is above `threshold`. Lists have the most sampled prompts first."""

    prompts: int
    threshold: float
    always_solved: list[Prompt]
    never_solved: list[Prompt]
    best: list[Prompt]
    worst: list[Prompt]


def read_episodes(run: StoredRun) -> Episodes | None:
    """None if the run has recorded no scored completion. It keeps three lines for each prompt, and not the file."""
    by_row: dict[int, Prompt] = {}
    first: Line = {}
    for line in run.folder.episodes():
        first = line if "prompt" in line else first
        if _reward(line) is not None:
            by_row.setdefault(line["row"], Prompt(first, line, line)).add(line)
    if not (prompts := sorted(by_row.values(), key=lambda each: -each.completions)):
        return None
    lowest = min(_reward(each.worst) for each in prompts)
    highest = max(_reward(each.best) for each in prompts)
    threshold = _threshold(lowest, highest, sum(max(0.0, each.weight) for each in run.recipe.grpo.rewards) or 1.0)
    return Episodes(
        len(prompts),
        threshold,
        always_solved=[each for each in prompts if _reward(each.worst) > threshold],
        never_solved=[each for each in prompts if _reward(each.best) <= threshold],
        best=heapq.nlargest(_SHOWN_EPISODES, prompts, key=lambda x: (_reward(x.best), x.best["step"])),
        worst=heapq.nlargest(_SHOWN_EPISODES, prompts, key=lambda x: (-_reward(x.worst), x.worst["step"])),
    )


def _threshold(lowest: float, highest: float, full_marks: float) -> float:
    """The middle of the rewards' range. If they look like weighted shares, that range is from 0 to full marks."""
    if lowest >= 0 and highest <= full_marks:
        return full_marks / 2
    return (lowest + highest) / 2 if lowest < highest else highest / 2
