"""Tokenizes each distinct word once. Most words repeat, and a lookup is far cheaper than the tokenizer."""

import json
import re
from array import array
from collections.abc import Iterable, Iterator
from itertools import product
from typing import Any

# A word runs up to a space that follows a character other than white space.
_WORD = re.compile(r"\s*\S+(?:[^\S ]\s*\S*)*|\s+")
_MAX_WORDS = 300_000
_MAX_WORD_CHARS = 64
_LOCAL_STEPS = {"ByteLevel", "Split", "Digits", "NFC"}
_LOOKS_BACK = re.compile(r"\(\?<|(?<![\[\\])[\^$]|\\[bBAZzG]")
_KINDS_OF_CHARACTER = ("a", "Z", "7", "'", "'s", ".", ">", "_", "/", "é", "я", "語", "\u0301", "🙂", "€", "\x00")


def split_words(text: str) -> list[str]:
    return _WORD.findall(text)


def splits_at_words(backend: Any) -> bool:
    """Whether this tokenizer always cuts where `split_words` does, and treats each piece alike wherever it stands.

    That holds for the byte-level tokenizers of GPT-2, Llama 3 and Qwen, and not for SentencePiece ones.
    """
    steps = [step for part in (backend.normalizer, backend.pre_tokenizer) if part for step in _steps(part)]
    added = backend.get_added_tokens_decoder().values()
    if (
        not any(step["type"] == "ByteLevel" for step in steps)
        or any(step["type"] not in _LOCAL_STEPS or step.get("add_prefix_space") for step in steps)
        or any(_LOOKS_BACK.search(step.get("pattern", {}).get("Regex", "")) for step in steps)
        or any(token.lstrip or token.rstrip or token.single_word or " " in token.content for token in added)
        or getattr(backend.model, "dropout", None)
    ):
        return False
    pairs = product(_KINDS_OF_CHARACTER, (*_KINDS_OF_CHARACTER, " ", "\n", ""))
    cuts = ((len(left), backend.pre_tokenizer.pre_tokenize_str(f"{left} {right}")) for left, right in pairs)
    return all(any(start == place for _, (start, _) in pieces) for place, pieces in cuts)


def _steps(part: Any) -> Iterator[dict[str, Any]]:
    state = part if isinstance(part, dict) else json.loads(part.__getstate__())
    if state["type"] == "Sequence":
        for step in state.get("pretokenizers", state.get("normalizers", [])):
            yield from _steps(step)
    else:
        yield state


class WordCache:
    def __init__(self, backend: Any) -> None:
        self.backend = backend
        self.tokens: dict[str, bytes] = {}  # as int32
        self._too_long_to_keep: list[str] = []

    def learn(self, words: Iterable[str]) -> None:
        """Afterwards `tokens` has these words. It may have forgotten others."""
        for word in self._too_long_to_keep:
            del self.tokens[word]
        if len(self.tokens) > _MAX_WORDS:
            self.tokens.clear()
        new = list(set(words).difference(self.tokens))
        encodings = self.backend.encode_batch_fast(new, add_special_tokens=False)
        self.tokens.update(zip(new, (array("i", each.ids).tobytes() for each in encodings), strict=True))
        self._too_long_to_keep = [word for word in new if len(word) > _MAX_WORD_CHARS]
