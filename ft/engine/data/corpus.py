"""A recipe's data as rows of tokens: built or taken from the cache, held out, and mixed."""

import datetime
import math
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from ft.engine.core.events import Notice, Report, Working
from ft.engine.core.task import Task
from ft.engine.data.build import SourceBuilder, SourceReport
from ft.engine.data.formats import Offered, RowFormat
from ft.engine.data.limits import Limits, Sides
from ft.engine.data.media import TEXT_ONLY, Entry, Media
from ft.engine.data.read.hub import FIRST_STREAMED_ROWS
from ft.engine.data.read.inputs import Input, find_inputs
from ft.engine.data.render import Renderer
from ft.engine.data.reread import settings_for
from ft.engine.data.template import USE_CHATML, ChatTemplate
from ft.engine.data.token_cache import cached_tokens
from ft.engine.data.tokens import Tokens, TokenWriter
from ft.engine.store.cache import digest, source_digest, versions
from ft.errors import UserError
from ft.recipes.schema import Recipe, Source, method_of
from ft.recipes.split import Split

_STREAM_MARGIN = 1.05  # so that one more reading is usually the last


@dataclass(frozen=True)
class Part:
    """The rows of one source that are in the training set, or in the evaluation set."""

    source: Source
    inputs: list[Input]
    content: list[str]  # a digest of each input
    tokens: Tokens
    rows: np.ndarray

    @property
    def report(self) -> SourceReport:
        return SourceReport(**self.tokens.report)


class Rows:
    """The rows of one or more sources, numbered from 0 in file order."""

    def __init__(self, parts: list[Part]) -> None:
        self.parts = parts
        self.starts = np.cumsum([0, *(len(part.rows) for part in parts)])

    def __len__(self) -> int:
        return int(self.starts[-1])

    def __iter__(self) -> Iterator[Sides]:
        return map(self.sides, range(len(self)))

    def sides(self, index: int) -> Sides:
        part, row = self._locate(index)
        return part.tokens.sides(row)

    def original(self, index: int) -> dict[str, Any]:
        part, row = self._locate(index)
        return part.tokens.original(row)

    def where(self, index: int) -> str:
        part, row = self._locate(index)
        return part.inputs[part.tokens.table["inputs"][row]].where(int(part.tokens.table["places"][row]))

    @cached_property
    def tokens(self) -> np.ndarray:
        return np.concatenate([part.tokens.row_tokens[part.rows] for part in self.parts])

    @cached_property
    def longest(self) -> np.ndarray:
        """Each row's longest sequence."""
        return np.concatenate([part.tokens.row_longest[part.rows] for part in self.parts])

    @cached_property
    def supervised(self) -> np.ndarray:
        return np.concatenate([part.tokens.row_supervised[part.rows] for part in self.parts])

    @cached_property
    def numbers(self) -> np.ndarray:
        """Each row's index among all that were read, skipped ones included. A document's pieces share theirs."""
        before = np.cumsum([0, *(part.report.read for part in self.parts)])
        parts = zip(self.parts, before, strict=False)
        return np.concatenate([part.tokens.table["numbers"][part.rows] + first for part, first in parts])

    def column(self, name: str) -> np.ndarray:
        return np.concatenate([part.tokens.table[name][part.rows] for part in self.parts])

    def _locate(self, index: int) -> tuple[Part, int]:
        at = int(np.searchsorted(self.starts, index, side="right")) - 1
        return self.parts[at], int(self.parts[at].rows[index - self.starts[at]])


@dataclass(frozen=True)
class Corpus:
    train: Rows
    eval: Rows | None
    template: ChatTemplate | None  # set if some row is a chat

    @property
    def parts(self) -> list[Part]:
        return self.train.parts + (self.eval.parts if self.eval else [])

    def longest(self, *, whole_rows: bool = False) -> int:
        """The most tokens in one sequence, or in all the sequences of one row."""
        return max(int((rows.tokens if whole_rows else rows.longest).max()) for rows in (self.train, self.eval) if rows)

    @property
    def digest(self) -> str:
        """A hash of the content of every data file, and of its attachments."""
        return digest([part.content + [entry.digest for entry in part.tokens.entries] for part in self.parts])

    @cached_property
    def entries(self) -> list[Entry]:
        """The distinct attachments."""
        return list(dict.fromkeys(entry for part in self.parts for entry in part.tokens.entries))

    @property
    def token_digest(self) -> str | None:
        """A hash of every row's tokens and masks. None if the template writes today's date into them."""
        is_dated = self.template and _writes_the_date(self.template.source)
        return None if is_dated else digest([part.tokens.digest for part in self.parts])


