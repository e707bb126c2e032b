"""Parses one JSON value strictly, and keeps the spelling of its numbers."""

import json
from collections import Counter
from typing import Any

from ft.engine.data.read.record import (
    CODE_FENCE,
    MAX_NESTING,
    REMOVE_FENCE,
    BadRow,
    WrittenFloat,
    check_nesting,
    too_deep,
)


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        twice = Counter(name for name, _ in pairs).most_common(1)[0][0]
        raise BadRow(f"the key `{twice}` appears twice in one object", "keep one of them")
    return fields


_DECODER = json.JSONDecoder(parse_float=WrittenFloat, object_pairs_hook=_object, strict=False)


def parse_json(text: str) -> Any:
    try:
        value = _DECODER.decode(text)
    except RecursionError:
        raise too_deep() from None
    except ValueError as error:
        raise invalid_json(error) from None
    if text.count("[") + text.count("{") > MAX_NESTING:
        check_nesting(value)
    return value


def invalid_json(error: ValueError) -> BadRow:
    fix = "check its quotes, commas and brackets"
    if not isinstance(error, json.JSONDecodeError):
        return BadRow(f"this is not valid JSON ({error})", fix)
    if error.doc.startswith(("//", "/*", "#"), error.pos):
        fix = "remove the comment, because JSON has none"
    elif error.doc.startswith(CODE_FENCE, error.pos):
        fix = REMOVE_FENCE
    return BadRow(f"this is not valid JSON ({error.msg.removesuffix(' at')} at column {error.colno})", fix)
