"""General text that a model writes with no input, which `train.retain` trains on and `drift` is measured on.

A chat model that is given only the opening of a user's turn writes a question, and is then asked for its answer. Any
other model writes the start of a document.
"""

import os
from dataclasses import dataclass
from enum import IntEnum

import numpy as np
import torch

from ft.engine.core.example import Example
from ft.engine.data.formats import Chat
from ft.engine.data.read.record import BadRow
from ft.engine.generation.generate import GenerateSampler
from ft.engine.generation.requests import Request, Sampler, Sampling
from ft.engine.generation.sampler import CachedSampler
from ft.engine.model.adapter import never_learned
from ft.engine.model.base import Base
from ft.engine.model.model import Model
from ft.engine.plan.reasons import sampler_problem
from ft.engine.plan.sampler import sampling_kernels
from ft.engine.store.cache import digest

QUESTION_TOKENS = 32
ANSWER_TOKENS = 48


class Purpose(IntEnum):
    """Each has its own random streams, so that drift is never measured on rows that were trained."""

    RETAIN = 1
    DRIFT = 2


@dataclass(frozen=True)
class _Frame:
    """The tokens that a chat template puts before a question, and between that and its answer."""

    before: list[int]
    after: list[int]

    @property
    def longest_row(self) -> int:
        return len(self.before) + QUESTION_TOKENS + len(self.after) + ANSWER_TOKENS


def longest_row(base: Base) -> int:
    frame = _frame(base)
    return frame.longest_row if frame else min(base.context, len(_document_start(base)) + ANSWER_TOKENS)


def writer_key(base: Base, origin: object, dtype: str) -> str:
    """Equal for models that write the same text. `origin` is that of the base's files."""
    words = base.tokenizer.get_vocab(), base.tokenizer.chat_template, base.renderer.stop_tokens
    return digest("general text", origin, base.settings.model_dump(), dtype, words)


@torch.no_grad()
def write(model: Model, base: Base, purpose: Purpose, rows: range) -> list[Example]:
    """These rows, with their answers supervised. The model must be on a route that has been compared."""
    stops = model.stop_tokens | set(base.renderer.stop_tokens)
    longest = longest_row(base)

    def continued(prompts: list[list[int]], part: int, sampling: Sampling) -> list[list[int]]:
        pairs = zip(prompts, rows, strict=True)
        requests = [Request(np.array(prompt, np.int32), 1, (purpose, row, part)) for prompt, row in pairs]
        return [each.tokens for each in _sampler(model, sampling, len(rows), longest)(requests)]

    frame = _frame(base)
    if frame and _knows_its_template(model, base):
        ends = stops | _turn_tokens(base)
        questions = continued([frame.before] * len(rows), 0, Sampling(QUESTION_TOKENS, ends))
        prompts = [[*frame.before, *(x for x in question if x not in ends), *frame.after] for question in questions]
    else:
        prompts = [_document_start(base)] * len(rows)
    room = longest - max(map(len, prompts))
    answers = continued(prompts, 1, Sampling(min(ANSWER_TOKENS, room), stops))
    return [Example.of(np.array(prompt, np.int32), answer) for prompt, answer in zip(prompts, answers, strict=True)]


def _sampler(model: Model, sampling: Sampling, rows: int, longest: int) -> Sampler:
    kernels = None if sampler_problem(model.route, longest) else sampling_kernels(model)[0]
    return CachedSampler(model, sampling, rows, kernels) if kernels else GenerateSampler(model, sampling)


def _frame(base: Base) -> _Frame | None:
    """None if there is no template that takes a plain question, or no room for its rows."""
    chats = [Chat([{"role": "user", "content": word}], None, 1) for word in ("What", "How")]
    try:
        prompts = [base.renderer.prompt(chat).tolist() for chat in chats]
    except BadRow:
        return None
    before = list(os.path.commonprefix(prompts))  # noqa: RUF071 (tokens are what is meant)
    after = list(os.path.commonprefix([prompt[::-1] for prompt in prompts]))[::-1]  # noqa: RUF071
    frame = _Frame(before or _document_start(base), after)
    return frame if frame.longest_row <= base.context else None


def _knows_its_template(model: Model, base: Base) -> bool:
    """False if it has yet to learn the token that ends a turn. Its chats would then be nothing to keep."""
    assert base.template is not None
    end = base.template.end_of_turn_id
    if end is None or base.spec.saved_adapter:
        return True
    return end not in base.new_token_ids and not never_learned(model.network, end)


def _turn_tokens(base: Base) -> set[int]:
    assert base.template is not None
    return {token for text, token in base.tokenizer.get_added_vocab().items() if text in base.template.turn_tokens}


def _document_start(base: Base) -> list[int]:
    """BOS if the tokenizer uses one, or else the end of the document before."""
    end = base.tokenizer.eos_token_id
    return list(base.renderer.encoder.opening_ids) or [0 if end is None else end]
