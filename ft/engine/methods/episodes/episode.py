"""All that followed one prompt: the model's own tokens, and between its turns the tools' replies."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ft.engine.core.example import Example
from ft.engine.data.messages import Message
from ft.engine.generation.requests import Completion
from ft.engine.methods.episodes.calls import FAILURES
from ft.engine.methods.episodes.environment import Environment
from ft.engine.methods.rewards.rollout import Rollout


@dataclass
class Episode:
    """Without tools it is one turn, and has no `messages`."""

    prompt: np.ndarray
    tokens: list[int] = field(default_factory=list)
    is_own: list[bool] = field(default_factory=list)
    own: Completion = field(default_factory=Completion)  # over all turns
    is_cut: bool = False  # a limit ended it
    messages: list[Message] = field(default_factory=list)
    observation: str = ""
    counts: Counter[str] = field(default_factory=Counter)
    environment: Environment | None = None  # only in the process that played it

    @classmethod
    def of(cls, prompt: np.ndarray, completion: Completion, stops: Collection[int]) -> "Episode":
        (episode := cls(prompt)).add_turn(completion, stops)
        return episode

    def add_turn(self, completion: Completion, stops: Collection[int]) -> None:
        self.tokens += completion.tokens
        self.is_own += [True] * len(completion.tokens)
        for name, values in vars(completion).items():
            getattr(self.own, name).extend(values)
        self.is_cut = completion.tokens[-1] not in stops
        self.counts["turns"] += 1

    def add_replies(self, tokens: list[int], messages: list[Message]) -> None:
        self.tokens += tokens
        self.is_own += [False] * len(tokens)
        self.messages += messages

    @property
    def example(self) -> Example:
        """Exactly what the model saw and wrote, with only what it wrote supervised."""
        tokens = np.concatenate([self.prompt, np.array(self.tokens, np.int32)])
        return Example(tokens, np.array([False] * len(self.prompt) + self.is_own), kept=self.own.kept or None)

    @property
    def answer(self) -> str:
        return next(each["content"] for each in reversed(self.messages) if each["role"] == "assistant")

    def rollout(self, where: str, row: Mapping[str, Any]) -> Rollout:
        seen = {key: observed(row[key], self.observation) for key in ("prompt", "chat")}
        blank = Rollout.blank(where, {**row, **seen})
        if self.environment:
            blank = replace(blank, environment=self.environment.remote, is_environment_lost=self.environment.is_lost)
        return replace(blank, text=self.answer, tokens=self.tokens, messages=self.messages)


def observed(prompt: Any, observation: str) -> Any:
    """A prompt with an environment's observation at the end of its last message, as TRL adds it."""
    if isinstance(prompt, str):
        return prompt + observation
    return [*prompt[:-1], prompt[-1] | {"content": prompt[-1]["content"] + observation}]


def tool_metrics(episodes: Sequence[Episode]) -> dict[str, float]:
    """Means for each episode, a share of the calls, and counts for the step."""
    total = sum((each.counts for each in episodes), Counter[str]())
    return {
        "turns": total["turns"] / len(episodes),
        "tools/call_frequency": total["calls"] / len(episodes),
        "tools/failure_frequency": sum(total[kind] for kind in FAILURES) / max(1, total["calls"]),
        **{f"tools/{kind}": total[kind] for kind in (*FAILURES, "overlong")},
    }
