"""From marked text to tokens. A token is supervised if any of its characters is."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from itertools import compress
from typing import Any

import numpy as np

from ft.engine.core.example import Example
from ft.engine.data.control import ControlTokens, is_escaped
from ft.engine.data.marks import Span
from ft.engine.data.media import TEXT_ONLY, Media
from ft.engine.data.turns import MarkedText

_BLOCK_CHARS = 1 << 18  # the tokenizer needs some 200 bytes for each character, so long text goes in blocks
_OVERLAP_CHARS = 256
_LONE_WORD = "\U0010fffd"  # merges with nothing. After it, SentencePiece puts no space before a text
_WORD_END = re.compile(r"\S(?=\s)")


class Encoder:
    def __init__(self, tokenizer: Any, control: ControlTokens | None = None, media: Media = TEXT_ONLY) -> None:
        self.tokenizer = tokenizer
        self.control = control or ControlTokens(tokenizer, "note")
        self.media = media
        self._backend = getattr(tokenizer, "backend_tokenizer", None)
        # These calls also clear any truncation and padding that was saved with the tokenizer.
        marked = tokenizer("a")["input_ids"]
        bare = self._ids("a")
        spaced = self._ids("a ")
        self._joins_spaces = self._ids("a a")[: len(spaced)] != spaced
        self.opening_ids: list[int] = marked[: marked.index(bare[0])] if bare and bare[0] in marked else []

    def __call__(self, texts: Sequence[MarkedText]) -> list[Example]:
        """The tokens of each text. No special token is added, but for the BOS that the media's processor would add."""
        return [
            self._with_attachments(example, text) for text, (example, _) in zip(texts, self._encode(texts), strict=True)
        ]

    def sequences(self, texts: Sequence[MarkedText]) -> list[list[Example]]:
        """The sequences of each text, in which the tokens before an answer are exactly those of its prompt alone.

        That is one sequence, unless the tokenizer merges across the end of a prompt. Such an answer is then tokenized
        apart from its prompt, in a sequence of its own.
        """
        for text in texts:
            if text.follows_prompts and self._joins_spaces:
                text.spans = [(self.prompt_end(text.text, start), end) for start, end in text.spans]
        found = []
        for text, (whole, doubtful) in zip(texts, self._encode(texts), strict=True):
            examples = self._apart(text, whole, doubtful) if doubtful and text.follows_prompts else [whole]
            found.append([self._with_attachments(each, text) for each in examples] if self.media else examples)
        return found

    def prompt_end(self, text: str, end: int) -> int:
        """A prompt's last space is left to the answer, if the tokenizer joins a space to the next word."""
        return end - (self._joins_spaces and end > 1 and text[end - 1] == " ")

    def opened(self, example: Example) -> Example:
        """With BOS in front, if the tokenizer uses one and the text lacks it."""
        opening = np.array(self.opening_ids, np.int32)
        if np.array_equal(example.tokens[: len(opening)], opening):
            return example
        supervised = np.concatenate([np.zeros(len(opening), bool), example.supervised])
        return Example(np.concatenate([opening, example.tokens]), supervised)

    def _with_attachments(self, example: Example, text: MarkedText) -> Example:
        if not self.media:
            return example
        example = self.opened(example)
        if text.entries:
            self.media.place(example.tokens, text.entries)
        return example

    def _encode(self, texts: Sequence[MarkedText]) -> Iterator[tuple[Example, list[Span]]]:
        """Each text's tokens, and the spans whose first characters may have changed the tokens before them."""
        if self._backend is None:
            yield from ((self._without_offsets(each), each.spans) for each in texts)
            return
        is_usual = [len(each.text) <= _BLOCK_CHARS and not is_escaped(each.text) for each in texts]
        usual = [each.text for each in compress(texts, is_usual)]
        encodings = iter(self._backend.encode_batch(usual, add_special_tokens=False))
        for each, is_in_batch in zip(texts, is_usual, strict=True):
            if is_in_batch:
                yield _marked(next(encodings), each)
            else:
                yield self._long(each, self.control.backend if is_escaped(each.text) else self._backend), each.spans

    def _tokens(self, text: str) -> np.ndarray:
        return next(self._encode([MarkedText(text, [])]))[0].tokens

    def _apart(self, marked: MarkedText, whole: Example, doubtful: list[Span]) -> list[Example]:
        examples = []
        spans = list(marked.spans)
        for start, end in doubtful:
            prompt = self._tokens(marked.text[:start])
            if np.array_equal(whole.tokens[: len(prompt)], prompt) and not whole.supervised[len(prompt) - 1]:
                continue
            spans.remove((start, end))
            word = self._tokens(_LONE_WORD)
            answer = self._tokens(_LONE_WORD + marked.text[start:end])
            is_kept = np.array_equal(answer[: len(word)], word)
            answer = answer[len(word) :] if is_kept else self._tokens(marked.text[start:end])
            examples.append(Example.of(prompt, answer.tolist()))
        if not examples:
            return [whole]
        return examples + [next(self._encode([MarkedText(marked.text, spans)]))[0]] * bool(spans)

    def _ids(self, text: str) -> list[int]:
        return self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]

    def _long(self, marked: MarkedText, backend: Any) -> Example:
        """Tokenizes text in overlapping blocks. Each block keeps the tokens that end inside it."""
        tokens = []
        supervised = []
        start = 0
        while start < len(marked.text):
            cut = _WORD_END.search(marked.text, start + _BLOCK_CHARS)
            end = cut.end() if cut else len(marked.text)
            first = max(0, start - _OVERLAP_CHARS)
            encoding = backend.encode(marked.text[first : end + _OVERLAP_CHARS], add_special_tokens=False)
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


def _marked(encoding: Any, marked: MarkedText) -> tuple[Example, list[Span]]:
    tokens = np.array(encoding.ids, dtype=np.int32)
    supervised = np.zeros(len(tokens), dtype=bool)
    indices = range(len(tokens))
    doubtful = []
    for start, end in marked.spans:
        first = bisect_right(indices, start, key=lambda index: encoding.token_to_chars(index)[1])
        # Offsets may leave out a token's spaces, so that a token of only spaces starts where it ends.
        last = bisect_left(indices, (end, end + 1), key=encoding.token_to_chars)
        supervised[first:last] = True
        # A token may span the start. A run of white space may also be split because a word follows it.
        last_start, last_end = encoding.token_to_chars(first - 1) if first else (0, 0)
        is_spanned = last_end != start or (first < last and encoding.token_to_chars(first)[0] < start)
        if is_spanned or (last_start >= start - 1 and marked.text[max(0, start - 2) : start].isspace()):
            doubtful.append((start, end))
    return Example(tokens, supervised), doubtful
