"""From a file or mapping, plus overrides, to a valid `Recipe`. Every mistake is reported at once."""

import os
import shlex
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError
from pydantic_core import ErrorDetails

from ft.errors import UserError, nearest, quoted
from ft.recipes import rules
from ft.recipes.draft import Draft
from ft.recipes.foreign import OTHER_METHODS, advice_for_key, advice_for_value, refuse_unconvertible, tool_of
from ft.recipes.paths import follow_moved_run, resolve_paths
from ft.recipes.schema import Recipe
from ft.recipes.secrets import refuse_withheld, without_secrets
from ft.recipes.shape import Key, dotted, expected_at, keys_under, shapes_at, takes_only_text, words_at


def load_recipe(source: str | os.PathLike[str] | Mapping[str, Any] | Recipe, overrides: Sequence[str] = ()) -> Recipe:
    """A valid recipe with absolute paths."""
    if isinstance(source, Recipe):
        source = source.model_dump(exclude_unset=True)
    if isinstance(source, Mapping):
        draft, name = Draft.from_mapping(source), "recipe"
    else:
        draft, name = Draft.from_file(Path(source)), Path(source).stem
        refuse_unconvertible(draft.values, str(source))
        if "data" not in draft.values and (tool := tool_of(draft.values)):
            fix = f"convert it: ft init --from {shlex.quote(str(source))}"
            raise UserError(str(source), f"this is a file for {tool}, not an ft recipe", fix)
        follow_moved_run(draft, Path(source))
    for override in overrides:
        draft.override(override)
    rules.refuse_open_points(draft)
    rules.refuse_idle_keys(draft)
    resolve_paths(draft, Path.cwd() / "runs" / name)
    return validated(draft)


def validated(draft: Draft) -> Recipe:
    """Checks all but the paths."""
    try:
        recipe = Recipe.model_validate(draft.values)
    except ValidationError as error:
        _refuse_invalid(draft, error.errors())
    else:
        rules.refuse_bad_floor(draft, recipe)
    rules.refuse_bad_amounts(draft)
    refuse_withheld(draft)
    rules.refuse_conflicts(draft)
    if draft.problems:
        in_order = sorted(draft.problems, key=lambda found: found[0].line or float("inf"))
        raise UserError.of([problem for _, problem in in_order])
    return recipe


def dump_recipe(recipe: Recipe, *, keep_secrets: bool = False) -> str:
    """The recipe as YAML that runs as it is, with its defaults written out."""
    values = recipe_values(recipe)
    values = values if keep_secrets else without_secrets(values)
    return yaml.dump(values, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def recipe_values(recipe: Recipe) -> dict[str, Any]:
    values = recipe.model_dump()
    blocks = {name: values.pop(name) for name in rules.METHOD_BLOCKS}
    values |= {name: block for name, block in blocks.items() if name == recipe.method}
    if grpo := values.get("grpo"):
        grpo["rewards"] = [reward | {"name": _reference_to(reward["name"])} for reward in grpo["rewards"]]
        grpo |= {"tools": list(map(_reference_to, grpo["tools"])), "environment": _reference_to(grpo["environment"])}
    values["trl"] = recipe.trl.model_dump(exclude_defaults=True)
    for part in ("train", "eval"):
        if isinstance(sources := getattr(recipe.data, part), list):
            entries = [source.model_dump(exclude_defaults=True) for source in sources]
            values["data"][part] = entries[0]["path"] if entries == [{"path": sources[0].path}] else entries
    return values


def _reference_to(function: Any) -> Any:
    """`file.py:function` if the function can be found that way again. Else a name that a later run refuses."""
    if not callable(function):
        return function
    name = getattr(function, "__qualname__", type(function).__name__)
    code = getattr(getattr(function, "reset", function), "__code__", None)  # a class has no file of its own
    file = Path(getattr(code, "co_filename", ""))
    return f"{file.absolute()}:{name}" if name.isidentifier() and file.is_file() else f"<given in Python> {name}"


class _Dumper(yaml.SafeDumper):
    """Also quotes text such as `1e3`, which YAML 1.1 leaves bare and we would read back as a number."""

    def choose_scalar_style(self) -> str:
        event: Any = self.event
        if event.tag.endswith(":str") and event.value[:1] in tuple("0123456789+-."):
            return '"'
        return super().choose_scalar_style()


def _refuse_invalid(draft: Draft, errors: list[ErrorDetails]) -> None:
    by_key = {_key_of(error): error for error in errors}
    for key, error in by_key.items():
        # A union fails once for each alternative; the one that got furthest is the one that was meant.
        if any(other[: len(key)] == key and other != key for other in by_key):
            continue
        if error["type"] == "missing":
            given = draft.get(*key[:-1]) or {}
            if not any(_misspelt(str(name), [str(key[-1])]) for name in given):  # else it is reported as a misspelling
                example = {"model": "model: NAME", "data": "data: FILE"}.get(dotted(key), f"{key[-1]}: ...")
                draft.refuse(key, "this key is missing", f"add `{example}`")
        elif error["type"] in ("extra_forbidden", "invalid_key") or "[key]" in error["loc"]:
            _refuse_unknown(draft, key)
        else:
            _refuse_value(draft, key, error["input"])


def _key_of(error: ErrorDetails) -> Key:
    """The error's location, without the labels that pydantic gives to a union's alternatives."""
    key: Key = ()
    for index, part in enumerate(error["loc"], start=1):
        is_unknown_key = error["type"] in ("extra_forbidden", "invalid_key") and index == len(error["loc"])
        if is_unknown_key or shapes_at((*key, part)):
            key = (*key, part)
    return key


def _refuse_unknown(draft: Draft, key: Key) -> None:
    name = str(key[-1])
    siblings = keys_under(key[:-1])
    elsewhere = [f"{block}.{name}" for block in keys_under(()) if name in keys_under((block,))]
    match = elsewhere[0] if elsewhere else _misspelt(name, siblings)
    fix = advice_for_key(name) or (f"did you mean `{match}`?" if match else f"use one of: {', '.join(siblings)}")
    draft.refuse(key, "ft sets this itself or cannot honour it" if key[0] == "trl" else "unknown key", fix)


def _misspelt(word: str, choices: Iterable[str]) -> str | None:
    """The choice that differs by a slip of the finger. One that is only a part of the word means something else."""
    parts = word.lower().split("_")
    candidates = [choice for choice in choices if len(parts) == 1 or not set(choice.split("_")) < set(parts)]
    return nearest(word, candidates, likeness=0.65 if len(word) < 6 else 0.75)


def _refuse_value(draft: Draft, key: Key, value: Any) -> None:
    value = value if draft.get(*key) is None else draft.get(*key)
    fix = f"give {expected_at(key)}"
    if isinstance(value, str) and (advice := advice_for_value(str(key[-1]), value)):
        fix = advice
    elif key == ("method",) and str(value).lower() in OTHER_METHODS:
        fix = f"ft has no such method; {fix}"
    elif isinstance(value, str) and (match := _misspelt(value, words_at(key))):
        fix = f"did you mean `{match}`?"
    elif isinstance(value, dict) and takes_only_text(key):
        fix = "put the text in quotes"
    draft.refuse(key, f"{'an empty value' if value is None else quoted(value)} is not valid here", fix)
