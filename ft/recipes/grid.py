"""A sweep's grid: from overrides such as `lora.r=[8,16]` to a valid recipe for each combination."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from ft.errors import Problem, UserError, quoted
from ft.recipes.draft import Draft, compose, override_key
from ft.recipes.load import load_recipe
from ft.recipes.schema import Recipe
from ft.recipes.shape import Key, dotted, shapes_at

MOST_TRIALS = 100


@dataclass(frozen=True)
class Combination:
    """`overrides` has the swept keys as they were typed. The recipe's `output` is the whole sweep's."""

    overrides: dict[str, Any]
    recipe: Recipe


@dataclass(frozen=True)
class _Axis:
    place: int  # among the overrides
    name: str
    key: Key
    written: list[str]

    def value(self, written: str) -> Any:
        draft = Draft.from_mapping({})
        return draft.override_value(self.key, written, draft.root)


def load_grid(path: Path, overrides: Sequence[str]) -> list[Combination]:
    """Every combination, with the last key changing fastest. The mistakes of all are reported at once."""
    parsed = [_axis(place, text) for place, text in enumerate(overrides)]
    axes = [axis for axis in parsed if axis]
    _refuse_bad_grid(axes, overrides)
    combinations, problems = [], list[Problem]()
    for choice in itertools.product(*(axis.written for axis in axes)):
        picked = iter(choice)
        own = [f"{axis.name}={next(picked)}" if axis else text for axis, text in zip(parsed, overrides, strict=True)]
        try:
            recipe = load_recipe(path, own)
        except UserError as error:
            problems += error.problems
            continue
        values = {axis.name: axis.value(written) for axis, written in zip(axes, choice, strict=True)}
        combinations.append(Combination(values, recipe))
    if problems:
        raise UserError.of(list(dict.fromkeys(problems)))
    return combinations


def is_grid(overrides: Sequence[str]) -> bool:
    """Whether any override lists several values to try."""
    return any(_axis(place, text) for place, text in enumerate(overrides))


def _axis(place: int, text: str) -> _Axis | None:
    """None for an ordinary override. A key that takes a list is swept only by a list of lists."""
    name, _, written = text.partition("=")
    if not ((key := override_key(text)) and written.startswith("[")):
        return None
    if "]" not in written:
        raise UserError(quoted(text), "this list is not closed", "write it without spaces, or put it all in quotes")
    node = compose(written, f"override {quoted(text)}", numbered=False)
    if not isinstance(node, yaml.SequenceNode):
        return None
    takes_list = any(shape.get("type") == "array" for shape in shapes_at(key))
    if takes_list and not any(isinstance(entry, yaml.SequenceNode) for entry in node.value):
        return None
    return _Axis(place, name.strip(), key, [written[x.start_mark.index : x.end_mark.index] for x in node.value])


def _refuse_bad_grid(axes: list[_Axis], overrides: Sequence[str]) -> None:
    if not axes:
        fix = "add one, as in `train.learning_rate=[1e-4,3e-4,1e-3]`; for a key that takes a list, a list of lists"
        raise UserError("ft sweep", "no key has a list of values to try", fix)
    if (count := math.prod(len(axis.written) for axis in axes)) > MOST_TRIALS:
        sizes = " x ".join(str(len(axis.written)) for axis in axes)
        cause = f"this grid has {count:,} trials ({sizes}), and a sweep takes at most {MOST_TRIALS}"
        raise UserError("ft sweep", cause, "try fewer values, or sweep the keys one after the other")
    keys = list(map(override_key, overrides))
    for axis in axes:
        values = [repr(axis.value(written)) for written in axis.written]
        if not values:
            raise UserError(axis.name, "this list is empty", "give the values to try")
        if repeated := [value for value in values if values.count(value) > 1]:
            raise UserError(axis.name, f"this list has {repeated[0]} twice", "give each value once")
        if axis.key == ("output",):
            raise UserError(axis.name, "a sweep has one folder, with its trials inside", "give one value")
        later = keys[axis.place + 1 :]
        if replacing := [key for key in later if key and key == axis.key[: len(key)]]:
            raise UserError(
                axis.name, f"a later override of `{dotted(replacing[0])}` replaces this", "keep one of them"
            )
