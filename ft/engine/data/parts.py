"""Reads a message's content, which may be a list of parts: text, pictures, reasoning, tool calls and their replies."""

from dataclasses import dataclass, field
from typing import Any

from ft.engine.data.functions import call_id, read_calls
from ft.engine.data.marks import MARK_KEYS, read_mark
from ft.engine.data.media import MARK
from ft.engine.data.pictures.picture import Picture
from ft.engine.data.pictures.sources import is_picture_part, picture_in
from ft.engine.data.read.record import BadRow
from ft.engine.data.read.structure import MEDIA_TYPES, REASONING_TYPES, TEXT_TYPES, fields_of, parsed, parts_in
from ft.engine.data.reading import KEEP_AS_TEXT, Reading
from ft.engine.data.values import as_text
from ft.errors import quoted

_CALL_TYPES = ("tool_use", "tool_call", "function_call")
_REPLY_TYPES = ("tool_result", "tool_response", "function_response", "function_call_output")
_TYPES = (*MEDIA_TYPES, *_CALL_TYPES, *_REPLY_TYPES, *REASONING_TYPES, *TEXT_TYPES)
_REPLY_KEYS = ("content", "response", "output", "value")


@dataclass(slots=True)
class Content:
    text: str = ""
    reasoning: str = ""
    calls: list[dict[str, Any]] = field(default_factory=list)
    replies: list[dict[str, Any]] = field(default_factory=list)  # as messages
    attachments: list[Picture | None] = field(default_factory=list)  # None: the row has it in a column
    pieces: list[tuple[int, int, bool | None]] = field(default_factory=list)  # of the text, each with its mark
    other_marks: set[bool] = field(default_factory=set)  # on parts that are not text

    def check_speaker(self, role: str) -> None:
        if self.attachments and role == "assistant":
            cause = "an assistant's turn holds a picture, and a model can only write text"
            raise BadRow(cause, "move it to the user's")


def read_content(value: Any, name: str, reading: Reading, *, is_parts: bool = False) -> Content:
    """`is_parts` says that its key has made that clear."""
    is_typed = isinstance(value, list) and all(isinstance(part, dict) and "type" in part for part in value)
    if is_parts or (is_typed and not reading.json_as_text) or (isinstance(value, list) and parts_in(value)):
        value = parsed(value)
        return read_parts(parts_in(value) or (value if isinstance(value, list) else [value]), reading)
    if not reading.json_as_text and (parts := parts_in(parsed(value))):
        return read_parts(parts, reading)
    return Content(reading.text(value, name))


def text_of(value: Any, name: str, reading: Reading) -> str:
    """A value that can only be text, such as a system prompt. Text parts are joined."""
    if reading.json_as_text or not (parts := parts_in(parsed(value))):
        return reading.text(value, name)
    content = read_parts(parts, reading)
    has_more = content.reasoning or content.calls or content.replies or content.attachments
    if has_more or any(mark is False for *_, mark in content.pieces):
        raise BadRow(f"`{name}` has parts that are more than text", f"move them to a message; {KEEP_AS_TEXT}")
    return content.text


def reply_text(value: Any, reading: Reading) -> str:
    """What a tool returned. That is JSON more often than not, and the model meets it as such."""
    entries = value if isinstance(value, list) else []
    if entries and all(list(fields_of(entry)) == ["json"] for entry in entries):
        return "".join(as_text(entry["json"], "json") for entry in map(fields_of, entries))
    return text_of(value, "content", reading) if entries and parts_in(value) else as_text(value, "content")


def read_parts(parts: list[Any], reading: Reading) -> Content:
    content = Content()
    for part in parts:
        fields = {"text": part} if isinstance(part, str) else fields_of(part)
        mark, start = read_mark(fields), len(content.text)
        kind = str(fields.get("type", next((key for key in _TYPES if key in fields), ""))).lower()
        fields = {key: value for key, value in fields.items() if key not in ("type", *MARK_KEYS)}
        if kind in _CALL_TYPES:
            content.calls += read_calls(_body(fields, (kind, "value"), reading) or fields, reading)
        elif kind in _REPLY_TYPES:
            content.replies.append(_reply(fields_of(_body(fields, (kind,), reading)) or fields, reading))
        elif kind in REASONING_TYPES or (kind == "text" and fields.pop("thought", False)):
            content.reasoning += _words(fields, kind, reading)
        elif kind in TEXT_TYPES:
            content.text += _words(fields, kind, reading)
            content.pieces.append((start, len(content.text), mark))
            continue
        elif is_picture_part(kind, fields):
            if not (picture := picture_in(fields, reading.folder)) and kind != "image":
                raise BadRow(f"its part of type {quoted(kind)} has no picture", "give its path or a data URL")
            content.text += MARK
            content.attachments.append(picture)
            continue
        elif kind in MEDIA_TYPES:
            raise BadRow(f"it holds a part of type {quoted(kind)}", "only text and pictures are supported")
        else:
            cause = f"it holds a part of type {quoted(kind)}" if kind else f"{quoted(part)} is not a part"
            raise BadRow(cause, f"only text, pictures, reasoning and tools can be trained; {KEEP_AS_TEXT}")
        content.other_marks |= {mark} if mark is not None else set()
    return content


def _body(fields: dict[str, Any], keys: tuple[str, ...], reading: Reading) -> Any:
    """What the first of the keys holds. The part should have no other."""
    if (key := next((key for key in keys if key in fields), None)) is None:
        return None
    reading.unknown_keys(fields, [key], "a part")
    return fields[key]


def _words(fields: dict[str, Any], kind: str, reading: Reading) -> str:
    words = _body(fields, ("text", "value", "content", kind, "summary"), reading)
    if kind in REASONING_TYPES and "reasoning_text" in fields_of(words):  # Bedrock's
        words = fields_of(fields_of(words)["reasoning_text"]).get("text")
    elif kind in REASONING_TYPES and isinstance(words, list):  # Mistral's and OpenAI's
        inner = read_parts(words, reading)
        return inner.reasoning + inner.text
    if words is None:
        raise BadRow(f"its part of type {quoted(kind)} has no text", "add `text`")
    return reading.text(words, "text")


def _reply(fields: dict[str, Any], reading: Reading) -> dict[str, Any]:
    key = next((key for key in _REPLY_KEYS if key in fields), "")
    reading.unknown_keys(fields, (key, "name", "id", "call_id", "tool_use_id", "tool_call_id"), "a tool's reply")
    named = {"name": as_text(fields["name"], "name") if "name" in fields else None, "tool_call_id": call_id(fields)}
    reply = {"role": "tool", "content": reply_text(fields.get(key, ""), reading)}
    return reply | {key: value for key, value in named.items() if value is not None}
