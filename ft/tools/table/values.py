"""A value as its file stored it, and its spelling in formats that lack its type."""

import base64
import datetime
import json
import math
import re
from contextlib import suppress
from typing import Any

from ft.engine.data.read.record import Shown, WithoutNulls, WrittenFloat

_SURROGATE = re.compile("[\ud800-\udfff]")  # JSON can spell one, and UTF-8 cannot
_KINDS = (bool, int, float, str, bytes, datetime.datetime, datetime.date, datetime.time, datetime.timedelta)
_EXACT_AS_FLOAT = 1 << 53


class LargeInt(int):
    """The kind of an integer that a float cannot hold exactly."""


def stored(value: Any) -> Any:
    """Undoes what the readers change for the model."""
    if isinstance(value, Shown):
        return value.value
    if isinstance(value, dict):
        return {name: stored(value.get(name)) for name in (value.names if isinstance(value, WithoutNulls) else value)}
    return list(map(stored, value)) if isinstance(value, list) else value


def kind_of(value: Any) -> type:
    """The type of a stored value in a typed column. `object` stands for any that only JSON can hold."""
    if isinstance(value, int) and abs(value) > _EXACT_AS_FLOAT:
        return LargeInt if abs(value) < 1 << 63 else object
    if getattr(value, "tzinfo", None) or (isinstance(value, str) and _SURROGATE.search(value)):
        return object
    return next((kind for kind in _KINDS if isinstance(value, kind)), object)


def as_text(value: Any) -> str:
    if isinstance(value, Shown) and _shows_all(value):
        return str(value)
    value = stored(value)
    if value is None or isinstance(value, str):
        return value or ""
    if isinstance(value, float) and not isinstance(value, WrittenFloat):
        return json.dumps(value)
    if isinstance(value, dict | list | int | float):
        return as_json(value)
    return base64.b64encode(value).decode() if isinstance(value, bytes) else str(value)


def as_json(value: Any) -> str:
    """A number keeps the spelling that its file had. JSON has no NaN, which is null, and no infinity, which is text."""
    plain = stored(value)
    if isinstance(plain, dict):
        return "{" + ", ".join(f"{as_json(str(name))}: {as_json(entry)}" for name, entry in plain.items()) + "}"
    if isinstance(plain, list):
        return "[" + ", ".join(map(as_json, plain)) + "]"
    if isinstance(plain, WrittenFloat):
        return plain.text
    if isinstance(plain, float) and math.isnan(plain):
        return "null"
    if plain is None or isinstance(plain, int) or (isinstance(plain, float) and math.isfinite(plain)):
        return json.dumps(plain)
    return json.dumps(as_text(value), ensure_ascii=False).encode(errors="backslashreplace").decode()


def _shows_all(cell: Shown) -> bool:
    """True of 007 for 7 and of a date, and not of 1235 for 1234.5678."""
    if isinstance(cell.value, bool | datetime.date | datetime.time | datetime.timedelta):
        return True
    with suppress(ValueError):
        return float(cell) == cell.value
    return False
