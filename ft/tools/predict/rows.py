"""The rows of the file to answer, each with its prompt as the run would have made it."""

from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from ft.engine.core.events import Notice, Report
from ft.engine.data.columns import Columns
from ft.engine.data.formats import Chat, Completion, Row, RowFormat
from ft.engine.data.read.record import BadRow
from ft.engine.data.render import Question, Renderer
from ft.engine.generation.choices import Choices
from ft.engine.methods.episodes.toolbox import Toolbox
from ft.recipes.methods import PROMPTS, MethodSpec, usual_method
from ft.tools.predict.columns import PromptColumns
from ft.tools.table.table import Table
from ft.tools.trained import Trained

_METHOD = usual_method(PROMPTS)
_MOST_COLUMN_SETS = 1000


@dataclass(frozen=True)
class Asked:
    where: str
    fields: dict[str, Any]
    prompt: np.ndarray | BadRow
    row: Row | None = None
    choices: Choices = ()


@dataclass
class PromptReader:
    trained: Trained
    renderer: Renderer
    prompt_columns: PromptColumns
    table: Table
    longest: int
    report: Report
    toolbox: Toolbox | None = None
    choices: list[str] = field(default_factory=list)
    _known: dict[tuple[str, ...], Columns] = field(default_factory=dict)

    def media(self) -> tuple[str, ...]:
        """The kinds of the first attachments that the rows have."""
        for _, fields, folder in self.table.records():
            with suppress(BadRow):
                if attachments := self._read(fields, folder).attachments:
                    return tuple({each.kind for each in attachments})
        return ()

    def ask(self, where: str, fields: dict[str, Any], folder: Path) -> Asked:
        try:
            row = self._read(fields, folder)
            self._check_picture(row, self._columns(fields))
            tokens = self._tokens(row)
            choices = self.renderer.choice_tokens(self._question(row), self.choices) if self.choices else []
            if len(tokens) > (room := self.longest - max(map(len, choices), default=1)):
                raise BadRow(f"its prompt has {len(tokens):,} tokens, and {room:,} fit", "shorten it")
        except BadRow as problem:
            return Asked(where, fields, problem.with_traceback(None))
        return Asked(where, fields, tokens, row, choices)

    def _check_picture(self, row: Row, columns: Columns) -> None:
        if row.attachments or "images" not in columns.roles:
            return
        name = columns.roles["images"].written
        layouts = self.prompt_columns.layouts
        if layouts and all("images" in layout for layout in layouts):
            raise BadRow(f"`{name}` is empty, and every row that the model was trained on had a picture", "fill it in")
        self.report(Notice(f"Where `{name}` is empty, a row is asked without a picture."))

    def _read(self, fields: dict[str, Any], folder: Path) -> Row:
        return self._format(_METHOD).read(fields, self._columns(fields), folder)

    def _format(self, method: MethodSpec) -> RowFormat:
        task = self.renderer.task
        offered = self.toolbox.offered if self.toolbox else None
        return RowFormat(method, task.system, task.is_chat, 0, task.json_as_text, offered)

    def _tokens(self, row: Row) -> np.ndarray:
        return self.renderer.prompt(self._question(row))

    def _question(self, row: Row) -> Question:
        if isinstance(sample := row.samples[0], Completion):
            return sample
        if not (isinstance(sample, Chat) and self.renderer.template):
            raise BadRow("the row is a chat, but the model has no chat template", "give its prompt as text")
        return Chat(sample.messages, sample.tools or self.renderer.task.tools, sample.prompt_turns)

    def _columns(self, fields: dict[str, Any]) -> Columns:
        if (names := tuple(fields)) not in self._known:
            if len(self._known) > _MOST_COLUMN_SETS:
                self._known.clear()
            self._known[names] = self._find_columns(fields)
        return self._known[names]

    def _find_columns(self, fields: dict[str, Any]) -> Columns:
        columns = self.prompt_columns.find(fields)
        if not self.prompt_columns.is_expected(columns):
            self.report(Notice(f"The prompts are made from: {Columns(columns.roles, ())}"))
        return columns
