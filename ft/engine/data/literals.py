"""Reads a value as chat templates spell it: in JSON, as Python prints it, or with Gemma's quotes and bare keys."""

import codecs
import json
import re
from contextlib import suppress
from typing import Any

_JSON = json.JSONDecoder(strict=False)
_SPACE = re.compile(r"\s*")
_WORDS = {"true": True, "false": False, "null": None, "True": True, "False": False, "None": None}
_WORD = re.compile("|".join(_WORDS))
_QUOTED = re.compile(r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\"""", re.DOTALL)
_ESCAPE = re.compile(r"""\\(?:x[0-9a-f]{2}|u[0-9a-f]{4}|U000[0-9a-f]{5}|U0010[0-9a-f]{4}|[\\'"bfnrt])""")
_BARE_KEY = re.compile(r"""[^:,{}\[\]'"]+""")


def read_literal(text: str, at: int = 0, quote: str = "") -> tuple[Any, int]:
    """The value at this place, and where it ends. Between two of `quote`, text has no escapes. Raises `ValueError`."""
    try:
        return _value(text, at, quote)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def literal_or_text(text: str) -> Any:
    """What the whole text spells, unless that is a string."""
    with suppress(ValueError):
        value, end = read_literal(text)
        if end == len(text) and not isinstance(value, str):
            return value
    return text


def skip_space(text: str, at: int) -> int:
    return found.end() if (found := _SPACE.match(text, at)) else at


def _value(text: str, at: int, quote: str) -> tuple[Any, int]:
    at = skip_space(text, at)
    if quote and text.startswith(quote, at):
        end = text.index(quote, at + len(quote))
        return text[at + len(quote) : end], end + len(quote)
    with suppress(ValueError):
        return _JSON.raw_decode(text, at)
    if found := _WORD.match(text, at):
        return _WORDS[found[0]], found.end()
    if found := _QUOTED.match(text, at):
        return _ESCAPE.sub(lambda escape: codecs.decode(escape[0], "unicode_escape"), found[0][1:-1]), found.end()
    if not text.startswith(("[", "{"), at):
        raise ValueError("there is no value")
    is_object = text[at] == "{"
    entries = []
    at = skip_space(text, at + 1)
    while not text.startswith("}" if is_object else "]", at):
        key, at = _key(text, at, quote) if is_object else ("", at)
        value, at = _value(text, at, quote)
        entries.append((key, value) if is_object else value)
        at = skip_space(text, at)
        if not text.startswith((",", "}", "]"), at):
            raise ValueError("a comma is missing")
        at = skip_space(text, at + (text[at] == ","))
    return dict(entries) if is_object else entries, at + 1


def _key(text: str, at: int, quote: str) -> tuple[str, int]:
    bare = None if quote and text.startswith(quote, at) else _BARE_KEY.match(text, at)
    key, at = (bare[0].rstrip(), bare.end()) if bare else _value(text, at, quote)
    at = skip_space(text, at)
    if not text.startswith(":", at):
        raise ValueError("a colon is missing")
    return str(key), at + 1
