"""The `model` reward, and scoring text with a reward model as its training read it."""

from collections.abc import Sequence
from contextlib import suppress

from ft.engine.core.events import Report
from ft.engine.core.example import Example
from ft.engine.data.formats import Sample
from ft.engine.data.limits import Limits
from ft.engine.data.media import attachments_of
from ft.engine.data.read.record import BadRow
from ft.engine.data.render import LAST_TOKEN, Renderer
from ft.engine.methods.rewards.rollout import Rollout
from ft.engine.model.base import Base
from ft.engine.model.modalities import media_offered
from ft.engine.model.model import Model
from ft.engine.model.score import totals
from ft.engine.plan.frozen import Frozen
from ft.errors import UserError
from ft.recipes.schema import Recipe


def scored_example(renderer: Renderer, base: Base, sample: Sample) -> Example:
    """The tokens of a whole chat or text that a reward model scores. Raises `BadRow`."""
    example = renderer.example(sample, LAST_TOKEN)[-1]
    Limits(renderer, base.context, "error", base.vocabulary).check_vocabulary(example)
    if len(example) > base.context:
        raise BadRow(f"it has {len(example):,} tokens, and {base.context:,} fit", "shorten it")
    return example


class ModelReward:
    """`model` is set once the weights are loaded. A completion that it cannot read stays unscored."""

    model: Model

    def __init__(
        self, recipe: Recipe, report: Report, media: tuple[str, ...], run: str, quantize: str | None = None
    ) -> None:
        """`media` are the kinds that it is shown. A bare model takes them if it can, a run if it learned to."""
        if not isinstance(run, str) or quantize not in (None, "4bit", "8bit"):
            raise ValueError("`run` names a reward model, and `quantize` is 4bit or 8bit")
        self.frozen = Frozen.inspect("grpo.rewards", run, recipe, report, quantize)
        base = self.frozen.base
        if media and not base.spec.tokenizer and set(media) <= set(media_offered(base.config)):
            self.frozen = Frozen.inspect("grpo.rewards", run, recipe, report, quantize, media=media)
        if base.head.writes_text:
            raise UserError("grpo.rewards", f"{run} is not a reward model", "give a run of `method: reward`")
        # Every spelling stays text, so that a completion cannot forge a turn for its scorer.
        self._renderer = self.frozen.base.renderer.with_task(control_tokens="text")
        self.counts = {"unscored": 0}

    def check(self, rows: Sequence[Rollout]) -> None:
        if not self.frozen.base.media and (unseen := [each for row in rows for each in attachments_of(row.attached)]):
            cause = (
                f"the reward model {self.frozen.name} takes only text, so it would score without the {unseen[0].kind}"
            )
            fix = "use one that was trained with them, or set `grpo.show_media: false` to score the text alone"
            raise UserError("grpo.rewards", cause, fix)
        for row in rows:
            try:
                self._example(row)
            except BadRow as problem:
                cause = f"the reward model {self.frozen.name} cannot read this row: {problem.cause}"
                raise UserError(row.where, cause, "train one that can, with the template of this run") from None

    def __call__(self, rollouts: Sequence[Rollout]) -> list[float | None]:
        examples: dict[int, Example] = {}
        for place, rollout in enumerate(rollouts):
            with suppress(BadRow):
                examples[place] = self._example(rollout)
        scores = dict(zip(examples, totals(self.model, list(examples.values())), strict=True))
        self.counts = {"unscored": len(rollouts) - len(scores)}
        return list(map(scores.get, range(len(rollouts))))

    def _example(self, rollout: Rollout) -> Example:
        prompt = rollout.attached if rollout.attached and self.frozen.base.media else rollout.prompt
        is_text = isinstance(prompt, str) and not self._renderer.task.is_chat
        answer = rollout.text if is_text else rollout.turns
        sample = self._renderer.framed(prompt, answer, None if is_text else rollout.tools)
        return scored_example(self._renderer, self.frozen.base, sample)
