"""From marked text to tokens. A token is supervised if any of its characters is."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from typing import Any

import numpy as np

from ft.engine.core.example import Example
from ft.engine.data.control import ControlTokens
from ft.engine.data.media import TEXT_ONLY, Media
from ft.engine.data.turns import MarkedText

_BLOCK_CHARS = 1 << 18  # the tokenizer needs some 200 bytes for each character, so long text goes in blocks
_OVERLAP_CHARS = 256
_WORD_END = re.compile(r"\S(?=\s)")


class Encoder:
    def __init__(self, tokenizer: Any, control_tokens: str = "note", media: Media = TEXT_ONLY) -> None:
        self.tokenizer = tokenizer
        self.control = ControlTokens(tokenizer, control_tokens)
        self.media = media
        self._backend = self.control.backend
        # These calls also clear any truncation and padding that was saved with the tokenizer.
        marked, bare = tokenizer("a")["input_ids"], self._ids("a")
        self.opening_ids: list[int] = marked[: marked.index(bare[0])] if bare and bare[0] in marked else []

    def __call__(self, texts: Sequence[MarkedText]) -> list[Example]:
        """The tokens of each text. No special token is added, but for the BOS that the media's processor would add."""
        examples = self._encode(texts)
        if self.media:
            examples = list(map(self.opened, examples))
            for example, text in zip(examples, texts, strict=True):
                if text.entries:
                    self.media.place(example.tokens, text.entries)
        return examples

    def opened(self, example: Example) -> Example:
        """With BOS in front, if the tokenizer uses one and the text lacks it."""
        opening = np.array(self.opening_ids, np.int32)
        if np.array_equal(example.tokens[: len(opening)], opening):
            return example
        supervised = np.concatenate([np.zeros(len(opening), bool), example.supervised])
        return Example(np.concatenate([opening, example.tokens]), supervised)

    def _encode(self, texts: Sequence[MarkedText]) -> list[Example]:
        if self._backend is None:
            return [self._without_offsets(each) for each in texts]
        short = [each.text for each in texts if len(each.text) <= _BLOCK_CHARS]
        encodings = iter(self._backend.encode_batch(short, add_special_tokens=False))
        return [_marked(next(encodings), x) if len(x.text) <= _BLOCK_CHARS else self._long(x) for x in texts]

    def _ids(self, text: str) -> list[int]:
        return self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]

    def _long(self, marked: MarkedText) -> Example:
        """Tokenizes long text in overlapping blocks. Each block keeps the tokens that end inside it."""
        tokens, supervised, start = [], [], 0
        while start < len(marked.text):
            cut = _WORD_END.search(marked.text, start + _BLOCK_CHARS)
            end = cut.end() if cut else len(marked.text)
            first = max(0, start - _OVERLAP_CHARS)
            encoding = self._backend.encode(marked.text[first : end + _OVERLAP_CHARS], add_special_tokens=False)
            starts, ends = np.array(encoding.offsets, dtype=np.int64).reshape(-1, 2).T + first
            own = ((ends > start) | (start == 0)) & (ends <= end)
            inside = np.zeros(len(own), dtype=bool)
            for span_start, span_end in marked.spans:
                inside |= (ends > span_start) & ((starts < span_end) | (ends <= span_end))
            tokens.append(np.array(encoding.ids, dtype=np.int32)[own])
            supervised.append(inside[own])
            start = end
        return Example(np.concatenate(tokens), np.concatenate(supervised))

    def _without_offsets(self, marked: MarkedText) -> Example:
        """Tokenizes without offsets, finding a span's ends by how far each prefix's tokens agree."""
        tokens = np.array(self._ids(marked.text), dtype=np.int32)
        supervised = np.zeros(len(tokens), dtype=bool)

        def agreeing(end: int) -> tuple[int, bool]:
            prefix = self._ids(marked.text[:end])
            pairs = enumerate(zip(prefix, tokens, strict=False))
            count = next((index for index, (one, other) in pairs if one != other), min(len(prefix), len(tokens)))
            return count, count < len(prefix)

        for start, end in marked.spans:
            last, straddles = agreeing(end)
            supervised[agreeing(start)[0] : last + straddles] = True
        return Example(tokens, supervised)


def _marked(encoding: Any, marked: MarkedText) -> Example:
    tokens = np.array(encoding.ids, dtype=np.int32)
    supervised = np.zeros(len(tokens), dtype=bool)
    indices = range(len(tokens))
    for start, end in marked.spans:
        first = bisect_right(indices, start, key=lambda index: encoding.token_to_chars(index)[1])
        # Offsets may leave out a token's spaces, so that a token of only spaces starts where it ends.
        last = bisect_left(indices, (end, end + 1), key=encoding.token_to_chars)
        supervised[first:last] = True
    return Example(tokens, supervised)
