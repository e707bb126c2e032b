"""From rows to questions: one for each answer that training would learn, or for each prompt that it would sample."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ft.engine.data.formats import Chat, Completion, Row
from ft.engine.data.media import without_attachments
from ft.engine.data.messages import Message
from ft.engine.data.names import LIKELY_ANSWERS, fold
from ft.engine.data.read.record import BadRow
from ft.engine.data.reread import reread, settings_for
from ft.engine.data.turns import supervised_turns
from ft.engine.data.values import as_text, is_empty
from ft.errors import UserError
from ft.tools.evaluate.rows import Selection
from ft.tools.prompts import Prompter


@dataclass(frozen=True, eq=False)
class Question:
    """`expected` is the answer as the model should write it, and `turn` the same as a message."""

    where: str
    prompt: str | list[Message]
    tokens: np.ndarray
    expected: str | None
    turn: Message = field(default_factory=dict)
    original: dict[str, Any] = field(default_factory=dict)  # what rewards get to see
    tools: list[dict[str, Any]] | None = None
    columns: Mapping[str, Any] = field(default_factory=dict)
    whole_prompt: str | list[Message] = ""  # with its attachments, which `prompt` lacks


def make_questions(selection: Selection, prompter: Prompter) -> list[Question]:
    rows, recipe = selection.rows, selection.recipe
    numbers = rows.column("numbers")
    questions: list[Question] = []
    for part, start, end in zip(rows.parts, rows.starts, rows.starts[1:], strict=False):
        wanted = {int(numbers[index]): index for index in selection.indices if start <= index < end}
        only_last = settings_for(recipe.data, part.source).train_on == "last_turn"
        for number, row in reread(recipe, part.inputs, has_template=bool(prompter.template), only=wanted):
            where = rows.where(wanted[number])
            try:
                asked = _ask(where, row, rows.original(wanted[number]), prompter, only_last=only_last)
                tools = getattr(row.samples[0], "tools", None)
                own: dict[str, Any] = {"tools": tools, "columns": row.fields}
                questions += (
                    replace(x, prompt=without_attachments(x.prompt), whole_prompt=x.prompt, **own) for x in asked
                )
            except BadRow as problem:
                raise UserError(where, problem.cause, problem.fix) from None
    return questions


def _ask(where: str, row: Row, original: dict[str, Any], prompter: Prompter, *, only_last: bool) -> Iterator[Question]:
    sample = row.samples[0]
    if not row.label:  # nobody wants a bad answer matched
        return
    if isinstance(sample, Completion):
        expected = _column_answer(original) if sample.completion is None else sample.completion
        yield Question(where, sample.prompt, prompter.text(sample.prompt), expected, original=original)
    elif isinstance(sample, Chat) and sample.prompt_turns == len(sample.messages):
        yield Question(where, sample.messages, prompter.chat(sample), _column_answer(original), original=original)
    elif isinstance(sample, Chat):
        turns = supervised_turns(sample, "all")  # unlike the other settings, it accepts a row with no answer
        for index in filter(None, turns[-1:] if only_last else turns):
            before, through = (Chat(sample.messages[:end], sample.tools, index) for end in (index, index + 1))
            expected = prompter.last_turn(through)
            yield Question(where, before.messages, prompter.chat(before), expected, sample.messages[index])


def _column_answer(original: dict[str, Any]) -> str | None:
    """A row for GRPO has no answer of its own, but may have a column that rewards compare with."""
    cells = {fold(name): value for name, value in original["columns"].items()}
    name = next((name for name in ("answer", *LIKELY_ANSWERS, "ground_truth") if name in cells), None)
    return None if name is None or is_empty(cells[name]) else as_text(cells[name], name)
