"""From a row's cells to what is learned from it: chats, completions, documents or ready tokens."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ft.engine.core.example import Example
from ft.engine.data.cells import Cells, Turns
from ft.engine.data.columns import Columns
from ft.engine.data.marks import MARK_KEYS, Span
from ft.engine.data.media import Attachment, attachments_of, without_attachments
from ft.engine.data.messages import Message, read_messages, read_transcript
from ft.engine.data.names import MEDIA, fold
from ft.engine.data.pairs import split_candidates, split_pair
from ft.engine.data.read.record import BadRow
from ft.engine.data.read.structure import conversation_in, fields_of, parsed
from ft.engine.data.reading import Reading
from ft.engine.data.tokenized import read_tokenized
from ft.engine.data.unfollowed import check_unfollowed
from ft.engine.data.values import as_label, as_structure, is_empty
from ft.errors import quoted, suggest
from ft.recipes.methods import ANSWERS, PAIRS, PROMPTS, RATED, MethodSpec, RowKind


@dataclass(slots=True)
class Chat:
    """A conversation whose first `prompt_turns` messages are context. If that is all, an answer is sampled."""

    messages: list[Message]
    tools: list[dict[str, Any]] | None
    prompt_turns: int


@dataclass(slots=True)
class Completion:
    """Text with no template. Without a completion, one is to be sampled."""

    prompt: str
    completion: str | None


@dataclass(slots=True)
class Document:
    text: str


@dataclass(slots=True)
class Segments:
    """Text that spells its own special tokens, and the spans of it that are supervised."""

    text: str
    spans: list[Span]


# The recipe's own tools, by the name of their environment. None stands for the only one, or for none.
Offered = Mapping[str | None, list[dict[str, Any]]]
Sample = Chat | Completion | Document | Segments | list[Example]


@dataclass(slots=True)
class Row:
    """One sample, or a chosen and a rejected one, or several such pairs."""

    samples: list[Sample]
    label: bool = True
    original: dict[str, Any] | None = None  # what rewards get to see
    reading: Reading = field(default_factory=Reading)
    fields: Mapping[str, Any] = field(default_factory=dict)  # as the file has them
    is_weightless: bool = False

    @property
    def is_chat(self) -> bool:
        return isinstance(self.samples[0], Chat)

    @property
    def attachments(self) -> list[Attachment]:
        return [each for sample in self.samples if isinstance(sample, Chat) for each in attachments_of(sample.messages)]

    @property
    def has_prompt(self) -> bool:
        return isinstance(self.samples[0], Chat | Completion)


@dataclass(frozen=True)
class RowFormat:
    method: MethodSpec
    system: str | None
    as_chat: bool
    vocabulary: int
    json_as_text: bool
    offered: Offered | None = None
    template_args: Mapping[str, Any] | None = None  # that a training row may repeat

    @property
    def rows(self) -> RowKind:
        return self.method.rows

    def read(self, fields: Mapping[str, Any], columns: Columns, folder: Path | None = None) -> Row:
        """`folder` is what the paths of attachments are relative to."""
        for name in columns.unused:
            if fold(name) in MEDIA and not is_empty(fields[name]):
                raise BadRow(f"`{name}` holds media that would be ignored", "remove the column")
        cells = Cells(fields, columns, Reading(self.json_as_text, folder))
        if "text" in cells or "segments" in cells:
            cells.refuse_attachments()
        if "input_ids" in cells:
            row = Row([read_tokenized(cells, columns.unused, self.vocabulary)])
        elif "segments" in cells:
            row = Row([_segments(cells)])
        elif "text" in cells:
            row = Row([Document(cells.text("text"))])
        else:
            row = self._answered(cells)
        row.reading = cells.reading
        row.fields = fields
        if not columns.unused:
            return row
        check_unfollowed(cells, columns.unused, self.template_args, is_pair=self.rows is PAIRS)
        if self.rows is not PROMPTS:  # there the other columns are the rewards'
            _follow_marks(row, {name: fields[name] for name in columns.unused}, is_chat="messages" in cells)
        return row

    def _answered(self, cells: Cells) -> Row:
        answers: list[Any]
        if self.rows is PAIRS and "chosen" not in cells:
            prompt, answers = split_candidates(cells)
        elif self.rows is PAIRS:
            prompt, answers = split_pair(_prompt(cells), cells)
        elif "completion" in cells:
            cells.refuse_table(("prompt", "completion"))
            prompt, answers = _prompt(cells) or "", [cells.turns("completion")]
        elif self.rows is ANSWERS:
            prompt, answers = [], [_prompt(cells)]
        else:
            prompt, answers = _split_last_answer(_prompt(cells), keep=self.rows is RATED)
        if self.as_chat and isinstance(prompt, str) and prompt.endswith("\n\nAssistant:"):
            prompt, answers = _split_transcript(prompt, answers, cells)
        original = _original(prompt, cells) if self.rows is PROMPTS else None
        samples: list[Sample] = [self._sample(prompt, answer, cells) for answer in answers]
        if original and (tools := getattr(samples[0], "tools", None)):
            original["tools"] = tools
        if original and isinstance(chat := samples[0], Chat) and (self.offered or attachments_of(chat.messages)):
            original["chat"] = chat.messages  # an environment may add to it, and rewards may see its attachments
        return Row(samples, _label(cells), original)

    def _sample(self, prompt: Any, answer: Any, cells: Cells) -> Chat | Completion:
        system, tools = cells.system(), cells.tools()
        if self.offered:
            if tools:
                cells.reading.remark("the row has tools of its own, and the recipe's are offered in their place")
            tools = self.offered[environment_of(cells.fields, self.offered)]
        is_chat = self.as_chat or bool(cells.attachments)
        if not isinstance(prompt, str) and any(turn.get("weight") for turn in prompt):
            cells.reading.remark("a turn of the prompt is marked as trained, but a prompt is only context")
            prompt = without_marks(prompt)
        sample = framed(prompt, answer, system or self.system, tools, is_chat=is_chat)
        if isinstance(sample, Completion):
            return sample
        sample.messages = cells.attached(sample.messages)
        if any(turn.get("weight") and turn["role"] != "assistant" for turn in sample.messages):
            cells.reading.remark("a turn that is not the assistant's is marked as trained, and so it is")
        if system and system != sample.messages[0]["content"]:
            raise BadRow(f"the row has two system prompts: `{cells.name('system')}` and its first message", "keep one")
        return sample


def framed(
    prompt: Turns, answer: Turns | None, system: str | None, tools: list[dict[str, Any]] | None, *, is_chat: bool
) -> Chat | Completion:
    """The one place that puts a system prompt before a prompt. Messages that have their own keep it."""
    if isinstance(prompt, str) and not (is_chat or tools or isinstance(answer, list)):
        return Completion(f"{system}\n\n{prompt}" if system else prompt, answer)
    prompt = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    messages = prompt + ([{"role": "assistant", "content": answer}] if isinstance(answer, str) else answer or [])
    if not system or messages[0]["role"] in ("system", "developer"):
        return Chat(messages, tools, len(prompt))
    return Chat([{"role": "system", "content": system}, *messages], tools, 1 + len(prompt))


def without_marks(messages: list[Message]) -> list[Message]:
    return [{key: turn[key] for key in turn if key not in ("weight", "learned")} for turn in messages]


def environment_of(fields: Mapping[str, Any], offered: Offered) -> str | None:
    """With several environments, a row names its own in a column."""
    if None in offered:
        return None
    if not isinstance(name := fields.get("environment"), str) or name not in offered:
        cause = f"the row's `environment` is {quoted(name)}" if name else "the row has no `environment`"
        raise BadRow(cause, suggest(str(name), map(str, offered)))
    return name


def _original(prompt: Any, cells: Cells) -> dict[str, Any]:
    return {"prompt": without_attachments(prompt), "columns": cells.storable_fields()}


def _prompt(cells: Cells) -> Turns | None:
    if "messages" in cells:
        return cells.messages("messages")
    if "prompt" not in cells:
        return None
    prompt: Turns
    if cells.attachments and not (cells.has("prompt") or cells.has("context")):
        prompt = ""
    elif cells.has("context"):
        prompt = "\n\n".join(cells.text(role) for role in ("prompt", "context") if cells.has(role))
    else:
        prompt = cells.turns("prompt")
    if not cells.has("history"):
        return prompt
    history = as_structure(parsed(cells.value("history")), "history")
    if isinstance(history, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        history = [{"user": question or "", "assistant": answer or ""} for question, answer in history]
    elif not conversation_in(history):
        raise BadRow("`history` is not a list of pairs", 'write it like [["question", "answer"]]')
    latest = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    return (read_messages(history, "history", cells.reading) if history else []) + latest


def _split_transcript(prompt: str, answers: list[Any], cells: Cells) -> tuple[Turns, list[Any]]:
    """Reads a prompt like "Human: ... Assistant:" as turns. The space after that colon belongs to no answer."""
    if not (turns := read_transcript(prompt)):
        return prompt, answers
    cells.reading.remark("the prompt's `Human:` and `Assistant:` are read as the turns of a chat")
    answers = [answer.removeprefix(" ") if isinstance(answer, str) else answer for answer in answers]
    return read_messages(turns[:-1], cells.name("prompt"), cells.reading), answers


def _split_last_answer(prompt: Any, *, keep: bool) -> tuple[Any, list[Any]]:
    """Splits off a conversation's last assistant turn, which a label judges or sampling replaces."""
    if isinstance(prompt, list) and len(prompt) > 1 and prompt[-1]["role"] == "assistant":
        return prompt[:-1], [prompt[-1:] if keep else None]
    if keep:
        raise BadRow("the conversation does not end with an assistant turn", "add the answer that the label judges")
    return prompt, [None]


