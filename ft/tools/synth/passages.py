"""Cuts documents into passages, at the largest breaks that they have."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ft.engine.data.read.inputs import Input, find_documents
from ft.engine.data.read.record import BadRow, Note
from ft.errors import Problem, UserError
from ft.recipes.schema import Source

LONGEST = 1000  # characters
_SHORTEST = 120
_HEADING = r"(?<=\n)(?=#{1,6} )"
_PARAGRAPH = r"(?<=\n\n)"
_SENTENCE = r"(?<=[.!?]\s)|(?<=[\u3002\uff01\uff1f])"
_BREAKS = tuple(map(re.compile, (_PARAGRAPH, _SENTENCE, r"(?<=\n)", r"(?<=\s)", "")))


@dataclass(frozen=True)
class Passage:
    source: str  # its file, from the documents' folder
    text: str


def read_passages(source: Source, note: Note) -> list[Passage]:
    """A document that cannot be read is named and left out. A passage that occurs again counts once."""
    inputs = find_documents(source, note)
    folder = Path(source.path)
    folder = folder if folder.is_dir() else Path(os.path.commonpath([each.folder for each in inputs]))
    passages: dict[str, Passage] = {}
    problems = []
    for each in inputs:
        if isinstance(text := _text_of(each, note), BadRow):
            problems.append(Problem(each.name, text.cause, text.fix))
            continue
        for piece in cut(text):
            passages.setdefault(" ".join(piece.split()), Passage(Path(each.name).relative_to(folder).as_posix(), piece))
    if not passages:
        raise UserError.of(problems) if problems else UserError(source.path, "there is no text here", "name documents")
    for problem in problems:
        note(f"{problem.where} is left out: {problem.cause}.")
    return list(passages.values())


def _text_of(document: Input, note: Note) -> str | BadRow:
    records = list(document.records(frozenset(), note))
    if len(records) == 1 and isinstance(fields := records[0].fields, BadRow):
        return fields
    if len(records) == 1 and isinstance(fields, dict) and list(fields) == ["text"]:
        return fields["text"]
    return BadRow("it holds rows, and is not a document", "end its name in .md to take it for one")


def cut(text: str) -> list[str]:
    """Every word of the text is in one passage. A heading begins a new one."""
    pieces: list[str] = []
    for section in re.split(_HEADING, text):
        for piece in _packed(section, 0):
            if pieces and _belong_together(pieces[-1], piece):
                pieces[-1] += piece
            else:
                pieces.append(piece)
    return [each.strip() for each in pieces if any(map(str.isalnum, each))]


def _belong_together(first: str, second: str) -> bool:
    """A title goes with what follows it, and the last few words of a section with what they follow."""
    if second.startswith("#"):
        return len(first) < _SHORTEST and all(line.startswith("#") for line in first.splitlines() if line)
    return min(len(first), len(second)) < _SHORTEST and len(first) + len(second) <= LONGEST + 2 * _SHORTEST


def _packed(text: str, level: int) -> Iterator[str]:
    """Joins the parts between breaks of this level while they fit, and cuts those that do not at the next."""
    current = ""
    for part in _BREAKS[level].split(text):
        if current and len(current) + len(part) > LONGEST:
            yield current
            current = ""
        if len(part) > LONGEST:
            yield from _packed(part, level + 1)
        else:
            current += part
    if current:
        yield current
