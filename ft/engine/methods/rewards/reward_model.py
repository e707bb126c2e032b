"""The `model` reward, and scoring text with a reward model as its training read it."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from ft.engine.core.events import Report
from ft.engine.core.example import Example
from ft.engine.data.dialects import ChatNormalizer
from ft.engine.data.encode import Encoder
from ft.engine.data.formats import Chat, Completion, Sample
from ft.engine.data.read.record import BadRow
from ft.engine.data.render import Renderer
from ft.engine.data.template import ChatTemplate
from ft.engine.methods.rewards.rollout import Rollout
from ft.engine.model.base import Base
from ft.engine.model.model import Model
from ft.engine.model.score import totals
from ft.engine.plan.frozen import Frozen
from ft.errors import UserError
from ft.recipes.schema import Recipe


class RowEncoder:
    """From a whole chat or text to the tokens that a reward model scores. Raises `BadRow`."""

    def __init__(self, base: Base, control_tokens: str) -> None:
        tokenizer = base.tokenizer
        normalizer = (
            ChatNormalizer(ChatTemplate(tokenizer, base.settings.template_args)) if tokenizer.chat_template else None
        )
        limits = base.context, "error", base.vocabulary
        self._renderer = Renderer(Encoder(tokenizer, control_tokens), normalizer, "assistant", *limits, True)

    def __call__(self, sample: Sample) -> Example:
        renderer = self._renderer
        example = renderer.examples(sample, renderer.encoder(renderer.texts(sample)))[-1]
        if len(example) > renderer.max_length:
            raise BadRow(f"it has {len(example):,} tokens, and {renderer.max_length:,} fit", "shorten it")
        return example


class ModelReward:
    """`model` is set once the weights are loaded. A completion that it cannot read stays unscored."""

    model: Model

    def __init__(self, recipe: Recipe, report: Report, run: str, quantize: str | None = None) -> None:
        if not isinstance(run, str) or quantize not in (None, "4bit", "8bit"):
            raise ValueError("`run` names a reward model, and `quantize` is 4bit or 8bit")
        self.frozen = Frozen.inspect("grpo.rewards", run, recipe, report, quantize)
        if self.frozen.base.head.writes_text:
            raise UserError("grpo.rewards", f"{run} is not a reward model", "give a run of `method: reward`")
        self._system = self.frozen.base.task.system
        self._is_chat = self.frozen.base.task.is_chat
        self._encode = RowEncoder(
            self.frozen.base, "text" if hasattr(self.frozen.base.tokenizer, "backend_tokenizer") else "note"
        )
        self.counts = {"unscored": 0}

    def check(self, rows: Sequence[Rollout]) -> None:
        for row in rows:
            try:
                self._encode(self._sample(row))
            except BadRow as problem:
                cause = f"the reward model {self.frozen.name} cannot read this row: {problem.cause}"
                raise UserError(row.where, cause, "train one that can, with the template of this run") from None

    def __call__(self, rollouts: Sequence[Rollout]) -> list[float | None]:
        examples: dict[int, Example] = {}
        for place, rollout in enumerate(rollouts):
            with suppress(BadRow):
                examples[place] = self._encode(self._sample(rollout))
        scores = dict(zip(examples, totals(self.model, list(examples.values())), strict=True))
        self.counts = {"unscored": len(rollouts) - len(scores)}
        return list(map(scores.get, range(len(rollouts))))

    def _sample(self, rollout: Rollout) -> Sample:
        prompt: Any = rollout.prompt
        if isinstance(prompt, str) and not self._is_chat:
            return Completion("\n\n".join(filter(None, [self._system, prompt])), rollout.text)
        prompt = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        if self._system and prompt[0]["role"] not in ("system", "developer"):
            prompt = [{"role": "system", "content": self._system}, *prompt]
        answer = rollout.messages or [{"role": "assistant", "content": rollout.text}]
        return Chat(prompt + answer, rollout.tools, len(prompt))
