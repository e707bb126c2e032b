"""`data.control_tokens`: what becomes of a special token's spelling inside a row's own text.

A spelling that is to stay text gets `_BREAK` after its first character, so that the tokenizer finds no token there.
"""

import json
import re
from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import cached_property
from itertools import groupby
from typing import Any, TypeVar

from ft.engine.data.formats import Chat, Completion, Document
from ft.engine.data.read.record import BadRow
from ft.engine.data.reading import Reading

Value = TypeVar("Value")
_BREAK = "\ufdd4\ufdef"  # Unicode keeps these for a program's own use


def is_escaped(text: str) -> bool:
    return _BREAK in text


def restored(text: str) -> str:
    return text.replace(_BREAK, "")


class ControlTokens:
    """Under `auto`, `turn_tokens` stay text in every message, and `stop_tokens` in the assistant's."""

    def __init__(
        self, tokenizer: Any, mode: str, turn_tokens: Collection[str] = (), stop_tokens: Collection[str] = ()
    ) -> None:
        self.tokenizer = tokenizer
        self.mode = mode
        special = (token.content for token in tokenizer.added_tokens_decoder.values() if token.special)
        self._tokens = {*special, *tokenizer.all_special_tokens, *turn_tokens}
        self._any = _pattern(self._tokens)
        self._in_messages = _pattern(turn_tokens) if mode == "auto" else self._any
        self.in_answers = _pattern([] if mode == "note" else {*turn_tokens, *stop_tokens})
        self.in_answers = self._any if mode in ("text", "error") else self.in_answers
        self._checked: set[str] = set()

    @cached_property
    def backend(self) -> Any:
        """A copy of the fast tokenizer that removes `_BREAK` once it has looked for added tokens."""
        if not hasattr(self.tokenizer, "backend_tokenizer"):
            cause = "only a fast tokenizer can write a special token's spelling as ordinary characters"
            raise BadRow(cause, "remove it from the text, or set `data.control_tokens: note`")
        from tokenizers import Tokenizer, normalizers

        settings = json.loads(self.tokenizer.backend_tokenizer.to_str()) | {"truncation": None, "padding": None}
        for token in settings["added_tokens"]:
            token["normalized"] &= token["content"] not in self._tokens
        copy = Tokenizer.from_str(json.dumps(settings))
        steps = [normalizers.Replace(_BREAK, ""), copy.normalizer]
        copy.normalizer = normalizers.Sequence([step for step in steps if step is not None])
        return copy

    def spelled_in(self, value: Any) -> list[str]:
        return list(dict.fromkeys(token for text in _texts(value) for token in self._any.findall(text)))

    def escaped(self, sample: Value, reading: Reading | None = None) -> Value:
        """The sample as it is to be rendered. A training row has a `reading`, and under `error` raises `BadRow`."""
        if not (found := self.spelled_in(sample)):
            return sample
        if reading and self.mode == "error":
            fix = "remove it, or set `data.control_tokens` to `auto`, `text` or `note`"
            raise BadRow(f"the text spells the special token `{found[0]}`", fix)
        if self.mode != "note" and (self.mode != "auto" or isinstance(sample, Chat)):
            sample = self._escaped(sample, self._in_messages)
        if reading and self.mode != "text":
            kept = self.spelled_in(sample)
            advice = "is read as that special token; `data.control_tokens: text` makes it ordinary characters"
            for token in found:
                reading.remark(f"the text spells `{token}`, which {advice if token in kept else 'stays text'}")
        return sample

    def escaped_answer(self, text: str) -> str:
        """For what a model spelled in ordinary tokens, so that it is not taken for the template's markup."""
        return self.in_answers.sub(lambda found: found[0][0] + _BREAK + found[0][1:], text)

    def _escaped(self, value: Any, pattern: re.Pattern[str]) -> Any:
        match value:
            case str():
                while pattern.search(value):  # one spelling may stand inside another
                    value = pattern.sub(self._broken, value)
                return value
            case dict():
                pattern = self.in_answers if value.get("role") == "assistant" else pattern
                return {self._escaped(key, pattern): self._escaped(entry, pattern) for key, entry in value.items()}
            case list():
                return [self._escaped(entry, pattern) for entry in value]
            case Chat():
                messages = self._escaped(value.messages, pattern)
                return replace(value, messages=messages, tools=self._escaped(value.tools, pattern))
            case Completion():
                return Completion(self._escaped(value.prompt, pattern), self._escaped(value.completion, pattern))
            case Document():
                return Document(self._escaped(value.text, pattern))
        return value

    def _broken(self, found: re.Match[str]) -> str:
        token = found[0]
        broken = token[0] + _BREAK + token[1:]
        if token not in self._checked:
            if self.backend.token_to_id(token) in self.backend.encode(broken, add_special_tokens=False).ids:
                raise BadRow(f"this tokenizer cannot write `{token}` as ordinary characters", "remove it from the text")
            self._checked.add(token)
        return broken


def _pattern(tokens: Collection[str]) -> re.Pattern[str]:
    """Some tokenizers have thousands, so they are grouped by how they begin."""
    groups = groupby(sorted(filter(str.strip, tokens), reverse=True), key=lambda token: token[:3])
    patterns = [f"{re.escape(start)}(?:{'|'.join(re.escape(x[3:]) for x in group)})" for start, group in groups]
    return re.compile("|".join(patterns) or "(?!)")


def _texts(sample: Any) -> Iterator[str]:
    waiting = [sample]
    while waiting:
        match value := waiting.pop():
            case str():
                yield value
            case dict():
                waiting += [*value.values(), *value]
            case list():
                waiting += value
            case Chat():
                waiting += [value.tools, *(each if len(each) > 2 else each["content"] for each in value.messages)]
            case Completion():
                waiting += [value.prompt, value.completion]
            case Document():
                waiting.append(value.text)
