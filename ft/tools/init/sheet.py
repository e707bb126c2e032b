"""A recipe as people write one: few keys, each with its reason beside it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any

import yaml

from ft.recipes.rules import OPEN_POINTS

_BARE = re.compile(r"[^\W\d]([\w./-]| (?=\w))*")
_NOT_TEXT = ("null", "true", "false", "yes", "no", "on", "off", "y", "n")
_COMMENTS_START_BY = 48


@dataclass
class Sheet:
    """From a dotted key to its value and comment. A value of None makes the line only a comment."""

    entries: dict[str, tuple[Any, str]] = field(default_factory=dict)
    open_points: list[str] = field(default_factory=list)  # what the user has to settle before a run

    def put(self, key: str, value: Any, comment: str = "") -> None:
        self.entries[key] = (value, comment)

    def values(self) -> dict[str, Any]:
        return yaml.safe_load("\n".join(self._body()))

    def text(self, heading: list[str], ending: Sequence[str] = ()) -> str:
        above, below = ([line and f"# {_one_line(line)}" for line in each] for each in (heading, ending))
        points = [f"  - {_written(point)}" for point in dict.fromkeys(self.open_points)]
        title = [f"{OPEN_POINTS}:  # `ft run` refuses the recipe until you have settled and deleted each line"]
        return "\n".join([*above, *(title + points if points else []), *self._body(), *below]) + "\n"

    def _body(self) -> list[str]:
        blocks: dict[str, list[tuple[str, str]]] = {}
        for key, (value, comment) in self.entries.items():
            block, _, name = key.partition(".")
            lines = blocks.setdefault(block, [(f"{block}:", "")] if name else [])
            start = f"  {name}:" if name else f"{block}:"
            lines.append(("  " * bool(name) if value is None else f"{start} {_written(value)}", comment))
        lines = [line for block in blocks.values() for line in block]
        width = max(len(code) for code, _ in lines if len(code) <= _COMMENTS_START_BY)
        return [
            f"{code.ljust(width) + '  ' if code.strip() else code}# {_one_line(comment)}" if comment else code
            for code, comment in lines
        ]


def _written(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_written(name)}: {_written(entry)}" for name, entry in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_written, value)) + "]"
    if isinstance(value, float):
        return f"{Decimal(repr(value)):f}"  # YAML 1.1 tools read 1e-3 as text
    if not isinstance(value, str):
        return "null" if value is None else str(value).lower()
    if _BARE.fullmatch(value) and value.lower() not in _NOT_TEXT:
        return value
    return yaml.safe_dump(value, default_style='"', allow_unicode=True, width=1 << 30).strip()


def _one_line(comment: str) -> str:
    """Column and file names stand in comments, and must not be able to end one."""
    return "".join(each if each.isprintable() else each.encode("unicode_escape").decode() for each in comment)
