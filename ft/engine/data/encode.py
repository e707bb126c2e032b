"""From marked text to tokens. A token is supervised if any of its characters is."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from itertools import accumulate, chain, cycle
from typing import Any

import numpy as np

from ft.engine.data.example import Example
from ft.engine.data.turns import Marked
from ft.engine.data.words import WordCache, split_words, splits_at_words

_BLOCK_CHARS = 1 << 18  # the tokenizer needs some 200 bytes for each character, so long text goes in blocks
_OVERLAP_CHARS = 256
_WORD_END = re.compile(r"\S(?=\s)")


class Encoder:
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self._backend: Any = getattr(tokenizer, "backend_tokenizer", None)
        # These calls also clear any truncation and padding that was saved with the tokenizer.
        marked, bare = tokenizer("a")["input_ids"], self._ids("a")
        self.opening_ids: list[int] = marked[: marked.index(bare[0])] if bare and bare[0] in marked else []
        self._words = WordCache(self._backend) if self._backend and splits_at_words(self._backend) else None

    def __call__(self, texts: Sequence[Marked]) -> list[Example]:
        """The tokens of each text, with no special token added."""
        if self._backend is None:
            return [self._without_offsets(each) for each in texts]
        short = [each for each in texts if len(each.text) <= _BLOCK_CHARS]
        examples = iter(self._by_words(short, self._words) if self._words else self._whole(short))
        return [next(examples) if len(each.text) <= _BLOCK_CHARS else self._long(each) for each in texts]

    def _whole(self, texts: Sequence[Marked]) -> list[Example]:
        examples = []
        for marked, encoding in zip(texts, self._encodings([each.text for each in texts]), strict=True):
            spans = [(_first_after(encoding, start), _last_before(encoding, end)) for start, end in marked.spans]
            examples.append(_example(np.array(encoding.ids, dtype=np.int32), spans))
        return examples

    def _by_words(self, texts: Sequence[Marked], cache: WordCache) -> list[Example]:
        """Only a word in which a span starts or ends needs its tokens' offsets."""
        split = [split_words(each.text) for each in texts]
        cache.learn(chain.from_iterable(split))
        edges = [_edges(marked, words) for marked, words in zip(texts, split, strict=True)]
        cut = list({words[at] for words, own in zip(split, edges, strict=True) for at, inside in own if inside})
        encodings = dict(zip(cut, self._encodings(cut), strict=True))
        examples = []
        for words, own in zip(split, edges, strict=True):
            pieces = list(map(cache.tokens.__getitem__, words))
            indices = [
                sum(map(len, pieces[:at])) // 4 + (find(encodings[words[at]], inside) if inside else 0)
                for (at, inside), find in zip(own, cycle((_first_after, _last_before)))
            ]
            tokens = np.frombuffer(b"".join(pieces), dtype=np.int32)
            examples.append(_example(tokens, zip(indices[::2], indices[1::2], strict=True)))
        return examples

    def _encodings(self, texts: list[str]) -> list[Any]:
        return self._backend.encode_batch(texts, add_special_tokens=False)

    def _ids(self, text: str) -> list[int]:
        return self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]

    def _long(self, marked: Marked) -> Example:
        """Each block is tokenized with some text on both sides, and keeps the tokens that end inside it."""
        tokens, supervised, start = [], [], 0
        while start < len(marked.text):
            cut = _WORD_END.search(marked.text, start + _BLOCK_CHARS)
            end = cut.end() if cut else len(marked.text)
            first = max(0, start - _OVERLAP_CHARS)
            (encoding,) = self._encodings([marked.text[first : end + _OVERLAP_CHARS]])
            starts, ends = np.array(encoding.offsets, dtype=np.int64).reshape(-1, 2).T + first
            own = ((ends > start) | (start == 0)) & (ends <= end)
            inside = np.zeros(len(own), dtype=bool)
            for span_start, span_end in marked.spans:
                inside |= (ends > span_start) & ((starts < span_end) | (ends <= span_end))
            tokens.append(np.array(encoding.ids, dtype=np.int32)[own])
            supervised.append(inside[own])
            start = end
        return Example(np.concatenate(tokens), np.concatenate(supervised))

    def _without_offsets(self, marked: Marked) -> Example:
        """For tokenizers that do not say where a token came from: see how far each prefix's tokens agree."""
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


def _edges(marked: Marked, words: list[str]) -> list[tuple[int, int]]:
    """For the start and the end of each span: the word that it falls in, and how far into it."""
    starts = list(accumulate(map(len, words), initial=0))
    found = [(bisect_right(starts, edge) - 1, edge) for span in marked.spans for edge in span]
    return [(at, edge - starts[at]) for at, edge in found]


def _first_after(encoding: Any, start: int) -> int:
    """The index of the first token with a character at or after `start`."""
    return bisect_right(range(len(encoding)), start, key=lambda index: encoding.token_to_chars(index)[1])


def _last_before(encoding: Any, end: int) -> int:
    """One past the index of the last token with a character before `end`."""
    # Offsets may leave out a token's spaces, so that a token of only spaces starts where it ends.
    return bisect_left(range(len(encoding)), (end, end + 1), key=encoding.token_to_chars)


def _example(tokens: np.ndarray, spans: Iterable[tuple[int, int]]) -> Example:
    supervised = np.zeros(len(tokens), dtype=bool)
    for first, last in spans:
        supervised[first:last] = True
    return Example(tokens, supervised)
