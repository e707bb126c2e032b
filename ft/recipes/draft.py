"""A recipe as it was written: plain values that remember where each one came from."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from ft.errors import Problem, UserError, quoted
from ft.recipes.schema import BARE_STRING
from ft.recipes.shape import Key, dotted, takes_boolean, takes_only_text

_MAX_BYTES = 1 << 20
_MAX_VALUES = 200_000  # aliases can multiply a small file, or loop
_MAX_DEPTH = 32
_NULLS = ("", "~", "null", "Null", "NULL")
_BOOLEANS = {"true": True, "false": False}
_BOOLEAN_WORDS = {"yes": True, "on": True, "no": False, "off": False}
_LIST_OF_NAMES = re.compile(r"\[[^{}]*\]")
_INTEGER = re.compile(r"[-+]?\d{1,30}(_\d{3})*", re.ASCII)
_FLOAT = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", re.ASCII)


@dataclass(frozen=True)
class Origin:
    """Where a value was written, and the folder that its paths are relative to."""

    name: str
    folder: Path
    line: int | None = None

    def __str__(self) -> str:
        return f"{self.name}:{self.line}" if self.line else self.name


@dataclass
class Draft:
    root: Origin
    values: dict[str, Any] = field(default_factory=dict)
    origins: dict[Key, Origin] = field(default_factory=dict)
    problems: list[tuple[Origin, Problem]] = field(default_factory=list)
    _built: int = 0

    @classmethod
    def from_file(cls, path: Path) -> "Draft":
        draft = cls(Origin(str(path), path.absolute().parent))
        node = compose(read_text(path), str(path))
        if not isinstance(node, yaml.MappingNode):
            fix = "a recipe needs at least these two lines:\nmodel: NAME\ndata: FILE"
            raise UserError(str(path), "this is not a YAML block of recipe keys", fix)
        draft.values = draft._build(node, (), draft.root, numbered=True)
        return draft

    @classmethod
    def from_mapping(cls, values: Mapping[str, Any]) -> "Draft":
        draft = cls(Origin("recipe", Path.cwd()))
        draft.values = {name: _expanded((name,), _plain(value)) for name, value in values.items()}
        return draft

    def get(self, *key: str | int) -> Any:
        """The value at a key, or None where it or a block above it is missing."""
        value: Any = self.values
        for part in key:
            if isinstance(value, dict):
                value = value.get(part)
            elif isinstance(value, list) and isinstance(part, int) and part < len(value):
                value = value[part]
            else:
                return None
        return value

    def origin(self, key: Key) -> Origin:
        known = (key[:length] for length in range(len(key), 0, -1) if key[:length] in self.origins)
        return self.origins.get(next(known, ()), self.root)

    def refuse(self, key: Key, cause: str, fix: str = "", origin: Origin | None = None) -> None:
        origin = origin or self.origin(key)
        self.problems.append((origin, Problem(f"{origin}: {dotted(key)}" if key else str(origin), cause, fix)))

    def override(self, text: str) -> None:
        """Apply one `dotted.key=value`."""
        origin = Origin(f"override {quoted(text)}", Path.cwd())
        if not (key := override_key(text)):
            self.refuse((), "this is not `key=value`", "write it like `train.max_steps=20`", origin)
            return
        self.origins = {known: place for known, place in self.origins.items() if known[: len(key)] != key}
        self._assign(key, self.override_value(key, text.partition("=")[2], origin), origin)

    def override_value(self, key: Key, written: str, origin: Origin) -> Any:
        # The shell has already unquoted it, so `data.system=Answer: yes or no` is text and not a block.
        is_quoted = len(written) > 1 and written[0] == written[-1] and written[0] in "\"'"
        lists_columns = key[-2:] == ("columns", "completion") and _LIST_OF_NAMES.fullmatch(written)
        if not (is_quoted or lists_columns) and (takes_only_text(key) or not written.startswith(("[", "{"))):
            return _scalar(written, key)
        try:
            node = compose(written, origin.name, numbered=False)
        except UserError as error:
            self.problems.append((origin, error.problems[0]))
            return self.get(*key)
        return self._build(node, key, origin, numbered=False) if node else None

    def _assign(self, key: Key, value: Any, origin: Origin) -> None:
        block: Any = self.values
        for depth, part in enumerate(key, start=1):
            if isinstance(block, list) != isinstance(part, int) or (isinstance(part, int) and part >= len(block)):
                fix = "a list's entries are numbered from 0, as in `data.train.0.weight=2`"
                self.refuse(key[:depth], "the recipe has no such entry", fix, origin)
                return
            if depth == len(key):
                block[part] = value
                self.origins[key] = origin
            elif isinstance(self.get(*key[:depth]), dict | list):
                block = block[part]
            else:
                was = self.get(*key[:depth])
                is_source = isinstance(was, str) and key[:2] in (("data", "train"), ("data", "eval"))
                block[part] = {"path": was} if is_source else {}
                self.origins.setdefault(key[:depth], origin)
                block = block[part]

    def _build(self, node: yaml.Node, key: Key, origin: Origin, *, numbered: bool) -> Any:
        self._built += 1
        if self._built > _MAX_VALUES or len(key) > _MAX_DEPTH:
            raise UserError(str(origin), "the recipe is nested or repeated without end", "check its `*aliases`")

        def child(part: str | int, marked: yaml.Node, value: yaml.Node) -> Any:
            place = Origin(origin.name, origin.folder, marked.start_mark.line + 1 if numbered else None)
            self.origins[(*key, part)] = place
            return _expanded((*key, part), self._build(value, (*key, part), place, numbered=numbered))

        if isinstance(node, yaml.SequenceNode):
            return [child(index, entry, entry) for index, entry in enumerate(node.value)]
        if isinstance(node, yaml.ScalarNode):
            return node.value if node.style else _scalar(node.value, key)
        block: dict[str, Any] = {}
        lines: dict[str, int] = {}
        for name_node, value_node in node.value:
            name, line = str(name_node.value), name_node.start_mark.line + 1
            if name == "<<" and isinstance(value_node, yaml.MappingNode):
                block = {**self._build(value_node, key, origin, numbered=numbered), **block}
                continue
            block[name] = child(name, name_node, value_node)
            if name in lines:
                self.refuse((*key, name), f"set twice, on line {lines[name]} and line {line}", "keep one of them")
            lines[name] = line
        return block


def override_key(text: str) -> Key:
    """The key that `dotted.key=value` sets. It is empty if the text has another form."""
    name, equals, written = text.partition("=")
    key: Key = tuple(int(part) if part.isdecimal() else part for part in re.split(r"[.\[\]]+", name.strip(" ]")))
    if not equals or "" in key or isinstance(key[0], int):
        return ()
    is_bare = len(key) == 1 and key[0] in BARE_STRING and not written.startswith("{")
    return (key[0], BARE_STRING[key[0]]) if is_bare else key


def _scalar(text: str, key: Key) -> Any:
    """An unquoted value, typed by what its key takes: `3e-4` is a number, but `system: 007` stays text."""
    if text in _NULLS:
        return None
    if takes_only_text(key):
        return text
    if text.lower() in _BOOLEANS:
        return _BOOLEANS[text.lower()]
    if text.lower() in _BOOLEAN_WORDS and takes_boolean(key):
        return _BOOLEAN_WORDS[text.lower()]
    if _INTEGER.fullmatch(text):
        return int(text)
    return float(text) if _FLOAT.fullmatch(text) else text


def _expanded(key: Key, value: Any) -> Any:
    if len(key) == 1 and key[0] in BARE_STRING and value is not None and not isinstance(value, dict):
        return {BARE_STRING[key[0]]: value}
    return value


def _plain(value: Any) -> Any:
    """A copy of a value given in Python, in the types that YAML would give."""
    if hasattr(value, "model_dump"):
        return value.model_dump(exclude_unset=True)
    if isinstance(value, Mapping):
        return {name: _plain(entry) for name, entry in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(entry) for entry in value]
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            content = file.read(_MAX_BYTES + 1)
    except OSError as error:
        cause = f"cannot read the recipe: {error.strerror}"
        raise UserError(str(path), cause, "give the path of a YAML file") from None
    if len(content) > _MAX_BYTES:
        raise UserError(str(path), "this is too large for a recipe (over 1 MB)", "name data files under `data:`")
    try:
        return content.decode("utf-16" if content[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}:{line}", "this is not UTF-8 text", "save the recipe as UTF-8") from None


def compose(text: str, name: str, *, numbered: bool = True) -> yaml.Node | None:
    try:
        return yaml.compose(text, Loader=yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        index = error.problem_mark.line if error.problem_mark else 0
        where = f"{name}:{index + 1}" if numbered else name
        if "'\\t'" in str(error.problem):
            raise UserError(where, "this line holds a tab where YAML needs spaces", "indent with spaces") from None
        opened = error.context_mark.line if error.context_mark else index
        context = f" ({error.context}, from line {opened + 1})" if opened != index else ""
        fix = "check the indentation, and put text that holds `:`, `#`, `{` or `[` in quotes"
        raise UserError(where, f"this is not valid YAML: {error.problem}{context}", fix) from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise UserError(f"{name}:{line}", "this line holds a control character", "remove it") from None
    except RecursionError:
        raise UserError(name, "the recipe is nested too deeply", "check its brackets") from None
