"""Spells a chat's attachments out in its rendered text, as the model's processor would."""

from dataclasses import replace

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