def _label(cells: Cells) -> bool:
    label = as_label(cells.value("label")) if "label" in cells else True
    if label is None:
        raise BadRow(f"the label {quoted(cells.value('label'))} is neither true nor false", "use true, false, 1 or 0")
    return label


def _segments(cells: Cells) -> Segments:
    found, listed = Segments("", []), parsed(cells.needed("segments"))
    for segment in map(fields_of, listed if isinstance(listed, list) else [None]):
        if (label := as_label(segment.get("label"))) is None or "text" not in segment:
            raise BadRow("`segments` is not a list of marked texts", 'write each like {"label": true, "text": "..."}')
        cells.reading.unknown_keys(segment, ("label", "text"), "a segment")
        start, found.text = len(found.text), found.text + cells.reading.text(segment["text"], "text")
        found.spans += [(start, len(found.text))] * (label and start < len(found.text))
    return found


def _follow_marks(row: Row, unused: Mapping[str, Any], *, is_chat: bool) -> None:
    """Columns that say how much of the row to learn. In a table, `weight` may well be something's weight in grams."""
    for name, value in unused.items():
        kind, mark = fold(name), as_label(value) if isinstance(value, str | int | float) else None
        if kind == "only_last" and mark and isinstance(chat := row.samples[0], Chat):
            last = max((at for at, turn in enumerate(chat.messages) if turn["role"] == "assistant"), default=0)
            chat.prompt_turns = max(chat.prompt_turns, last)
        elif kind in (*MARK_KEYS, "sample_weight") and not is_empty(value) and mark is not (kind != "masked"):
            if is_chat and mark is not None:
                row.is_weightless = True
            elif not (kind == "loss_mask" and isinstance(row.samples[0], list)):
                row.reading.remark(f"the column `{name}` is not followed, and the row counts like any other")
