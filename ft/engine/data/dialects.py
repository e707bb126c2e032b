"""Makes sure that a template writes all that a chat holds.

Templates disagree on how a tool call is spelled, and many skip in silence what they do not know. So each new
outline of a chat is first rendered with a tag in every field, in each spelling, until all the tags come through.
"""

import itertools
import json
from dataclasses import dataclass
from typing import Any

from ft.engine.data.formats import Chat
from ft.engine.data.media import ATTACHMENTS, MARK
from ft.engine.data.messages import Message
from ft.engine.data.read.record import BadRow
from ft.engine.data.read.structure import REASONING_KEYS
from ft.engine.data.template import USE_CHATML, ChatTemplate
from ft.engine.data.turns import mark_turns

_MAX_OUTLINES = 10_000


@dataclass(frozen=True)
class Dialect:
    own_ids: bool = False  # some templates need an id of nine letters and digits on each call, and a name on its reply
    text_arguments: bool = False
    null_content: bool = False


_DIALECTS = [Dialect(*reversed(flags)) for flags in itertools.product((False, True), repeat=3)]


class ChatNormalizer:
    def __init__(self, template: ChatTemplate) -> None:
        self.template = template
        self._knows_developer = "developer" in template.source
        self._dialects: dict[Any, Dialect | BadRow] = {}

    def __call__(self, chat: Chat, turns: list[int]) -> Chat:
        """Rewrites the chat in the form that this template renders whole. Raises `BadRow` if there is none."""
        outline = (bool(chat.tools), tuple(turns), *map(_outline, chat.messages))
        if outline not in self._dialects:
            if len(self._dialects) >= _MAX_OUTLINES:
                self._dialects.clear()
            self._dialects[outline] = self._find_dialect(chat, turns)
        found = self._dialects[outline]
        if isinstance(found, BadRow):
            raise type(found)(found.cause, found.fix)
        return self._in_dialect(chat, found)

    def _find_dialect(self, chat: Chat, turns: list[int]) -> Dialect | BadRow:
        tagged, tags = _tagged(chat)
        problems = []
        for dialect in _DIALECTS:
            try:
                self._check(self._in_dialect(tagged, dialect), turns, tags)
                return dialect
            except BadRow as problem:
                problems.append(problem)
        # A spelling that renders and loses something says more about the template than one that fails.
        return next((each for each in problems if "drop the list" in each.cause), problems[0])

    def _check(self, chat: Chat, turns: list[int], tags: list["_Tag"]) -> None:
        texts = mark_turns(self.template, chat, turns)
        learned = "".join(each.text[start:end] for each in texts for start, end in each.spans)
        written = "".join(each.text for each in texts)
        for tag in tags:
            may_go = tag.what == "reasoning" and tag.turn not in turns  # inference drops past reasoning too
            if not may_go and tag.text not in (learned if tag.turn in turns else written):
                place = f" of message {tag.turn + 1}" if tag.turn is not None and tag.what != "system prompt" else ""
                raise BadRow(f"the chat template would drop the {tag.what}{place}", USE_CHATML)
            if learned.count(tag.text) and tag.turn not in turns:
                raise BadRow(f"the chat template mixes the {tag.what} into an assistant's turn", USE_CHATML)

    def _in_dialect(self, chat: Chat, dialect: Dialect) -> Chat:
        messages = []
        open_calls: list[tuple[Any, dict[str, Any]]] = []
        numbers = itertools.count(1)
        for message in chat.messages:
            if len(message) > 2 or dialect is not _DIALECTS[0] or message["role"] == "developer":
                message = {key: value for key, value in message.items() if key not in ("weight", "learned")}
                if message["role"] == "developer" and not self._knows_developer:
                    message["role"] = "system"
                if "reasoning_content" in message:
                    message |= dict.fromkeys(REASONING_KEYS, message["reasoning_content"])
                if calls := message.get("tool_calls"):
                    message["tool_calls"] = [_call_in_dialect(call, dialect, next(numbers)) for call in calls]
                    open_calls = [(call.get("id"), new) for call, new in zip(calls, message["tool_calls"], strict=True)]
                if dialect.own_ids and message["role"] == "tool" and open_calls:
                    ids = [given for given, _ in open_calls]
                    answered = ids.index(message["tool_call_id"]) if message.get("tool_call_id", 0) in ids else 0
                    _, call = open_calls.pop(answered)
                    message |= {"tool_call_id": call["id"], "name": call["function"]["name"]}
                if dialect.null_content and calls and not message["content"]:
                    message["content"] = None
            messages.append(message)
        return Chat(messages, chat.tools, chat.prompt_turns)


def _call_in_dialect(call: dict[str, Any], dialect: Dialect, number: int) -> dict[str, Any]:
    if dialect.own_ids:
        call = {**call, "id": f"call{number:05d}"}
    if dialect.text_arguments:
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False, default=str)
        call = {**call, "function": {**call["function"], "arguments": arguments}}
    return call


def _outline(message: Message) -> tuple[Any, ...]:
    """Summarises what a template is likely to branch on in a message."""
    content = message["content"]
    outline = (message["role"], bool(content), "</think>" in content)
    if len(message) == 2:
        return outline
    return *outline, *message, *(len(call.get("id", "")) == 9 for call in message.get("tool_calls", ()))


@dataclass(frozen=True)
class _Tag:
    text: str
    what: str
    turn: int | None


def _tagged(chat: Chat) -> tuple[Chat, list[_Tag]]:
    tags: list[_Tag] = []

    def tag(what: str, turn: int | None) -> str:
        tags.append(_Tag(f"fttag{len(tags)}x", what, turn))
        return tags[-1].text

    messages = []
    for turn, original in enumerate(chat.messages):
        message = dict(original)
        kinds = {"system": "system prompt", "developer": "system prompt", "tool": "tool reply"}
        what = kinds.get(message["role"], "text")
        if message["content"]:
            thinks = message["role"] == "assistant" and "</think>" in message["content"]
            message["content"] = (f"<think>{tag('reasoning', turn)}</think>" if thinks else "") + tag(what, turn)
        if ATTACHMENTS in message:
            message["content"] = MARK + message["content"]
        if "reasoning_content" in message:
            message["reasoning_content"] = tag("reasoning", turn)
        if "tool_calls" in message:
            message["tool_calls"] = [
                {**call, "function": {"name": call["function"]["name"], "arguments": {"key": tag("tool call", turn)}}}
                for call in message["tool_calls"]
            ]
        messages.append(message)
    tools = None
    if chat.tools:
        parameters = {"type": "object", "properties": {"key": {"type": "string", "description": "Any text."}}}
        function = {"name": tag("list of tools", None), "description": "Any tool.", "parameters": parameters}
        tools = [{"type": "function", "function": function}]
    return Chat(messages, tools, chat.prompt_turns), tags
