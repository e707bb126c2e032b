"""From rows to questions: one for each answer that training would learn, or for each prompt that it would sample."""

from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ft.engine.data.formats import Chat, Completion, Row
from ft.engine.data.functions import Tool
from ft.engine.data.media import without_attachments
from ft.engine.data.messages import Message
from ft.engine.data.names import LIKELY_ANSWERS, fold
from ft.engine.data.read.record import BadRow
from ft.engine.data.render import Renderer
from ft.engine.data.reread import reread, settings_for
from ft.engine.data.response import Response
from ft.engine.data.turns import supervised_turns
from ft.engine.data.values import as_text, is_empty
from ft.errors import UserError
from ft.tools.evaluate.rows import Selection


@dataclass(frozen=True, eq=False)
class Question:
    """`expected` is the row's answer, parsed from the tokens that training would have the model write."""

    where: str
    prompt: str | list[Message]
    tokens: np.ndarray
    expected: Response | None
    sample: Chat | Completion
    original: dict[str, Any] = field(default_factory=dict)  # what rewards get to see
    columns: Mapping[str, Any] = field(default_factory=dict)

    @property
    def whole_prompt(self) -> str | list[Message]:
        """With its attachments, which `prompt` lacks."""
        return self.sample.messages if isinstance(self.sample, Chat) else self.sample.prompt

    @property
    def tools(self) -> list[Tool] | None:
        return self.sample.tools if isinstance(self.sample, Chat) else None

    @property
    def expected_text(self) -> str | None:
        return self.expected.text if self.expected else None


def make_questions(selection: Selection, renderer: Renderer) -> list[Question]:
    rows, recipe = selection.rows, selection.recipe
    numbers = rows.column("numbers")
    questions: list[Question] = []
    for part, start, end in zip(rows.parts, rows.starts, rows.starts[1:], strict=False):
        wanted = {int(numbers[index]): index for index in selection.indices if start <= index < end}
        only_last = settings_for(recipe.data, part.source).train_on == "last_turn"
        for number, row in reread(recipe, part.inputs, has_template=bool(renderer.template), only=wanted):
            where = rows.where(wanted[number])
            try:
                for sample, answer in _exchanges(row, only_last=only_last):
                    if (where, _answers_in(sample)) not in selection.trained_turns:
                        original = rows.original(wanted[number])
                        questions.append(_question(renderer, where, sample, answer, row, original))
            except BadRow as problem:
                raise UserError(where, problem.cause, problem.fix) from None
    return questions


def _answers_in(prompt: Chat | Completion) -> int:
    return sum(turn["role"] == "assistant" for turn in prompt.messages) if isinstance(prompt, Chat) else 0


def question_prompts(selection: Selection, questions: list[Question]) -> list[Hashable]:
    """For each question, a value that it shares with those that repeat it."""
    rows = selection.rows
    of_row = dict(zip(map(rows.where, selection.indices), rows.column("prompts")[selection.indices], strict=True))
    turns = rows.earlier_turns()
    scored = np.array(turns).T[np.isin(turns.rows, selection.indices)].tolist()
    of_turn = {(rows.where(row), number): prompt for row, number, prompt in scored}
    return [of_turn.get((each.where, _answers_in(each.sample)), of_row[each.where]) for each in questions]


def _exchanges(row: Row, *, only_last: bool) -> Iterator[tuple[Chat | Completion, Message | None]]:
    sample = row.samples[0]
    if not row.label:  # nobody wants a bad answer matched
        return
    if isinstance(sample, Completion):
        yield Completion(sample.prompt, None), None if sample.completion is None else {"content": sample.completion}
    elif isinstance(sample, Chat) and sample.prompt_turns == len(sample.messages):
        yield sample, None
    elif isinstance(sample, Chat):
        turns = supervised_turns(sample, "all")  # unlike the other settings, it accepts a row with no answer
        for index in filter(None, turns[-1:] if only_last else turns):
            yield Chat(sample.messages[:index], sample.tools, index), sample.messages[index]


def _question(
    renderer: Renderer,
    where: str,
    sample: Chat | Completion,
    answer: Message | None,
    row: Row,
    original: dict[str, Any],
) -> Question:
    tokens = renderer.prompt(sample)
    if answer is None:
        stated = _column_answer(original)
        expected = None if stated is None else Response.of(stated)
    else:
        tools = (getattr(sample, "tools", None) or []) if "tool_calls" in answer else getattr(sample, "tools", None)
        expected = renderer.parse(tokens, renderer.answer_tokens(sample, answer), tools)
    prompt = without_attachments(sample.messages) if isinstance(sample, Chat) else sample.prompt
    return Question(where, prompt, tokens, expected, sample, original, row.fields)


def _column_answer(original: dict[str, Any]) -> str | None:
    """A row for GRPO has no answer of its own, but may have a column that rewards compare with."""
    cells = {fold(name): value for name, value in original["columns"].items()}
    name = next((name for name in ("answer", *LIKELY_ANSWERS, "ground_truth") if name in cells), None)
    return None if name is None or is_empty(cells[name]) else as_text(cells[name], name)
