"""What a data file holds, column by column. All of it is read, because files are often sorted."""

import re
from collections import Counter
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ft.engine.data.names import SYNONYMS, fold
from ft.engine.data.pictures.sources import PICTURE_TYPES, pictures_in
from ft.engine.data.read.folders import is_picture
from ft.engine.data.read.inputs import find_inputs
from ft.engine.data.read.record import BadRow, Note
from ft.engine.data.values import as_label, is_empty
from ft.errors import UserError
from ft.recipes.schema import Source

_MOST_LABELS = 1000
_LONGEST_LABEL = 80
_MOST_SHAPES = 100
_TRIED_AS_PICTURES = 20  # of a column's first values
_PICTURE_PART = re.compile(rf"""["']type["']:\s*["']({"|".join(PICTURE_TYPES)})["']|["']image/\w+["']""")


@dataclass
class ColumnSurvey:
    """`values` is None once the column is known to hold something other than labels."""

    filled: int = 0
    characters: int = 0
    with_letters: int = 0
    ending_in_digits: int = 0
    pictures: int = 0
    has_picture_parts: bool = False
    first: str | None = None
    varies: bool = False
    values: Counter[str] | None = field(default_factory=Counter)

    def add(self, value: Any, folder: Path) -> None:
        if is_empty(value):
            return
        self.pictures += self.filled < _TRIED_AS_PICTURES and _holds_pictures(value, folder)
        text = "picture" if self.is_pictures and not isinstance(value, str) else str(value).strip()
        self.has_picture_parts |= text[:1] in "[{" and bool(_PICTURE_PART.search(text))
        self.first = self.first or text
        self.varies |= text != self.first
        self.filled += 1
        self.characters += len(text)
        self.with_letters += any(map(str.isalpha, text))
        self.ending_in_digits += text.rstrip(".")[-1:].isdecimal()
        if self.values is not None:
            self.values[text] += 1
            if isinstance(value, list | dict) or len(text) > _LONGEST_LABEL or len(self.values) > _MOST_LABELS:
                self.values = None

    @property
    def mean_length(self) -> float:
        return self.characters / max(1, self.filled)

    @property
    def is_labels(self) -> bool:
        """A few short values that keep coming back."""
        return self.values is not None and 2 <= len(self.values) <= max(2, self.filled * 2 // 3)

    @property
    def is_pictures(self) -> bool:
        return 2 * self.pictures > min(self.filled, _TRIED_AS_PICTURES)

    @property
    def is_verdicts(self) -> bool:
        return bool(self.values) and all(as_label(value) is not None for value in self.values or ())

    @property
    def is_words(self) -> bool:
        return 2 * self.with_letters > self.filled


@dataclass
class Survey:
    """`shapes` has the first row with each set of columns."""

    path: str
    rows: int = 0
    columns: dict[str, ColumnSurvey] = field(default_factory=dict)
    shapes: dict[tuple[str, ...], dict[str, Any]] = field(default_factory=dict)

    @property
    def picture_column(self) -> str | None:
        named = (name for name, each in self.columns.items() if fold(name) in SYNONYMS["images"] and each.filled)
        return next(named, next((name for name, each in self.columns.items() if each.is_pictures), None))

    @property
    def has_pictures(self) -> bool:
        return bool(self.picture_column) or any(each.has_picture_parts for each in self.columns.values())

    def without(self, *columns: str) -> "Survey":
        def others(fields: dict[str, Any]) -> dict[str, Any]:
            return {name: value for name, value in fields.items() if name not in columns}

        shapes = {tuple(others(fields)): others(fields) for fields in self.shapes.values()}
        return replace(self, columns=others(self.columns), shapes=shapes)


def survey(source: Source, note: Note) -> Survey:
    found, first_problem = Survey(source.path), None
    for each in find_inputs(source, note):
        for record in each.records(frozenset(), note):
            if isinstance(record.fields, BadRow):
                problem = record.fields
                first_problem = first_problem or UserError(each.where(record.number), problem.cause, problem.fix)
                continue
            found.rows += 1
            if len(found.shapes) < _MOST_SHAPES:
                found.shapes.setdefault(tuple(record.fields), record.fields)
            for name, value in record.fields.items():
                found.columns.setdefault(name, ColumnSurvey()).add(value, each.folder)
    if not found.rows:
        raise first_problem or UserError(source.path, "there are no rows here", "check that the file is the right one")
    return found


def _holds_pictures(value: Any, folder: Path) -> bool:
    """Files that are there, data URLs, or bytes. A conversation's own pictures do not count."""
    first = value[0] if isinstance(value, list) else value
    if isinstance(first, dict) and not set(first) <= {"bytes", "path"}:
        return False
    try:
        contents = [each.content for each in pictures_in(value, folder)]
        return any(not isinstance(x, Path) or (is_picture(x) and x.is_file()) for x in contents)
    except (BadRow, OSError, ValueError):
        return False
