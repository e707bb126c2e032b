"""One row as a reader found it, and the limits that every reader keeps."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ft.errors import UserError

MAX_ROW_CHARS = 16 << 20
MAX_DOCUMENT_CHARS = 256 << 20
MAX_NESTING = 100
MAX_EXPANSION = 1000
EXPANSION_ALLOWANCE = 64 << 20  # bytes that any compressed file may hold, however small it is
CODE_FENCE = "```"
REMOVE_FENCE = "remove the code fence, which Markdown puts on a line before and after the data"

Note = Callable[[str], None]


class BadRow(Exception):
    """This row cannot be used. Others in its file may be fine."""

    def __init__(self, cause: str, fix: str = "") -> None:
        super().__init__(cause, fix)
        self.cause, self.fix = cause, fix


@dataclass(slots=True)
class Record:
    """A row's fields, or why it is bad. `number` counts from 1: the line of a text file, or else the row."""

    number: int
    fields: dict[str, Any] | BadRow


class WrittenFloat(float):
    """A JSON number that remembers its spelling, so that an answer of 1.50 is trained as 1.50."""

    text: str

    def __new__(cls, text: str) -> "WrittenFloat":
        number = super().__new__(cls, text)
        number.text = text
        return number


class Formula(str):
    """A spreadsheet's formula whose value was never stored."""

    __slots__ = ()


class FormulaError(str):
    """What a spreadsheet's formula gave in place of a value, such as #N/A."""

    __slots__ = ()


class Shown(str):
    """A cell's text for the model, where the file stores something else: a number, a date, or Windows line ends."""

    value: Any
    number_format: str
    remark: str  # how the text differs from what a spreadsheet shows

    @classmethod
    def of(cls, text: str, value: Any, number_format: str = "General", remark: str = "") -> "Shown":
        shown = cls(text)
        shown.value = value
        shown.number_format = number_format
        shown.remark = remark
        return shown


class WithoutNulls(dict[str, Any]):
    """An Arrow struct's entries that are not null. `names` are all that it has."""

    names: tuple[str, ...]


@dataclass
class Expansion:
    """Counts what a file of `stored` bytes has expanded to, and raises `error` once that is past the limit."""

    stored: int
    error: Exception
    expanded: int = 0

    def check(self, size: int) -> None:
        if expands_too_far(size, self.stored):
            raise self.error

    def add(self, size: int) -> None:
        self.expanded += size
        self.check(self.expanded)


def check_nesting(value: Any) -> None:
    level = [value]
    for _ in range(MAX_NESTING + 1):
        containers = [entry for entry in level if isinstance(entry, dict | list)]
        if not containers:
            return
        level = [child for entry in containers for child in (entry.values() if isinstance(entry, dict) else entry)]
    raise too_deep()


def too_deep() -> BadRow:
    return BadRow(f"the row is nested more than {MAX_NESTING} levels deep", "flatten it")


def too_large() -> BadRow:
    fix = "split it, or save the file with one row to a line"
    return BadRow(f"the row is larger than {MAX_ROW_CHARS >> 20} MB", fix)


def no_text(*, is_scan: bool) -> BadRow:
    if is_scan:
        return BadRow("it has only pictures and no text, like a scan", "give it a text layer with OCR, or remove it")
    return BadRow("it has no text", "remove it")


def check_document_size(path: Path, characters: int) -> None:
    if characters > MAX_DOCUMENT_CHARS:
        fix = "split it into several files, and name their folder"
        raise UserError(str(path), f"the document is larger than {MAX_DOCUMENT_CHARS >> 20} MB", fix)


def expands_too_far(expanded: int, stored: int) -> bool:
    return expanded > max(EXPANSION_ALLOWANCE, MAX_EXPANSION * stored)
