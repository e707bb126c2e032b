"""What the schema allows at a key, for error messages and the reference page."""

from functools import cache
from typing import Any

from ft.recipes.schema import Recipe

Key = tuple[str | int, ...]
Shape = dict[str, Any]


@cache
def _json_schema() -> Shape:
    return Recipe.model_json_schema()


def dotted(key: Key) -> str:
    return "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in key).lstrip(".")


def _alternatives(shape: Shape) -> list[Shape]:
    if "$ref" in shape:
        return [_json_schema()["$defs"][shape["$ref"].rsplit("/", 1)[1]]]
    if "anyOf" in shape:
        return [alternative for member in shape["anyOf"] for alternative in _alternatives(member)]
    return [shape]


def shapes_at(key: Key) -> list[Shape]:
    """The JSON Schemas of the values that may stand at `key`; none if the key is unknown."""
    shapes = [_json_schema()]
    for part in key:
        children = []
        for shape in shapes:
            if isinstance(part, int):
                child = shape.get("items")
            else:
                child = shape.get("properties", {}).get(part) or shape.get("additionalProperties")
            if isinstance(child, dict):
                children += _alternatives(child)
        shapes = children
    return shapes


def keys_under(key: Key) -> list[str]:
    names: list[str] = []
    for shape in shapes_at(key):
        names += shape.get("properties") or shape.get("propertyNames", {}).get("enum", [])
    return names


def words_at(key: Key) -> list[str]:
    """The fixed words that `key` accepts."""
    return [word for shape in shapes_at(key) for word in _fixed_values(shape) if isinstance(word, str)]


def takes_only_text(key: Key) -> bool:
    """Or else a list of columns."""
    shapes = [shape for shape in shapes_at(key) if shape.get("type") != "array" or key[-2:-1] != ("columns",)]
    return bool(shapes) and all(shape.get("type") in ("string", "null") for shape in shapes)


def takes_boolean(key: Key) -> bool:
    return any(shape.get("type") == "boolean" for shape in shapes_at(key))


def expected_at(key: Key) -> str:
    """The accepted values in words, such as "`auto` or a whole number from 1"."""
    phrases = list(dict.fromkeys(phrase for shape in shapes_at(key) for phrase in _phrases(shape)))
    if "a number above 0" in phrases and "a whole number from 1" in phrases:
        phrases.remove("a whole number from 1")
    return " or ".join(filter(None, [", ".join(phrases[:-1]), *phrases[-1:]]))


def _fixed_values(shape: Shape) -> list[Any]:
    return shape.get("enum") or ([shape["const"]] if "const" in shape else [])


def _phrases(shape: Shape) -> list[str]:
    if values := _fixed_values(shape):
        return [f"`{str(value).lower()}`" for value in values]
    match shape.get("type"):
        case "boolean":
            return ["`true`", "`false`"]
        case "null":
            return ["`null`"]
        case "string":
            return ["text"]
        case "array":
            plain = "whole number" if shape["items"].get("type") == "integer" else "name"
            entries = shape["items"].get("$ref", plain).rpartition("/")[2].lower()
            return ["a path"] * (entries == "source") + [f"a list of {entries}s"]
        case "integer" | "number" as kind:
            bounds = {
                "minimum": "from",
                "exclusiveMinimum": "above",
                "exclusiveMaximum": "and below",
                "maximum": "up to",
            }
            limits = [f"{word} {shape[bound]}" for bound, word in bounds.items() if bound in shape]
            return [" ".join(["a whole number" if kind == "integer" else "a number", *limits])]
        case _:
            return ["a block of keys"]
