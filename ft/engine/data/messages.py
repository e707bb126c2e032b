"""Brings each service's and each tool's conversations into one form, which is the one that chat templates read."""

import re
from collections.abc import Sequence
from typing import Any

from ft.engine.data.functions import read_calls
from ft.engine.data.marks import DETAIL_KEYS, MARK_KEYS, read_detail, read_mark
from ft.engine.data.media import ATTACHMENTS
from ft.engine.data.parts import Content, read_content, read_parts, reply_text, text_of
from ft.engine.data.read.record import BadRow
from ft.engine.data.read.structure import (
    CALL_ROLES,
    CONTENT_KEYS,
    REASONING_KEYS,
    ROLE_KEYS,
    ROLES,
    conversation_in,
    fields_of,
    is_exchange,
    parsed,
    parts_in,
    role_of,
)
from ft.engine.data.reading import Reading
from ft.engine.data.values import as_structure, as_text
from ft.errors import quoted, suggest
from ft.recipes.methods import PAIRS, usual_method

# `role` and `content` (always text), and where they apply `tool_calls`, `reasoning_content`, `name` and `tool_call_id`.
# For `attachments`, see `media.py`.
# `weight` is 1 or 0 if the row says whether the turn is trained. `learned` lists spans, if only those of its text are.
Message = dict[str, Any]

_ITEM_TYPES = ("function_call", "function_call_output", "reasoning")  # of OpenAI's Responses, which have no role
_USUAL_ROLES = ("system", "user", "assistant")
_NAMES = ("name", "tool_call_id")
_CALL_KEYS = ("tool_calls", "function_call")
_SPEAKER = re.compile(r"(?:^\s*|\n\n)(Human|Assistant):(?: |$|(?=\n))")


def read_messages(value: Any, name: str, reading: Reading) -> list[Message]:
    value = as_structure(parsed(value), name)
    entries = value if isinstance(value, list) and all(type(x) is dict for x in value) else conversation_in(value)
    if not (entries := entries or (value if isinstance(value, list) else None)):
        raise BadRow(f"`{name}` is not a list of messages", 'write it like [{"role": "user", "content": "..."}]')
    if all(map(_is_plain, entries)):
        return list(entries)
    messages: list[Message] = []
    is_well_formed = _is_well_formed(entries)
    is_open = False  # the last turn is reasoning that waits for its answer
    for number, written in enumerate(entries, start=1):
        try:
            for message in [written] if _is_plain(written) else _messages(written, reading, is_well_formed):
                is_call = "tool_calls" in message and not (message["content"] or "reasoning_content" in message)
                if messages and (is_call or is_open) and message["role"] == messages[-1]["role"]:
                    messages[-1] = _joined(messages[-1], message)
                else:
                    messages.append(message)
        except BadRow as problem:
            raise BadRow(f"message {number} of `{name}`: {problem.cause}", problem.fix) from None
        is_open = written.get("type") == "reasoning"
    return messages


def read_transcript(text: str) -> list[dict[str, str]] | None:
    """The turns of a text like "Human: ... Assistant: ...", each after a blank line."""
    before, *pieces = _SPEAKER.split(text)
    if before or pieces[:1] != ["Human"] or "Assistant" not in pieces[::2]:
        return None
    return [{"role": ROLES[who.lower()], "content": said} for who, said in zip(pieces[::2], pieces[1::2], strict=True)]


def _joined(first: Message, second: Message) -> Message:
    """One turn from two. Apart, they would teach the model to stop after the first."""
    if first.get("weight", 1) != second.get("weight", 1):
        raise BadRow("it belongs to the turn before it, but only one of the two is trained", "mark both alike")
    joined = first | second | {"content": first["content"] + second["content"]}
    if calls := first.get("tool_calls", []) + second.get("tool_calls", []):
        joined["tool_calls"] = calls
    if reasoning := first.get("reasoning_content", "") + second.get("reasoning_content", ""):
        joined["reasoning_content"] = reasoning
    return joined


def _is_plain(written: Any) -> bool:
    """Whether it is a message in the usual form, whose text cannot be JSON."""
    is_usual = isinstance(written, dict) and len(written) == 2 and written.get("role") in _USUAL_ROLES
    return is_usual and isinstance(text := written.get("content"), str) and text.lstrip()[:1].isalnum()


def _is_well_formed(chat: Sequence[Any]) -> bool:
    """Whether it has a user's turn, and none whose text spells parts. An assistant's text is then only text."""
    turns = [x for x in chat if isinstance(x, dict) and x.get("role", x.get("from")) in ("user", "human")]
    contents = (turn.get("content", turn.get("value")) for turn in turns)
    return bool(turns) and not any(isinstance(each, str) and parts_in(parsed(each)) for each in contents)


