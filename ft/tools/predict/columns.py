"""Which columns of a file make its prompts. For a run, only those count that had a role in its training."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from ft.engine.core.task import Task
from ft.engine.data.columns import Column, Columns, find_column, map_columns
from ft.engine.data.names import KNOWN_COLUMNS, SYNONYMS, fold, is_metadata
from ft.engine.data.read.record import BadRow
from ft.recipes.methods import PROMPTS, usual_method

Fields = Mapping[str, Any]
Layout = dict[str, str]  # from role to column, as in `Task.columns`
_PROMPT = ("prompt", "messages")
_ADDED = ("context", "history", "system", "tools")  # to the prompt


@dataclass(frozen=True)
class PromptColumns:
    task: Task
    replaces_system: bool = False  # the command gives a system prompt, so no column does

    @property
    def layouts(self) -> list[Layout]:
        """The roles that made the run's prompts, with the fullest first. Plain text is a prompt to continue."""
        roles = {*_PROMPT, *_ADDED, "images"} - ({"system"} if self.replaces_system else set())
        renamed = ({"prompt" if role == "text" else role: x for role, x in each.items()} for each in self.task.columns)
        kept = ({role: written for role, written in each.items() if role in roles} for each in renamed)
        return sorted(kept, key=len, reverse=True)

    def find(self, fields: Fields) -> Columns:
        """Raises `BadRow` if the row lacks a column that the run's prompts had."""
        if not self.task.columns:
            return self.with_own_additions(fields, _detected(fields))
        layouts = self.layouts + [self._with_stand_ins(fields, layout) for layout in self.layouts]
        for layout in layouts:
            if layout.keys() & _PROMPT and not self._missing(fields, layout):
                return _columns(fields, _found(fields, layout))
        missing = (each for each in self._missing(fields, layouts[-1]).items() if each[0] != "messages")
        role, written = next(missing, ("prompt", "prompt"))
        fix = f"give the columns of {written!r}" if "{" in written else f"name it `{written}`"
        fix += ", or give `--system`" * (role == "system")
        raise BadRow(f"no column gives the {role}; the columns are: {', '.join(fields) or 'none'}", fix)

    def is_expected(self, columns: Columns) -> bool:
        """Whether the prompt's column is the run's own, or has its role's name."""
        role = next(role for role in _PROMPT if role in columns.roles)
        return columns.roles[role].written in (role, *(layout.get(role) for layout in self.layouts))

    def with_own_additions(self, fields: Fields, detected: Columns) -> Columns:
        """Replaces what was detected beside the prompt with the run's own columns for those roles."""
        dropped: Iterable[str] = _ADDED if self.task.columns else ["system"] * self.replaces_system
        roles = {role: column for role, column in detected.roles.items() if role not in dropped}
        for layout in self.layouts:
            roles = _found(fields, {role: layout[role] for role in _ADDED if role in layout}) | roles
        return _columns(fields, roles)

    def _missing(self, fields: Fields, layout: Layout) -> Layout:
        """A system prompt or tools that all training rows shared need no column."""
        shared = {"system": self.task.system, "tools": self.task.tools}
        found = _found(fields, layout)
        return {role: written for role, written in layout.items() if role not in found and not shared.get(role)}

    def _with_stand_ins(self, fields: Fields, layout: Layout) -> Layout:
        """Puts a column in the place of one that is missing, where there can be no doubt which is meant."""
        named = {fold(name): name for name in fields}
        missing = self._missing(fields, layout)
        images = next((named[name] for name in SYNONYMS["images"] if name in named), None)
        if images and ("images" in missing or "images" not in layout):
            layout = layout | {"images": images}
        if layout.keys() & _PROMPT and not missing.keys() & _PROMPT:
            return layout
        rest = {role: written for role, written in layout.items() if role not in _PROMPT}
        if "messages" in named:
            return {"messages": named["messages"]} | {role: x for role, x in rest.items() if _found(fields, {role: x})}
        others = [name for name in fields if name not in rest.values()]
        candidates = [named["prompt"]] if "prompt" in named else _prompt_candidates(others, layout.get("prompt"))
        if len(candidates) == 1:
            return rest | {"prompt": candidates[0]}
        is_asked_by_picture = images and self.task.question is not None and set(map(fold, others)) <= {"label"}
        return rest | {"prompt": str(self.task.question)} if is_asked_by_picture else layout


def _prompt_candidates(names: list[str], own: str | None) -> list[str]:
    """`own` is the run's column of prompts. A run on chats had none, so there the usual names count."""
    if own is not None:
        return names if len(names) == 1 and "{" not in own and fold(names[0]) != "label" else []
    names = [name for name in names if not is_metadata(name)]
    if len(names) > 1 and all(fold(name) in KNOWN_COLUMNS for name in names):
        return [name for name in names if fold(name) in (*SYNONYMS["prompt"], *SYNONYMS["messages"], "text")]
    return [name for name in names if fold(name) != "label"] if len(names) == 1 else []


def _detected(fields: Fields) -> Columns:
    """As in training; or else the one column that holds text."""
    texts = [name for name in fields if fold(name) in SYNONYMS["text"]]
    texts = texts or [name for name in fields if not is_metadata(name)]
    for given in [{}, *({"prompt": name} for name in texts if len(texts) == 1)]:
        with suppress(BadRow):
            return map_columns(fields, given, usual_method(PROMPTS), "")
    raise BadRow(
        f"no column gives the prompt; the columns are: {', '.join(fields) or 'none'}", "name it `prompt` or `messages`"
    )


def _found(fields: Fields, layout: Layout) -> dict[str, Column]:
    """The roles whose columns the row has."""
    roles = {}
    for role, written in layout.items():
        with suppress(BadRow):
            is_asked = role == "prompt" and "images" in layout
            roles[role] = find_column(written, list(fields), may_be_constant=is_asked) if written else Column("", {})
    return roles


def _columns(fields: Fields, roles: Mapping[str, Column]) -> Columns:
    used = {name for column in roles.values() for name in column.names.values()}
    return Columns(roles, tuple(name for name in fields if name not in used))
