"""What a source's rows have in common, noted while they are tokenized. The run's `Task` is made from it."""

import zlib
from dataclasses import asdict, dataclass, field
from typing import Any

from pydantic import TypeAdapter

from ft.engine.data.cells import Cells
from ft.engine.data.columns import Columns
from ft.engine.data.formats import Chat, Completion, Row
from ft.engine.data.media import ATTACHMENTS, MARK
from ft.engine.data.model_written import is_model_written
from ft.engine.data.reading import Reading
from ft.engine.data.schema.answers import JsonAnswers, taught_answers
from ft.engine.data.values import is_empty

MOST_ANSWERS = 256
_LONGEST_ANSWER = 500  # characters
_MOST_LAYOUTS = 100
_OPTIONAL_ROLES = ("context", "history", "system", "tools", "images")


@dataclass
class Traits:
    """Of systems, tools and questions, two different ones show that the rows disagree."""

    layouts: list[dict[str, str]] = field(default_factory=list)  # from role to column, for the roles that a row fills
    has_chats: bool = False
    is_model_written: bool = False
    systems: list[str | None] = field(default_factory=list)  # empty if no row has a prompt
    tools: list[list[dict[str, Any]] | None] = field(default_factory=list)
    questions: list[str] = field(default_factory=list)  # asked of attachments
    # For each answer, the number of each row that teaches it, and a hash of that row's prompt. None for free text.
    answers: dict[str, list[tuple[int, int]]] | None = field(default_factory=dict)
    json_answers: JsonAnswers | None = field(default_factory=JsonAnswers)  # None if some row teaches other text

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> "Traits":
        traits = cls(**values)
        if stored := values["json_answers"]:
            traits.json_answers = TypeAdapter(JsonAnswers).validate_python(stored)
        return traits

    def as_json(self) -> dict[str, Any]:
        return vars(self) | {"json_answers": self.json_answers and asdict(self.json_answers)}

    def add(self, row: Row, columns: Columns, number: int) -> None:
        sample = row.samples[0]
        self.is_model_written = self.is_model_written or is_model_written(row.fields, columns.unused)
        _note(self.layouts, _layout(row, columns), _MOST_LAYOUTS)
        if isinstance(sample, Chat):
            self.has_chats = True
            first = sample.messages[0]
            _note(self.systems, first["content"] if first["role"] in ("system", "developer") else None)
            _note(self.tools, sample.tools or None)
            for message in sample.messages:
                if ATTACHMENTS in message:
                    _note(self.questions, message["content"].replace(MARK, ""))
        elif isinstance(sample, Completion):
            _note(self.systems, Cells(row.fields, columns, Reading(row.reading.json_as_text)).system())
        if self.answers is not None and row.label:
            self._add_answers(self.answers, row, number)
        if self.json_answers and not (row.has_prompt and all(map(self.json_answers.add, taught_answers(row)))):
            self.json_answers = None

    def _add_answers(self, known: dict[str, list[tuple[int, int]]], row: Row, number: int) -> None:
        taught = _answers(row)
        for prompt, answer in taught:
            known.setdefault(answer, []).append((number, zlib.crc32(repr(prompt).encode())))
        if not taught or len(known) > MOST_ANSWERS or any(len(answer) > _LONGEST_ANSWER for _, answer in taught):
            self.answers = None


def _note(seen: list[Any], value: Any, most: int = 2) -> None:
    if len(seen) < most and value not in seen:
        seen.append(value)


def _layout(row: Row, columns: Columns) -> dict[str, str]:
    return {
        role: column.written
        for role, column in columns.roles.items()
        if role not in _OPTIONAL_ROLES or not all(is_empty(row.fields[name]) for name in column.names.values())
    }


def _answers(row: Row) -> list[tuple[object, str]]:
    """Each answer that the row teaches, after its prompt. Of a pair that is the chosen one."""
    sample = row.samples[0]
    if isinstance(sample, Completion) and sample.completion is not None:
        return [(sample.prompt, sample.completion)]
    if not isinstance(sample, Chat):
        return []
    turns = list(enumerate(sample.messages))[sample.prompt_turns :]
    turns = [(at, turn) for at, turn in turns if turn["role"] == "assistant" and turn.get("weight", 1)]
    if any("tool_calls" in turn or "reasoning_content" in turn for _, turn in turns):
        return []
    return [(sample.messages[:at], turn["content"]) for at, turn in turns]
