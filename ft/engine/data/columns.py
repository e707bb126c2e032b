"""Decides which of a row's columns plays which role."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import yaml

from ft.engine.data.conditions import asked_columns, resolved, without_marks
from ft.engine.data.names import (
    CONTEXT,
    LIKELY_ANSWERS,
    PICTURE_ANSWERS,
    SERVICE_ANSWERS,
    SERVICE_PAIRS,
    SYNONYMS,
    fold,
    is_metadata,
)
from ft.engine.data.read.record import BadRow, Formula, FormulaError
from ft.engine.data.read.structure import conversation_in, fields_of, parsed
from ft.engine.data.values import as_label, is_empty, is_missing
from ft.errors import quoted, suggest
from ft.recipes.methods import ANSWERS, PAIRS, PROMPTS, RATED, MethodSpec, usual_method

Given = Mapping[Any, str | list[str]]  # as `data.columns`
_PLACEHOLDER = re.compile(r"\{\{([^{}]+)\}\}|\{([^{}]+)\}")
_JSON_STRING = re.compile(r'"(?:[^"\\]|\\.)*"')
_LOOKS_LIKE_A_NAME = re.compile(r"\w[\w .-]*")


@dataclass(frozen=True)
class Column:
    """Where a role's value comes from: one column, or text with {column}s in it."""

    written: str
    names: Mapping[str, str]  # from each name as written to the row's own spelling

    def value(self, fields: Mapping[str, Any], as_text: Callable[[Any, str], str]) -> Any:
        for name in self.names.values():
            if isinstance(fields[name], Formula):
                cause = f"`{name}` is the formula {quoted(str(fields[name]))}, and the file holds no value for it"
                raise BadRow(cause, "open the file in a spreadsheet program and save it; that stores the values")
            if isinstance(fields[name], FormulaError):
                raise BadRow(f"`{name}` holds the formula error {fields[name]}", "fix the formula")
        return self._value(fields, as_text)

    def _value(self, fields: Mapping[str, Any], as_text: Callable[[Any, str], str]) -> Any:
        if self.written in self.names:
            return fields[self.names[self.written]]
        if self._asked:
            filled = {name for name, own in self.names.items() if not is_empty(fields[own])}
            text = resolved(self.written, filled.__contains__)
            for name in set(self._asked) - self.names.keys():
                text = text.replace(f"{{{name}}}", "")
            return Column(text, self.names)._filled(fields, as_text)
        return self._filled(fields, as_text)

    def _filled(self, fields: Mapping[str, Any], as_text: Callable[[Any, str], str]) -> str:
        def fill(found: re.Match[str]) -> str:
            if found[1] and _LOOKS_LIKE_A_NAME.fullmatch(found[1]):
                return "{" + found[1] + "}"
            if found[2] not in self.names:
                return found[0]
            value = fields[self.names[found[2]]]
            text = "" if is_missing(value) else as_text(value, found[2])
            return self._spellings.get(found.start(), str)(text)

        return _PLACEHOLDER.sub(fill, self.written)

    @cached_property
    def _asked(self) -> list[str]:
        return asked_columns(self.written)

    @cached_property
    def _spellings(self) -> dict[int, Callable[[str], str]]:
        """For each placeholder that stands in JSON, by its place, how a cell's text is written there."""
        places = [found.span() for found in _PLACEHOLDER.finditer(self.written) if found[2] in self.names]
        text = self.written
        for start, end in places:  # digits are valid both inside a string and as a value
            text = text[:start] + "1" * (end - start) + text[end:]
        spellings: dict[int, Callable[[str], str]] = {}
        for opening in re.finditer(r"[{\[]", text):
            with suppress(ValueError):
                end = json.JSONDecoder(strict=False).raw_decode(text, opening.start())[1]
                strings = [found.span() for found in _JSON_STRING.finditer(text, opening.start(), end)]
                for start in (start for start, _ in places if strings and opening.start() < start < end):
                    is_quoted = any(first < start < last for first, last in strings)
                    spellings.setdefault(start, _in_json_string if is_quoted else _as_json_value)
        return spellings


