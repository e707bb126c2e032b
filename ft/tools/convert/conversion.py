"""One file of another tool on its way to a recipe. It keeps count of the keys, so that none is dropped in silence."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from ft.errors import UserError, quoted
from ft.recipes.draft import Draft
from ft.recipes.foreign_keys import KEYS, Names
from ft.recipes.shape import Key
from ft.tools.init.files import path_from
from ft.tools.init.sheet import Sheet

# Blocks whose keys are accounted for one by one.
_BLOCKS = re.compile(r"((test_)?datasets|pretraining_dataset)(\.\d+(\.type)?)?|trl|lr_scheduler_kwargs|special_tokens")
_MISSING = object()


@dataclass
class Conversion:
    """Their keys have dots, as in `datasets.0.path`. `out` is the recipe to be written."""

    tool: str
    draft: Draft
    out: Path
    sheet: Sheet = field(default_factory=Sheet)
    not_needed: dict[str, str] = field(default_factory=dict)
    not_supported: dict[str, str] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    to_fill_in: list[str] = field(default_factory=list)
    files: dict[Path, str] = field(default_factory=dict)  # that the recipe needs beside it
    sources: dict[str, list[str]] = field(default_factory=dict)  # for each of our keys, theirs that it came from
    _read: list[str] = field(default_factory=list)

    @staticmethod
    def key(name: str) -> Key:
        return tuple(int(part) if part.isdecimal() else part for part in name.split("."))

    def get(self, name: str, kind: Any = Any, default: Any = None) -> Any:
        """The value of one of their keys, as this type."""
        if (value := self.draft.get(*self.key(name))) is None:
            return default
        self._read.append(name)
        try:
            return TypeAdapter(kind).validate_python(str(value) if kind is str and type(value) is int else value)
        except ValidationError as error:
            expected = error.errors()[0]["msg"].replace("Input should be", "give")
            raise self.error(name, f"{quoted(value)} is not valid here", expected) from None

    def flag(self, name: str, *, default: bool = False) -> bool:
        return self.get(name, bool, default)

    def names(self, name: str) -> list[str]:
        """A list, or text with commas."""
        value = self.get(name, list[str] | str, [])
        return [each.strip() for each in value.split(",") if each.strip()] if isinstance(value, str) else value

    def first(self, ours: str, kind: Any = Any, default: Any = None) -> Any:
        """The value of the first key that is set of those that stand for ours."""
        values = (self.get(name, kind, _MISSING) for name in KEYS[ours].of(self.tool))
        return next((value for value in values if value is not _MISSING), default)

    def copy(self, ours: str, kind: Any, default: Any = None) -> Any:
        """For a key that means the same here."""
        self.put(ours, value := self.first(ours, kind, default))
        return value

    def put(self, ours: str, value: Any, remark: str = "", *, also: tuple[str, ...] = ()) -> None:
        """Writes one of our keys, which accounts for those of theirs that stand for it and have been read."""
        if value is None:
            return
        theirs = (*KEYS.get(ours, Names()).of(self.tool), *also)
        given = [name for name in dict.fromkeys(self._read) if _is_among(name, theirs)]
        self.sources[ours] = given
        shown = ", ".join(dict.fromkeys(re.sub(r"\.\d+", "", name) for name in given))
        origin = f"from {shown}" if given else "" if remark else f"{self.tool}'s default"
        self.sheet.put(ours, value, "; ".join(filter(None, [origin, remark])))

    def value(self, ours: str) -> Any:
        return self.sheet.entries.get(ours, (None,))[0]

    def skip(self, name: str, why: str) -> None:
        if self.draft.get(*self.key(name)) is not None:
            self.not_needed[name] = why

    def lacks(self, name: str, instead: str = "", *, changes_learning: bool = True) -> None:
        """Lists a key that ft does not support, or not with this value. `instead` says what the recipe does."""
        self.not_supported[name] = instead
        if changes_learning:
            value = self.draft.get(*self.key(name))
            is_plain = isinstance(value, str | int | float) and not re.search("token$|key$|secret", name)
            given = f"{name}: {str(value).lower() if isinstance(value, bool) else value}"[:80] if is_plain else name
            cause = f"{self.draft.origin(self.key(name))}: `{given}` is not supported"
            self.leave_open(cause, instead or "the run would go without it")

    def leave_open(self, cause: str, result: str) -> None:
        """For whatever would make the recipe learn something else. `ft run` refuses it until that is settled."""
        self.warn(cause, result)
        self.sheet.open_points.append(f"{cause}; {result}")

    def warn(self, cause: str, result: str) -> None:
        self.warnings.append(f"{cause}; {result}.")

    def error(self, name: str, cause: str, fix: str = "") -> UserError:
        return UserError(f"{self.draft.origin(self.key(name))}: {name}", cause, fix)

    def find(self, written: str) -> Path | None:
        """Their paths start at the working folder. That is often the file's own, or one above it."""
        folder = self.draft.root.folder
        paths = (each / os.path.expanduser(written) for each in (Path.cwd(), folder, *folder.parents[:2]))  # noqa: PTH111
        return next((Path(os.path.normpath(each)) for each in paths if os.path.exists(each)), None)  # noqa: PTH110

    def path(self, written: str) -> str:
        """A path or a Hub name as the recipe has to say it."""
        if found := self.find(written):
            return path_from(self.out, str(found))
        if self.is_hub_name(written):
            return written
        if not re.search(r"[*?]", written):
            self.to_fill_in.append(f"{written} is not here. Put it there, or change its path in the recipe.")
        return self.new_path(written)

    @staticmethod
    def is_hub_name(written: str) -> bool:
        return bool(re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", written)) and not re.search(r"\.[a-z]{2,7}$", written)

    def new_path(self, written: str) -> str:
        return (
            written
            if written.startswith(("~", "/")) or "://" in written
            else path_from(self.out, str(Path(written).absolute()))
        )

    def beside(self, ending: str, text: str) -> str:
        """Adds a file that the recipe needs, and returns its name."""
        self.files[path := self.out.with_name(f"{self.out.stem}.{ending}")] = text
        return path.name

    def unaccounted(self) -> list[tuple[str, Any]]:
        done = {*self.not_needed, *self.not_supported, *(name for names in self.sources.values() for name in names)}
        return list(_leaves(self.draft.values, "", done))


def _is_among(name: str, patterns: tuple[str, ...]) -> bool:
    plain = re.sub(r"\.\d+", "", name)
    return any(plain == each or plain.startswith(f"{each}.") or name == each for each in patterns)


def _leaves(block: Any, prefix: str, done: set[str]) -> Iterator[tuple[str, Any]]:
    for part, value in block.items() if isinstance(block, dict) else enumerate(block):
        if (name := f"{prefix}{part}") in done:
            continue
        if value and isinstance(value, dict | list) and _BLOCKS.fullmatch(name):
            yield from _leaves(value, f"{name}.", done)
        else:
            yield name, value
