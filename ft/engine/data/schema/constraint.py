"""Which tokens a model may write next, so that its answer follows a grammar. llguidance works that out."""

from collections import deque
from collections.abc import Sequence
from functools import lru_cache
from itertools import groupby
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from llguidance.hf import from_tokenizer

from ft.engine.core.task import Schema
from ft.engine.data.render import Renderer
from ft.engine.data.schema.checked import BadSchema, check_schema
from ft.engine.data.schema.grammar import answer_rules, literal

_LIMITS = LLParserLimits(verbose_errors=False)
_PADDING = r"/[ \t\r\n]{1,4}/?"
_ANY_TEXT = "/(?s:.*)/"
_MOST_MASKS = 1024
_MOST_FORCED = 1024  # a schema may force a text without end


class Constraint:
    """`rules` are in llguidance's Lark, and define `answer`. The model may reason before it, as its task allows.

    A `verbatim` text has no reasoning and no markup. Without `lead`, the rules begin with the template's own markup.
    Raises `BadSchema`. Any thread may make one, and many rows may share it.
    """

    def __init__(self, renderer: Renderer, rules: str, *, verbatim: bool = False, lead: bool = True) -> None:
        self._renderer = renderer
        self._rules = rules
        self._is_verbatim = verbatim
        self._has_lead = lead
        self.vocabulary = _vocabulary_of(renderer)
        self.stop_token = renderer.stop_tokens[0]
        self._masks: dict[bytes, np.ndarray] = {}
        self._matchers = {False: self._compiled(is_open=False)}

    @classmethod
    def of_schema(cls, renderer: Renderer, schema: Schema, *, verbatim: bool = False) -> "Constraint":
        return cls(renderer, answer_rules(check_schema(schema), renderer.task.spelling), verbatim=verbatim)

    def start(self, prompt: np.ndarray) -> "Cursor":
        is_open = not self._is_verbatim and self._renderer.parse.opens_a_thought(prompt)
        if is_open not in self._matchers:
            self._matchers[is_open] = self._compiled(is_open=is_open)
        return Cursor(self, self._matchers[is_open].deep_copy())

    def byte_lengths(self, tokens: Sequence[int]) -> list[int]:
        return [len(self.vocabulary.decode_bytes([token])) for token in tokens]

    def shared(self, mask: bytes) -> np.ndarray:
        """Most masks recur, and GRPO keeps one for each token of a step."""
        if len(self._masks) > _MOST_MASKS:
            self._masks.clear()
        return self._masks.setdefault(mask, np.frombuffer(mask, np.uint8))

    def _compiled(self, *, is_open: bool) -> LLMatcher:
        grammar = f"{_PADDING} answer" if self._is_verbatim else self._turn(is_open=is_open)
        matcher = LLMatcher(self.vocabulary, f"start: {grammar}\n{self._rules}\n", log_level=0, limits=_LIMITS)
        trial = matcher.deep_copy()
        if not any(trial.compute_bitmask()) or trial.is_error():
            raise BadSchema.of_library(trial.get_error() or "no answer fits it")
        return matcher

    def _turn(self, *, is_open: bool) -> str:
        """The right side of the first rule, and any rules that it needs."""
        renderer = self._renderer
        task = renderer.task
        frame = renderer.parse.frame
        lead = markup(renderer, frame.lead) if task.is_chat and self._has_lead else ""
        padding = _PADDING if task.spelling.is_padded or not task.is_chat else ""
        plain = f"{lead} {padding} answer"
        reasons = frame.has_thoughts and task.is_chat if task.spelling.reasons is None else task.spelling.reasons
        is_closed_by_lead = task.is_chat and frame.closing in frame.lead
        if not (reasons or is_open) or (task.spelling.reasons is False and is_closed_by_lead):
            return plain
        if _is_special(self.vocabulary, frame.closing):
            thought = f"thought: {_ANY_TEXT} {markup(renderer, frame.closing)}"
        else:
            thought = f"thought[lazy]: {_ANY_TEXT} {literal(frame.closing)}"
        gap = markup(renderer, frame.gap) if frame.gap.strip() and self._has_lead else _PADDING
        if is_open:
            return f"thought {gap} answer\n{thought}"
        bare = f"{padding} answer" if is_closed_by_lead else plain
        return f"{padding} {markup(renderer, frame.opening)} thought {gap} answer | {bare}\n{thought}"


class Cursor:
    """One row's place in the grammar. `forced` are the next tokens, as far as there is no choice."""

    def __init__(self, constraint: Constraint, matcher: LLMatcher) -> None:
        self._constraint = constraint
        self._matcher = matcher
        self.forced: deque[int] = deque()
        self.is_decided = False  # `forced` reaches to the stop token
        self.problem: str | None = None  # why llguidance has given up
        self._look_ahead()

    def allowed(self) -> np.ndarray:
        """A bit for each token, the lowest first, in bytes."""
        if not self.forced:
            return self._constraint.shared(self._matcher.compute_bitmask())
        byte, bit = divmod(self.forced[0], 8)
        return np.frombuffer(bytes(byte) + bytes([1 << bit]), np.uint8)

    def advance(self, token: int) -> None:
        if self.forced:
            self.forced.popleft()
        elif self._matcher.consume_token(token):
            self._look_ahead()
        if self._matcher.is_error():
            self.problem = BadSchema.of_library(self._matcher.get_error()).cause

    def _look_ahead(self) -> None:
        matcher = self._matcher
        while not matcher.is_stopped() and (tokens := matcher.compute_ff_tokens()) and matcher.consume_tokens(tokens):
            self.forced += tokens
            if len(self.forced) > _MOST_FORCED:
                break
        if matcher.is_stopped() and not matcher.is_error():
            self.forced.append(self._constraint.stop_token)
            self.is_decided = True


def markup(renderer: Renderer, text: str) -> str:
    """A template's text in Lark, in which each special token is that token."""
    vocabulary = _vocabulary_of(renderer)
    parts = []
    for is_special, group in groupby(vocabulary.tokenize_str(text, parse_special=True), vocabulary.is_special_token):
        run = list(group)
        parts += [f"<[{token}]>" for token in run] if is_special else [literal(vocabulary.decode_str(run))]
    return " ".join(parts)


def _is_special(vocabulary: LLTokenizer, text: str) -> bool:
    return any(map(vocabulary.is_special_token, vocabulary.tokenize_str(text, parse_special=True)[:1]))


def _vocabulary_of(renderer: Renderer) -> LLTokenizer:
    stops = tuple(token for token in renderer.stop_tokens if token < len(renderer.tokenizer))
    if not stops:
        raise BadSchema("the model has no token that ends an answer", "go without a schema")
    return _vocabulary(renderer.tokenizer, stops)


@lru_cache(maxsize=4)
def _vocabulary(tokenizer: Any, stops: tuple[int, ...]) -> LLTokenizer:
    try:
        return from_tokenizer(tokenizer, eos_token=list(stops))
    except ValueError:
        cause = "a schema needs a fast tokenizer that can write any byte, and this model has another kind"
        raise BadSchema(cause, "go without a schema") from None