@dataclass(frozen=True)
class ObjectColumn(Column):
    """Several columns as one JSON object. A value stays text, and a cell that is empty or left out is null."""

    keys: tuple[str, ...]

    @classmethod
    def find(cls, listed: list[str], names: list[str]) -> "ObjectColumn":
        found = {name: own for name in listed if (own := _own_name(name, names))}
        if not found:
            raise unknown_column(listed[0], names)
        return cls(f"[{', '.join(listed)}]", found, tuple(listed))

    def _value(self, fields: Mapping[str, Any], as_text: Callable[[Any, str], str]) -> str:
        cells = dict.fromkeys(self.keys) | {name: fields[own] for name, own in self.names.items()}
        texts = {name: None if is_empty(cell) else as_text(cell, name) for name, cell in cells.items()}
        return json.dumps(texts, ensure_ascii=False)


def _in_json_string(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]


def _as_json_value(text: str) -> str:
    """A cell that is JSON stays as written, an empty one is null, and any other is a string."""
    with suppress(ValueError, RecursionError):
        json.loads(text, parse_constant=int)  # `int` refuses NaN and Infinity
        return text
    return json.dumps(text or None, ensure_ascii=False)


@dataclass(frozen=True)
class Columns:
    """The column for each role. Some roles, such as `context` and `input_ids`, can only be detected."""

    roles: Mapping[str, Column]
    unused: tuple[str, ...]

    def __str__(self) -> str:
        return self._description

    @cached_property
    def _description(self) -> str:
        used = ", ".join(f"{role} <- {column.written}" for role, column in self.roles.items() if column.written)
        return f"{used} (unused: {', '.join(self.unused)})" if self.unused else used


def named_in(given: Given | None) -> frozenset[str]:
    """The folded names of the columns that `data.columns` may refer to."""
    written = [name for own in (given or {}).values() for name in ([own] if isinstance(own, str) else own)]
    in_templates = [found[2] for text in written for found in _PLACEHOLDER.finditer(text) if found[2]]
    return frozenset(map(fold, written + in_templates))


def map_columns(fields: Mapping[str, Any], given: Given | None, method: MethodSpec, path: str) -> Columns:
    """The recipe's roles, with any that are still needed detected among the other columns."""
    given = given or {}
    has_pictures = "images" in given or any(fold(name) in SYNONYMS["images"] for name in fields)
    roles = {
        role: find_column(written, list(fields), may_be_constant=has_pictures and role == "prompt")
        if isinstance(written, str)
        else ObjectColumn.find(written, list(fields))
        for role, written in given.items()
    }
    taken = {name for column in roles.values() for name in column.names.values()}
    free = {fold(name): name for name in reversed(list(fields)) if name not in taken}
    if len(free) + len(taken) < len(fields):
        clash = next(name for name in fields if name not in taken and free[fold(name)] != name)
        if not roles and not is_metadata(clash):
            raise BadRow(f"the columns `{free[fold(clash)]}` and `{clash}` have the same name", "rename one of them")

    def take(role: str, names: Sequence[str]) -> None:
        if role not in roles and (found := [name for name in names if name in free]):
            name = free.pop(found[0])
            roles[role] = Column(name, {name: name})

    if method.rows is ANSWERS and not roles and "input_ids" in free:
        for role in ("input_ids", "labels", "seq_lengths"):
            take(role, [role])
    else:
        chosen = set(roles) - {"system", "tools", "images", "history"}
        take("images", SYNONYMS["images"])
        if not chosen:
            _refuse_other_method(free, fields, method, path)
        if "images" in roles and _is_asked_by_picture(roles, free, fields, method, is_stated="images" in given):
            roles["prompt"], chosen = Column("", {}), chosen | {"prompt"}
            if method.rows is ANSWERS:
                take("completion", PICTURE_ANSWERS)
        try:
            shape = _shape(chosen | ({"completion"} & set(roles)), free, fields, method, path)
        except BadRow:
            if chosen or not (layout := _service_layout(free, fields, method)):
                raise
            shape = []
            for role, name in layout.items():
                take(role, [name])
        for role in shape:
            if role == "completion" and role not in roles:
                _refuse_several_answers(free, roles, path)
            take(role, SYNONYMS[role])
        if "prompt" in roles and "prompt" not in chosen:
            take("context", CONTEXT)
            take("history", ["history"])
        if "history" in roles and "prompt" not in roles:
            raise BadRow("only a `prompt` can have a `history`", "remove it from `data.columns`")
        if not {"text", "segments"} & set(roles):
            take("system", SYNONYMS["system"])
            take("tools", SYNONYMS["tools"])
        elif extra := {"system", "tools"} & set(roles):
            raise BadRow(f"plain text has no place for `{extra.pop()}`", "remove it from `data.columns`")
        elif not chosen and "text" in roles:
            _refuse_unused_answer(roles["text"].written, free, path)
    used = {name for column in roles.values() for name in column.names.values()}
    return Columns(roles, tuple(name for name in fields if name not in used))


