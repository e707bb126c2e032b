"""The top-level fields of a JSON answer: their names, and how sure the model was of each."""

import json
import math
import re
from bisect import bisect_right
from collections.abc import Sequence
from typing import Any

from ft.engine.core.task import Schema

Piece = tuple[int, float]  # a token's length in bytes, and its log-probability
_MARKS = re.compile(rb'"[^"\\]*(?:\\.[^"\\]*)*"|[{}\[\],]')
_ALTERNATIVES = ("allOf", "anyOf", "oneOf")


def field_schemas(schema: Schema) -> dict[str, list[Schema]]:
    """Each field that the schema names, with all that it says of it."""
    found: dict[str, list[Schema]] = {}
    for part in parts_of(schema, schema):
        for name, own in part.get("properties", {}).items():
            if own is not False:
                found.setdefault(name, []).extend(parts_of(own, schema))
    return found


def parts_of(schema: Any, root: Schema) -> list[Schema]:
    """The schema, with those that it refers to or combines."""
    found: dict[int, Schema] = {}
    waiting = [schema]
    while waiting:
        if isinstance(part := waiting.pop(0), dict) and id(part) not in found:
            found[id(part)] = part
            waiting += [each for key in _ALTERNATIVES for each in part.get(key, ())]
            waiting += [_pointed_at(part["$ref"], root)] if "$ref" in part else []
    return list(found.values())


def field_confidences(text: str, pieces: Sequence[Piece]) -> dict[str, float]:
    """For each field of an object, the probability of the tokens that begin in it, through the comma after it.

    `pieces` end where the text ends, and may begin before it.
    """
    content = text.encode()
    names, ends = _members(content)
    sums = [0.0] * len(names)
    start = len(content)
    for length, log_prob in reversed(pieces):
        if start <= 0 or not names:
            break
        start -= length
        sums[min(bisect_right(ends, start), len(names) - 1)] += log_prob
    return {name: math.exp(total) for name, total in zip(names, sums, strict=True)}


def _members(content: bytes) -> tuple[list[str], list[int]]:
    """The keys of a valid object, and where each member ends."""
    names: list[str] = []
    ends: list[int] = []
    depth = 0
    for mark in _MARKS.finditer(content):
        depth += (mark[0] in (b"{", b"[")) - (mark[0] in (b"}", b"]"))
        if depth == 1 and mark[0].startswith(b'"') and len(names) == len(ends):
            names.append(json.loads(mark[0]))
        elif names and (depth == 0 or (depth == 1 and mark[0] == b",")):
            ends.append(mark.end())
    return names, ends


def _pointed_at(reference: str, root: Schema) -> Any:
    from referencing import Registry
    from referencing.exceptions import Unresolvable
    from referencing.jsonschema import DRAFT202012

    try:
        return Registry().resolver_with_root(DRAFT202012.create_resource(root)).lookup(reference).contents
    except Unresolvable:
        return None
