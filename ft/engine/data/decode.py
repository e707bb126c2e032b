"""From tokens that a model wrote to text. It accepts any ids, and never changes text that fewer of them gave."""

import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import groupby
from typing import Any

from ft.engine.data.control import ControlTokens


class Decoder:
    def __init__(self, tokenizer: Any, control: ControlTokens) -> None:
        self.tokenizer = tokenizer
        self.control = control
        self._size = len(tokenizer)  # a model's embeddings may be padded beyond it
        # Tokens are decoded after a word, because SentencePiece drops the space before the first.
        self._word = tokenizer("a", add_special_tokens=False)["input_ids"]
        self._word_length = len(self._decode(self._word))

    def __call__(self, tokens: Sequence[int]) -> str:
        known = self.known(tokens)
        text = self._decode(self._word + known)[self._word_length :]
        if "\ufffd" in text and self._bytes:
            text = self._decode([*self._word, *self._with_whole_characters(known)])[self._word_length :]
        return text

    def known(self, tokens: Sequence[int]) -> list[int]:
        return [token for token in tokens if 0 <= token < self._size]

    def escaped(self, tokens: Sequence[int]) -> str:
        """The text, in which a control token that was spelled in ordinary tokens is escaped."""
        text = self(tokens)
        if not self.control.in_answers.search(text):
            return text
        runs = ((is_token, self(list(run))) for is_token, run in groupby(tokens, self._control_ids.__contains__))
        return "".join(run if is_token else self.control.escaped_answer(run) for is_token, run in runs)

    @cached_property
    def _control_ids(self) -> set[int]:
        added = self.tokenizer.get_added_vocab()
        return {token for text, token in added.items() if self.control.in_answers.search(text)}

    @cached_property
    def _bytes(self) -> dict[int, int]:
        """The byte of each of SentencePiece's byte tokens."""
        names = self.tokenizer.get_vocab().items()
        found = {token: int(name[3:5], 16) for name, token in names if re.fullmatch("<0x[0-9A-F]{2}>", name)}
        return found if len(found) == 256 else {}

    def _with_whole_characters(self, tokens: list[int]) -> Iterator[int]:
        """SentencePiece replaces a whole run of byte tokens if one is broken, its sound characters too."""
        token_of = {byte: token for token, byte in self._bytes.items()}
        for is_bytes, run in groupby(tokens, self._bytes.__contains__):
            if is_bytes:
                yield from map(
                    token_of.__getitem__, bytes(map(self._bytes.__getitem__, run)).decode(errors="replace").encode()
                )
            else:
                yield from run

    def _decode(self, tokens: list[int]) -> str:
        return self.tokenizer.decode(tokens, clean_up_tokenization_spaces=False)
