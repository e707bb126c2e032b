"""Marks an answer that should be JSON: is it valid, and which of its fields are right."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from ft.engine.core.task import Schema
from ft.engine.data.response import Response
from ft.engine.data.schema.checked import Checker, parse_answer
from ft.engine.data.schema.fields import field_schemas
from ft.engine.data.schema.shape import Shape
from ft.tools.evaluate.questions import Question
from ft.tools.evaluate.shown import FIELD


class FieldMarker:
    """Without a schema, any JSON is valid. The fields are the schema's, or else those of the expected answers."""

    def __init__(self, schema: Schema | None, questions: Sequence[Question]) -> None:
        expected = [_object_in(each.expected) for each in questions]
        applies = schema is not None or (bool(expected) and None not in expected)
        self._checker = Checker(schema or {}) if applies else None
        self._has_schema = schema is not None
        self._names = list(field_schemas(schema or {}))
        if applies and not self._names:
            shown = Shape.of([each for each in expected if each is not None]).schema()
            self._names = list(field_schemas(shown.get("items", {})))

    def __call__(self, question: Question, response: Response) -> dict[str, float]:
        """A field that is left out counts as null. In an answer that is no object, every field is wrong."""
        if not self._checker:
            return {}
        marks: dict[str, float] = {"valid_json": response.is_complete and not self._checker.problem(response.answer)}
        if (expected := _object_in(question.expected)) is not None:
            given = _object_in(response)
            if self._has_schema:  # another model may space and order its JSON in another way
                marks["exact_match"] = _are_equal(given, expected)
            for name in self._names:
                marks[FIELD + name] = given is not None and _are_equal(given.get(name), expected.get(name))
        return marks


def wants_json(questions: Sequence[Question]) -> bool:
    """False for rows of another task, such as general chats, whose answers are all plain text."""
    checker = Checker({})
    return any(not (each.expected and checker.problem(each.expected.answer)) for each in questions)


def _object_in(response: Response | None) -> dict[str, Any] | None:
    with suppress(ValueError):
        if response and response.is_complete and isinstance(value := parse_answer(response.answer), dict):
            return value
    return None


def _are_equal(one: Any, other: Any) -> bool:
    """As JSON has it: 1 is 1.0, and is not true."""
    if isinstance(one, dict) and isinstance(other, dict):
        return one.keys() == other.keys() and all(_are_equal(one[key], other[key]) for key in one)
    if isinstance(one, list) and isinstance(other, list):
        return len(one) == len(other) and all(map(_are_equal, one, other))
    return one == other and isinstance(one, bool) == isinstance(other, bool)
