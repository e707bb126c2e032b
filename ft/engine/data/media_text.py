"""Spells a chat's attachments out in its rendered text, as the model's processor would."""

import json
from dataclasses import replace
from importlib import resources
from os.path import commonprefix
from typing import Any

from ft.engine.data.media import Attachment, Entry, Media
from ft.engine.data.pieces import without_span
from ft.engine.data.turns import MarkedText


def spell_attachments(texts: list[MarkedText], attachments: list[Attachment], media: Media) -> list[MarkedText]:
    """The last text is the whole chat, and the others are beginnings of it."""
    if not attachments:
        return texts
    entries = list(map(media.add, attachments))
    media.check_text(texts[-1].text, len(entries))
    return [_spelled(each, media.placeholder, entries[: each.text.count(media.placeholder)]) for each in texts]


def parts_prelude(tokenizer: Any, media: Media) -> str:
    """Jinja with which a template for text writes an attachment as the tokenizer's present template does."""
    if not media:
        return ""
    written = media.placeholder
    if tokenizer.chat_template:
        text = {"type": "text", "text": "Why?"}
        chats = [[{"role": "user", "content": parts}] for parts in ([{"type": media.part_type}, text], [text])]
        with_one, without = (
            tokenizer.apply_chat_template(chat, tokenize=False).rpartition("Why?")[0] for chat in chats
        )
        own = with_one.removeprefix(commonprefix([with_one, without]))  # noqa: RUF071 (it is text)
        written = own if media.placeholder in own else written
    source = (resources.files("ft.engine.data") / "templates" / "parts_as_text.jinja").read_text(encoding="utf-8")
    return f"{{%- set attachment_text = {json.dumps(written, ensure_ascii=False)} -%}}\n{source}"


def _spelled(marked: MarkedText, placeholder: str, entries: list[Entry]) -> MarkedText:
    text, *after = marked.text.split(placeholder)
    spans = marked.spans
    for entry, rest in zip(entries, after, strict=True):
        start = len(text)
        growth = len(entry.footprint.text) - len(placeholder)
        spans = without_span(spans, start, start + len(placeholder))
        spans = [(first + growth, last + growth) if first > start else (first, last) for first, last in spans]
        text += entry.footprint.text + rest
    return replace(marked, text=text, spans=spans, entries=entries)