@dataclass
class CorpusLoader:
    recipe: Recipe
    tokenizer: Any
    vocabulary: int
    max_length: int
    report: Report
    offered: Offered | None = None
    media: Media = TEXT_ONLY
    stop_tokens: Sequence[int] = ()

    def __post_init__(self) -> None:
        self.method = method_of(self.recipe)
        task = Task(
            stop_tokens=list(self.stop_tokens),
            template_args=self.recipe.model.template_args,
            control_tokens=self.recipe.data.control_tokens,
        )
        # A copy, so that attachments get the same ids in the process that tokenizes and in those that wait.
        self.renderer = Renderer(self.tokenizer, task, self.media.empty_copy())

    def load(self) -> Corpus:
        data = self.recipe.data
        train = [self._part(source) for source in data.train]
        held_out = [self._part(source) for source in data.eval] if isinstance(data.eval, list) else []
        if isinstance(data.eval, float):
            train, held_out = _hold_out(train, data.eval, self.recipe.train.seed)
        has_chats = any(part.report.uses_template for part in train + held_out)
        return Corpus(Rows(train), Rows(held_out) if held_out else None, self.renderer.template if has_chats else None)

    def _part(self, source: Source) -> Part:
        return self._streamed_part(source) if source.stream else self._read_part(source)

    def _streamed_part(self, source: Source) -> Part:
        """Where nothing limits the rows, reads on until no step of the run would have to repeat one."""
        split = Split.parse(source.split) or Split()
        stated = source.max_rows or self.recipe.data.max_rows or (split.stop and len(split.rows(sys.maxsize)))
        if stated:
            return self._read_part(source.model_copy(update={"max_rows": stated}))
        train = self.recipe.train
        held_out = self.recipe.data.eval if isinstance(self.recipe.data.eval, float) else 0
        needed = (train.max_steps or 1) * (train.batch_tokens or train.batch_size) / (1 - held_out)
        rows = min(FIRST_STREAMED_ROWS, math.ceil(needed / (self.max_length if train.batch_tokens else 1)))
        while True:
            part = self._read_part(source.model_copy(update={"max_rows": rows}))
            found = int(part.tokens.row_tokens.sum()) if train.batch_tokens else len(part.tokens)
            if found >= needed or len(part.inputs[0].dataset) < rows:
                return part
            rows = math.ceil(rows * needed / found * _STREAM_MARGIN)

    def _read_part(self, source: Source) -> Part:
        self.report(Working(f"Reading {source.path}"))
        inputs = find_inputs(source, lambda text: self.report(Notice(text)))
        content = [each.content_digest() for each in inputs]
        data = settings_for(self.recipe.data, source)
        has_template = bool(self.tokenizer.chat_template)
        if data.chat is True and not has_template:
            raise UserError("data.chat", "the model has no chat template", USE_CHATML)
        settings = data.model_dump(exclude={"train", "eval", "choices"}), source.model_dump(exclude={"weight"})
        key = digest([each.name for each in inputs], content, settings, self._rendering)

        def build(folder: Path) -> None:
            as_chat = has_template and bool(data.chat)
            row_format = RowFormat(
                self.method,
                data.system,
                as_chat,
                self.vocabulary,
                data.json_as_text,
                self.offered,
                self.recipe.model.template_args,
            )
            limits = Limits(self.renderer, self.max_length, data.overflow, self.vocabulary, data.train_on)
            with TokenWriter(folder, self.renderer.media) as writer:
                SourceBuilder(inputs, data, row_format, limits, self.report).build(writer)

        tokens = cached_tokens(key, build, self.media)
        part = Part(source, inputs, content, tokens, np.arange(len(tokens)))
        for text in part.report.notes:
            self.report(Notice(text))
        return part

    @cached_property
    def _rendering(self) -> str:
        """A hash of everything but the data that decides the tokens, for the cache's key."""
        tokenizer = self.tokenizer
        backend = getattr(tokenizer, "backend_tokenizer", None)
        vocabulary = (
            backend.to_str() if backend else (type(tokenizer).__name__, tokenizer.get_vocab(), tokenizer.init_kwargs)
        )
        today = datetime.date.today() if _writes_the_date(str(tokenizer.chat_template)) else None
        template = tokenizer.chat_template, self.recipe.model.template_args, today, self.renderer.stop_tokens
        special = tokenizer.special_tokens_map, self.renderer.encoder.opening_ids, tokenizer.split_special_tokens
        limits = self.method.name, self.method.generates, self.max_length, self.vocabulary, repr(self.offered)
        return digest(vocabulary, template, special, limits, self.media.key, source_digest("engine/data"), versions())


def _writes_the_date(template: str) -> bool:
    return "strftime_now" in template


def _hold_out(parts: list[Part], share: float, seed: int) -> tuple[list[Part], list[Part]]:
    starts = Rows(parts).starts
    count = max(1, round(share * starts[-1]))
    if count >= starts[-1]:
        cause = f"holding out {share:g} of {starts[-1]} rows leaves none to train on"
        raise UserError("data.eval", cause, "lower it, or add rows")
    # RandomState, because NumPy promises never to change its numbers.
    is_held = np.random.RandomState(seed).permutation(starts[-1]) < count
    by_part = list(zip(parts, np.split(is_held, starts[1:-1]), strict=True))
    train = [replace(part, rows=part.rows[~held]) for part, held in by_part if not held.all()]
    return train, [replace(part, rows=part.rows[held]) for part, held in by_part if held.any()]
