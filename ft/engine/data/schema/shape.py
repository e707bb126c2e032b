"""The keys, types and nesting of many JSON values, and the schema that says no more than those."""

from dataclasses import dataclass, field
from graphlib import CycleError, TopologicalSorter
from typing import Any

from ft.engine.core.task import Schema
from ft.engine.data.schema.checked import objects_in

_TYPES = {dict: "object", list: "array", str: "string", float: "number", int: "integer", bool: "boolean"}
_MOST_LEVELS = 24  # below which any value is allowed
_MOST_KEYS = 500  # of one kind of object
_FEW_KEYS = 8


@dataclass
class Shape:
    """What was seen at one place in the values."""

    counts: dict[str, int] = field(default_factory=dict)  # by type
    keys: dict[str, "Shape"] = field(default_factory=dict)
    other_keys: "Shape | None" = None  # all beyond the most that are kept
    items: "Shape | None" = None
    follows: list[str] = field(default_factory=list)  # the keys that have stood just before this one

    @classmethod
    def of(cls, value: Any, level: int = 0) -> "Shape":
        shape = cls({"any" if level > _MOST_LEVELS else _TYPES.get(type(value), "null"): 1})
        if "object" in shape.counts:
            shape.keys = {key: cls.of(entry, level + 1) for key, entry in value.items()}
            for before, key in zip(value, list(value)[1:], strict=False):
                shape.keys[key].follows = [before]
        elif "array" in shape.counts and value:
            shape.items = _merged([cls.of(entry, level + 1) for entry in value])
        return shape

    @property
    def count(self) -> int:
        return sum(self.counts.values())

    def add(self, other: "Shape") -> None:
        for kind, count in other.counts.items():
            self.counts[kind] = self.counts.get(kind, 0) + count
        self.follows += [key for key in other.follows if key not in self.follows][: _MOST_KEYS - len(self.follows)]
        beyond = [other.other_keys] if other.other_keys else []
        for key, own in other.keys.items():
            if key in self.keys or len(self.keys) < _MOST_KEYS:
                self.keys.setdefault(key, Shape()).add(own)
            else:
                beyond.append(own)
        for own in beyond:
            self.other_keys = self.other_keys or Shape()
            self.other_keys.add(own)
        if other.items:
            self.items = self.items or Shape()
            self.items.add(other.items)

    def schema(self) -> Schema:
        """A place that has only ever been null, or empty, says nothing of what it may hold."""
        kinds = [kind for kind in (*_TYPES.values(), "null") if kind in self.counts]
        if "any" in self.counts or kinds in ([], ["null"]):
            return {}
        if "number" in kinds and "integer" in kinds:
            kinds.remove("integer")
        schema: Schema = {"type": kinds if kinds[1:] else kinds[0]}
        if self.items:
            schema["items"] = self.items.schema()
        return schema | self._object_schema() if self.keys else schema

    def _object_schema(self) -> Schema:
        required = [key for key in self._key_order() if self.keys[key].count == self.counts["object"]]
        named = required if self._has_open_keys else self._key_order()
        rest = [own for key, own in self.keys.items() if key not in named]
        rest += [self.other_keys] if self.other_keys else []
        return {
            "properties": {key: self.keys[key].schema() for key in named},
            "required": required,
            "additionalProperties": _merged(rest).schema() if rest else False,
        }

    @property
    def _has_open_keys(self) -> bool:
        """Whether the keys are themselves data, as names or dates are, so that a new row will have others."""
        lone = sum(own.count == 1 for own in self.keys.values()) if self.counts["object"] > 1 else 0
        return bool(self.other_keys) or lone > max(_FEW_KEYS, len(self.keys) / 2)

    def _key_order(self) -> list[str]:
        """An order that every object has kept to, or else the one in which the keys were first seen."""
        graph = {key: [each for each in own.follows if each in self.keys] for key, own in self.keys.items()}
        try:
            return list(TopologicalSorter(graph).static_order())
        except CycleError:
            return list(self.keys)


def in_order_of(model: Schema, schema: Any) -> Any:
    """`schema` with each object's keys in the order of the most similar object in `model`, and any others last."""
    orders = [list(each["properties"]) for each in objects_in(model) if isinstance(each.get("properties"), dict)]

    def ordered(value: Any, name: str = "") -> Any:
        if not isinstance(value, dict):
            return list(map(ordered, value)) if isinstance(value, list) else value
        if name in ("const", "enum", "default"):
            return value
        if name != "properties":
            return {key: ordered(entry, key) for key, entry in value.items()}
        order = min(orders, key=lambda keys: (-len(value.keys() & keys), len(keys)), default=[])
        return {key: ordered(value[key]) for key in dict.fromkeys([*order, *value]) if key in value}

    return ordered(schema)


def _merged(shapes: list[Shape]) -> Shape:
    merged = Shape()
    for shape in shapes:
        merged.add(shape)
    return merged
