"""A schema as rules in llguidance's Lark, spelled as the model was trained to spell its JSON."""

import json
import re
from typing import Any

from ft.engine.core.task import Schema, Spelling
from ft.engine.data.schema.checked import objects_in

_SPACE = r"[ \t\r\n]{1,100}"  # bounded, or a model could write nothing else
_STRUCTURE = {"type", "properties", "required", "additionalProperties", "items"}
_ANNOTATIONS = {"title", "description", "default", "examples", "$schema"}


def json_rule(schema: Schema, spelling: Spelling) -> str:
    """The right side of a rule. Options that the schema itself gives llguidance are replaced."""
    options: dict[str, Any] = {"json_allow_general_unicode_escapes": True}
    if spelling.has_free_space:
        options["whitespace_pattern"] = _SPACE
    else:
        options |= {"whitespace_flexible": False, "item_separator": spelling.comma, "key_separator": spelling.colon}
    return "%json " + json.dumps(schema | {"x-guidance": options})


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def answer_rules(schema: Schema, spelling: Spelling) -> str:
    """They define `answer`."""
    if not spelling.is_ascii or any("$ref" in each for each in objects_in(schema)):
        return f"answer: {json_rule(schema, spelling)}"
    rules = _EscapingRules(spelling)
    name = rules.value(schema)
    return "\n".join([f"answer: {name}", *rules.lines])


class _EscapingRules:
    r"""llguidance writes the key `é` as it is, and a model that was trained on `\u00e9` has never seen that. So the
    objects and arrays around such keys get rules of their own."""

    def __init__(self, spelling: Spelling) -> None:
        self.spelling = spelling
        self.lines: list[str] = []
        self._space = f"/{_SPACE}/?" if spelling.has_free_space else ""
        self._comma = self._separator(spelling.comma)
        self._colon = self._separator(spelling.colon)

    def value(self, schema: Any) -> str:
        """The name of the rule for it."""
        schema = {} if schema is True else schema
        if json.dumps(schema, ensure_ascii=False).isascii() or not _is_plain(schema):
            return self._rule(json_rule(schema, self.spelling))
        if "enum" in schema:
            return self._rule(" | ".join(literal(json.dumps(each)) for each in schema["enum"]))
        return self._rule(" | ".join(self._of_type(kind, schema) for kind in _types(schema)))

    def _of_type(self, kind: str, schema: Schema) -> str:
        if kind == "object" and not _is_closed(schema):
            return self._rule(json_rule(schema | {"type": kind}, self.spelling))
        if kind == "object":
            return f'"{{" {self._space} {self._members(schema)} "}}"'
        if kind == "array":
            item = self.value(schema.get("items", {}))
            return f'"[" {self._space} ({item} ({self._comma} {item})* {self._space})? "]"'
        return self.value({"type": kind})

    def _members(self, schema: Schema) -> str:
        """An alternative for each key that can be the first."""
        required = schema.get("required", [])
        starts: list[str] = []
        rest = self._space
        for key, own in reversed(schema["properties"].items()):
            member = f"{literal(json.dumps(key))} {self._colon} {self.value(own)}"
            starts = [f"{member} {rest}", *([] if key in required else starts)]
            rest = self._rule(f"({self._comma} {member}){'' if key in required else '?'} {rest}")
        return f"({' | '.join(starts)}){'' if required else '?'}"

    def _separator(self, text: str) -> str:
        return f"/({_SPACE})?{re.escape(text.strip())}({_SPACE})?/" if self._space else literal(text)

    def _rule(self, body: str) -> str:
        name = f"part_{len(self.lines)}"
        self.lines.append(f"{name}: {body}")
        return name


def _types(schema: Schema) -> list[str]:
    kinds = schema.get("type", [])
    return [kinds] if isinstance(kinds, str) else kinds


def _is_plain(schema: Schema) -> bool:
    """Whether it is only a list of texts, or only structure."""
    keys = schema.keys() - _ANNOTATIONS
    if "enum" in keys:
        is_texts = all(isinstance(each, str) for each in schema["enum"])
        return is_texts and keys <= {"enum", "type"} and _types(schema) in ([], ["string"])
    parts = [*schema.get("properties", {}).values(), schema.get("items", {})]
    has_parts = all(each is True or isinstance(each, dict) for each in parts)
    return bool(_types(schema) and keys <= _STRUCTURE and has_parts)


def _is_closed(schema: Schema) -> bool:
    """Whether all keys of its objects are named."""
    named = schema.get("properties", {})
    return bool(named) and schema.get("additionalProperties") is False and set(schema.get("required", [])) <= set(named)
