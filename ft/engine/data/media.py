"""What a row can hold beside text, and the interface by which such an attachment becomes tokens.

A message lists its attachments under `ATTACHMENTS`, and its text has a `MARK` where each stands. Each distinct
attachment gets a negative token id, which stands in a row wherever the model gets one of its features. So whatever
compares, cuts or joins rows by their ids tells attachments apart, and need not know of them.
"""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np

from ft.engine.core.example import Example
from ft.engine.data.read.record import BadRow
from ft.errors import UserError

ATTACHMENTS = "attachments"
MARK = "\U0001fffe"  # Unicode keeps this character for a program's own use
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")
Messages = list[dict[str, Any]]
Part = dict[str, Any]


@dataclass(frozen=True)
class Attachment:
    """A file, or its bytes. It is never kept decoded."""

    kind: ClassVar[str]  # the name of its modality
    part_type: ClassVar[str]  # as chat templates and transformers' processors call it
    content: Path | bytes | memoryview = field(repr=False)
    name: str  # for messages

    def read(self) -> bytes:
        """Raises `BadRow`, as do the other methods."""
        raise NotImplementedError

    def decoded(self, data: bytes | None = None) -> Any:
        """As a processor takes it. `data` is what `read` gave, if the caller has that."""
        raise NotImplementedError

    def pixels(self) -> int:
        """How many it has, by its header alone."""
        raise NotImplementedError

    def preview(self) -> str:
        """A small copy, as a data URL."""
        raise NotImplementedError

    def data_url(self) -> str:
        """What the model is given, without loss."""
        raise NotImplementedError

    def openai_part(self, *, compact: bool = False) -> Part:
        """With `compact`, it is of a size that services accept."""
        raise NotImplementedError

    def transformers_part(self) -> Part:
        return {"type": self.part_type, self.part_type: self.decoded()}

    def refusal(self) -> BadRow:
        """For a model that does not take this kind."""
        raise NotImplementedError


class Footprint(NamedTuple):
    """What an attachment of some size is to the model."""

    size: tuple[int, ...]
    text: str  # takes the place of the template's placeholder
    tokens: int  # those of that text that get a feature
    columns: int  # of their grid, for a model with positions in three dimensions
    values: int  # in the tower's input


@dataclass(frozen=True, eq=False)
class Entry:
    """An attachment that has been checked and given its id."""

    token: int
    attachment: Attachment
    digest: str  # of its bytes
    footprint: Footprint
    processor: Any

    def decoded(self) -> Any:
        try:
            data = self.attachment.read()
            if content_digest(data) != self.digest:
                raise BadRow("this file has changed since the data was read", "put it back, or start again")
            return self.attachment.decoded(data)
        except BadRow as problem:
            raise UserError(self.attachment.name, problem.cause, problem.fix) from None


class Media:
    """Turns a model's attachments into tokens. This class stands for a model that takes only text, and is false."""

    kinds: tuple[str, ...] = ()
    chat_template: str | None = None  # the processor's, because the tokenizer's own may know only text
    part_type = ""  # of an attachment, in the messages that this template reads
    placeholder = ""  # what it writes for one
    shortening_advice = ""  # for a row with attachments that is too long

    def __bool__(self) -> bool:
        return bool(self.kinds)

    @property
    def key(self) -> object:
        """All that decides the tokens, for a cache."""
        return None

    def empty_copy(self) -> "Media":
        """One with the same settings, which gives out its own ids."""
        return self

    def save(self, folder: Path) -> None:
        """Writes the processor's files."""

    def add(self, attachment: Attachment) -> Entry:
        """Reads and checks an attachment, and raises `BadRow` if it cannot be used."""
        raise attachment.refusal()

    def restore(self, content: Path | memoryview, name: str, digest: str, footprint: Footprint) -> Entry:
        """`add` for one that was checked when the token cache was written."""
        raise NotImplementedError

    def check_text(self, text: str, count: int) -> None:
        """Raises `BadRow` unless a rendered chat has exactly `count` placeholders."""

    def place(self, tokens: np.ndarray, entries: Sequence[Entry]) -> None:
        """Writes the entries' ids over the processor's. The entries then last as long as the array."""

    def found_in(self, tokens: np.ndarray) -> list[tuple[Entry, np.ndarray]]:
        """Each attachment of a row in turn, with the places of its tokens."""
        return []

    def decode_now(self, rows: Iterable[np.ndarray]) -> list[object]:
        """Makes the tower's inputs for these rows on this thread. They serve for as long as the result is held."""
        return []

    def model_ids(self, tokens: np.ndarray) -> np.ndarray:
        """The row as the processor writes it."""
        return tokens

    def size_of(self, entry: Entry) -> str:
        """For people to read."""
        raise NotImplementedError

    def with_sample(self, tokens: np.ndarray, number: int = 0) -> np.ndarray:
        """Puts a small attachment of noise after the second token, for comparing two routes."""
        return tokens.astype(np.int32)

    def adopted(self, example: Example, source: "Media") -> Example:
        """The same row for this model, from the one whose media are `source`. It may have other tokens for each."""
        return example

    def entries_in(self, rows: Iterable[np.ndarray]) -> list[Entry]:
        return [entry for tokens in rows for entry, _ in self.found_in(tokens)] if self else []

    def whole_length(self, tokens: np.ndarray, length: int) -> int:
        """The greatest length, up to this one, that does not end inside an attachment."""
        cut = (int(places[0]) for _, places in self.found_in(tokens) if places[0] < length <= places[-1])
        return next(cut, length)


TEXT_ONLY = Media()


def content_digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def attachments_of(messages: Messages | str) -> list[Attachment]:
    return [] if isinstance(messages, str) else [own for each in messages for own in each.get(ATTACHMENTS, ())]


def filled(messages: Messages, attachments: Iterable[Attachment]) -> Messages:
    """Puts the attachments, in turn, where a message lists None."""
    rest = iter(attachments)
    return [
        each | {ATTACHMENTS: [own or next(rest) for own in each[ATTACHMENTS]]} if ATTACHMENTS in each else each
        for each in messages
    ]


def previews(attachments: Iterable[Attachment]) -> dict[str, list[str]]:
    """Small copies by kind, for the lines that a report shows."""
    found: dict[str, list[str]] = {}
    for each in attachments:
        found.setdefault(each.kind, []).append(each.preview())
    return found


def without_attachments(messages: Any) -> Any:
    """The text alone. What is not a list of messages stays as it is."""
    if not isinstance(messages, list):
        return messages
    return [_with_content(x, x["content"].replace(MARK, "")) if ATTACHMENTS in x else x for x in messages]


def in_parts(message: dict[str, Any], part_for: Callable[[Attachment], Part] | None = None) -> dict[str, Any]:
    """The message with a list of parts as its content. Without `part_for`, a part only marks an attachment's place."""
    first, *others = (message["content"] or "").split(MARK)
    parts = [{"type": "text", "text": first}]
    for attachment, text in zip(message.get(ATTACHMENTS, ()), others, strict=False):
        parts.append(part_for(attachment) if part_for else {"type": attachment.part_type})
        parts.append({"type": "text", "text": text})
    return _with_content(message, [part for part in parts if part.get("text") != ""])


def _with_content(message: dict[str, Any], content: Any) -> dict[str, Any]:
    return {key: value for key, value in message.items() if key != ATTACHMENTS} | {"content": content}
