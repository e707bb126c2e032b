"""What is asked of an engine, and what it gives back."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol, TypeVar

import numpy as np

from ft.engine.data.schema.constraint import Constraint

T = TypeVar("T")
_LEAST_TEMPERATURE = 1e-8  # far below it, the scaled logits overflow, and all the larger ones tie


@dataclass(frozen=True)
class Sampling:
    """How completions are sampled. A temperature of 0 is greedy."""

    max_new_tokens: int
    stop_tokens: frozenset[int]
    temperature: float = 1.0
    top_p: float = 1.0
    records_kept: bool = True  # under top-p or a constraint, the tokens that each was drawn from
    alternatives: int = 0  # how many of the likeliest tokens to record beside each
    constraint: Constraint | None = None

    @property
    def is_greedy(self) -> bool:
        return self.temperature < _LEAST_TEMPERATURE


@dataclass(frozen=True)
class Request:
    """`count` completions of one prompt. Each has its own random stream, keyed by `key` and its index."""

    prompt: np.ndarray
    count: int
    key: tuple[int, ...]
    adapter: int = 0  # which of a model's `row_adapters`
    may_go_on: bool = False  # its completions are kept in the cache, for `extend` or a later turn


@dataclass
class Completion:
    """Sampled tokens, ending in a stop token unless cut off. The other lists have an entry per token, or none."""

    tokens: list[int] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)
    entropies: list[float] = field(default_factory=list)
    kept: list[np.ndarray] = field(default_factory=list)  # as `Example.kept`
    alternatives: list[list[tuple[int, float]]] = field(default_factory=list)


class Handle:
    """One completion while it is sampled. `on_token` is called after each token, and may `cancel` it."""

    def __init__(self, request: Request, sampling: Sampling, index: int = 0) -> None:
        self.request, self.sampling, self.index = request, sampling, index
        self.completion, self.on_token = Completion(), _ignore
        self.is_cancelled = False
        self.drawn = 0  # tokens that have been asked of the device, of which the last may not have arrived
        self.random = np.random.Generator(np.random.PCG64([*request.key, index]))
        self.cursor = sampling.constraint.start(request.prompt) if sampling.constraint else None

    on_token: Callable[["Handle"], object]

    @property
    def is_finished(self) -> bool:
        tokens = self.completion.tokens
        has_stopped = bool(tokens) and tokens[-1] in self.sampling.stop_tokens
        is_stuck = bool(self.cursor and self.cursor.problem)
        return self.is_cancelled or has_stopped or is_stuck or len(tokens) == self.sampling.max_new_tokens

    @property
    def forced_tokens(self) -> int:
        """How many of its next tokens need no draw. One that is still on its way counts too."""
        return len(self.cursor.forced) if self.cursor and not self.is_finished else 0

    def add(
        self, token: int, log_prob: float, entropy: float, kept: np.ndarray | None, likeliest: list[tuple[int, float]]
    ) -> None:
        completion = self.completion
        completion.tokens.append(token)
        completion.log_probs.append(log_prob)
        completion.entropies.append(entropy)
        if kept is not None and self.sampling.records_kept:
            completion.kept.append(kept)
        if self.sampling.alternatives:
            completion.alternatives.append(likeliest[: self.sampling.alternatives])
        if self.cursor:
            self.cursor.advance(token)
        self.on_token(self)

    def add_forced(self, most: int) -> int:
        """Adds tokens that the constraint leaves no choice in, just as drawing them would. Returns how many."""
        count = 0
        while self.cursor and self.forced_tokens and count < most:
            token = self.cursor.forced[0]
            self.random.random(2, dtype=np.float32)
            self.add(token, 0.0, 0.0, np.array([token], np.int32), [(token, 0.0)])
            count += 1
        return count

    def cancel(self) -> None:
        """Frees its room at the engine's next step. Any thread may call it."""
        self.is_cancelled = True

    def continued(self, tokens: Sequence[int], sampling: Sampling | None) -> "Handle":
        prompt = np.concatenate([self.request.prompt, self.completion.tokens, tokens]).astype(np.int32)
        request = replace(self.request, prompt=prompt, count=1, key=(*self.request.key, self.index))
        return Handle(request, sampling or self.sampling, 1)


class Engine(Protocol):
    """Rows join a running batch with `submit`, and leave it as they finish."""

    @property
    def is_busy(self) -> bool: ...

    def submit(self, handle: Handle) -> Handle: ...

    def step(self) -> list[Handle]:
        """Goes on with the work, and returns the rows that have got a token."""
        ...

    def extend(self, handle: Handle, tokens: Sequence[int], sampling: Sampling | None = None) -> Handle:
        """Goes on from a finished row after some given tokens, such as a tool's reply."""
        return self.submit(handle.continued(tokens, sampling))

    def complete(self, requests: Sequence[Request], sampling: Sampling) -> list[Completion]:
        """The completions of each request in turn."""
        handles = [self.submit(Handle(each, sampling, index)) for each in requests for index in range(each.count)]
        while self.is_busy:
            self.step()
        return [handle.completion for handle in handles]


# Gives an empty engine for so many rows, of a usual length and of at most a longest one.
EngineFor = Callable[[int, int, int], Engine]


class Sampler(Protocol):
    def __call__(self, requests: Sequence[Request]) -> list[Completion]:
        """The completions of each request in turn."""
        ...


class EngineSampler:
    """A sampler that can also lend its engine, to work that goes on from its own completions."""

    sampling: Sampling

    def __call__(self, requests: Sequence[Request]) -> list[Completion]:
        rows, length = (
            sum(x.count for x in requests),
            max(len(x.prompt) for x in requests) + self.sampling.max_new_tokens,
        )
        return self.run(lambda engine_for: engine_for(rows, length, length).complete(requests, self.sampling))

    def run(self, work: Callable[[EngineFor], T]) -> T:
        raise NotImplementedError


def _ignore(handle: Handle) -> None:
    """Nobody follows it token by token."""
