"""A recipe's data as rows of tokens: built or taken from the cache, held out, and mixed."""

import datetime
import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from ft.engine.core.events import Notice, Report, Working
from ft.engine.core.task import Schema, Task
from ft.engine.data.build import SourceBuilder
from ft.engine.data.digests import Digester
from ft.engine.data.formats import Offered, RowFormat
from ft.engine.data.held_out import Divider
from ft.engine.data.limits import Limits
from ft.engine.data.marked_rows import without_held_out_files
from ft.engine.data.media import TEXT_ONLY, Entry, Media
from ft.engine.data.read.hub import FIRST_STREAMED_ROWS
from ft.engine.data.read.inputs import Input
from ft.engine.data.render import Renderer
from ft.engine.data.reread import inputs_of, settings_for
from ft.engine.data.rows import Part, Rows
from ft.engine.data.schema.checked import Checker
from ft.engine.data.split import NO_HISTORY, History
from ft.engine.data.template import USE_CHATML, ChatTemplate
from ft.engine.data.token_cache import cached_tokens
from ft.engine.data.tokens import TokenWriter
from ft.engine.store.cache import digest, source_digest, versions
from ft.engine.store.prompts import PromptDigests
from ft.engine.store.spec import SplitBy
from ft.errors import UserError
from ft.recipes.schema import Data, Recipe, Source, method_of
from ft.recipes.split import Split

_FEWEST_STREAMED_ROWS = 16  # from which to tell how long rows are
_STREAM_MARGIN = 1.05  # so that one more reading is usually the last


@dataclass(frozen=True)
class Corpus:
    """All fields but the template are those of a `Division`."""

    train: Rows
    eval: Rows | None
    prompts: PromptDigests
    split_by: SplitBy
    trained_rows: int
    is_held_out: bool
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
    history: History = NO_HISTORY
    schema: Schema | None = None  # that every row is held against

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
        unmarked = data.model_copy(update={"marked_rows": "train", "row_weights": "ignore"})
        evaluated = [self._part(source, unmarked) for source in data.eval] if isinstance(data.eval, list) else []
        files = [each for part in evaluated for each in part.inputs]
        train = [self._part(source, data, files) for source in data.train]
        has_chats = any(part.report.uses_template for part in train + evaluated)
        division = Divider(self.recipe, self.history, self._note)(Rows(train), Rows(evaluated) if evaluated else None)
        return Corpus(*division, self.renderer.template if has_chats else None)

    def _note(self, text: str) -> None:
        self.report(Notice(text))

    def _part(self, source: Source, data: Data, evaluated: Sequence[Input] = ()) -> Part:
        return self._streamed_part(source, data) if source.stream else self._read_part(source, data, evaluated)

    def _streamed_part(self, source: Source, data: Data) -> Part:
        """Where nothing limits the rows, reads on until no step of the run would have to repeat one."""
        split = Split.parse(source.split) or Split()
        stated = source.max_rows or self.recipe.data.max_rows or (split.stop and len(split.rows(sys.maxsize)))
        if stated:
            return self._read_part(source.model_copy(update={"max_rows": stated}), data)
        train = self.recipe.train
        held_out = self.recipe.data.eval if isinstance(self.recipe.data.eval, float) else 0
        needed = (train.max_steps or 1) * (train.batch_tokens or train.batch_size) / (1 - held_out)
        fewest = max(_FEWEST_STREAMED_ROWS, needed / self.max_length) if train.batch_tokens else needed
        rows = min(FIRST_STREAMED_ROWS, math.ceil(fewest))
        while True:
            part = self._read_part(source.model_copy(update={"max_rows": rows}), data)
            found = int(part.tokens.row_tokens.sum()) if train.batch_tokens else len(part.tokens)
            if found >= needed or len(part.inputs[0].dataset) < rows:
                return part
            rows = math.ceil(rows * needed / found * _STREAM_MARGIN)

    def _read_part(self, source: Source, data: Data, evaluated: Sequence[Input] = ()) -> Part:
        self.report(Working(f"Reading {source.path}"))
        inputs = inputs_of(data, source, self._note)
        if data.marked_rows == "leave_out":
            inputs = without_held_out_files(inputs, evaluated, self._note)
        content = [each.content_digest() for each in inputs]
        data = settings_for(data, source)
        digester = Digester(data.system, data.group_by, bool(self.recipe.grpo.environment))
        has_template = bool(self.tokenizer.chat_template)
        if data.chat is True and not has_template:
            raise UserError("data.chat", "the model has no chat template", USE_CHATML)
        settings = (
            data.model_dump(exclude={"train", "eval", "choices", "schema"}),
            source.model_dump(exclude={"weight"}),
        )
        key = digest([each.name for each in inputs], content, settings, self._rendering, digester, self.schema)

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
            checker = None if self.schema is None else Checker(self.schema)
            with TokenWriter(folder, self.renderer.media) as writer:
                SourceBuilder(inputs, data, row_format, limits, digester, self.report, checker).build(writer)

        tokens = cached_tokens(key, build, self.media)
        part = Part(source, inputs, content, tokens, np.arange(len(tokens)))
        for text in part.report.notes:
            self._note(text)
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
