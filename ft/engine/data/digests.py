"""The digests by which a row is known in splits, and in later runs. No tokenizer or template changes them.

Run folders store them, so a change to what is hashed is a change of format.
"""

import hashlib
import json
import re
import unicodedata
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from ft.engine.data.cells import Cells
from ft.engine.data.columns import Columns
from ft.engine.data.formats import Chat, Completion, Document, Row, Segments
from ft.engine.data.media import MARK, Entry
from ft.engine.data.messages import Message
from ft.engine.data.names import fold
from ft.engine.data.read.record import BadRow
from ft.engine.data.split import NO_GROUP
from ft.engine.data.turns import supervised_turns
from ft.engine.data.values import is_empty

_BETWEEN_TURNS = "\n\n"  # as between a system prompt and a prompt that has no template
_BETWEEN_NUMBERS = re.compile(r"(\d)\s+(?=\d)")
_SYSTEM_ROLES = ("system", "developer")


class Digests(NamedTuple):
    """One row of `RowDigests`, and the prompts of a chat's earlier answers, by how many answers stand before each."""

    prompt: int
    alias: int
    group: int
    is_piece: bool = False
    earlier: tuple[tuple[int, int], ...] = ()

    def of_piece(self, tokens: bytes) -> "Digests":
        return Digests(_hashed(tokens), self.alias, self.group, is_piece=True)


@dataclass(frozen=True)
class Digester:
    system: str | None  # the recipe's
    group_by: str | None
    has_environment: bool = False  # which is reset with the row's other columns, and completes the prompt

    def __call__(self, row: Row, columns: Columns, entries: Iterable[Entry], train_on: str) -> Digests:
        group = self._group(row)
        if isinstance(sample := row.samples[0], list):
            tokens = _hashed(b"".join(example.tokens.tobytes() for example in sample))
            return Digests(tokens, tokens, group)
        rest = list(dict.fromkeys(entry.digest for entry in entries))
        if self.has_environment:
            rest += [str(row.fields[name]) for name in sorted(columns.unused)]
        framed = _prompt_text(sample)
        bare = self._unframed(framed, row, columns)
        alias = _of_text(framed, rest)
        earlier = self._earlier_prompts(sample, train_on, rest) if isinstance(sample, Chat) else ()
        return Digests(alias if bare == framed else _of_text(bare, rest), alias, group, earlier=earlier)

    def _earlier_prompts(self, chat: Chat, train_on: str, rest: Sequence[str]) -> tuple[tuple[int, int], ...]:
        """For each learned answer but the last, the digest of a row that ends with it. No turn is hashed twice."""
        answers = [at for at, turn in enumerate(chat.messages) if turn["role"] == "assistant"]
        numbers: dict[int, int] = {}
        with suppress(BadRow):  # a prompt alone
            learned = set(supervised_turns(chat, train_on)) if len(answers) > 1 else set()
            numbers = {at: number for number, at in enumerate(answers[:-1]) if at and at in learned}
        found = []
        so_far = hashlib.blake2b(digest_size=8)
        last = ""
        for at, turn in enumerate(chat.messages[: max(numbers, default=-1) + 1]):
            if at in numbers:
                whole = so_far.copy()
                whole.update(_encoded("\1".join(["", *rest])))
                found.append((numbers[at], _as_number(whole.digest())))
            if (text := _turn_text(turn)) != self.system or at:
                digit = last if last.isdecimal() else ""  # a space between it and another counts
                text = _plain(digit + _BETWEEN_TURNS + text).removeprefix(digit)
                so_far.update(_encoded(text))
                last = text[-1:] or last
        return tuple(found)

    def _unframed(self, text: str, row: Row, columns: Columns) -> str:
        """Without what the recipe adds to the row: its system prompt, and the text around {column}s."""
        if self.system:
            text = text.removeprefix(self.system + _BETWEEN_TURNS)
        column = columns.roles.get("prompt")
        if column and column.written and column.written not in column.names:
            cells = (row.fields[name] for name in sorted(column.names.values()))
            filled = Cells(row.fields, columns, row.reading).value("prompt")
            text = text.replace(filled, _BETWEEN_TURNS.join(str(cell) for cell in cells if not is_empty(cell)), 1)
        return text

    def _group(self, row: Row) -> int:
        if not self.group_by:
            return NO_GROUP
        wanted = fold(self.group_by)
        value = next((value for name, value in row.fields.items() if fold(name) == wanted), None)
        # pandas writes 7 as 7.0 in a column that has an empty cell.
        return NO_GROUP if is_empty(value) else _of_text(str(value).removesuffix(".0"), ["group", wanted])


def _prompt_text(sample: Chat | Completion | Document | Segments) -> str:
    if isinstance(sample, Completion):
        return sample.prompt
    if not isinstance(sample, Chat):
        return sample.text
    turns = sample.messages[: sample.prompt_turns]
    if all(turn["role"] in _SYSTEM_ROLES for turn in turns):
        answers = [at for at, turn in enumerate(sample.messages) if turn["role"] == "assistant"]
        turns = sample.messages[: answers[-1] or None] if answers else sample.messages
    return _BETWEEN_TURNS.join(map(_turn_text, turns))


def _turn_text(turn: Message) -> str:
    calls: list[Any] = [call["function"] for call in turn.get("tool_calls", ())]  # without their ids
    return turn["content"].replace(MARK, "") + (json.dumps(calls, sort_keys=True, default=str) if calls else "")


def _of_text(text: str, rest: Sequence[str]) -> int:
    return _hashed(_encoded("\1".join([_plain(text), *rest])))


def _plain(text: str) -> str:
    """Case and white space do not count, but for a space between two numbers."""
    text = _BETWEEN_NUMBERS.sub("\\1\0", unicodedata.normalize("NFC", text.casefold()))
    return "".join(text.split())


def _encoded(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


def _hashed(content: bytes) -> int:
    return _as_number(hashlib.blake2b(content, digest_size=8).digest())


def _as_number(digest: bytes) -> int:
    return int.from_bytes(digest, "little", signed=True)