def _is_asked_by_picture(
    roles: Mapping[str, Column], free: dict[str, str], fields: Mapping[str, Any], method: MethodSpec, *, is_stated: bool
) -> bool:
    """Whether the picture is the whole prompt. Unless the recipe says so, no column may be left that could be one."""
    if {"prompt", "messages", "text"} & set(roles) or {*SYNONYMS["prompt"], *SYNONYMS["messages"]} & set(free):
        return False
    if is_stated:
        return True
    judged = {name for role in ("chosen", "rejected", "label") for name in SYNONYMS[role] if method.rows.sides}
    others = [name for name in free if not is_metadata(name) and name not in (*judged, *SYNONYMS["system"])]
    has_picture = not any(is_empty(fields[name]) for name in roles["images"].names.values())
    return has_picture and len(others) <= 1 and set(others) <= set(PICTURE_ANSWERS)


def find_column(written: str, names: list[str], *, may_be_constant: bool) -> Column:
    """Beside a picture, one question may serve all rows. Its last character tells it from a misspelt name."""
    if own := _own_name(written, names):
        return Column(written, {written: own})
    found = {}
    optional = asked_columns(written)
    for name in [*optional, *(match[2] for match in _PLACEHOLDER.finditer(without_marks(written)) if match[2])]:
        if own := _own_name(name, names):
            found[name] = own
        elif _LOOKS_LIKE_A_NAME.fullmatch(name) and name not in optional:
            raise unknown_column(name, names)
    if not found and not (may_be_constant and written.rstrip().endswith(("?", ".", ":", "!"))):
        raise unknown_column(written, names)
    return Column(written, found)


def _own_name(name: str, names: list[str]) -> str | None:
    return name if name in names else next((own for own in names if fold(own) == fold(name)), None)


def unknown_column(name: str, names: list[str]) -> BadRow:
    return BadRow(f"`data.columns` names `{name}`, but the columns are: {', '.join(names)}", suggest(name, names))


def _shape(
    chosen: set[str], free: dict[str, str], fields: Mapping[str, Any], method: MethodSpec, path: str
) -> Sequence[str]:
    def present(role: str) -> bool:
        return role in chosen or any(name in free for name in SYNONYMS[role])

    fitting = [shape for shape in method.rows.shapes if chosen <= set(shape)]
    if not fitting:
        shapes = "; ".join(" + ".join(shape) for shape in method.rows.shapes)
        cause = f"`data.columns` gives {', '.join(sorted(chosen))}, which is not a row for `method: {method}`"
        raise BadRow(cause, f"change `method`, or give one of these sets of roles: {shapes}")
    for shape in fitting:
        if all(map(present, shape)):
            return shape
    shape = next((shape for shape in fitting if "prompt" in shape), fitting[0])
    guess = {role: free[name] for role in shape for name in reversed(SYNONYMS[role]) if name in free}
    rest = [name for name in fields if name not in guess.values()]
    rest = [name for name in rest if not is_metadata(name)]
    rest.sort(key=lambda name: fold(name) in LIKELY_ANSWERS)
    missing = [role for role in shape if not present(role)]
    guess = {role: guess.get(role) or (rest.pop(0) if rest else "COLUMN") for role in shape}
    if method.rows is ANSWERS and len(fields) == 1 and len(missing) == 2:
        guess = {"text": next(iter(fields))}
    cause = f"no column gives the {' or the '.join(missing)}; the columns are: {', '.join(fields) or 'none'}"
    raise BadRow(cause, _offer("add a header or column if one is missing, or say which is which", path, guess))


