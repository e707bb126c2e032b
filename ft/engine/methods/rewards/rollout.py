"""A completion as a reward gets it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import numpy as np

from ft.engine.data.media import attachments_of
from ft.engine.data.messages import Message
from ft.engine.data.render import Renderer
from ft.engine.data.response import Response


@dataclass(frozen=True)
class Rollout:
    """A completion, and the row that it answers as the file had it."""

    where: str
    prompt: Any
    columns: Mapping[str, Any]
    text: str  # with any reasoning, and without special tokens, as TRL gives it to a reward
    tokens: list[int]
    response: Response | None = None
    messages: list[Message] = field(default_factory=list)  # of an episode with tools, whose last answer is `text`
    environment: Any = None
    tools: list[dict[str, Any]] | None = None
    attached: list[Message] = field(default_factory=list)  # the prompt with its attachments, if it has any
    is_environment_lost: bool = False  # then `environment` has only the attributes that could be saved

    @classmethod
    def of(
        cls, renderer: Renderer, where: str, row: Mapping[str, Any], prompt: np.ndarray, tokens: list[int]
    ) -> "Rollout":
        """From the tokens that were sampled after a prompt."""
        body = tokens[:-1] if tokens and tokens[-1] in renderer.stop_tokens else tokens
        text = renderer.tokenizer.decode(renderer.parse.decoder.known(body), skip_special_tokens=True)
        response = renderer.parse(prompt, tokens, row.get("tools"))
        return replace(cls.blank(where, row), text=text, tokens=tokens, response=response)

    @classmethod
    def blank(cls, where: str, row: Mapping[str, Any], environment: Any = None) -> "Rollout":
        """A row with a made-up completion, to check rewards against."""
        prompt = row["prompt"]
        turns = row.get("chat", [])[-1 if isinstance(prompt, str) else -len(prompt) :]  # without the run's system turn
        attached = turns if attachments_of(turns) else []
        own = {"environment": environment, "tools": row.get("tools"), "attached": attached}
        return cls(where, prompt, row["columns"], "?", [], **own)

    @property
    def answer(self) -> str:
        """The text without reasoning, as `ft eval` compares it."""
        return self.response.answer if self.response else self.text

    @property
    def turns(self) -> list[Message]:
        """All that followed the prompt, as parsed messages."""
        return self.messages or [
            self.response.message if self.response else {"role": "assistant", "content": self.text}
        ]

    @property
    def completion(self) -> Any:
        if self.messages:
            return self.messages
        calls = {"tool_calls": self.response.calls} if self.response and self.response.calls else {}
        return self.text if isinstance(self.prompt, str) else [{"role": "assistant", "content": self.text, **calls}]


class Scorer(Protocol):
    """A built-in reward that asks another model. `counts` has what went wrong in its last call, by kind."""

    @property
    def counts(self) -> dict[str, int]: ...

    def check(self, rows: Sequence[Rollout]) -> None: ...

    def __call__(self, rollouts: Sequence[Rollout]) -> Any:
        """A score for each, or None where it failed; or an awaitable of those."""
