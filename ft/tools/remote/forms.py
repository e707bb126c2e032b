"""The form of an answer: free, one of some choices, or JSON under a schema.

A server may not enforce what it is asked to, so the model is also told, and each reply is checked.
"""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from ft.engine.data.formats import Chat, Completion
from ft.engine.data.read.record import WrittenFloat
from ft.engine.data.schema.checked import Checker, objects_in
from ft.engine.generation.endpoint import ChatReply
from ft.errors import quoted
from ft.tools.predict.fields import FieldColumns
from ft.tools.remote.client import ChatRequest
from ft.tools.remote.messages import answer_in, api_messages, pieces_of, probability_of
from ft.tools.table.values import as_json

_FENCED = re.compile(r"```\w*\s*(.*?)\s*```", re.DOTALL)
_CUT_OFF = "the reply was cut off before its answer was whole"
_AROUND_A_LABEL = " \n\"'`*."


class Unusable(Exception):
    """A reply is not of the form. The message says how."""


class Form:
    """A free answer."""

    instruction = ""
    schema: dict[str, Any] | None = None

    @property
    def columns(self) -> dict[str, type]:
        return {"prediction": str, "confidence": float, "cut_off": bool}

    def request(self, question: Chat | Completion, **parameters: Any) -> ChatRequest:
        """`parameters` are in the order in which they may be given up."""
        if self.schema:
            parameters["response_format"] = response_format(self.schema)
        tools = question.tools if isinstance(question, Chat) and not self.schema else None
        return ChatRequest(api_messages(question, self.instruction), parameters, tools)

    def read(self, reply: ChatReply) -> dict[str, Any]:
        """The values of those `columns` that it fills. Raises `Unusable`."""
        answer = answer_in(reply)
        calls = [json.dumps(call["function"], ensure_ascii=False) for call in reply.calls]
        if not (answer or calls):
            raise Unusable("the reply is empty" if reply.is_complete else _CUT_OFF)
        prediction = "\n".join(filter(None, [answer, *calls]))
        confidence = None if calls else probability_of(reply, answer)
        return {"prediction": prediction, "confidence": confidence, "cut_off": not reply.is_complete}


@dataclass
class OneOf(Form):
    choices: Sequence[str]

    def __post_init__(self) -> None:
        self.choices = [each.strip() for each in self.choices]
        self.instruction = f"Answer with exactly one of: {', '.join(self.choices)}"
        self.schema = closed_object({"answer": {"type": "string", "enum": self.choices}})

    @property
    def columns(self) -> dict[str, type]:
        return {"prediction": str, "confidence": float}

    def read(self, reply: ChatReply) -> dict[str, Any]:
        if not reply.is_complete:
            raise Unusable(_CUT_OFF)
        answer = answer_in(reply)
        said = answer
        with suppress(ValueError, AttributeError, RecursionError):
            (value,) = json.loads(unfenced(answer)).values()
            said = value if isinstance(value, str) else json.dumps(value)
        if (choice := self.named_by(said)) is None:
            raise Unusable(f"the reply is none of the choices: {quoted(answer)}")
        start = answer.rfind(said)
        confidence = probability_of(reply, answer, start, start + len(said)) if start >= 0 else None
        return {"prediction": choice, "confidence": reply.confidence or confidence}

    def named_by(self, text: str) -> str | None:
        """The one choice that the text is, but for letter case, quotes and a full stop."""
        if text in self.choices:
            return text
        bare = text.strip(_AROUND_A_LABEL).casefold()
        alike = [each for each in self.choices if each.strip(_AROUND_A_LABEL).casefold() == bare]
        return alike[0] if bare and len(alike) == 1 else None


class UnderSchema(Form):
    def __init__(self, schema: dict[str, Any]) -> None:
        self.schema = schema
        self.instruction = schema_instruction(schema)
        self._fields = FieldColumns(schema)
        self._checker = Checker(schema)
        self._orders = [list(x["properties"]) for x in objects_in(schema) if isinstance(x.get("properties"), dict)]

    @property
    def columns(self) -> dict[str, type]:
        return self._fields.added

    def read(self, reply: ChatReply) -> dict[str, Any]:
        if not reply.is_complete:
            raise Unusable(_CUT_OFF)
        answer = unfenced(answer_in(reply))
        if problem := self._checker.problem(answer) if answer else "is empty":
            raise Unusable(f"the reply {problem}")
        values = dict(zip(self.columns, self._fields.row(answer, True, pieces_of(reply, answer)), strict=True))
        return values | {"prediction": self._respelled(answer)}

    def _respelled(self, answer: str) -> str:
        """Spaces, escapes and the order of keys may vary from reply to reply, and a student would learn that."""
        try:
            return as_json(json.loads(answer, parse_float=WrittenFloat, object_hook=self._in_order))
        except RecursionError:
            raise Unusable("the reply is nested too deeply") from None

    def _in_order(self, value: dict[str, Any]) -> dict[str, Any]:
        """As in the schema's most similar object."""
        order = min(self._orders, key=lambda keys: (-len(value.keys() & keys), len(keys)), default=[])
        return {key: value[key] for key in [*order, *value] if key in value}


def schema_instruction(schema: dict[str, Any]) -> str:
    return f"Answer only with JSON that follows this schema: {json.dumps(schema, ensure_ascii=False)}"


def unfenced(text: str) -> str:
    """What stands in its one code block, or else all of it."""
    blocks = _FENCED.findall(text)
    return blocks[0] if len(blocks) == 1 and not text.startswith(("{", "[")) else text


def closed_object(properties: dict[str, Any]) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def response_format(schema: dict[str, Any]) -> dict[str, Any]:
    return {"type": "json_schema", "json_schema": {"name": "answer", "strict": _is_closed(schema), "schema": schema}}


def _is_closed(schema: Any) -> bool:
    """OpenAI refuses a `strict` schema unless each object requires all of its keys, and allows no others."""
    if isinstance(schema, list):
        return all(map(_is_closed, schema))
    if not isinstance(schema, dict):
        return True
    if isinstance(properties := schema.get("properties"), dict):
        if schema.get("additionalProperties") is not False or set(schema.get("required", ())) != set(properties):
            return False
        return _is_closed([*properties.values(), {key: x for key, x in schema.items() if key != "properties"}])
    return _is_closed(list(schema.values()))