def _service_layout(free: dict[str, str], fields: Mapping[str, Any], method: MethodSpec) -> Mapping[str, str] | None:
    """The roles of a service's or another tool's row, by the folded names of its columns."""

    def fits(layout: Mapping[str, str]) -> bool:
        if not set(layout.values()) <= set(free):
            return False
        return "messages" not in layout or bool(conversation_in(parsed(fields[free[layout["messages"]]])))

    rows, pairs = method.rows, next(filter(fits, SERVICE_PAIRS), None)
    if rows is PAIRS:
        turns = parsed(fields[free["messages"]]) if "messages" in free else None
        has_candidates = isinstance(turns, list) and turns and "candidates" in fields_of(turns[-1])
        return {"messages": "messages"} if has_candidates else pairs
    if pairs:
        raise BadRow("these rows are preference pairs", f"add this line to the recipe:\nmethod: {usual_method(PAIRS)}")
    layout = next(filter(fits, SERVICE_ANSWERS), {})
    if rows is PROMPTS:
        return {role: name for role, name in layout.items() if role in ("messages", "prompt")}
    return layout if rows is ANSWERS else None


def _refuse_other_method(free: dict[str, str], fields: Mapping[str, Any], method: MethodSpec, path: str) -> None:
    def column(role: str) -> str | None:
        return next((free[name] for name in SYNONYMS[role] if name in free), None)

    otherwise = f"Or name the columns for `{method}` under `data.columns`."
    if method.rows in (ANSWERS, RATED) and column("chosen") and column("rejected"):
        fix = f"add this line to the recipe:\nmethod: {usual_method(PAIRS)}\n{otherwise}"
        raise BadRow("these rows are preference pairs", fix)
    label = column("label")
    is_rated = label and (column("completion") or column("messages")) and as_label(fields[label]) is not None
    if is_rated and method.rows is ANSWERS:
        cause = f"`{label}` marks these answers as good or bad, and `{method}` would learn the bad ones too"
        raise BadRow(cause, f"add this line to the recipe:\nmethod: {usual_method(RATED)}\n{otherwise}")


def _refuse_several_answers(free: dict[str, str], roles: Mapping[str, Column], path: str) -> None:
    answers = [free[name] for name in SYNONYMS["completion"] if name in free]
    if len(answers) > 1 and "completion" not in free:
        guess = {"prompt": roles["prompt"].written, "completion": answers[0]}
        candidates = " or ".join(f"`{name}`" for name in answers)
        raise BadRow(f"the answer could be {candidates}", _offer("say which", path, guess))


def _refuse_unused_answer(text: str, free: dict[str, str], path: str) -> None:
    others = [name for name in free.values() if not is_metadata(name)]
    if prompts := [name for name in others if fold(name) in SYNONYMS["prompt"]]:
        unused, guess = prompts[0], {"prompt": prompts[0], "completion": text}
    elif answers := [name for name in others if fold(name) in LIKELY_ANSWERS or len(free) == 1]:
        unused, guess = answers[0], {"prompt": text, "completion": answers[0]}
    else:
        return
    fix = _offer(f"to learn `{guess['completion']}` from `{guess['prompt']}`, write", path, guess)
    raise BadRow(f"the column `{unused}` would go unused", f"{fix}\nTo learn the text alone, map only `text`.")


def _offer(lead: str, path: str, roles: Mapping[str, str]) -> str:
    def flow(value: Any) -> str:
        return yaml.safe_dump([value], default_flow_style=True, sort_keys=False, allow_unicode=True, width=10**6)[1:-2]

    return f"{lead}:\ndata:\n  train: {flow(path)}\n  columns: {flow(dict(roles))}"
