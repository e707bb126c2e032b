"""The divergence of a student from its teacher, fused with both heads."""

from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ft.engine.core.batch import Batch, Step
from ft.engine.core.example import Example
from ft.engine.data.corpus import Corpus
from ft.engine.data.media import Media
from ft.engine.data.pack import micro_batches
from ft.engine.data.read.record import BadRow
from ft.engine.model.base import Base
from ft.engine.model.heads.tokens import head_logits, logit_transform, plain_head
from ft.engine.model.model import Model
from ft.engine.model.score import through_head
from ft.errors import UserError, quoted
from ft.kernels.dispatch import pick
from ft.kernels.divergence import Divergence, divergence_, row_divergences
from ft.kernels.head import head_loss
from ft.kernels.logprobs import LogitTransform

_PROBE = "It's 12,345.6  café\n\n\tnaïve 世界 don't snake_case CamelCase"


class Teacher:
    """A frozen model, and how a student is held against it. Logits exist for one chunk of tokens at a time."""

    def __init__(self, model: Model, beta: float, temperature: float) -> None:
        self.model, self.beta, self.temperature = model, beta, temperature

    def divergences(self, student: Model, batch: Batch) -> Tensor:
        """The float32 divergence at each of the batch's targets, over the ids that both heads have."""
        features = self._features(batch, student.tower.media)
        return through_head(
            student, batch, lambda own, part: self._from_features(student, own, part.of_own_targets(features))
        )

    def readable(self, prompt: np.ndarray, answer: list[int]) -> Example:
        """A sampled answer, ended at any id of padding that only the student's embeddings have."""
        known = _vocabulary(self.model)
        end = next((place for place, token in enumerate(answer) if token >= known), None)
        return Example.of(prompt, answer if end is None else [*answer[:end], 0])  # the loss never reads a last token

    @torch.no_grad()
    def _features(self, batch: Batch, media: Media) -> Tensor:
        """The teacher lays the rows out for its own route, and reads their attachments with its own processor."""
        model = self.model
        examples = [model.tower.media.adopted(example, media) for example in batch.examples]
        found: dict[Example, Tensor] = {}
        size = batch.computed_tokens if model.route.micro_batch_tokens > 1 else 1
        for own in micro_batches(Step.of(examples), replace(model.route, micro_batch_tokens=size)):
            features = through_head(model, own, lambda features, _: features)
            found |= zip(own.examples, features.split([each.supervised_tokens for each in own.examples]), strict=True)
        return torch.cat([found[example] for example in examples])

    def _from_features(self, student: Model, features: Tensor, taught: Tensor) -> Tensor:
        route, width = student.route, min(_vocabulary(student), _vocabulary(self.model))
        kind = Divergence(self.beta, self._transform(student), self._own_transform)
        if head := plain_head(student.network, route):
            kernel = pick(divergence_, "triton" if route.kernels == "triton" and self._triton_matches else "torch")

            def loss(logits: Tensor, rows: slice, grad: Tensor | None) -> Tensor:
                return kernel(logits, self._logits(taught[rows])[:, :width], kind, grad)

            weight = head.weight if len(head.weight) == width else head.weight[:width]
            bias = None if head.bias is None else head.bias[:width]
            return head_loss(features, weight, bias, loss, route.head_tokens, route.kernels, head.replaced)

        def through_module(own: Tensor, taught: Tensor) -> Tensor:
            logits = head_logits(student.network, route, own)
            return row_divergences(logits[:, :width], self._logits(taught)[:, :width], kind)

        parts = zip(features.split(route.head_tokens), taught.split(route.head_tokens), strict=True)
        return torch.cat([checkpoint(through_module, *part, use_reentrant=False) for part in parts])

    @torch.no_grad()
    def _logits(self, features: Tensor) -> Tensor:
        model = self.model
        with model.autocast():
            if head := plain_head(model.network, model.route):
                return head.logits(features, LogitTransform(), model.route)
            return head_logits(model.network, model.route, features)

    @property
    def _own_transform(self) -> LogitTransform:
        return self._transform(self.model)

    def _transform(self, model: Model) -> LogitTransform:
        """What is left to do to a model's logits. `head_logits` has applied the model's own already."""
        is_plain = plain_head(model.network, model.route) is not None
        own = logit_transform(model.network.config.get_text_config()) if is_plain else LogitTransform()
        return own.at_temperature(self.temperature)

    @cached_property
    def _triton_matches(self) -> bool:
        """The comparison at the start of a run covers only the cross-entropy, so this kernel is tried by itself."""
        logits, taught = torch.randn(2, 2, 300, generator=torch.Generator().manual_seed(0)).to(self.model.device)
        kind, grad = Divergence(self.beta, LogitTransform(), LogitTransform()), logits.new_ones(2)
        slopes = logits.clone()
        expected = divergence_(slopes, taught, kind, grad)
        try:
            values = pick(divergence_, "triton")(logits, taught, kind, grad)
        except Exception:  # any fault of a fast path is a reason to go without it
            return False
        return torch.allclose(values, expected, atol=1e-4) and torch.allclose(logits, slopes, atol=1e-4)