def _messages(written: Any, reading: Reading, is_well_formed: bool) -> list[Message]:
    if not isinstance(written, dict):
        raise BadRow(f"{quoted(written)} is not a message", 'write it like {"role": "user", "content": "..."}')
    fields = fields_of(written)
    if is_exchange(fields):
        turns = [{"role": ROLES[key], "content": fields[key]} for key in fields]
        turns.sort(key=lambda turn: turn["role"] != "user")
        return [message for turn in turns for message in _messages(turn, reading, is_well_formed)]
    if "candidates" in fields:
        raise BadRow("it has `candidates` to choose between", f"for preferences, set `method: {usual_method(PAIRS)}`")
    spelled = role_of(fields) or ("user" if "parts" in fields else None)
    if spelled is None and fields.get("type") in _ITEM_TYPES:
        marks = {key: fields[key] for key in MARK_KEYS if key in fields}
        return _turns("assistant", read_parts([fields], reading), marks)
    if spelled is None:
        raise BadRow("it has no role", "add `role`: system, user, assistant or tool")
    if spelled not in ROLES:
        fix = suggest(spelled, ("system", "user", "assistant", "tool"))
        raise BadRow(f"the role {quoted(spelled)} is unknown", fix)
    return _turns(ROLES[spelled], _content(spelled, fields, reading, is_well_formed), fields)


def _content(spelled: str, fields: dict[str, Any], reading: Reading, is_well_formed: bool) -> Content:
    def first(keys: tuple[str, ...]) -> str:
        return next((key for key in keys if fields.get(key)), next((key for key in keys if key in fields), ""))

    key, calls, reasoning = first(CONTENT_KEYS), first(_CALL_KEYS), first(REASONING_KEYS)
    if not key and ROLES[spelled] != "assistant":
        raise BadRow("it has no content", "add `content`")
    if not key:
        content = Content()
    elif spelled in CALL_ROLES:
        content = Content(calls=read_calls(fields[key], reading))
    elif ROLES[spelled] == "tool" and key != "parts":
        content = Content(reply_text(fields[key], reading))
    elif ROLES[spelled] == "assistant" and key != "parts" and isinstance(fields[key], str) and is_well_formed:
        content = Content(fields[key])
        if not reading.json_as_text and content.text.startswith("[") and parts_in(parsed(content.text)):
            reading.remark("an assistant's text looks like a list of parts, and is trained as that text")
    else:
        content = read_content(fields[key], key, reading, is_parts=key == "parts")
    if fields.get(calls):
        content.calls += read_calls(fields[calls], reading)
    if fields.get(reasoning):
        content.reasoning = text_of(fields[reasoning], reasoning, reading)
    known = (key, calls, reasoning, first(ROLE_KEYS), "type", *_NAMES, *MARK_KEYS, *DETAIL_KEYS)
    reading.unknown_keys(fields, known, "a message")
    return content


def _turns(role: str, content: Content, fields: dict[str, Any]) -> list[Message]:
    """The message, after the tools' replies that it carries."""
    marks = _marks(role, content, fields)
    if content.replies and not (content.text or content.calls or content.reasoning):
        return [reply | marks for reply in content.replies]
    message: Message = {"role": role, "content": content.text}
    if role != "assistant" and (content.calls or content.reasoning):
        raise BadRow(f"a {role} turn cannot hold tool calls or reasoning", "move them to an assistant turn")
    if role == "assistant" and content.replies:
        raise BadRow("an assistant's turn holds a tool's reply", "move it to a turn of its own")
    content.check_speaker(role)
    if content.attachments:
        message[ATTACHMENTS] = content.attachments
    if content.reasoning:
        message["reasoning_content"] = content.reasoning
    if content.calls:
        message["tool_calls"] = content.calls
    if role == "assistant" and marks.get("weight", 1) and len(message) == 2 and not content.text.strip():
        raise BadRow("the assistant's turn is empty", "give it `content` or `tool_calls`")
    return [*content.replies, message | {key: as_text(fields[key], key) for key in _NAMES if key in fields} | marks]


def _marks(role: str, content: Content, fields: dict[str, Any]) -> dict[str, Any]:
    mark, learned = read_mark(fields), read_detail(fields, len(content.text))
    usual = role == "assistant" if mark is None else mark
    if content.other_marks - {usual}:
        raise BadRow("one of its calls or its reasoning is marked otherwise than the turn", "mark the whole turn")
    if learned is None and any(own not in (None, usual) for *_, own in content.pieces):
        learned = [(start, end) for start, end, own in content.pieces if (usual if own is None else own)]
    if learned is not None:
        mark = bool(learned) or (usual and bool(content.calls or content.reasoning))
    if mark is None:
        return {}
    return {"weight": int(mark)} | ({"learned": learned} if mark and learned is not None else {})
