"""Answers a stream of prompts in their order, with only a few batches of them in memory."""

import math
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np

from ft.engine.core.events import Notice, Report
from ft.engine.data.functions import Tool
from ft.engine.data.render import Renderer
from ft.engine.generation.requests import Handle, Request, Sampling
from ft.engine.methods.episodes.play import Opening, Player
from ft.tools.generator import Generator
from ft.tools.predict.fields import FieldColumns
from ft.tools.predict.progress import Prediction
from ft.tools.predict.rows import Asked
from ft.tools.stream import ResponseStream

Prompt = np.ndarray | None  # None for a row that cannot be answered
_BATCHES_AHEAD = 4


def choose_all(generator: Generator, asked: Iterable[Asked], choices: Sequence[str]) -> Iterator[Prediction]:
    asked = iter(asked)
    while batch := list(islice(asked, generator.room.lanes)):
        found = iter(generator.choose([(x.prompt, x.choices) for x in batch if isinstance(x.prompt, np.ndarray)]))
        for chosen in (next(found) if each.row else None for each in batch):
            yield (choices[chosen.answer].strip(), chosen.confidence) if chosen else (None, None)


def play_all(
    generator: Generator, player: Player, asked: Iterable[Asked], sampling: Sampling, seed: int, first_number: int
) -> Iterator[Prediction]:
    """The last answer of each row's episode. Its confidence is the probability of all that the model wrote."""
    rows = enumerate(asked, first_number)
    while batch := list(islice(rows, generator.room.lanes)):
        openings = [Opening(x.where, x.row.original, (seed, at)) for at, x in batch if x.row and x.row.original]
        played = iter(generator.play(player, openings, sampling) if openings else ())
        for episode in (next(played) if each.row else None for _, each in batch):
            if episode:
                yield episode.answer.strip(), math.exp(sum(episode.own.log_probs)), episode.is_cut
            else:
                yield None, None, None


@dataclass
class FreeAnswers:
    """A row's random stream is keyed by its number, so going on after a stop gives the same answers."""

    generator: Generator
    renderer: Renderer
    sampling: Sampling
    seed: int

    def __call__(self, prompts: Iterable[Prompt], first_number: int) -> Iterator[Prediction]:
        engine, ahead = self.generator.engine, _BATCHES_AHEAD * self.generator.room.lanes
        waiting, rows = deque[Handle | None](), enumerate(prompts, first_number)
        while True:
            waiting += (self._submit(*row) for row in list(islice(rows, ahead - len(waiting))))
            if not waiting:
                return
            if waiting[0] and not waiting[0].is_finished:
                engine.step()
            while waiting and (waiting[0] is None or waiting[0].is_finished):
                yield self._prediction(waiting.popleft())

    def _submit(self, number: int, prompt: Prompt) -> Handle | None:
        if prompt is None:
            return None
        limit = min(self.sampling.max_new_tokens, self.generator.room.longest - len(prompt))
        handle = Handle(Request(prompt, 1, (self.seed, number)), replace(self.sampling, max_new_tokens=limit))
        if self.renderer.parse.ends_in_text:
            handle.on_token = ResponseStream(self.renderer).update
        return self.generator.engine.submit(handle)

    def _prediction(self, handle: Handle | None) -> Prediction:
        if handle is None:
            return None, None, None
        tools: list[Tool] | None = [] if self.renderer.task.uses_tools else None
        response = self.renderer.parse(handle.request.prompt, handle.completion.tokens, tools)
        return response.answer.strip(), math.exp(sum(handle.completion.log_probs)), not response.is_complete


@dataclass
class SchemaAnswers(FreeAnswers):
    """Its sampling has a constraint."""

    fields: FieldColumns
    report: Report

    def _prediction(self, handle: Handle | None) -> Prediction:
        if handle is None:
            return self.fields.unanswered
        assert self.sampling.constraint is not None
        completion = handle.completion
        response = self.renderer.parse(handle.request.prompt, completion.tokens)
        lengths = self.sampling.constraint.byte_lengths(completion.tokens[:-1])  # without the stop token
        pieces = list(zip(lengths, completion.log_probs, strict=False))
        prediction = self.fields.row(response.answer, response.is_complete, pieces)
        if response.is_complete and prediction[0] is None:
            self.report(Notice("An answer that breaks a rule which decoding could not enforce gets no prediction."))
        return prediction
