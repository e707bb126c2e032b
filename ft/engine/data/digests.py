"""The digests by which a row is known in splits, and in later runs. No tokenizer or template changes them.

Run folders store them, so a change to what is hashed is a change of format.
"""

import hashlib
import json
import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ft.engine.data.cells import Cells
from ft.engine.data.columns import Columns
from ft.engine.data.formats import Chat, Completion, Document, Row, Segments
from ft.engine.data.media import MARK, Entry
from ft.engine.data.messages import Message
from ft.engine.data.names import fold
from ft.engine.data.split import NO_GROUP
from ft.engine.data.values import is_empty

_BETWEEN_TURNS = "\n\n"  # as between a system prompt and a prompt that has no template
_BETWEEN_NUMBERS = re.compile(r"(\d)\s+(?=\d)")
_SYSTEM_ROLES = ("system", "developer")


class Digests(NamedTuple):
    """One row of `RowDigests`."""

    prompt: int
    alias: int
    group: int
    is_piece: bool = False

    def of_piece(self, tokens: bytes) -> "Digests":
        return Digests(_hashed(tokens), self.alias, self.group, is_piece=True)


@dataclass(frozen=True)
class Digester:
    system: str | None  # the recipe's
    group_by: str | None
    has_environment: bool = False  # which is reset with the row's other columns, and completes the prompt

    def __call__(self, row: Row, columns: Columns, entries: Iterable[Entry]) -> Digests:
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
        return Digests(alias if bare == framed else _of_text(bare, rest), alias, group)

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
    """Case and white space do not count, but for a space between two numbers."""
    text = _BETWEEN_NUMBERS.sub("\\1\0", unicodedata.normalize("NFC", text.casefold()))
    return _hashed("\1".join(["".join(text.split()), *rest]).encode(errors="surrogatepass"))


def _hashed(content: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest(), "little", signed=True)
