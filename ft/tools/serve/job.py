"""A request's work on the engine's thread, in pieces that are short enough for other requests to run between them."""

from collections import deque
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from ft.engine.generation.choices import NoRoom
from ft.engine.generation.engine import CachedEngine
from ft.engine.generation.prompt_scores import scored_prompt
from ft.engine.generation.requests import Completion, Handle
from ft.tools.generator import Generator
from ft.tools.serve.prompts import Order
from ft.tools.serve.protocol import ApiError
from ft.tools.serve.replies import Choice, Piece

_CHUNK_TOKENS = {"cpu": 256, "mps": 256, "cuda": 2048}
Arrival = Piece | Exception


class Job:
    """`send` gets each piece of the answer, or what has ended it."""

    def __init__(self, order: Order, send: Callable[[Arrival], None]) -> None:
        self.order = order
        self.send = send
        self.host = order.served.host
        self.prefixes = deque(_growing_prefixes(order))
        self.is_retried = False
        self._choices = [Choice(order, index, send) for index in range(len(order.handles))]
        self._joined: list[Handle] = []
        self._has_ended = False
        self._unechoed = deque(order.prompts if order.echoes else ())
        for handle in order.handles:
            handle.on_token = self._on_token

    @property
    def has_joined(self) -> bool:
        return any(not row.is_finished for row in self._joined)

    @property
    def is_over(self) -> bool:
        is_waiting = bool(self.order.labels or self._unechoed)
        return self._has_ended or (not is_waiting and all(row.is_finished for row in self.order.handles))

    def end(self, cause: Exception) -> None:
        """Frees its rows. Any thread may call it."""
        self._has_ended = True
        self.send(cause)  # first, or a cancelled row's last piece could pass for the end of its answer
        for handle in self.order.handles:
            handle.cancel()

    def fail(self) -> None:
        self.end(ApiError(500, "The engine failed on this request. The server's log has the cause."))

    def retry(self) -> None:
        """Its engine is gone, so its rows have to join the next one."""
        self.is_retried = True
        self._joined = []

    def prefill(self, generator: Generator) -> None:
        prefix = self.prefixes.popleft()
        if isinstance(generator.engine, CachedEngine):
            generator.engine.cache.prefill(prefix, self.order.served.adapter)

    def advance(self, generator: Generator) -> bool:
        """Searches the labels, or submits rows for up to half of the cache. Returns whether any row has joined."""
        if self.order.labels:
            self._choose(generator)
            return False
        if self._unechoed:
            self._echo(generator)
            return False
        before = len(self._joined)
        for row in self.order.handles:
            if not row.is_finished and row not in self._joined and self._has_room_for(row):
                generator.engine.submit(_Resumed(row) if row.drawn else row)
                self._joined.append(row)
        return len(self._joined) > before

    def _has_room_for(self, row: Handle) -> bool:
        rows = [row, *(each for each in self._joined if not each.is_finished)]
        prompts = sum(map(len, {id(each.request): each.request.prompt for each in rows}.values()))
        return len(rows) == 1 or prompts + sum(x.sampling.max_new_tokens for x in rows) <= self.host.room.slots // 2

    def _choose(self, generator: Generator) -> None:
        """A search that finds no room in the cache waits for running rows to end."""
        order = self.order
        try:
            found = generator.choose(list(zip(order.prompts, order.labels, strict=True)), order.served.adapter)
        except NoRoom:
            if generator.engine.is_busy:
                return
            raise
        self._has_ended = True
        for index, chosen in enumerate(found):
            self.send(Piece.of_label(order, index, chosen))

    def _echo(self, generator: Generator) -> None:
        """One prompt at a time, so that other requests run between them."""
        order = self.order
        prompt = self._unechoed[0]
        indices = [index for index, row in enumerate(order.handles) if row.request.prompt is prompt]
        row = order.handles[indices[0]]
        echoed = Completion(prompt.tolist())
        if order.with_log_probs:
            echoed = scored_prompt(generator.model, prompt, order.served.adapter, row.sampling.alternatives)
        self._unechoed.popleft()
        for index in indices:
            self._choices[index].echo(echoed)

    def _on_token(self, handle: Handle) -> None:
        try:
            self._choices[self.order.handles.index(handle)](handle)
        except Exception as error:  # which must not reach the step that other requests share
            self.end(error)


class _Resumed(Handle):
    """Goes on with a row in a new engine: its tokens so far join the prompt, and later ones are added to its own."""

    def __init__(self, row: Handle) -> None:
        tokens = row.completion.tokens
        request = replace(row.request, prompt=np.concatenate([row.request.prompt, tokens]).astype(np.int32))
        super().__init__(request, replace(row.sampling, max_new_tokens=row.sampling.max_new_tokens - len(tokens)))
        self._row = row
        self.completion = row.completion
        self.random = row.random
        self.cursor = row.cursor
        self.on_token = lambda resumed: row.on_token(row)

    @property
    def is_finished(self) -> bool:
        return self._row.is_finished


def _growing_prefixes(order: Order) -> list[np.ndarray]:
    """Long prompts are computed a chunk at a time, before their rows join. An attachment is never cut."""
    trained = order.served.trained
    chunk = _CHUNK_TOKENS[trained.hardware.device]
    if sum(map(len, order.prompts)) <= chunk:
        return []
    prefixes = []
    for prompt in order.prompts:
        cuts = {trained.renderer.media.whole_length(prompt, cut) for cut in range(chunk, len(prompt), chunk)}
        prefixes += [prompt[:cut] for cut in sorted({*cuts, len(prompt)} - {0})]
    return prefixes
