"""Gives each distinct picture its negative token id."""

import itertools
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image

from ft.engine.core.example import Example
from ft.engine.data.media import Attachment, Entry, Footprint, Media, content_digest
from ft.engine.data.pictures.picture import PICTURES, Picture, encoded, measure
from ft.engine.data.pictures.processor import Processor
from ft.engine.data.read.record import BadRow

_MOST_SIZES = 100_000
_SAMPLE_SIZE = 96, 64


class PictureTable(Media):
    """An entry lasts as long as something else holds it, so a server does not collect its clients' pictures."""

    kinds = (PICTURES,)
    part_type = Picture.part_type
    shortening_advice = "; a lower `model.max_image_pixels` shortens pictures"

    def __init__(self, processor: Processor) -> None:
        self.processor = processor
        self.chat_template = processor.own.chat_template
        self.placeholder = processor.placeholder
        self._tokens = itertools.count(-1, -1)
        self._by_token = weakref.WeakValueDictionary[int, Entry]()
        self._by_content = weakref.WeakValueDictionary[tuple[str, int | None], Entry]()
        self._sizes: dict[str, tuple[int, int]] = {}

    @property
    def key(self) -> object:
        return self.processor.files, self.processor.max_pixels, self.processor.token_id

    def empty_copy(self) -> "PictureTable":
        return PictureTable(self.processor)

    def save(self, folder: Path) -> None:
        self.processor.save(folder)

    def add(self, attachment: Attachment) -> Entry:
        return self._add(attachment, self.processor)

    def restore(self, content: Path | memoryview, name: str, digest: str, footprint: Footprint) -> Entry:
        return self._entry(Picture(content, name), digest, footprint, self.processor)

    def check_text(self, text: str, count: int) -> None:
        written = text.count(self.placeholder)
        if written < count:
            fix = "use the model's own chat template, and put pictures in the user's turns"
            raise BadRow(f"the chat template writes {written} of the row's {count} pictures", fix)
        feature = self.processor.own.tokenizer.convert_ids_to_tokens(self.processor.token_id)
        if written > count or (feature != self.placeholder and feature in text):
            cause = f"beside its pictures, the text spells `{self.placeholder if written > count else feature}`"
            raise BadRow(cause, "remove it, or set `data.control_tokens: text`")

    def place(self, tokens: np.ndarray, entries: Sequence[Entry]) -> None:
        counts = [entry.footprint.tokens for entry in entries]
        places = np.flatnonzero(tokens == self.processor.token_id)  # fewer, if the row is only a chat's beginning
        tokens[places] = np.repeat([entry.token for entry in entries], counts)[: len(places)]
        weakref.finalize(tokens, list(entries).clear)

    def found_in(self, tokens: np.ndarray) -> list[tuple[Entry, np.ndarray]]:
        found = []
        places = np.flatnonzero(tokens < 0)
        while len(places):
            entry = self._by_token[int(tokens[places[0]])]
            found.append((entry, places[: entry.footprint.tokens]))
            places = places[entry.footprint.tokens :]
        return found

    def decode_now(self, rows: Iterable[np.ndarray]) -> list[object]:
        return [entry.processor.tower_inputs(entry) for entry in self.entries_in(rows)]

    def model_ids(self, tokens: np.ndarray) -> np.ndarray:
        return np.where(tokens < 0, self.processor.token_id, tokens)

    def size_of(self, entry: Entry) -> str:
        return "{:,} x {:,} pixels".format(*entry.footprint.size)

    def with_sample(self, tokens: np.ndarray, number: int = 0) -> np.ndarray:
        noise = np.random.RandomState(number).randint(256, size=(4, 6, 3), dtype=np.uint8)
        picture = Picture(encoded(Image.fromarray(noise).resize(_SAMPLE_SIZE), "png"), "a picture to compare with")
        entry = self._add(picture, self.processor.limited(max(_SAMPLE_SIZE) ** 2))
        text = tokens - (tokens == self.processor.token_id)
        row = np.insert(text, 2, self.processor.ids(entry.footprint)).astype(np.int32)
        self.place(row, [entry])
        return row

    def adopted(self, example: Example, source: Media) -> Example:
        tokens = example.tokens
        supervised = example.supervised
        entries: list[Entry] = []
        for theirs, places in reversed(source.found_in(example.tokens)):
            footprint = self.processor.footprint(theirs.footprint.size)
            entries.append(self._entry(theirs.attachment, theirs.digest, footprint, self.processor))
            old, new = self._differing(theirs.processor.ids(theirs.footprint), self.processor.ids(footprint))
            start = places[0] - old.index(theirs.processor.token_id)
            end = start + len(old)
            new = [entries[-1].token if token == self.processor.token_id else token for token in new]
            tokens = np.concatenate([tokens[:start], np.array(new, np.int32), tokens[end:]])
            supervised = np.concatenate([supervised[:start], np.zeros(len(new), bool), supervised[end:]])
        if not entries:
            return example
        weakref.finalize(tokens, entries.clear)
        return replace(example, tokens=tokens, supervised=supervised)

    def _differing(self, old: list[int], new: list[int]) -> tuple[list[int], list[int]]:
        """Both without the marks that they begin and end with alike, which in a row may have merged with its text."""
        for edge in (0, -1):
            while old[edge] == new[edge] != self.processor.token_id:
                old.pop(edge)
                new.pop(edge)
        return old, new

    def _add(self, picture: Attachment, processor: Processor) -> Entry:
        data = picture.read()
        digest = content_digest(data)
        if len(self._sizes) > _MOST_SIZES:
            self._sizes.clear()
        self._sizes[digest] = size = self._sizes.get(digest) or measure(data, picture.name)
        return self._entry(picture, digest, processor.footprint(size), processor)

    def _entry(self, picture: Attachment, digest: str, footprint: Footprint, processor: Processor) -> Entry:
        key = digest, processor.max_pixels
        if not (entry := self._by_content.get(key)):
            entry = Entry(next(self._tokens), picture, digest, footprint, processor)
            self._by_content[key] = self._by_token[entry.token] = entry
        return entry