class ReferenceTeacher(Teacher):
    """The student's own reference, under KL(reference, student).

    Its head may be trained, and is then the reference's only during the reference's pass. So that pass makes the
    logits, and they stand in for the features.
    """

    def __init__(self, student: Model) -> None:
        super().__init__(student, beta=0.0, temperature=1.0)
        if student.route.kernels == "triton":
            _ = self._triton_matches  # now, so that no step waits for the device

    def _features(self, batch: Batch, media: Media) -> Tensor:
        with self.model.as_reference():
            return logits_at_sources(self.model, batch)

    def _logits(self, features: Tensor) -> Tensor:
        return features

    @property
    def _own_transform(self) -> LogitTransform:
        return LogitTransform()


@torch.no_grad()
def logits_at_sources(model: Model, batch: Batch) -> Tensor:
    """The logits for each of the batch's targets, with the model's own scale and soft cap."""
    return through_head(model, batch, lambda features, _: head_logits(model.network, model.route, features))


def most_extra_tokens(student: Base, teacher: Base, corpus: Corpus) -> int:
    """How much longer a row can be for the teacher, whose processor may give its attachments more tokens."""
    if student.media.key == teacher.media.key:
        return 0
    most = 0
    for rows in filter(None, (corpus.train, corpus.eval)):
        for index, sides in enumerate(rows):
            try:
                growth = [len(teacher.media.adopted(each, student.media)) - len(each) for each in sides[0]]
            except BadRow as problem:
                raise UserError(rows.where(index), f"for the teacher, {problem.cause}", problem.fix) from None
            most = max(most, *growth)
    return most


def refuse_other_tokenizer(student: Base, teacher: Base, name: str) -> None:
    """Both must give each id the same text, and split text alike."""
    ours, theirs = ({x: n for x, n in y.tokenizer.get_vocab().items() if n < y.vocabulary} for y in (student, teacher))
    differing = [token for token in ours.keys() | theirs.keys() if ours.get(token) != theirs.get(token)]
    if differing:
        first = min(differing, key=lambda token: (ours.get(token, theirs.get(token)), token))
        ids = [f"is {each[first]:,}" if first in each else "is missing" for each in (ours, theirs)]
        how = (
            f"{len(differing):,} of the tokens differ, such as {quoted(first)}, which {ids[0]} here and {ids[1]} there"
        )
    elif len({tuple(each.tokenizer(_PROBE, add_special_tokens=False)["input_ids"]) for each in (student, teacher)}) > 1:
        how = "it splits text in another way"
    else:
        return
    fix = "choose a teacher of the model's own series, and add no tokens; or train with `method: sft` on its answers"
    raise UserError("distill.teacher", f"{name} has another tokenizer than the model: {how}", fix)


def _vocabulary(model: Model) -> int:
    return model.network.config.get_text_config().vocab_size
