"""Recognises messages and their parts, however they are nested or spelled."""

import ast
import json
import re
import warnings
from contextlib import suppress
from functools import lru_cache
from typing import Any

from ft.engine.data.read.json_values import parse_json
from ft.engine.data.read.record import BadRow, check_nesting

CALL_ROLES = ("function_call", "tool_call")
ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "model", "bot", "ai", "chatgpt", "chatbot", *CALL_ROLES), "assistant"),
    **dict.fromkeys(("function", "observation", "ipython", "function_response", "tool_response"), "tool"),
}
ROLE_KEYS = ("role", "from", "speaker", "author")
CONTENT_KEYS = ("content", "value", "text", "parts")
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
TEXT_TYPES = ("text", "input_text", "output_text", "refusal")
REASONING_TYPES = (*REASONING_KEYS, "reasoning_text", "summary_text")
MEDIA_TYPES = (
    *("image", "image_url", "input_image", "audio", "audio_url", "input_audio", "video", "video_url"),
    *("file", "input_file", "document", "inline_data", "file_data"),
)
SPEAKERS = ("system", "user", "human", "assistant", "ai")  # roles that are known without a key to name them

_BODY_KEYS = (*CONTENT_KEYS, *REASONING_KEYS, "tool_calls", "function_call", "candidates")
_MEDIA_KEYS = {"type", "source", "url", "path", "value", "content", "detail", "index", "base64", *MEDIA_TYPES}
_PUNCTUATION = re.compile(r"""(?:\\[nrt]|[\s"'(\[{\\]|array\()*+""")
_QUOTED_OR_GAP = re.compile(r"""('(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+")|\}\s+\{""")
_ROLE_VALUE = re.compile(
    rf"""["']({"|".join(ROLE_KEYS)})\\*["']\s*:\s*(array\()?\[?\\*["']({"|".join(ROLES)})\\*["']""", re.IGNORECASE
)
_PART_TYPE = re.compile(rf"""["']type\\*["']\s*:\s*\\*["']({"|".join(TEXT_TYPES)})\\*["']""")
_CONTENT_KEY = re.compile(rf"""["']({"|".join(CONTENT_KEYS)})\\*["']\s*:""", re.IGNORECASE)


@lru_cache(1024)
def snake_case(key: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", str(key).strip()).lower()


def fields_of(value: Any) -> dict[str, Any]:
    """An object's entries that are not null or NaN, by names like `tool_calls`. Empty for any other value."""
    entries = value.items() if isinstance(value, dict) else ()
    return {snake_case(key): entry for key, entry in entries if entry is not None and entry == entry}


def parsed(value: Any) -> Any:
    """The list or object that a text spells in JSON or as Python prints it, even twice over. Else the value itself."""
    found = value
    while isinstance(found, str):
        if not {"[", "{"} & set(_opening(found)):
            return value
        try:
            found = parse_json(found)
        except BadRow:
            found = _python_value(found)
    return value if found is None else found


def _opening(text: str) -> str:
    """The brackets and quotes that it begins with."""
    return found[0] if (found := _PUNCTUATION.match(text)) else ""


def _python_value(text: str) -> Any:
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError, BadRow):
        with warnings.catch_warnings(action="ignore"):
            value = ast.literal_eval(_QUOTED_OR_GAP.sub(lambda x: x[1] or "}, {", text.strip()))  # NumPy has no commas
        check_nesting(value := json.loads(json.dumps(value)))
        return value
    return None


def role_of(fields: dict[str, Any]) -> str | None:
    """The role as it is written, in lower case."""
    kind = str(fields.get("type")).lower()
    written = (str(fields[key]).strip().lower() for key in ROLE_KEYS if key in fields)
    return next(written, kind if kind in (*SPEAKERS, "tool") and "content" in fields else None)


def is_message(value: Any) -> bool:
    fields = fields_of(value)
    if isinstance(fields.get("role"), str) and "content" in fields:
        return True
    return role_of(fields) in ROLES and any(key in fields for key in _BODY_KEYS)


def is_exchange(value: Any) -> bool:
    """Whether it is a question with its answer, as in {"human": "...", "assistant": "..."}."""
    return isinstance(value, dict) and sorted(ROLES.get(key, "") for key in fields_of(value)) == ["assistant", "user"]


def conversation_in(value: Any) -> list[Any] | None:
    """The messages that a list, a single message, an object of lists or {"messages": ...} stands for."""
    while inner := next(filter(None, map(fields_of(value).get, ("messages", "conversations", "contents"))), None):
        if is_message(value):
            break
        value = parsed(inner)
    if isinstance(value, dict):
        columns = [entry for entry in value.values() if entry is not None]
        if columns and all(isinstance(entry, list) and len(entry) == len(columns[0]) for entry in columns):
            names = [name for name, entry in value.items() if entry is not None]
            value = [dict(zip(names, cells, strict=True)) for cells in zip(*columns, strict=True)]
        else:
            value = [value]
    if not isinstance(value, list) or not value:
        return None
    entries = [parsed(entry) for entry in value]
    if any(map(is_message, entries)):
        return entries
    if all(isinstance(entry, list) and len(entry) == 2 and entry[0] in SPEAKERS for entry in entries):
        return [{"role": role, "content": content} for role, content in entries]
    return None


def is_text_part(value: Any) -> bool:
    fields = fields_of(value)
    kind = str(fields.get("type"))  # "Text" is more often the name of a type in plain data
    return kind in (*TEXT_TYPES, *REASONING_TYPES) and any(key in fields for key in ("text", "value", "content", kind))


def _is_part(value: Any) -> bool:
    """Plain JSON answers often have a `type` or a `name`, so a part is known by its whole outline."""
    fields = fields_of(value)
    if "type" not in fields:
        is_call = "args" in fields_of(fields.get("function_call")) or "tool_use" in fields
        is_data = any(isinstance(fields.get(key), dict) for key in ("inline_data", "file_data", "reasoning_content"))
        is_reply = "function_response" in fields or "tool_result" in fields
        return is_call or is_data or is_reply or set(fields) - {"thought"} == {"text"}
    kind = str(fields["type"]).lower()
    is_media = kind in MEDIA_TYPES and set(fields) <= _MEDIA_KEYS
    is_tool = kind in ("tool_use", "tool_result") or (kind == "tool_call" and "value" in fields)
    return is_media or is_tool or is_text_part(value)


def parts_in(value: Any) -> list[Any] | None:
    """The parts that a list, a single part or {"parts": ...} stands for."""
    if is_text_part(value):
        return [value]
    if len(fields := fields_of(value)) == 1:
        value = fields.get("parts", fields.get("content"))
    entries = [parsed(entry) for entry in value] if isinstance(value, list) else []
    if not any(map(_is_part, entries)):
        return None
    return [entry if _is_part(entry) else written for entry, written in zip(entries, value, strict=True)]


def holds_chat(value: Any) -> bool:
    """Whether there are messages or parts anywhere in it, or text that would be such if it were not damaged."""
    waiting = [value]
    while waiting:
        value = parsed(waiting.pop())
        if isinstance(value, str):
            has_content = "{" in _opening(value) and _CONTENT_KEY.search(value)
            if has_content and (_ROLE_VALUE.search(value) or _PART_TYPE.search(value)):
                return True
        elif isinstance(value, dict | list):
            # Deep in another object, a list of {"text": ...} is more often a list of spans.
            is_bare = isinstance(value, list) and all(set(fields_of(entry)) == {"text"} for entry in value)
            if conversation_in(value) or (parts_in(value) and not is_bare):
                return True
            waiting += value.values() if isinstance(value, dict) else value
    return False
