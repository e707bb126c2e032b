"""Follows marks that a whole assistant turn cannot express: on a piece of a turn, or on another role's turn.

The pieces are found in the rendered chat by rendering it again with a marker at each of their ends.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace

from ft.engine.data.formats import Chat
from ft.engine.data.marks import Span
from ft.engine.data.messages import Message
from ft.engine.data.read.record import BadRow
from ft.engine.data.turns import MarkedText

# Unicode keeps these characters for a program's own use.
_ADD, _ADD_TO_END, _REMOVE, _END = "\ufdd0\ufdd1\ufdd2\ufdd3"
_MARKERS = re.compile("[\ufdd0-\ufdd3]")


def has_pieces(chat: Chat) -> bool:
    return any("learned" in each or (each.get("weight") and each["role"] != "assistant") for each in chat.messages)


def mark_pieces(chat: Chat, render: Callable[[Chat], list[MarkedText]], closing: str) -> list[MarkedText]:
    """`render` marks the assistant's turns. `closing` is what the template writes after a turn."""
    texts = render(chat)
    found = render(replace(chat, messages=[each | {"content": _with_markers(each)} for each in chat.messages]))
    if [_MARKERS.sub("", each.text) for each in found] != [each.text for each in texts]:
        raise BadRow("the chat template rewrites a turn of which only a piece is trained", "mark whole assistant turns")
    for each, marked in zip(texts, found, strict=True):
        each.follows_prompts = False
        for kind, start, end in _regions(marked.text):
            if kind == _REMOVE:
                each.spans = without_span(each.spans, start, end)
            elif each is texts[-1]:  # the others repeat the turns before theirs
                after = len(each.text) - len(each.text[end:].lstrip())
                is_closed = kind == _ADD_TO_END and closing and each.text.startswith(closing, after)
                each.spans = sorted([*each.spans, (start, after + len(closing) if is_closed else end)])
    return texts


def _with_markers(message: Message) -> str:
    text = message["content"]
    learned = message.get("learned", [(0, len(text))])
    if not message.get("weight"):
        return text
    spans, is_answer = learned, message["role"] == "assistant"
    if is_answer:
        spans = [(0, len(text))]
        for start, end in learned:
            spans = without_span(spans, start, end)
    # Templates trim a turn, so no marker may stand outside its white space.
    first, last, marked, at = len(text) - len(text.lstrip()), len(text.rstrip()), "", 0
    for start, end in spans:
        start, end = max(start, first, at), min(end, last)
        if start < end:
            marked += text[at:start] + (_REMOVE if is_answer else _ADD_TO_END if end == last else _ADD)
            marked, at = marked + text[start:end] + _END, end
    return marked + text[at:]


def _regions(text: str) -> Iterator[tuple[str, int, int]]:
    """Each marked region's kind, and its ends in the text without markers."""
    kind, start = "", 0
    for count, marker in enumerate(_MARKERS.finditer(text)):
        if marker[0] != _END:
            kind, start = marker[0], marker.start() - count
        elif kind:
            yield kind, start, marker.start() - count
            kind = ""


def without_span(spans: list[Span], start: int, end: int) -> list[Span]:
    halves = [half for first, last in spans for half in ((first, min(last, start)), (max(first, end), last))]
    return [(first, last) for first, last in halves if first < last]
