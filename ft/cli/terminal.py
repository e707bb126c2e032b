"""Writing to the terminal. Users' text stays text: no markup is read, and control characters are shown escaped."""

import json
import re
import shlex
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def plain(text: object, style: str = "") -> Text:
    return Text(_CONTROL.sub(lambda found: found[0].encode("unicode_escape").decode(), str(text)), style)


def near(path: Path) -> Path:
    """The path from the working folder, if it lies inside it."""
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path


def typed(path: Path) -> str:
    """The path as one word of a shell command."""
    text = str(near(path))
    return shlex.quote(f"./{text}" if text.startswith("-") else text)


def spent(tokens: Mapping[str, int] | None) -> str:
    """A sentence to append, if a server has counted any."""
    if not (tokens and any(tokens.values())):
        return ""
    return (
        f" The server counted {tokens['prompt_tokens']:,} prompt and {tokens['completion_tokens']:,} completion tokens."
    )


def new_console(*, stderr: bool = False) -> Console:
    """Where there is no terminal, lines are never wrapped, so that they can be searched."""
    stream = sys.stderr if stderr else sys.stdout
    if hasattr(stream, "reconfigure"):
        stream.reconfigure(errors="backslashreplace")
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False, width=None if stream.isatty() else 10_000)


def print_error(message: str) -> None:
    new_console(stderr=True).print(plain("error: ", "bold red") + plain(message), soft_wrap=True)


def print_table(console: Console, title: str, rows: Iterable[Sequence[object]]) -> None:
    """Aligned columns under a heading. The first column names the row."""
    table = Table.grid(padding=(0, 2))
    rows = list(rows)
    for index in range(max(map(len, rows)) + 1):
        table.add_column(overflow="fold", no_wrap=index == 1, style="cyan" if index == 1 else "")
    for row in rows:
        table.add_row("", *(cell if isinstance(cell, Text) else plain(cell) for cell in row))
    console.print(plain(title, "bold"))
    for line in console.render_lines(table, pad=False):
        text = Text.assemble(*((segment.text, segment.style or "") for segment in line))
        text.rstrip()
        console.print(text, soft_wrap=True)


@contextmanager
def only_json_on_stdout(active: bool) -> Iterator[None]:
    """Sends whatever a library prints to standard error."""
    with redirect_stdout(sys.stderr if active else sys.stdout):
        yield


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2))
